"""Operators that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyshape.dispatch import Operator
from anyshape.errors import OutOfRangeError
from anyshape.kernel import Index, Scalar, Source, cast, loop_nest, reduce
from anyshape.kernel.build import neutral_number
from anyshape.ops import pointwise
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.creation import positions
from anyshape.ops.definition import Pattern, Primitive, composite, register_primitive
from anyshape.ops.pointwise import convert, where
from anyshape.ops.rules import axes_of, axis_of, require_floating
from anyshape.shapes import gt, product, require
from anyshape.tensor import Array, DType, Tensor, TensorType, Typed, convert_array

Dims = tuple[int, ...] | None
NAMED_PAIR = "(Tensor values, Tensor indices)"


class Reduction(Primitive):
    """A reduction that keeps the reduced axes at size one. Over no elements it gives the identity."""

    pattern = Pattern.REDUCE

    def __init__(self, function: str, ufunc: np.ufunc) -> None:
        self.function, self.ufunc = function, ufunc
        self.derivative_reads_values = function != "add"

    def shape(self, x: Typed, axes: tuple[int, ...]) -> TensorType:
        return TensorType(tuple(1 if axis in axes else size for axis, size in enumerate(x.sizes)), x.dtype)

    def reference(self, result: TensorType, x: Array, axes: tuple[int, ...]) -> Array:
        initial = neutral_number(self.function, result.dtype)
        exact = DType.float64 if self.function == "add" and result.dtype.is_floating_point else result.dtype.arithmetic
        return self.ufunc.reduce(convert_array(x, exact), axes, exact.numpy, keepdims=True, initial=initial)

    def lower(self, result: TensorType, index: Index, x: Source, axes: tuple[int, ...]) -> Scalar:
        loops, inner = loop_nest("k", [size if axis in axes else 1 for axis, size in enumerate(x.sizes)])
        element = x.at(tuple(inner[axis] if axis in axes else index[axis] for axis in range(len(index))))
        return cast(reduce(self.function, loops, cast(element, x.dtype.arithmetic)), x.dtype)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        if self.function == "add":
            return gradient.expand(x.sizes)
        if self.function == "mul":
            return gradient * _slopes_of_product(x, axes)
        chosen = convert(x == result, x.dtype)  # Ties share the gradient.
        return gradient * chosen / sum_over(chosen, axes)


def _slopes_of_product(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Eager divides the product by each element, unless the tensor has a zero anywhere. NaN counts as `0 * inf`."""
    is_finite = abs(x) < math.inf
    finite, flags = where(is_finite, x, convert(x > 0, x.dtype) - convert(x < 0, x.dtype)), (~is_finite).float()
    others = product_of_the_others(finite, lambda y: sum_over(y, axes), lambda y: product_over(y, axes))
    others = others * where(sum_over(flags, axes) > flags, math.inf, x.new_ones(()))
    return where(is_finite | (sum_over((x == 0).float(), axes).sum() > 0), others, math.nan)


def product_of_the_others(
    x: Tensor, total_of: Callable[[Tensor], Tensor], product_of: Callable[[Tensor], Tensor]
) -> Tensor:
    """Returns, for each element, the product of the others in its group. The two functions reduce over the groups.

    It never divides by zero, and is exact through the second derivative.
    """
    is_zero = x == 0
    nonzero, zeros, flags = where(is_zero, 1, x), where(is_zero, x, 0), is_zero.float()
    other_zeros, lone_zero = total_of(flags) - flags, total_of(zeros) - zeros
    return product_of(nonzero) / nonzero * where(other_zeros == 0, 1, where(other_zeros == 1, lone_zero, 0))


def _define(name: str, function: str, ufunc: np.ufunc) -> Operator:
    return register_primitive(f"prim::{name}(Tensor x, int[] axes) -> Tensor", Reduction(function, ufunc))


sum_over = _define("sum", "add", np.add)
product_over = _define("prod", "mul", np.multiply)
largest_over = _define("max", "maximum", np.maximum)
smallest_over = _define("min", "minimum", np.minimum)


def mean_over(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return pointwise.div(sum_over(x, axes), product(x.sizes[axis] for axis in axes))


def _reduced(x: Tensor, dim: Dims, keepdim: bool, over: Callable[[Tensor, tuple[int, ...]], Tensor]) -> Tensor:
    axes = axes_of(dim, x.ndim)
    kept = over(x, axes)
    return kept if keepdim else kept.view([size for axis, size in enumerate(kept.sizes) if axis not in axes])


def in_dtype_of_total(x: Tensor, dtype: DType | None) -> Tensor:
    return convert(x, dtype or (x.dtype if x.dtype.is_floating_point else DType.int64))


def require_elements(name: str, x: Tensor, dim: Dims) -> None:
    for axis in axes_of(dim, x.ndim):
        message = f"{name} has no answer for dimension {axis} of shape {{}}, which is empty"
        require(gt(x.sizes[axis], 0), message, x.sizes, error=OutOfRangeError)


def _total(over: Operator, x: Tensor, dim: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    return _reduced(in_dtype_of_total(x, dtype), dim, keepdim, over)


def _extreme(name: str, over: Operator, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    require_elements(name, x, dim)
    return _reduced(x, dim, keepdim, over)


def _logical(over: Operator, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    truth = convert(x, DType.bool)
    result = truth.clone() if dim == () else _reduced(truth, dim, keepdim, over)
    return convert(result, DType.uint8) if x.dtype is DType.uint8 else result


_ARGUMENTS = "Tensor x, int[1]? dim=None, bool keepdim=False"
sum_of = composite(f"anyshape::sum({_ARGUMENTS}, *, ScalarType? dtype=None) -> Tensor")(partial(_total, sum_over))
composite(f"anyshape::prod({_ARGUMENTS}, *, ScalarType? dtype=None) -> Tensor")(partial(_total, product_over))
amax = composite(f"anyshape::amax({_ARGUMENTS}) -> Tensor")(partial(_extreme, "max", largest_over))
amin = composite(f"anyshape::amin({_ARGUMENTS}) -> Tensor")(partial(_extreme, "min", smallest_over))
composite(f"anyshape::any({_ARGUMENTS}) -> Tensor")(partial(_logical, largest_over))
composite(f"anyshape::all({_ARGUMENTS}) -> Tensor")(partial(_logical, smallest_over))


@composite(f"anyshape::mean({_ARGUMENTS}, *, ScalarType? dtype=None) -> Tensor")
def mean(x: Tensor, dim: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    x = convert(x, dtype or x.dtype)
    require_floating("mean", x)
    return in_floats(x, lambda x: _reduced(x, dim, keepdim, mean_over))


@composite("anyshape::count_nonzero(Tensor x, int[1]? dim=None) -> Tensor")
def count_nonzero(x: Tensor, dim: Dims) -> Tensor:
    return sum_of(convert(x, DType.bool), dim)


def _first_position(extreme: Operator, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None or not x.ndim:
        axis_of(dim or 0, x.ndim)
        return _first_position(extreme, x.flatten(), 0, False).view([1] * (x.ndim if keepdim else 0))
    axis = axis_of(dim, x.ndim)
    # A NaN is the maximum and the minimum, but equals nothing.
    found = (x == extreme(x, axis, True)) | (x != x)
    return _reduced(where(found, positions(x.sizes, axis), x.sizes[axis]), (axis,), keepdim, smallest_over)


class Extreme(NamedTuple):
    values: Tensor
    indices: Tensor


def _define_extreme(name: str, of_all: Operator, of_two: Operator) -> None:
    """Defines `argmax` and the three overloads of `max`, or those of `min`."""
    schema = f"anyshape::arg{name}(Tensor x, int? dim=None, bool keepdim=False) -> Tensor"
    position_of = composite(schema)(partial(_first_position, of_all))

    def along(x: Tensor, dim: int, keepdim: bool) -> Extreme:
        first = position_of(x, dim, True)
        found = x.gather(dim, first), first
        return Extreme(*(part if keepdim else part.squeeze(dim) for part in found))

    composite(f"anyshape::{name}.all(Tensor x) -> Tensor")(lambda x: of_all(x))
    composite(f"anyshape::{name}.dim(Tensor x, int dim, bool keepdim=False) -> {NAMED_PAIR}")(along)
    composite(f"anyshape::{name}.other(Tensor x, Tensor other) -> Tensor")(lambda x, other: of_two(x, other))


_define_extreme("max", amax, pointwise.maximum)
_define_extreme("min", amin, pointwise.minimum)

_SPREAD_ARGUMENTS = "Tensor x, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False"


@composite(f"anyshape::var({_SPREAD_ARGUMENTS}) -> Tensor")
def var(x: Tensor, dim: Dims, correction: Any, keepdim: bool) -> Tensor:
    def variance_over(x: Tensor, axes: tuple[int, ...]) -> Tensor:
        centred = x - mean_over(x, axes)
        count = x.new_full((), product(x.sizes[axis] for axis in axes))
        freedom = pointwise.maximum(pointwise.sub(count, 1 if correction is None else correction), 0)
        return sum_over(centred * centred, axes) / where(count == 0, 0, freedom)

    require_floating("var", x)
    return in_floats(x, lambda x: _reduced(x, dim, keepdim, variance_over))


def _root(x: Tensor, degree: float) -> Tensor:
    """Returns the root of `x`. At zero, where the power has no slope, the gradient is taken to be zero."""
    return where(x == 0, 0, where(x == 0, 1, x) ** (1 / degree))


@composite(f"anyshape::std({_SPREAD_ARGUMENTS}) -> Tensor")
def std(x: Tensor, dim: Dims, correction: Any, keepdim: bool) -> Tensor:
    require_floating("std", x)
    return in_floats(x, lambda x: _root(var(x, dim, correction=correction, keepdim=keepdim), 2))


@composite("anyshape::logsumexp(Tensor x, int[1] dim, bool keepdim=False) -> Tensor")
def logsumexp(x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    def over(x: Tensor, axes: tuple[int, ...]) -> Tensor:
        peak = largest_over(x.detach(), axes)
        shift = where(abs(peak) == math.inf, 0, peak)
        return sum_over((x - shift).exp(), axes).log() + shift

    return in_floats(x, lambda x: _reduced(x, dim, keepdim, over))


@composite("anyshape::norm(Tensor x, float p=2.0, int[1]? dim=None, bool keepdim=False) -> Tensor")
def norm(x: Tensor, p: float, dim: Dims, keepdim: bool) -> Tensor:
    def over(x: Tensor, axes: tuple[int, ...]) -> Tensor:
        if abs(p) == math.inf:
            return (amax if p > 0 else amin)(abs(x), axes, True)
        if p in (0, 1):
            return sum_over(abs(x) if p else convert(x != 0, x.dtype), axes)
        if p > 1:
            return _root(sum_over(x * x if p == 2 else abs(x) ** p, axes), p)
        powers = sum_over(where(x == 0, 0 if p > 0 else math.inf, where(x == 0, 1, abs(x)) ** p), axes)
        return _root(powers, p) if p > 0 else powers ** (1 / p)

    require_floating("norm", x)
    if p < 0:
        require_elements("a negative norm", x, dim)
    return in_floats(x, lambda x: _reduced(x, dim, keepdim, over))
