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

from anyshape.kernel import Buffer, Scalar
from anyshape.kernel.loops import MatmulKernel, Nest, RowKernel, buffers_of, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Reduce
from anyshape.schedule.choices import Choices
from anyshape.schedule.lowering import Launch
from anyshape.schedule.nests import (
    alone,
    by_row,
    count_of,
    indices_in,
    reduces_along_memory,
    reductions_of,
    with_flat_reductions,
)
from anyshape.schedule.stages import Temporaries, as_dot_products, split_reductions
from anyshape.shapes import Size, Symbol, extent_of, lies_below, loop_index, maximum, stride_of

_MOST_NESTS = 32  # In one kernel. Each is compared with all the others.


class _Group(NamedTuple):
    nests: Sequence[Nest]
    fused: RowKernel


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


def _prepared(step: Nest | Launch, choices: Choices, temporaries: Temporaries) -> Iterator[Nest | Launch]:
    if isinstance(step, Nest):
        yield with_flat_reductions(step)
    elif (
        isinstance(kernel := step.kernel, MatmulKernel)
        and isinstance(kernel.right, Scalar)
        and choices.is_narrow(extent_of(kernel.column), extent_of(kernel.inner))
    ):
        yield from as_dot_products(kernel, kernel.right, temporaries)
    else:
        yield step


def _forms(
    group: Nest | _Group, readers: Counter[Buffer], choices: Choices, temporaries: Temporaries
) -> Iterator[RowKernel]:
    """Yields the kernel that runs the group whole, the kernels that split its reductions, or both."""
    nests = [group] if isinstance(group, Nest) else group.nests
    length = reduce(maximum, {count_of(x.indices): 0 for nest in nests for x in reductions_of(nest)} or [0])
    if isinstance(group, Nest):
        whole, splits = alone(group), choices.splits_columns(length)
    else:
        whole = _with_local_buffers(group.fused, readers)
        splits = choices.splits_rows(extent_of(whole.row), length, is_alone=len(nests) == 1)
    if splits != 1:
        yield replace(whole, runs=1 - splits)
    if splits != 0:
        for local, _ in whole.local_sizes:
            temporaries.bytes_of[replace(local, is_local=False)] *= splits
        for nest in nests:
            yield from (replace(kernel, runs=splits) for kernel in split_reductions(nest, splits, choices, temporaries))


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
        while seed.loops and first > done and (nest := _joining(steps[first - 1], row, [], nests)):
            first, nests = first - 1, [nest, *nests]
        while seed.loops and end < len(steps) and (nest := _joining(steps[end], row, nests, [])):
            end, nests = end + 1, [*nests, nest]
        is_short = bool(seed.loops) and _reductions_are_short(seed, choices)
        if is_short and not all(_suits_lanes(nest, row, choices) for nest in nests):
            continue  # Apart, each nest can have its own last loop in lanes.
        yield from steps[done:first]
        members = [step for step in steps[first:end] if isinstance(step, Nest)]
        yield _Group(members, RowKernel(row, tuple(nests), rows_in_lanes=is_short))
        done = end
    yield from steps[done:]


def _reductions_are_short(nest: Nest, choices: Choices) -> bool:
    return all(choices.is_short(extent_of(x.indices[-1])) for x in scalars_of(nest) if isinstance(x, Reduce))


def _suits_lanes(nest: Nest, row: Symbol, choices: Choices) -> bool:
    """A row that has to be taken apart into axes would cost a division in every lane."""
    is_evenly_spaced = all(stride_of(size, row) is not None for size in indices_in(nest.store))
    return is_evenly_spaced and choices.is_short(count_of(nest.loops)) and _reductions_are_short(nest, choices)


def _joining(step: Nest | Launch, row: Symbol, before: list[Nest], after: list[Nest]) -> Nest | None:
    """Returns the step as a nest within one row, or None if it cannot run between `before` and `after`."""
    if not isinstance(step, Nest) or step.overwrites or len(before) + len(after) >= _MOST_NESTS:
        return None
    split = next((count for count in range(len(step.loops) + 1) if count_of(step.loops[:count]) == row.extent), None)
    if split is None:
        return None
    nest = by_row(step, row, split)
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
