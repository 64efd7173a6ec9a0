"""Moving between an index on each axis and a position in flat memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from anyshape.kernel.scalar import Scalar
from anyshape.shapes import Size, Symbol, floor_div, loop_index, minimum, product
from anyshape.tensor import DType, Sizes

Index: TypeAlias = tuple[Size, ...]


class Source(NamedTuple):
    """A tensor as a lowering sees it: a way to get any element."""

    sizes: Sizes
    dtype: DType
    at: Callable[[Index], Scalar]


def flatten(index: Sequence[Size], sizes: Sequence[Size]) -> Size:
    position: Size = 0
    for coordinate, size in zip(index, sizes, strict=True):
        position = position * size + coordinate
    return position


def unflatten(position: Size, sizes: Sequence[Size]) -> Index:
    """Returns the index on each axis of a row-major position, which must lie inside the tensor."""
    index: list[Size] = []
    outer: Size = 0
    for axis, size in enumerate(sizes):
        if size == 1 or 0 in sizes:
            index.append(0)
        else:
            through_here = floor_div(position, product(sizes[axis + 1 :]))
            index.append(through_here - outer * size)
            outer = through_here
    return tuple(index)


def broadcast_index(index: Index, result: Sizes, operand: Sizes) -> Index:
    """Returns where the element at `index` of a result lies in an operand that was broadcast to it."""
    skipped = len(result) - len(operand)
    return tuple(
        # Sizes can be equal, or one, by a fact that their expressions do not show. Clamping is right for both.
        0 if size == 1 else coordinate if size == wanted else minimum(coordinate, size - 1)
        for coordinate, wanted, size in zip(index[skipped:], result[skipped:], operand, strict=True)
    )


def loop_nest(prefix: str, sizes: Sequence[Size]) -> tuple[tuple[Symbol, ...], Index]:
    """Returns loops that visit every element, and the index that they visit. An axis of size one needs no loop."""
    index = tuple(0 if size == 1 else loop_index(f"{prefix}{axis}", size) for axis, size in enumerate(sizes))
    return tuple(loop for loop in index if isinstance(loop, Symbol)), index
