"""Operators that read a tensor at positions held in other tensors."""

from __future__ import annotations

from typing import Any

from anyshape.errors import DataDependentError, DTypeError, OutOfRangeError
from anyshape.kernel import Index, Scalar, Source, apply, as_index, broadcast_index, cast, index_value, select
from anyshape.ops.checks import CheckIndex
from anyshape.ops.creation import positions
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.rules import axis_of, broadcast, replaced
from anyshape.shapes import le, require
from anyshape.tensor import Array, DType, Tensor, TensorType, Typed


@primitive("prim::take(Tensor x, Tensor[] indices) -> Tensor")
class Take(Primitive):
    """`x[*indices]`. The caller checks the indices; generated code clamps them all the same."""

    pattern = Pattern.GATHER

    def shape(self, x: Typed, indices: tuple[Typed, ...]) -> TensorType:
        return TensorType(broadcast(*(index.sizes for index in indices)) + x.sizes[len(indices) :], x.dtype)

    def reference(self, result: TensorType, x: Array, indices: tuple[Array, ...]) -> Array:
        return x[indices].copy()

    def lower(self, result: TensorType, index: Index, x: Source, indices: tuple[Source, ...]) -> Scalar:
        rank = len(index) - len(x.sizes) + len(indices)
        chosen = []
        for source, size in zip(indices, x.sizes, strict=False):
            position = cast(source.at(broadcast_index(index[:rank], result.sizes[:rank], source.sizes)), DType.int64)
            wrapped = select(apply("lt", position, index_value(0)), apply("add", position, index_value(size)), position)
            chosen.append(as_index(wrapped, size))
        return x.at((*chosen, *index[rank:]))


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


@composite("anyshape::gather(Tensor x, int dim, Tensor index) -> Tensor")
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    _require_indices("gather", index)
    axis = axis_of(dim, x.ndim)
    if max(x.ndim, index.ndim) <= 1:
        return index_select(x.flatten(), 0, index).view(index.sizes)
    message = "cannot gather along dimension {} of shape {} with indices of shape {}"
    require(x.ndim == index.ndim, message, axis, x.sizes, index.sizes)
    for other in range(x.ndim):
        require(other == axis or le(index.sizes[other], x.sizes[other]), message, axis, x.sizes, index.sizes)
    CheckIndex.operator(index, x.sizes[axis], False, f"dimension {axis}")
    return Take.operator(x, [index if other == axis else positions(index.sizes, other) for other in range(x.ndim)])


@composite("anyshape::index(Tensor x, Tensor?[] indices) -> Tensor")
def advanced_index(x: Tensor, indices: tuple[Tensor | None, ...]) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(len(indices) <= x.ndim, "too many indices for shape {}", x.sizes, error=OutOfRangeError)
    if not given:
        return x.clone()
    if any(index.dtype in (DType.bool, DType.uint8) for index in given.values()):
        raise DataDependentError(
            "the operator index is not supported with a mask: the size of its result depends on the data",
            fix="keep the shape, with where() or masked_fill()",
        )
    selection = broadcast(*(index.sizes for index in given.values()))
    for axis, index in given.items():
        _require_indices("a tensor", index)
        CheckIndex.operator(index.expand(selection), x.sizes[axis], True, f"dimension {axis}")
    taken = Take.operator(
        x.permute([*given, *(axis for axis in range(x.ndim) if axis not in given)]), [*given.values()]
    )
    # The new axes stand where the indexed ones did if those were adjacent, and otherwise first.
    before = min(given) if max(given) - min(given) + 1 == len(given) else 0
    rank = len(selection)
    return taken.permute([*range(rank, rank + before), *range(rank), *range(rank + before, taken.ndim)])
