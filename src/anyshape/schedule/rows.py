"""Turns loop nests into kernels of independent rows.

A reduction along memory gathers its neighbours into one kernel when each of their rows needs only the same row of
the others. A value that no other kernel reads then lives one row at a time, in the cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from anyshape.kernel import Buffer, unflatten
from anyshape.kernel.loops import Nest, RowKernel, buffers_of, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Reduce, size_of
from anyshape.schedule.lowering import Launch
from anyshape.shapes import Size, Symbol, ceil_div, extent_of, lies_below, loop_index, minimum, product, stride_of

_BLOCK = 2048  # Elements in a row that is cut from one long loop.
_SHORT_REDUCTION = 8  # Fewer elements than this would leave most lanes idle.
_REDUCED_BLOCK = 64  # The same, where each element is a whole reduction.


def form_kernels(steps: Sequence[Nest | Launch], outputs: set[Buffer]) -> list[Launch]:
    readers = Counter(buffer for step in steps for buffer in _buffers_read(step))
    readers.update(outputs)
    launches = []
    for group in _groups(steps):
        if isinstance(group, Launch):
            launches.append(group)
        else:
            launches.append(Launch(_alone(group) if isinstance(group, Nest) else _with_local_buffers(group, readers)))
    return launches


def _buffers_read(step: Nest | Launch) -> set[Buffer]:
    """For a finished kernel, all that it touches: it may update a buffer in place."""
    return set(buffers_of(step.kernel)) if isinstance(step, Launch) else {load.buffer for load in loads_of(step)}


def _groups(steps: Sequence[Nest | Launch]) -> Iterator[Nest | Launch | RowKernel]:
    done = 0  # Steps before this have been yielded.
    for position, seed in enumerate(steps):
        if position < done or not isinstance(seed, Nest) or not _reduces_along_memory(seed):
            continue
        row = loop_index("row", product(map(extent_of, seed.loops)))
        nests = [_by_row(seed, row, len(seed.loops))]
        first, end = position, position + 1
        # One row would put its neighbours on one thread.
        while seed.loops and first > done and (nest := _joining(steps[first - 1], row, [], nests)):
            first, nests = first - 1, [nest, *nests]
        while seed.loops and end < len(steps) and (nest := _joining(steps[end], row, nests, [])):
            end, nests = end + 1, [*nests, nest]
        yield from steps[done:first]
        yield RowKernel(row, tuple(nests))
        done = end
    yield from steps[done:]


def _reduces_along_memory(nest: Nest) -> bool:
    """Otherwise it is better to run the reductions of neighbouring elements side by side."""
    reductions = [scalar for scalar in scalars_of(nest) if isinstance(scalar, Reduce)]
    if not reductions or not nest.loops:
        return bool(reductions)
    lengths = [extent_of(reduction.indices[-1]) for reduction in reductions]
    if all(isinstance(length, int) and length < _SHORT_REDUCTION for length in lengths):
        return False
    offsets = [(reduction.indices[-1], load.offset) for reduction in reductions for load in loads_of(reduction)]
    along = sum(stride_of(offset, index) == 1 for index, offset in offsets)
    across = sum(stride_of(offset, nest.loops[-1]) == 1 for _, offset in offsets)
    return along >= across


def _joining(step: Nest | Launch, row: Symbol, before: list[Nest], after: list[Nest]) -> Nest | None:
    """The step as a nest within one row, if it can stand between those."""
    if not isinstance(step, Nest) or step.overwrites:
        return None
    extents = [extent_of(loop) for loop in step.loops]
    split = next((count for count in range(len(extents) + 1) if product(extents[:count]) == row.extent), None)
    if split is None:
        return None
    nest = _by_row(step, row, split)
    pairs = [(writer, nest) for writer in before] + [(nest, reader) for reader in after]
    shared = [(w, load.offset) for w, reader in pairs for load in loads_of(reader) if load.buffer == w.store.buffer]
    return nest if all(_stays_in_row(writer, offset, row) for writer, offset in shared) else None


def _row_size(nest: Nest) -> Size:
    return product(map(extent_of, nest.loops))


def _stays_in_row(writer: Nest, offset: Size, row: Symbol) -> bool:
    size = _row_size(writer)
    return all(lies_below(place - row * size, size) for place in (writer.store.offset, offset))


def _by_row(nest: Nest, row: Symbol, split: int) -> Nest:
    """The first `split` loops become `row`; the rest are merged where they can be."""
    outer, (inner, merged) = nest.loops[:split], _merge_innermost(nest, nest.loops[split:])
    indices = dict(zip(outer, unflatten(row, [extent_of(loop) for loop in outer]), strict=True))
    return Nest(inner, Rewriter(indices | merged)(nest.store))


def _merge_innermost(nest: Nest, loops: tuple[Symbol, ...]) -> tuple[tuple[Symbol, ...], dict[Symbol, Size]]:
    """Fewer loops with a longer last one, and the old indices in terms of them."""
    count = _mergeable(nest, loops)
    if count < 2:
        return loops, {}
    merged = loop_index("flat", product(map(extent_of, loops[-count:])))
    return (*loops[:-count], merged), {**dict.fromkeys(loops[-count:], 0), loops[-1]: merged}


def _mergeable(nest: Nest, loops: tuple[Symbol, ...]) -> int:
    """How many of the last loops walk every buffer as one loop would."""
    sizes = [nest.store.offset, *(size for size in map(size_of, scalars_of(nest)) if size is not None)]
    for count, (outer, inner) in enumerate(zip(loops[-2::-1], loops[::-1], strict=False), start=1):
        for size in sizes:
            step = stride_of(size, inner)
            if step is None or stride_of(size, outer) != step * extent_of(inner):
                return count
    return len(loops)


def _with_local_buffers(kernel: RowKernel, readers: Counter[Buffer]) -> RowKernel:
    read_here = Counter(buffer for nest in kernel.nests for buffer in _buffers_read(nest))
    sizes = {nest.store.buffer: _row_size(nest) for nest in kernel.nests}
    local = {b: Buffer(b.number, b.dtype, is_local=True) for b in sizes if read_here[b] == readers[b] > 0}

    def relocate(buffer: Buffer, offset: Size) -> tuple[Buffer, Size]:
        return (local[buffer], offset - kernel.row * sizes[buffer]) if buffer in local else (buffer, offset)

    nests = Rewriter(relocate=relocate)(kernel.nests)
    return RowKernel(kernel.row, nests, tuple((local[buffer], sizes[buffer]) for buffer in local))


def _alone(nest: Nest) -> RowKernel:
    split = len(nest.loops) - _mergeable(nest, nest.loops)
    row = loop_index("row", product(map(extent_of, nest.loops[:split])))
    nest = _by_row(nest, row, split)
    if split or not nest.loops:
        return RowKernel(row, (nest,))
    # One long loop is cut into blocks, for the threads to share.
    (loop,) = nest.loops
    block = _REDUCED_BLOCK if any(isinstance(scalar, Reduce) for scalar in scalars_of(nest)) else _BLOCK
    row = loop_index("row", ceil_div(extent_of(loop), block))
    within = loop_index("within", minimum(extent_of(loop) - row * block, block))
    return RowKernel(row, (Nest((within,), Rewriter({loop: row * block + within})(nest.store)),))
