"""Operators that read a tensor at positions held in other tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anyshape.errors import ArgumentError, DataDependentError, DTypeError, OutOfRangeError
from anyshape.kernel import Index, Scalar, Source, apply, as_index, broadcast_index, cast, index_value, select
from anyshape.ops.checks import CheckIndex
from anyshape.ops.creation import filled, positions
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.pointwise import mul
from anyshape.ops.rules import axis_of, broadcast, replaced, require_equal, require_same_dtype
from anyshape.shapes import assume, eq, le, require
from anyshape.tensor import Array, DType, Sizes, Tensor, TensorType, Typed, convert_array
from anyshape.tensor.modes import is_tracing
from anyshape.tensor.options import META

_MASKS = (DType.bool, DType.uint8)


@primitive("prim::take(Tensor x, Tensor[] indices) -> Tensor")
class Take(Primitive):
    """`x[*indices]`. The caller checks the indices; generated code clamps them all the same."""

    pattern = Pattern.GATHER

    def shape(self, x: Typed, indices: tuple[Typed, ...]) -> TensorType:
        return TensorType(broadcast(*(index.sizes for index in indices)) + x.sizes[len(indices) :], x.dtype)

    def reference(self, result: TensorType, x: Array, indices: tuple[Array, ...]) -> Array:
        return x[indices].copy()

    def lower(self, result: TensorType, index: Index, x: Source, indices: tuple[Source, ...]) -> Scalar:
        return x.at(_indexed_position(index, result.sizes, x.sizes, indices))

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, x: Tensor, indices: tuple[Tensor, ...]
    ) -> Tensor:
        return Scatter.operator(gradient.new_zeros(x.sizes), indices, gradient, True)


def _indexed_position(index: Index, sizes: Sizes, table: Sizes, indices: tuple[Source, ...]) -> Index:
    """Where the element at `index` of `table[*indices]`, whose shape is `sizes`, lies in the table."""
    rank = len(index) - len(table) + len(indices)
    chosen = []
    for source, size in zip(indices, table, strict=False):
        position = cast(source.at(broadcast_index(index[:rank], sizes[:rank], source.sizes)), DType.int64)
        wrapped = select(apply("lt", position, index_value(0)), apply("add", position, index_value(size)), position)
        chosen.append(as_index(wrapped, size))
    return (*chosen, *index[rank:])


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
        return _indexed_position(index, values.sizes, base.sizes, indices)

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


@primitive("prim::pick(Tensor(a) x, Tensor[] indices) -> Tensor(a)")
class Pick(Take):
    """`take` at a single position, where PyTorch gives a view."""

    aliases = "maybe"

    def reference(self, result: TensorType, x: Array, indices: tuple[Array, ...]) -> Array:
        key: Any = (*map(int, indices), ...)
        return x[key]


@composite("prim::select_at(Tensor(a) x, int axis, Tensor position) -> Tensor(a)")
def select_at(x: Tensor, axis: int, position: Tensor) -> Tensor:
    CheckIndex.operator(position, x.sizes[axis], True, f"dimension {axis}")
    return Pick.operator(x.permute([axis, *replaced(range(x.ndim), axis)]), [position])


def _require_indices(name: str, index: Tensor) -> None:
    if index.dtype not in (DType.int64, DType.int32):
        raise DTypeError(f"the indices of {name} must be int64 or int32, not {index.dtype}")


@composite("anyshape::embedding(Tensor weight, Tensor indices) -> Tensor")
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    _require_indices("an embedding", indices)
    require(weight.ndim == 2, "an embedding table must have two axes, not shape {}", weight.sizes)
    CheckIndex.operator(indices, weight.sizes[0], False, "an embedding table")
    return Take.operator(weight, [indices])


@composite("anyshape::index_select(Tensor x, int dim, Tensor index) -> Tensor")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    _require_indices("index_select", index)
    require(index.ndim <= 1, "index_select needs a vector of indices, not shape {}", index.sizes, error=OutOfRangeError)
    axis = axis_of(dim, x.ndim)
    if not x.ndim:
        return index_select(x.view(1), 0, index).view(())
    CheckIndex.operator(index, x.sizes[axis], False, f"dimension {axis}")
    return advanced_index(x, [*[None] * axis, index.flatten()])


def _along_axis(name: str, x: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """Checked indices for every axis, where `index` gives those along one."""
    _require_indices(name, index)
    axis = axis_of(dim, x.ndim)
    message = f"cannot {name} along dimension {{}} of shape {{}} with indices of shape {{}}"
    require(x.ndim == index.ndim, message, axis, x.sizes, index.sizes)
    for other in range(x.ndim):
        require(other == axis or le(index.sizes[other], x.sizes[other]), message, axis, x.sizes, index.sizes)
    CheckIndex.operator(index, x.sizes[axis], False, f"dimension {axis}")
    return [index if other == axis else positions(index.sizes, other) for other in range(x.ndim)]


def _at_least_a_vector(x: Tensor) -> Tensor:
    return x if x.ndim else x.view(1)


@composite("anyshape::gather(Tensor x, int dim, Tensor index) -> Tensor")
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = _at_least_a_vector(x)
    return Take.operator(x, _along_axis("gather", x, dim, _at_least_a_vector(index))).view(index.sizes)


def _scatter_along(x: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool) -> Tensor:
    base, index = _at_least_a_vector(x), _at_least_a_vector(index)
    indices = _along_axis("scatter", base, dim, index)
    values = _at_least_a_vector(source) if isinstance(source, Tensor) else filled(index.sizes, source, x.dtype)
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


class _Selection(NamedTuple):
    """`x[indices]` is `x.permute(leading)[*tensors].permute(order)`."""

    leading: list[int]
    tensors: list[Tensor]
    order: list[int]
    sizes: Sizes


def _selection(x: Tensor, indices: tuple[Tensor | None, ...]) -> _Selection:
    given: dict[int, Tensor] = {}
    axis = 0
    for index in indices:
        expanded = [index] if index is None or index.dtype not in _MASKS else _true_positions(x, axis, index)
        given |= {axis + offset: one for offset, one in enumerate(expanded) if one is not None}
        axis += len(expanded)
    require(axis <= x.ndim, "too many indices for shape {}", x.sizes, error=OutOfRangeError)
    require(len(given) > 0, "at least one index must be a tensor", error=ArgumentError)
    chosen = broadcast(*(index.sizes for index in given.values()))
    for axis, index in given.items():
        _require_indices("a tensor", index)
        CheckIndex.operator(index.expand(chosen), x.sizes[axis], True, f"dimension {axis}")
    others = [axis for axis in range(x.ndim) if axis not in given]
    # The new axes stand where the indexed ones did if those were adjacent, and otherwise first.
    before = min(given) if max(given) - min(given) + 1 == len(given) else 0
    rank = len(chosen)
    order = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(others))]
    sizes = (*chosen, *(x.sizes[axis] for axis in others))
    return _Selection([*given, *others], [*given.values()], order, tuple(sizes[axis] for axis in order))


def _true_positions(x: Tensor, axis: int, mask: Tensor) -> list[Tensor]:
    require_mask_fits(mask, x, axis)
    return list(nonzero(mask).unbind(1))


def require_mask_fits(mask: Tensor, x: Tensor, axis: int) -> None:
    message = "a mask of shape {} does not fit dimension {} onwards of shape {}"
    require_equal(mask.sizes, x.sizes[axis : axis + mask.ndim], message, mask.sizes, axis, x.sizes)


@composite("anyshape::nonzero(Tensor x) -> Tensor")
def nonzero(x: Tensor) -> Tensor:
    if is_tracing() or x.device == META:
        raise DataDependentError(
            "the operator nonzero, and so indexing with a mask, gives a size that depends on the data",
            fix="keep the shape, with where() or masked_fill()",
        )
    return Tensor(np.argwhere(convert_array(x.numpy(), DType.bool)))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@composite("anyshape::index(Tensor x, Tensor?[] indices) -> Tensor")
def advanced_index(x: Tensor, indices: tuple[Tensor | None, ...]) -> Tensor:
    selection = _selection(x, indices)
    return Take.operator(x.permute(selection.leading), selection.tensors).permute(selection.order)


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
    selection = _selection(x, indices)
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
    _require_indices("index_add", index)
    axis, index = axis_of(dim, x.ndim), _at_least_a_vector(index)
    message = "cannot add shape {} at indices of shape {} along dimension {} of shape {}"
    require_equal(
        source.sizes, replaced(x.sizes, axis, *index.sizes), message, source.sizes, index.sizes, axis, x.sizes
    )
    CheckIndex.operator(index, x.sizes[axis], False, f"dimension {axis}")
    return index_put(x, [*[None] * axis, index], source if alpha == 1 else mul(source, alpha), True)
