"""Operators that copy a tensor and store values at positions held in other tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.kernel import Index, Scalar, Source
from anyshape.ops.checks import CheckIndex
from anyshape.ops.creation import filled
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.indexing import (
    Take,
    along_axis,
    at_least_a_vector,
    indexed_position,
    require_indices,
    require_mask_fits,
    selection_of,
)
from anyshape.ops.pointwise import mul
from anyshape.ops.rules import axis_of, is_constant, replaced, require_equal, require_same_dtype
from anyshape.shapes import assume, eq, le, require
from anyshape.tensor import Array, DType, Tensor, TensorType, Typed


@primitive("prim::scatter(Tensor base, Tensor[] indices, Tensor values, bool accumulate) -> Tensor")
class Scatter(Primitive):
    """A copy of `base` after `base[*indices] = values`, or `+=`. Of several writes to one place, the last stays.

    The values have the shape of `base[*indices]` and the dtype of `base`. The caller checks the indices.
    """

    pattern = Pattern.SCATTER

    def shape(self, base: Typed, indices: tuple[Typed, ...], values: Typed, accumulate: bool) -> TensorType:
        return TensorType(base.sizes, base.dtype)

    def reference(
        self, result: TensorType, base: Array, indices: tuple[Array, ...], values: Array, accumulate: bool
    ) -> Array:
        updated = base.copy()
        if accumulate:
            np.add.at(updated, indices, values)
        else:
            updated[indices] = values
        return updated

    def lower(self, result: TensorType, index: Index, base: Source, *_: Any) -> Scalar:
        """The result before any value is stored."""
        return base.at(index)

    def destination(self, index: Index, base: Source, indices: tuple[Source, ...], values: Source) -> Index:
        return indexed_position(index, values.sizes, base.sizes, indices)

    def derivative(
        self,
        position: int,
        gradient: Tensor,
        result: Tensor,
        base: Tensor,
        indices: tuple[Tensor, ...],
        values: Tensor,
        accumulate: bool,
    ) -> Tensor:
        if position:
            return Take.operator(gradient, indices)
        return gradient if accumulate else Scatter.operator(gradient, indices, gradient.new_zeros(values.sizes), False)


def _scatter_along(x: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool) -> Tensor:
    base, index = at_least_a_vector(x), at_least_a_vector(index)
    indices = along_axis("scatter", base, dim, index)
    values = at_least_a_vector(source) if isinstance(source, Tensor) else filled(index.sizes, source, x.dtype)
    require_same_dtype("scatter", x, values)
    message = "cannot scatter from shape {} with indices of shape {}"
    require(values.ndim == index.ndim, message, values.sizes, index.sizes)
    for axis, size in enumerate(index.sizes):
        require(le(size, values.sizes[axis]), message, values.sizes, index.sizes)
        values = values.narrow(axis, 0, size)
    return Scatter.operator(base, indices, values, accumulate).view(x.sizes)


@composite("anyshape::scatter(Tensor x, int dim, Tensor index, Tensor src) -> Tensor", numbers_as_tensors=True)
def scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return _scatter_along(x, dim, index, source, accumulate=False)


@composite("anyshape::scatter_add(Tensor x, int dim, Tensor index, Tensor src) -> Tensor")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter_along(x, dim, index, source, accumulate=True)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@composite(
    "anyshape::index_put(Tensor x, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
    numbers_as_tensors=True,
)
def index_put(x: Tensor, indices: tuple[Tensor | None, ...], values: Any, accumulate: bool) -> Tensor:
    values = values if isinstance(values, Tensor) else filled((), values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype is DType.bool and not values.ndim and not accumulate:
        ((axis, mask),) = given  # One value under one mask needs no count of its places.
        require_mask_fits(mask, x, axis)
        return x.masked_fill(mask.view([*mask.sizes, *[1] * (x.ndim - axis - mask.ndim)]), values)
    values = values if values.ndim else values.to(x.dtype)
    require_same_dtype("index_put", x, values)
    selection = selection_of(x, indices)
    values = without_leading_ones(values, len(selection.sizes)).expand(selection.sizes)
    updated = Scatter.operator(
        x.permute(selection.leading), selection.tensors, values.permute(_inverse(selection.order)), accumulate
    )
    return updated.permute(_inverse(selection.leading))


def without_leading_ones(x: Tensor, rank: int) -> Tensor:
    """An assignment drops them, where the value has more axes than its target."""
    while x.ndim > rank and assume(eq(x.sizes[0], 1)):
        x = x.squeeze(0)
    return x


@composite("anyshape::index_add(Tensor x, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    require_indices("index_add", index)
    axis, index = axis_of(dim, x.ndim), at_least_a_vector(index)
    message = "cannot add shape {} at indices of shape {} along dimension {} of shape {}"
    require_equal(
        source.sizes, replaced(x.sizes, axis, *index.sizes), message, source.sizes, index.sizes, axis, x.sizes
    )
    CheckIndex.operator(index, x.sizes[axis], False, f"dimension {axis}")
    require_same_dtype("index_add", x, source)
    scaled = source if is_constant(alpha, 1) else mul(source, filled((), alpha, x.dtype))
    return index_put(x, [*[None] * axis, index], scaled, True)
