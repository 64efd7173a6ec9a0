"""Where each element of a stored value lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.kernel import Buffer, Index, Scalar, flatten
from anyshape.kernel.loops import Store, loads_of
from anyshape.shapes import Size, Symbol, stride_of, symbols_of
from anyshape.tensor import Sizes


@dataclass(frozen=True)
class Placement:
    """A value in row-major order, or else with axis 1 last. An axis along which it does not vary has size one."""

    buffer: Buffer
    stored_sizes: Sizes
    is_channels_last: bool = False

    def _in_memory_order(self, by_axis: Sequence[Size]) -> Index:
        return (by_axis[0], *by_axis[2:], by_axis[1]) if self.is_channels_last else tuple(by_axis)

    def loops_over(self, index: Index) -> tuple[Symbol, ...]:
        return tuple(loop for loop in self._in_memory_order(index) if isinstance(loop, Symbol))

    def offset(self, index: Index) -> Size:
        stored_index = [0 if size == 1 else i for i, size in zip(index, self.stored_sizes, strict=True)]
        return flatten(self._in_memory_order(stored_index), self._in_memory_order(self.stored_sizes))

    def store(self, index: Index, element: Scalar) -> Store:
        return Store(self.buffer, self.offset(index), element)


def reads_channels_last(element: Scalar, index: Index) -> bool:
    """Whether the largest tensors that it reads lie along axis 1. A chain of convolutions then never transposes."""
    if len(index) < 3 or not isinstance(channel := index[1], Symbol):
        return False
    offsets = [load.offset for load in loads_of(element)]
    axes_moved = [len(symbols_of(offset).intersection(index)) for offset in offsets]
    largest = [offset for offset, count in zip(offsets, axes_moved, strict=True) if count == max(*axes_moved, 2)]
    return 2 * sum(stride_of(offset, channel) == 1 for offset in largest) >= max(len(largest), 1)
