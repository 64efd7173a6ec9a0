"""Operators that write to a tensor. All come down to `overwrite`, which the tracer makes pure."""

from __future__ import annotations

from typing import Any

from anyshape.dispatch import Key, define
from anyshape.errors import ArgumentError, DTypeError, UnsupportedError
from anyshape.ops.arithmetic import masked_fill
from anyshape.ops.creation import filled
from anyshape.ops.definition import composite
from anyshape.ops.pointwise import convert
from anyshape.ops.rules import require_equal
from anyshape.shapes import eq, known, require
from anyshape.tensor import DType, Tensor

# The source has the target's own shape and dtype.
overwrite = define("prim::overwrite_(Tensor(a!) target, Tensor source) -> Tensor(a!)")


def _overwrite_memory(target: Tensor, source: Tensor) -> Tensor:
    if not target.numpy().flags.writeable:
        raise ArgumentError("cannot write to a tensor that is expanded or read-only", fix="clone() it first")
    target.numpy()[...] = source.numpy()
    target._writes.count += 1
    return target


overwrite.register(Key.CPU, _overwrite_memory)


@composite("anyshape::copy_(Tensor(a!) x, Tensor src) -> Tensor(a!)")
def copy_(x: Tensor, source: Tensor) -> Tensor:
    while source.ndim > x.ndim and known(eq(source.sizes[0], 1)):
        source = source.squeeze(0)
    return overwrite(x, convert(source, x.dtype).expand(x.sizes))


@composite("anyshape::fill_(Tensor(a!) x, Tensor value) -> Tensor(a!)", numbers_as_tensors=True)
def fill_(x: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        require(value.ndim == 0, "fill_ needs a single value, not a tensor of shape {}", value.sizes)
        return copy_(x, value)
    return overwrite(x, filled(x.sizes, value, x.dtype))


@composite("anyshape::zero_(Tensor(a!) x) -> Tensor(a!)")
def zero_(x: Tensor) -> Tensor:
    return fill_(x, 0)


@composite("prim::update_(Tensor(a!) x, Tensor result) -> Tensor(a!)")
def update_(x: Tensor, result: Tensor) -> Tensor:
    """The second half of an in-place operator: `result` is what the pure one gave."""
    if result.dtype.category > x.dtype.category:
        raise DTypeError(f"a result of dtype {result.dtype} cannot be written to a tensor of dtype {x.dtype}")
    require_equal(result.sizes, x.sizes, "a result of shape {} cannot be written to shape {}", result.sizes, x.sizes)
    return overwrite(x, convert(result, x.dtype))


@composite(
    "anyshape::index_put_(Tensor(a!) x, Tensor?[] indices, Tensor values) -> Tensor(a!)", numbers_as_tensors=True
)
def index_put_(x: Tensor, indices: tuple[Tensor | None, ...], values: Any) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype is not DType.bool or (isinstance(values, Tensor) and values.ndim):
        raise UnsupportedError("the operator index_put_ is supported only for writing one value under one bool mask")
    ((axis, mask),) = given
    message = "a mask of shape {} does not fit dimension {} onwards of shape {}"
    require_equal(mask.sizes, x.sizes[axis : axis + mask.ndim], message, mask.sizes, axis, x.sizes)
    return overwrite(x, masked_fill(x, mask.view([*mask.sizes, *[1] * (x.ndim - axis - mask.ndim)]), values))
