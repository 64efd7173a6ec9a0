"""Operators that make tensors, and `to`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError, DTypeError
from anyshape.kernel import Index, Scalar, constant, index_value
from anyshape.ops.definition import Pattern, Primitive, composite, primitive, with_options
from anyshape.ops.pointwise import Convert, add, convert, div, equal, less, mul, sub, where
from anyshape.ops.reshaping import unsqueeze
from anyshape.ops.rules import require_valid_sizes
from anyshape.ops.views import Clone
from anyshape.shapes import (
    Condition,
    Expr,
    Real,
    Size,
    SymFloat,
    all_of,
    any_of,
    ceil_div,
    decide,
    ge,
    gt,
    le,
    maximum,
    ne,
    negate,
    require,
    to_user,
)
from anyshape.shapes.floats import bits_of, call
from anyshape.shapes.numbers import compare_floats, condition_of, is_infinite
from anyshape.tensor import DEFAULT_FLOAT, Array, DType, Sizes, Tensor, TensorOptions, TensorType, convert_array
from anyshape.tensor.dtype import dtype_of_number
from anyshape.tensor.options import META


@primitive("prim::full(SymInt[] sizes, Scalar value, ScalarType dtype) -> Tensor")
class Full(Primitive):
    pattern = Pattern.POINTWISE

    def shape(self, sizes: Sizes, value: Any, dtype: DType) -> TensorType:
        require_valid_sizes(sizes)
        return TensorType(sizes, dtype)

    def reference(self, result: TensorType, sizes: tuple[int, ...], value: Any, dtype: DType) -> Array:
        return np.full(sizes, convert_array(value, dtype))

    def lower(self, result: TensorType, index: Index, sizes: Sizes, value: Any, dtype: DType) -> Scalar:
        return constant(value, dtype)


@primitive("prim::iota(SymInt length) -> Tensor")
class Iota(Primitive):
    pattern = Pattern.POINTWISE

    def shape(self, length: Size) -> TensorType:
        require_valid_sizes((length,))
        return TensorType((length,), DType.int64)

    def reference(self, result: TensorType, length: int) -> Array:
        return np.arange(length)

    def lower(self, result: TensorType, index: Index, length: Size) -> Scalar:
        return index_value(index[0])


def positions(sizes: Sizes, axis: int) -> Tensor:
    """Returns each element's index along `axis`, shaped to broadcast against `sizes`."""
    return Iota.operator(sizes[axis]).view([size if i == axis else 1 for i, size in enumerate(sizes)])


def _can_hold(dtype: DType, value: Expr | SymFloat) -> Condition:
    low, high = dtype.limits
    if isinstance(value, Expr):
        is_wide = dtype.is_floating_point or dtype in (DType.bool, DType.int64)
        return is_wide or all_of(ge(value, int(low if dtype.is_signed else -high)), le(value, int(high)))
    if dtype in (DType.bool, DType.float64):
        return True
    if not dtype.is_floating_point:
        return all_of(compare_floats("le", bits_of(low), value.bits), compare_floats("le", value.bits, bits_of(high)))
    is_large = compare_floats("lt", bits_of(float(dtype.finfo.max)), call("abs", value.bits))
    return any_of(negate(is_large), is_infinite(value.bits))


def filled(sizes: Sizes, value: Any, dtype: DType) -> Tensor:
    """Returns a constant tensor. As in PyTorch, a value that the dtype cannot hold is an error."""
    low, high = dtype.limits
    if isinstance(value, Expr | SymFloat):
        shown = Real(value.bits) if isinstance(value, SymFloat) else value
        message = f"the value {{}} cannot be converted to {dtype} without overflow"
        require(_can_hold(dtype, value), message, shown, error=ArgumentError)
    elif isinstance(value, int | float) and dtype is not DType.bool:
        if dtype.is_floating_point:
            fits = not math.isfinite(value) or math.isfinite(convert_array(value, dtype).item())
        else:
            fits = (low if dtype.is_signed or isinstance(value, float) else -high) <= value <= high
        if not fits:
            raise ArgumentError(f"the value {value} cannot be converted to {dtype} without overflow")
    return Full.operator(sizes, value, dtype)


@with_options("anyshape::full(SymInt[] size, Scalar fill_value, *, OPTIONS) -> Tensor")
def full(size: Sizes, fill_value: Any, options: TensorOptions) -> Tensor:
    return filled(size, fill_value, options.dtype or dtype_of_number(fill_value))


@with_options("anyshape::full_like(Tensor x, Scalar fill_value, *, OPTIONS) -> Tensor")
def full_like(x: Tensor, fill_value: Any, options: TensorOptions) -> Tensor:
    return filled(x.sizes, fill_value, options.dtype or x.dtype)


@with_options("anyshape::new_full(Tensor x, SymInt[] size, Scalar fill_value, *, OPTIONS) -> Tensor")
def new_full(x: Tensor, size: Sizes, fill_value: Any, options: TensorOptions) -> Tensor:
    return filled(size, fill_value, options.dtype or x.dtype)


def _define_constant_factories(name: str, value: int) -> None:
    with_options(f"anyshape::{name}(SymInt[] size, *, OPTIONS) -> Tensor")(
        lambda size, options: filled(size, value, options.dtype or DEFAULT_FLOAT)
    )
    with_options(f"anyshape::{name}_like(Tensor x, *, OPTIONS) -> Tensor")(
        lambda x, options: filled(x.sizes, value, options.dtype or x.dtype)
    )
    with_options(f"anyshape::new_{name}(Tensor x, SymInt[] size, *, OPTIONS) -> Tensor")(
        lambda x, size, options: filled(size, value, options.dtype or x.dtype)
    )


_define_constant_factories("zeros", 0)
_define_constant_factories("ones", 1)
_define_constant_factories("empty", 0)  # Any contents are right, and a graph value must have some.


@with_options("anyshape::arange(Scalar start, Scalar? end=None, Scalar step=1, *, OPTIONS) -> Tensor")
def arange(start: Any, end: Any, step: Any, options: TensorOptions) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    require(options.dtype is not DType.bool, "arange cannot make bool tensors", error=DTypeError)
    backwards = "arange cannot go from {} to {} in steps of {}"
    if not any(isinstance(bound, float) for bound in (start, end, step)):
        require(ne(step, 0), "the step of arange cannot be zero", error=ArgumentError)
        direction = 1 if decide(gt(step, 0)) else -1
        require(ge((end - start) * direction, 0), backwards, start, end, step)
        steps = Iota.operator(ceil_div((end - start) * direction, step * direction))
        return convert(steps if (start, step) == (0, 1) else add(mul(steps, step), start), options.dtype or DType.int64)
    start, end, step = (to_user(bound) if isinstance(bound, Expr) else bound for bound in (start, end, step))
    require(condition_of(step), "the step of arange cannot be zero", error=ArgumentError)
    count, shown = (end - start) / step, [getattr(bound, "expression", bound) for bound in (start, end, step)]
    require(all_of(condition_of(count >= 0), condition_of(count < math.inf)), backwards, *shown)
    if options.dtype is not None and not options.dtype.is_floating_point:
        # PyTorch drops the fractions before it steps, and for int64 even before it counts.
        start, end, step = map(math.trunc, (start, end, step))
        if options.dtype is DType.int64:
            return arange(start, end, step)
    places = convert(Iota.operator(math.ceil(count)), DType.float64)
    return convert(add(mul(places, step), start), options.dtype or DEFAULT_FLOAT)


@with_options("anyshape::linspace(Scalar start, Scalar end, SymInt steps, *, OPTIONS) -> Tensor")
def linspace(start: Any, end: Any, steps: Size, options: TensorOptions) -> Tensor:
    dtype = options.dtype or DEFAULT_FLOAT
    require(dtype is not DType.bool, "linspace cannot make bool tensors", error=DTypeError)
    first, last = (convert(filled((), bound, dtype), DType.float64) for bound in (start, end))
    index, gaps = convert(Iota.operator(steps), DType.float64), maximum(steps - 1, 1)
    step = div(last - first, gaps)
    # Step from the nearer end, so that both ends are exact.
    return convert(where(less(index * 2, gaps), first + step * index, last - step * sub(gaps, index)), dtype)


@with_options("anyshape::eye(SymInt n, SymInt? m=None, *, OPTIONS) -> Tensor")
def eye(n: Size, m: Size | None, options: TensorOptions) -> Tensor:
    diagonal = equal(unsqueeze(Iota.operator(n), 1), Iota.operator(n if m is None else m))
    return convert(diagonal, options.dtype or DEFAULT_FLOAT)


@with_options("anyshape::to(Tensor(a) x, *, bool copy=False, OPTIONS) -> Tensor(a)")
def to(x: Tensor, copy: bool, options: TensorOptions) -> Tensor:
    if options.device == META and x.device != META:
        return Convert.operator(x, options.dtype or x.dtype)
    if options.device != META == x.device:
        raise ArgumentError("a meta tensor has no data to move to another device")
    converted = convert(x, options.dtype or x.dtype)
    moves = str(options.device).removesuffix(":0") != x.device.removesuffix(":0")
    return Clone.operator(x) if (copy or moves) and converted is x else converted


@composite("anyshape::type_as(Tensor(a) x, Tensor other) -> Tensor(a)")
def type_as(x: Tensor, other: Tensor) -> Tensor:
    return to(x, dtype=other.dtype, device=other.device)
