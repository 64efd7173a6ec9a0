"""Where a call's tensors lie in memory. A program reads each as a dense copy, unless a write makes that wrong."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from anyshape.runtime.exchange import Footprint
from anyshape.tensor import DType


class CannotShare(Exception):
    """Only uncompiled code gives this call's answer."""


class Layout(NamedTuple):
    """Each group of arguments, by their positions, is read as strided views of one stretch of memory."""

    groups: tuple[tuple[int, ...], ...] = ()
    knows_strides: bool = False  # Whether every other argument must be row-major.


def layout_of(footprints: Sequence[Footprint], written: Collection[int], knows_strides: bool) -> Layout:
    groups = [[position] for position in written]
    for position in written:
        if footprints[position].has_repeats or footprints[position].is_read_only:
            raise CannotShare("it writes to an argument that is expanded or read-only")
    for position, footprint in enumerate(footprints):
        near = [g for g in groups if position in g or any(footprint.meets(footprints[i]) for i in g if i in written)]
        if near or (knows_strides and not footprint.is_row_major):
            groups = [*(group for group in groups if group not in near), sorted({position}.union(*near))]
    kept = [group for group in groups if group[1:] or (knows_strides and not footprints[group[0]].is_row_major)]
    for group in kept:
        first = footprints[group[0]]
        for footprint in (footprints[position] for position in group):
            steps = (footprint.address - first.address, *footprint.strides)
            if footprint.dtype is not first.dtype or any(step % first.dtype.itemsize for step in steps):
                raise CannotShare("it writes to memory that another argument shows as other elements")
    return Layout(tuple(sorted(map(tuple, kept))), knows_strides)


class Stretch(NamedTuple):
    """The memory that a group of arguments spans, in elements."""

    address: int
    length: int
    dtype: DType
    numbers: list[int]  # Of each member in turn: its offset, its sizes and its strides.

    @staticmethod
    def of(members: Sequence[Footprint]) -> Stretch:
        start, stop = min(member.start for member in members), max(member.stop for member in members)
        size, numbers = members[0].dtype.itemsize, []
        for member in members:
            numbers += [(member.address - start) // size, *member.shape, *(step // size for step in member.strides)]
        return Stretch(start, (stop - start) // size, members[0].dtype, numbers)
