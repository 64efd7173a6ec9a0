"""Operators that read a tensor at positions held in other tensors."""

from __future__ import annotations

from typing import NamedTuple

from anyshape.errors import ArgumentError, DTypeError, OutOfRangeError
from anyshape.kernel import Index, Scalar, Source, apply, as_index, broadcast_index, cast, index_value, select
from anyshape.ops.checks import CheckIndex
from anyshape.ops.creation import positions
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.joining import stack
from anyshape.ops.pointwise import convert, mul, truncated_quotient
from anyshape.ops.reading import read_size
from anyshape.ops.rules import axis_of, broadcast, is_minus_one
from anyshape.ops.sequential import TruePositions
from anyshape.shapes import Size, all_of, eq, gt, le, maximum, require
from anyshape.tensor import Array, DType, Sizes, Tensor, TensorType, Typed
from anyshape.tensor.lookup import named_operator

_MASKS = (DType.bool, DType.uint8)


@primitive("prim::take(Tensor x, Tensor[] indices) -> Tensor")
class Take(Primitive):
    """Computes `x[*indices]`. The caller checks the indices, and generated code clamps them as well."""

    pattern = Pattern.GATHER

    def shape(self, x: Typed, indices: tuple[Typed, ...]) -> TensorType:
        return TensorType(broadcast(*(index.sizes for index in indices)) + x.sizes[len(indices) :], x.dtype)

    def reference(self, result: TensorType, x: Array, indices: tuple[Array, ...]) -> Array:
        return x[indices].copy()

    def lower(self, result: TensorType, index: Index, x: Source, indices: tuple[Source, ...]) -> Scalar:
        return x.at(indexed_position(index, result.sizes, x.sizes, indices))

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, x: Tensor, indices: tuple[Tensor, ...]
    ) -> Tensor:
        return named_operator("prim::scatter")(gradient.new_zeros(x.sizes), indices, gradient, "add")


def indexed_position(index: Index, sizes: Sizes, table: Sizes, indices: tuple[Source, ...]) -> Index:
    """Returns the index in the table of the element at `index` of `table[*indices]`, whose shape is `sizes`."""
    rank = len(index) - len(table) + len(indices)
    chosen = []
    for source, size in zip(indices, table, strict=False):
        position = cast(source.at(broadcast_index(index[:rank], sizes[:rank], source.sizes)), DType.int64)
        wrapped = select(apply("lt", position, index_value(0)), apply("add", position, index_value(size)), position)
        chosen.append(as_index(wrapped, size))
    return (*chosen, *index[rank:])


def require_indices(name: str, index: Tensor) -> None:
    if index.dtype not in (DType.int64, DType.int32):
        raise DTypeError(
            f"the indices of {name} must be int64 or int32, not {index.dtype}", fix="convert them with `.long()`"
        )


@composite("anyshape::embedding(Tensor weight, Tensor indices) -> Tensor")
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    require_indices("an embedding", indices)
    require(weight.ndim == 2, "an embedding table must have two axes, not shape {}", weight.sizes)
    CheckIndex.operator(indices, weight.sizes[0], False, "an embedding table")
    return Take.operator(weight, [indices])


@composite("anyshape::index_select(Tensor x, int dim, Tensor index) -> Tensor")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    require_indices("index_select", index)
    require(index.ndim <= 1, "index_select needs a vector of indices, not shape {}", index.sizes, error=OutOfRangeError)
    axis = axis_of(dim, x.ndim)
    if not x.ndim:
        return index_select(x.view(1), 0, index).view(())
    CheckIndex.operator(index, x.sizes[axis], False, f"dimension {axis}")
    return advanced_index(x, [*[None] * axis, index.flatten()])


def along_axis(name: str, x: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """Checks `index`, which selects along `dim`, and returns an index tensor for every axis."""
    require_indices(name, index)
    axis = axis_of(dim, x.ndim)
    message = f"cannot {name} along dimension {{}} of shape {{}} with indices of shape {{}}"
    require(x.ndim == index.ndim, message, axis, x.sizes, index.sizes)
    for other in range(x.ndim):
        require(other == axis or le(index.sizes[other], x.sizes[other]), message, axis, x.sizes, index.sizes)
    CheckIndex.operator(index, x.sizes[axis], False, f"dimension {axis}")
    return [index if other == axis else positions(index.sizes, other) for other in range(x.ndim)]


def at_least_a_vector(x: Tensor) -> Tensor:
    return x if x.ndim else x.view(1)


@composite("anyshape::gather(Tensor x, int dim, Tensor index) -> Tensor")
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = at_least_a_vector(x)
    return Take.operator(x, along_axis("gather", x, dim, at_least_a_vector(index))).view(index.sizes)


class Selection(NamedTuple):
    """A plan for advanced indexing: `x[indices]` is `x.permute(leading)[*tensors].permute(order)`."""

    leading: list[int]
    tensors: list[Tensor]
    order: list[int]
    sizes: Sizes


def selection_of(x: Tensor, indices: tuple[Tensor | None, ...]) -> Selection:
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
        require_indices("a tensor", index)
        CheckIndex.operator(index.expand(chosen), x.sizes[axis], True, f"dimension {axis}")
    others = [axis for axis in range(x.ndim) if axis not in given]
    # The new axes stand where the indexed ones did if those were adjacent, and otherwise first.
    before = min(given) if max(given) - min(given) + 1 == len(given) else 0
    rank = len(chosen)
    order = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(others))]
    sizes = (*chosen, *(x.sizes[axis] for axis in others))
    return Selection([*given, *others], [*given.values()], order, tuple(sizes[axis] for axis in order))


def _true_positions(x: Tensor, axis: int, mask: Tensor) -> list[Tensor]:
    require_mask_fits(mask, x, axis)
    return true_coordinates(mask)


def require_mask_fits(mask: Tensor, x: Tensor, axis: int) -> None:
    message = "a mask of shape {} does not fit dimension {} onwards of shape {}"
    covered = x.sizes[axis : axis + mask.ndim]
    fits = len(covered) == mask.ndim and all_of(*map(eq, mask.sizes, covered))
    require(fits, message, mask.sizes, axis, x.sizes, error=OutOfRangeError)


def true_positions(mask: Tensor) -> Tensor:
    """Returns the positions of the nonzero elements in the flattened tensor."""
    flat = convert(mask.detach(), DType.bool).flatten()
    return TruePositions.operator(flat, read_size(flat.sum(), "count", most=flat.sizes[0]))


def true_coordinates(mask: Tensor) -> list[Tensor]:
    return coordinates_of(true_positions(mask), mask.sizes)


def coordinates_of(places: Tensor, sizes: Sizes) -> list[Tensor]:
    """Unravels flat positions into one vector for each axis. A 0-d tensor gets one vector too."""
    coordinates = [places]
    for size in reversed(sizes[1:]):
        outer = truncated_quotient(coordinates[0], maximum(size, 1))
        coordinates[:1] = outer, coordinates[0] - mul(outer, size)
    return coordinates


@composite("anyshape::nonzero(Tensor x) -> Tensor")
def nonzero(x: Tensor) -> Tensor:
    return stack(true_coordinates(x), 1).narrow(1, 0, x.ndim)


@composite("anyshape::index(Tensor x, Tensor?[] indices) -> Tensor")
def advanced_index(x: Tensor, indices: tuple[Tensor | None, ...]) -> Tensor:
    selection = selection_of(x, indices)
    return Take.operator(x.permute(selection.leading), selection.tensors).permute(selection.order)


@composite("anyshape::take_along_dim(Tensor x, Tensor indices, int? dim=None) -> Tensor")
def take_along_dim(x: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    require(indices.dtype is DType.int64, "take_along_dim needs int64 indices, not {}", indices.dtype, error=DTypeError)
    if dim is None:
        return gather(x.flatten(), 0, indices.flatten())
    require(x.ndim == indices.ndim > 0, "take_along_dim cannot index shape {} with shape {}", x.sizes, indices.sizes)
    axis = axis_of(dim, x.ndim)
    return advanced_index(x, [indices if other == axis else positions(x.sizes, other) for other in range(x.ndim)])


@composite("anyshape::one_hot(Tensor x, SymInt num_classes=-1) -> Tensor")
def one_hot(x: Tensor, classes: Size) -> Tensor:
    require(x.dtype is DType.int64, "one_hot needs int64 classes, not {}", x.dtype, error=DTypeError)
    if is_minus_one(classes):
        classes = read_size(x.amax(), "largest_class") + 1
    require(gt(classes, 0), "one_hot needs at least one class, not {}", classes)
    CheckIndex.operator(x, classes, False, "a one-hot axis")
    return convert(x.unsqueeze(-1) == positions((classes,), 0), DType.int64)
