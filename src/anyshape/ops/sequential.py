"""Primitives that walk along an axis in order: running totals, sorting, and listing the elements that are true."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from anyshape.kernel import Index, Scalar, Source, apply, as_index, cast, constant, index_value, select, unflatten
from anyshape.kernel.build import accumulated, bitcast
from anyshape.ops.definition import Pattern, Primitive, primitive
from anyshape.ops.pointwise import where
from anyshape.ops.rules import replaced
from anyshape.shapes import Size, loop_index, product
from anyshape.tensor import Array, DType, Sizes, Tensor, TensorType, Typed, convert_array
from anyshape.tensor.lookup import named_operator

if TYPE_CHECKING:  # Only a compilation needs them, and they are slow to define.
    from anyshape.kernel.loops import Kernel, Store

Destination: TypeAlias = "Callable[[Index, Scalar], Store]"


class Sequential(Primitive):
    pattern = Pattern.SEQUENTIAL

    def kernel(self, *args: Any, **kwargs: Any) -> Kernel:
        """Takes `(destination, ...)` with `Source` tensors. `destination` stores an element of the result."""
        raise NotImplementedError


class _Lines:
    """The loops over the lines along one axis: `row` counts the axes before it, and `column` those after."""

    def __init__(self, sizes: Sizes, axis: int) -> None:
        before, after = sizes[:axis], sizes[axis + 1 :]
        self.row, self.column = loop_index("row", product(before)), loop_index("column", product(after))
        self._before, self._after = unflatten(self.row, before), unflatten(self.column, after)
        self.step = loop_index("step", sizes[axis])

    def at(self, position: Size) -> Index:
        return (*self._before, position, *self._after)


UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def _accumulator_dtype(dtype: DType) -> DType:
    return DType.float64 if dtype.is_floating_point else dtype


@primitive("prim::running(Tensor x, int axis, str function) -> Tensor")
class Cumulative(Sequential):
    """An inclusive scan by `add`, `mul`, `maximum` or `minimum`. Saved files call it `prim::running`."""

    def shape(self, x: Typed, axis: int, function: str) -> TensorType:
        return TensorType(x.sizes, x.dtype)

    def reference(self, result: TensorType, x: Array, axis: int, function: str) -> Array:
        wide = _accumulator_dtype(result.dtype)
        return UFUNCS[function].accumulate(convert_array(x, wide), axis, wide.numpy)

    def kernel(self, destination: Destination, x: Source, axis: int, function: str) -> Kernel:
        from anyshape.kernel.loops import PrefixKernel

        lines, wide = _Lines(x.sizes, axis), _accumulator_dtype(x.dtype)
        index, total = lines.at(lines.step), cast(accumulated(wide, lines.row, lines.column, lines.step), x.dtype)
        element = cast(x.at(index), wide)
        return PrefixKernel(lines.row, lines.column, lines.step, function, element, destination(index, total))

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axis: int, function: str) -> Any:
        def from_the_end(terms: Tensor) -> Tensor:
            return Cumulative.operator(terms.flip([axis]), axis, "add").flip([axis])

        def zero_beyond(count: int, products: Tensor) -> Tensor:
            """As in eager, a product with more zeros than this is zero, though it has an infinite factor."""
            return where((zeros > count) & (products != products), 0, products)

        if function == "add":
            return from_the_end(gradient)
        if function == "mul":
            # A zero is counted as one in its own gradient. That of the second matters only to a second derivative.
            zeros = Cumulative.operator((x == 0).int(), axis, "add")
            products = zero_beyond(0, result)
            found = where(x == 0, 0, zero_beyond(0, from_the_end(gradient * products) / where(x == 0, 1, x)))
            for number in 1, 2:
                is_chosen = (x == 0) & (zeros == number)
                later = Cumulative.operator(where(is_chosen | (zeros < number), 1, x), axis, "mul")
                later = where((x == 0) & (zeros == 2), later, zero_beyond(number, later))
                before = where(zeros < number, x, 1).double().prod(axis, True)
                beyond = before * where(zeros < number, 0, gradient * later).sum(axis, True)
                found = where(is_chosen, zero_beyond(1, beyond.to(x.dtype)), found)
            return found
        return gradient.new_zeros(x.sizes).scatter_add(axis, positions_of_extremes(x, result, axis), gradient)


def positions_of_extremes(x: Tensor, extremes: Tensor, axis: int) -> Tensor:
    """Returns the position at which each cumulative maximum or minimum was last met."""
    steps = named_operator("prim::iota")(x.sizes[axis]).view(replaced([1] * x.ndim, axis, x.sizes[axis]))
    return Cumulative.operator(where((x == extremes) | (x != x), steps, 0), axis, "maximum")


@primitive("prim::order(Tensor x, int axis, bool descending, SymInt count) -> Tensor")
class Argsort(Sequential):
    """The positions of the first `count` elements in sorted order. Saved files call it `prim::order`.

    The axis must have that many. The sort is stable, and NaN is greatest.
    """

    def shape(self, x: Typed, axis: int, descending: bool, count: Size) -> TensorType:
        return TensorType(replaced(x.sizes, axis, count), DType.int64)

    def reference(self, result: TensorType, x: Array, axis: int, descending: bool, count: int) -> Array:
        keys = x if x.dtype.kind in "iub" else convert_array(x, DType.float64)
        if descending:  # Sorting the reversed axis keeps equal elements in their order.
            order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(keys, axis), axis, kind="stable"), axis)
        else:
            order = np.argsort(keys, axis, kind="stable")
        return order.take(np.arange(count), axis)

    def kernel(self, destination: Destination, x: Source, axis: int, descending: bool, count: Size) -> Kernel:
        from anyshape.kernel.loops import SortKernel

        lines, rank = _Lines(x.sizes, axis), loop_index("rank", count)
        key = _sort_key(x.at(lines.at(lines.step)))
        found = accumulated(DType.int64, lines.row, lines.column, rank)
        store = destination(lines.at(rank), found)
        return SortKernel(lines.row, lines.column, lines.step, rank, apply("not", key) if descending else key, store)


def _sort_key(element: Scalar) -> Scalar:
    """Returns an int64 key that sorts as the element does."""
    if not element.dtype.is_floating_point:
        return cast(element, DType.int64)
    number = cast(element, element.dtype.arithmetic)
    bits = DType.int64 if number.dtype is DType.float64 else DType.int32
    magnitude = bitcast(apply("abs", number), bits)
    signed = select(apply("lt", number, constant(0, number.dtype)), apply("neg", magnitude), magnitude)
    is_number = apply("le", number, constant(math.inf, number.dtype))
    return cast(select(is_number, signed, constant(bits.limits[1], bits)), DType.int64)


@primitive("prim::true_positions(Tensor mask, SymInt count) -> Tensor")
class TruePositions(Sequential):
    """The positions of the true elements of a bool vector, which has exactly `count` of them."""

    def shape(self, mask: Typed, count: Size) -> TensorType:
        return TensorType((count,), DType.int64)

    def reference(self, result: TensorType, mask: Array, count: int) -> Array:
        return np.flatnonzero(mask)

    def kernel(self, destination: Destination, mask: Source, count: Size) -> Kernel:
        from anyshape.kernel.loops import PrefixKernel

        lines = _Lines(mask.sizes, 0)
        is_true, seen = mask.at((lines.step,)), accumulated(DType.int64, lines.step)
        store = destination((as_index(apply("sub", seen, index_value(1)), count),), index_value(lines.step))
        # Another thread may have changed an argument since it was counted.
        is_in_bounds = apply("and", is_true, apply("le", seen, index_value(count)))
        return PrefixKernel(lines.row, lines.column, lines.step, "add", cast(is_true, DType.int64), store, is_in_bounds)
