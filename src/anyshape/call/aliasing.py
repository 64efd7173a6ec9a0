"""Aliasing among a call's tensors. A program reads each as a dense copy, unless a write makes that wrong."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from anyshape.introspect.observation import RunEagerly
from anyshape.runtime.adapter import MemoryExtent
from anyshape.runtime.weights import MemoryExtents
from anyshape.tensor import DType


class Layout(NamedTuple):
    """Each group of arguments, by their positions, is read as strided views of one shared storage."""

    groups: tuple[tuple[int, ...], ...] = ()
    knows_strides: bool = False  # If so, every other argument must be row-major.


def layout_of(extents: Sequence[MemoryExtent], written: Collection[int], knows_strides: bool) -> Layout:
    groups = [[position] for position in written]
    for position in written:
        if extents[position].has_repeats or extents[position].is_read_only:
            raise RunEagerly("it writes to an argument that is expanded or read-only")
    for position, extent in enumerate(extents):
        near = [g for g in groups if position in g or any(extent.meets(extents[i]) for i in g if i in written)]
        if near or (knows_strides and not extent.is_row_major):
            groups = [*(group for group in groups if group not in near), sorted({position}.union(*near))]
    kept = [group for group in groups if group[1:] or (knows_strides and not extents[group[0]].is_row_major)]
    for group in kept:
        first = extents[group[0]]
        for extent in (extents[position] for position in group):
            steps = (extent.address - first.address, *extent.strides)
            if extent.dtype is not first.dtype or any(step % first.dtype.itemsize for step in steps):
                raise RunEagerly("it writes to memory that another argument shows as other elements")
    return Layout(tuple(sorted(map(tuple, kept))), knows_strides)


def refuse_shared_weights(
    weights: MemoryExtents, written_weights: Sequence[int], extents: Sequence[MemoryExtent], written: Collection[int]
) -> None:
    changed = [weights.each[position] for position in written_weights]
    if any(weight.has_repeats or weight.is_read_only for weight in changed):
        raise RunEagerly("it writes to a buffer that is expanded or read-only")
    if any(weights.count_meeting(extents[position]) for position in written) or any(
        weights.count_meeting(weight) > 1 or any(map(weight.meets, extents)) for weight in changed
    ):
        raise RunEagerly("it writes to memory that a buffer shares with another tensor")


class SharedStorage(NamedTuple):
    """The memory that a group of arguments spans, in elements."""

    address: int
    length: int
    dtype: DType
    numbers: list[int]  # These are the offset, the sizes and the strides of each member in turn.

    @staticmethod
    def of(members: Sequence[MemoryExtent]) -> SharedStorage:
        start, stop = min(member.start for member in members), max(member.stop for member in members)
        size, numbers = members[0].dtype.itemsize, []
        for member in members:
            numbers += [(member.address - start) // size, *member.shape, *(step // size for step in member.strides)]
        return SharedStorage(start, (stop - start) // size, members[0].dtype, numbers)
