"""Turns loop nests into kernels of independent rows.

A reduction along memory gathers its neighbours into one kernel when each of their rows needs only the same row of
the others. A value that no other kernel reads then lives one row at a time, in the cache. Where the rows may turn
out few and long, the same nests are also compiled apart, with their reductions split, and the sizes pick one form.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from anyshape.kernel import Buffer
from anyshape.kernel.loops import Nest, RowKernel, buffers_of, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Reduce
from anyshape.schedule.choices import Choices
from anyshape.schedule.lowering import Launch
from anyshape.schedule.nests import (
    alone,
    by_row,
    count_of,
    gathers_slices,
    in_pairs,
    indices_in,
    reduces_along_memory,
    reductions_of,
    stores_pairs,
    with_flat_reductions,
    with_last_loop_split,
    within_rows,
    without_lanes,
)
from anyshape.schedule.resampling import resampling_forms
from anyshape.schedule.stages import Temporaries, split_reductions
from anyshape.shapes import Size, Symbol, extent_of, lies_below, loop_index, maximum, minimum, mod, stride_of

_MOST_NESTS = 32  # In one kernel. Each is compared with all the others.
_LONGEST_IN_LANE = 15  # Elements of a row. By itself, one so short takes as long as its chain of latencies.


class _Group(NamedTuple):
    nests: Sequence[Nest]
    fused: RowKernel
    is_short: Size  # 1 at the sizes for which its rows run side by side, and otherwise 0.


def form_kernels(
    steps: Sequence[Nest | Launch], outputs: set[Buffer], choices: Choices, temporaries: Temporaries
) -> list[Launch]:
    steps = [new for step in steps for new in _prepared(step, choices, temporaries)]
    readers = Counter(buffer for step in steps for buffer in _buffers_read(step))
    readers.update(outputs)
    launches = []
    for group in _groups(steps, choices):
        if isinstance(group, Launch):
            launches.append(group)
        else:
            launches += map(Launch, _forms(group, readers, choices, temporaries))
    return launches


def _prepared(step: Nest | Launch, choices: Choices, temporaries: Temporaries) -> list[Nest | Launch]:
    if not isinstance(step, Nest):
        return [step]
    nest = with_flat_reductions(step)
    return [*map(Launch, resampling_forms(nest, choices, temporaries))] or [nest]


def _forms(
    group: Nest | _Group, readers: Counter[Buffer], choices: Choices, temporaries: Temporaries
) -> Iterator[RowKernel]:
    """Yields the kernel that runs the group whole, the kernels that split its reductions, or both."""
    if isinstance(group, Nest) and not reductions_of(group):
        yield from _pointwise_forms(with_last_loop_split(group, choices.fills_vectors), choices)
        return
    nests = [group] if isinstance(group, Nest) else group.nests
    length = reduce(maximum, {count_of(x.indices): 0 for nest in nests for x in reductions_of(nest)} or [0])
    if isinstance(group, Nest):
        is_one_run = all(len(reduction.indices) == 1 for reduction in reductions_of(group))
        whole, splits = alone(group), choices.splits_columns(length, is_one_run and not gathers_slices(group))
    else:
        whole = _with_local_buffers(group.fused, readers)
        splits = choices.splits_rows(extent_of(whole.row), length, is_alone=len(nests) == 1)
    is_short = group.is_short if isinstance(group, _Group) and splits != 1 else 0
    if splits != 1 and is_short != 1:
        yield replace(whole, runs=(1 - splits) * (1 - is_short))
    if is_short != 0:
        yield replace(whole, runs=(1 - splits) * is_short, rows_in_lanes=True)
    if splits != 0:
        for local, _ in whole.local_sizes:
            temporaries.bytes_of[replace(local, is_local=False)] *= splits
        for nest in nests:
            yield from (replace(kernel, runs=splits) for kernel in split_reductions(nest, splits, choices, temporaries))


def _for_pairs(nest: Nest, kernel: RowKernel, choices: Choices) -> RowKernel:
    """A last loop over a pair, such as the parts of a complex number, is not the one to run in lanes."""
    if stores_pairs(nest):
        return in_pairs(nest)
    if _suits_lanes(kernel.nests, kernel.row, choices) == 1:
        return replace(kernel, shares_rows=False, rows_in_lanes=True)
    return alone(replace(nest, loops=(*nest.loops[:-2], nest.loops[-1], nest.loops[-2])))


def _interleaves_planes(nest: Nest, choices: Choices) -> bool:
    """Whether the last loop is over a few planes, such as an image's colours, which lie along the loop before it."""
    if len(nest.loops) < 2 or not isinstance(count := nest.loops[-1].extent, int) or choices.is_tiny(count) != 1:
        return False
    strides = [[stride_of(load.offset, loop) for loop in nest.loops[-2:]] for load in loads_of(nest)]
    return bool(strides) and all(along == 1 and not isinstance(across, int) for along, across in strides)


def _pointwise_forms(nest: Nest, choices: Choices) -> Iterator[RowKernel]:
    """Yields the kernel with each row in lanes, the one for tiny rows, or both."""
    if choices.is_short(2) != 0 and stores_pairs(paired := with_last_loop_split(nest, lambda length: length == 2)):
        nest = paired
    whole = alone(nest)
    if nest.loops[1:] and count_of(whole.nests[0].loops) == 2 and choices.is_short(2) != 0:
        yield _for_pairs(nest, whole, choices)
        return
    if _interleaves_planes(nest, choices):
        yield alone(replace(nest, loops=(*nest.loops[:-2], nest.loops[-1], nest.loops[-2])))
        return
    is_tiny = choices.is_tiny(count_of(whole.nests[0].loops)) if whole.row.extent != 1 else 0
    if is_tiny == 0 or (plain := without_lanes(nest)) is None:
        yield whole
        return
    yield from (replace(form, runs=runs) for form, runs in ((whole, 1 - is_tiny), (plain, is_tiny)) if runs != 0)


def _buffers_read(step: Nest | Launch) -> set[Buffer]:
    """Returns the buffers that a step reads. A finished kernel may update in place, so all of its buffers count."""
    return set(buffers_of(step.kernel)) if isinstance(step, Launch) else {load.buffer for load in loads_of(step)}


def _groups(steps: Sequence[Nest | Launch], choices: Choices) -> Iterator[Nest | Launch | _Group]:
    done = 0  # Steps before this have been yielded.
    for position, seed in enumerate(steps):
        if position < done or not isinstance(seed, Nest) or not reduces_along_memory(seed):
            continue
        row = loop_index("row", count_of(seed.loops))
        nests = [by_row(seed, row, len(seed.loops))]
        first, end = position, position + 1
        # One row would put its neighbours on one thread.
        while seed.loops and first > done and (nest := _joining(steps[first - 1], row, [], nests, choices)):
            first, nests = first - 1, [nest, *nests]
        while seed.loops and end < len(steps) and (nest := _joining(steps[end], row, nests, [], choices)):
            end, nests = end + 1, [*nests, nest]
        suits_lanes = _suits_lanes(nests, row, choices) if seed.loops else 0
        if seed.loops and suits_lanes == 0 and all(choices.is_short(x) == 1 for x in _reduced_lengths(seed)):
            continue  # Apart, each nest can have its own last loop in lanes.
        yield from steps[done:first]
        members = [step for step in steps[first:end] if isinstance(step, Nest)]
        yield _Group(members, RowKernel(row, tuple(nests)), suits_lanes)
        done = end
    yield from steps[done:]


def _reduced_lengths(nest: Nest) -> list[Size]:
    return [extent_of(x.indices[-1]) for x in scalars_of(nest) if isinstance(x, Reduce)]


def _suits_lanes(nests: Sequence[Nest], row: Symbol, choices: Choices) -> Size:
    """A row that has to be taken apart into axes would cost a division in every lane."""
    if any(stride_of(size, row) is None for nest in nests for size in indices_in(nest.store)):
        return 0
    lengths = [length for nest in nests for length in (count_of(nest.loops), *_reduced_lengths(nest))]
    # A second form takes time to compile. The area of an image and the side of a square matrix are seldom short.
    unknown = [x for x in lengths if not isinstance(x, int) and not choices.is_hinted_short(x, _LONGEST_IN_LANE)]
    if any(not isinstance(length, Symbol) or mod(extent_of(row), length) == 0 for length in unknown):
        return 0
    return reduce(minimum, [1, *(choices.is_short(x, _LONGEST_IN_LANE) for x in dict.fromkeys(lengths))])


def _joining(step: Nest | Launch, row: Symbol, before: list[Nest], after: list[Nest], choices: Choices) -> Nest | None:
    """Returns the step as a nest within one row, or None if it cannot run between `before` and `after`."""
    if not isinstance(step, Nest) or step.overwrites or len(before) + len(after) >= _MOST_NESTS:
        return None
    if (nest := within_rows(step, row, choices.joins_groups)) is None:
        return None
    pairs = [(writer, nest) for writer in before] + [(nest, reader) for reader in after]
    shared = [(w, load.offset) for w, reader in pairs for load in loads_of(reader) if load.buffer == w.store.buffer]
    return nest if all(_stays_in_row(writer, offset, row) for writer, offset in shared) else None


def _stays_in_row(writer: Nest, offset: Size, row: Symbol) -> bool:
    size = count_of(writer.loops)
    return all(lies_below(place - row * size, size) for place in (writer.store.offset, offset))


def _with_local_buffers(kernel: RowKernel, readers: Counter[Buffer]) -> RowKernel:
    read_here = Counter(buffer for nest in kernel.nests for buffer in _buffers_read(nest))
    sizes = {nest.store.buffer: count_of(nest.loops) for nest in kernel.nests}
    local = {b: Buffer(b.number, b.dtype, is_local=True) for b in sizes if read_here[b] == readers[b] > 0}

    def relocate(buffer: Buffer, offset: Size) -> tuple[Buffer, Size]:
        return (local[buffer], offset - kernel.row * sizes[buffer]) if buffer in local else (buffer, offset)

    nests = Rewriter(relocate=relocate)(kernel.nests)
    return replace(kernel, nests=nests, local_sizes=tuple((local[buffer], sizes[buffer]) for buffer in local))
