"""Finds graph segments: runs of launches that a CUDA graph can replay, since the sizes and the arena determine them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby

from anyshape.kernel import loops
from anyshape.kernel.loops import Kernel, buffers_of, symbols_read
from anyshape.schedule import Schedule

_SHORTEST = 12  # Finding and launching a graph costs as much as a few launches.
_COMPUTING = loops.RowKernel | loops.MatmulKernel | loops.AttentionKernel | loops.PrefixKernel


def replayable_segments(schedule: Schedule, needs_scratch: Callable[[Kernel], bool]) -> Iterator[range]:
    steady = {*schedule.weights, *schedule.memory.slot_of}
    depth, flags = 0, []
    for launch in schedule.launches:
        kernel = launch.kernel
        depth += isinstance(kernel, loops.LoopStartKernel) - isinstance(kernel, loops.LoopEndKernel)
        flags.append(
            not depth
            and isinstance(kernel, _COMPUTING)
            and all(buffer.is_local or buffer in steady for buffer in buffers_of(kernel))
            and (not schedule.inner_symbols or symbols_read(kernel).isdisjoint(schedule.inner_symbols))
            and not needs_scratch(kernel)
        )
    start = 0
    for is_replayable, run in groupby(flags):
        stop = start + len(list(run))
        if is_replayable and stop - start >= _SHORTEST:
            yield range(start, stop)
        start = stop
