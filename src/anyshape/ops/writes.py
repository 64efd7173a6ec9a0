"""In-place operators. Each ends in `overwrite`, which the tracer functionalizes."""

from __future__ import annotations

from typing import Any

from anyshape.dispatch import Key, define_built_in
from anyshape.errors import ArgumentError, DTypeError
from anyshape.ops.creation import filled
from anyshape.ops.definition import composite
from anyshape.ops.pointwise import convert
from anyshape.ops.rules import require_equal
from anyshape.ops.scatters import index_put, without_leading_ones
from anyshape.shapes import require
from anyshape.tensor import Tensor
from anyshape.tensor.options import META

# The source has the target's own shape and dtype.
overwrite = define_built_in("prim::overwrite_(Tensor(a!) target, Tensor source) -> Tensor(a!)")


def overwrite_memory(target: Tensor, source: Tensor) -> Tensor:
    if not target.numpy().flags.writeable:
        raise ArgumentError("cannot write to a tensor that is expanded or read-only", fix="clone() it first")
    target.numpy()[...] = source.numpy()
    target._memory.writes += 1
    return target


def _overwrite_nothing(target: Tensor, source: Tensor) -> Tensor:
    if target.device != META:
        raise ArgumentError("a meta tensor has no data to write to a tensor on another device")
    return target


overwrite.provide(Key.CPU, overwrite_memory)
overwrite.provide(Key.Meta, _overwrite_nothing)


@composite("anyshape::copy_(Tensor(a!) x, Tensor src) -> Tensor(a!)")
def copy_(x: Tensor, source: Tensor) -> Tensor:
    return overwrite(x, convert(without_leading_ones(source, x.ndim), x.dtype).expand(x.sizes))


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
    """Finishes an in-place operator, by writing the `result` of its out-of-place form to `x`."""
    if result.dtype.category > x.dtype.category:
        raise DTypeError(f"a result of dtype {result.dtype} cannot be written to a tensor of dtype {x.dtype}")
    require_equal(result.sizes, x.sizes, "a result of shape {} cannot be written to shape {}", result.sizes, x.sizes)
    return overwrite(x, convert(result, x.dtype))


@composite(
    "anyshape::index_put_(Tensor(a!) x, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor(a!)",
    numbers_as_tensors=True,
)
def index_put_(x: Tensor, indices: tuple[Tensor | None, ...], values: Any, accumulate: bool) -> Tensor:
    return overwrite(x, index_put(x, indices, values, accumulate))
