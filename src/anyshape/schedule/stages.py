"""Work that is done in two stages, with a new buffer between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from anyshape.kernel import Buffer, Scalar, build, flatten, unflatten
from anyshape.kernel.loops import Nest, RowKernel, Store
from anyshape.kernel.rewrite import Rewriter
from anyshape.schedule.choices import Choices
from anyshape.schedule.nests import alone, count_of, merge_innermost, reduces_along_memory, reductions_of
from anyshape.shapes import Size, ceil_div, extent_of, loop_index, minimum, product
from anyshape.tensor import DType


class Temporaries:
    """The buffers that need memory in the arena, with their sizes in bytes."""

    def __init__(self, bytes_of: dict[Buffer, Size], first_unused_number: int) -> None:
        self.bytes_of = bytes_of
        self._numbers = itertools.count(first_unused_number)

    def add(self, dtype: DType, count: Size) -> Buffer:
        buffer = Buffer(next(self._numbers), dtype)
        self.bytes_of[buffer] = count * dtype.itemsize
        return buffer


def split_reductions(nest: Nest, runs: Size, choices: Choices, temporaries: Temporaries) -> Iterator[RowKernel]:
    """Each reduction is taken in parts, which threads can share. The nest then combines those."""
    is_along_memory = reduces_along_memory(nest)
    loops, merged = merge_innermost(nest.store, nest.loops)
    nest = Nest(loops, Rewriter(merged)(nest.store))
    outer, in_lanes = (loops, ()) if is_along_memory else (loops[:-1], loops[-1:])
    place = flatten(loops, [extent_of(loop) for loop in loops])
    combined: dict[Scalar, Scalar] = {}
    for reduction in reductions_of(nest):
        (cut, *whole), function = reduction.indices, reduction.function
        steps = choices.steps_in_part(count_of((*whole, *in_lanes)), is_along_memory)
        part = loop_index("part", ceil_div(extent_of(cut), steps))
        is_widened = choices.widens_parts and function == "add" and reduction.dtype is DType.float32
        dtype = DType.float64 if is_widened else reduction.dtype
        partial = temporaries.add(dtype, runs * count_of((part, *loops)))
        offset = part * count_of(loops) + place
        total = build.reduce(function, (part,), build.load(partial, offset))
        combined[reduction] = build.cast(total, reduction.dtype)

        extents = [extent_of(loop) for loop in (*outer, part)]
        row = loop_index("row", product(extents))
        indices = dict(zip((*outer, part), unflatten(row, extents), strict=True))
        start = indices[part] * steps
        within = loop_index("within", minimum(extent_of(cut) - start, steps))
        in_part = Rewriter(indices | {cut: start + within})
        value = build.reduce(function, (within, *whole), build.cast(in_part(reduction.operands[0]), dtype))
        yield RowKernel(row, (Nest(in_lanes, Store(partial, in_part(offset), value)),), shares_rows=bool(in_lanes))
    yield alone(Nest(loops, Rewriter(scalars=combined)(nest.store)))
