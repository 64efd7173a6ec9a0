"""Where a call's tensors lie in memory. A program reads each as a dense copy, unless a write makes that wrong."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from anyshape.runtime.adapter import MemoryExtent
from anyshape.tensor import DType


class RunEagerly(Exception):
    """Only uncompiled code gives this call's answer."""


class Layout(NamedTuple):
    """Each group of arguments, by their positions, is read as strided views of one stretch of memory."""

    groups: tuple[tuple[int, ...], ...] = ()
    knows_strides: bool = False  # Whether every other argument must be row-major.


def layout_of(memory_extents: Sequence[MemoryExtent], written: Collection[int], knows_strides: bool) -> Layout:
    groups = [[position] for position in written]
    for position in written:
        if memory_extents[position].has_repeats or memory_extents[position].is_read_only:
            raise RunEagerly("it writes to an argument that is expanded or read-only")
    for position, memory_extent in enumerate(memory_extents):
        near = [
            g for g in groups if position in g or any(memory_extent.meets(memory_extents[i]) for i in g if i in written)
        ]
        if near or (knows_strides and not memory_extent.is_row_major):
            groups = [*(group for group in groups if group not in near), sorted({position}.union(*near))]
    kept = [group for group in groups if group[1:] or (knows_strides and not memory_extents[group[0]].is_row_major)]
    for group in kept:
        first = memory_extents[group[0]]
        for memory_extent in (memory_extents[position] for position in group):
            steps = (memory_extent.address - first.address, *memory_extent.strides)
            if memory_extent.dtype is not first.dtype or any(step % first.dtype.itemsize for step in steps):
                raise RunEagerly("it writes to memory that another argument shows as other elements")
    return Layout(tuple(sorted(map(tuple, kept))), knows_strides)


class Stretch(NamedTuple):
    """The memory that a group of arguments spans, in elements."""

    address: int
    length: int
    dtype: DType
    numbers: list[int]  # Of each member in turn: its offset, its sizes and its strides.

    @staticmethod
    def of(members: Sequence[MemoryExtent]) -> Stretch:
        start, stop = min(member.start for member in members), max(member.stop for member in members)
        size, numbers = members[0].dtype.itemsize, []
        for member in members:
            numbers += [(member.address - start) // size, *member.shape, *(step // size for step in member.strides)]
        return Stretch(start, (stop - start) // size, members[0].dtype, numbers)
