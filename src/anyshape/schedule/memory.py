"""The memory plan: temporaries share the slots of an arena, whose sizes are expressions.

A dynamically sized buffer, whose size is found in mid-program, gets a slot with its own memory, which grows on demand.
So does a buffer in a branch, whose size may be absurd when the branch is not taken.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from operator import ge
from typing import NamedTuple

from anyshape.kernel import Buffer
from anyshape.kernel.loops import Kernel, LoopEndKernel, LoopStartKernel, buffers_of
from anyshape.shapes import Size, Symbol, symbols_of
from anyshape.shapes.algebra import largest_of
from anyshape.shapes.bounds import example_values, is_plainly_nonnegative

_MOST_COMPARED = 32  # A buffer that fits no free slot exactly is compared with this many of them.


class DynamicBuffer(NamedTuple):
    slot: int
    bytes: Size


class MemoryPlan(NamedTuple):
    slot_bytes: list[Size]
    slot_of: dict[Buffer, int]
    dynamic: dict[Buffer, DynamicBuffer]

    @property
    def dynamic_slots(self) -> int:
        return 1 + max((buffer.slot for buffer in self.dynamic.values()), default=-1)


def plan_memory(kernels: Sequence[Kernel], bytes_of: Mapping[Buffer, Size], at_entry: Collection[Symbol]) -> MemoryPlan:
    """A buffer holds its slot from its first kernel through its last."""
    uses = _uses(kernels)
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    plan = MemoryPlan([], {}, {})
    needs: list[list[Size]] = []  # For each slot, the sizes that may be its largest.
    free: list[int] = []
    dynamic_free: list[int] = []
    in_branch, at_entry, new_dynamic_slots = [False], frozenset(at_entry), itertools.count()
    for step, (kernel, buffers) in enumerate(zip(kernels, uses, strict=True)):
        if isinstance(kernel, LoopStartKernel):
            in_branch.append(in_branch[-1] or kernel.step.high == 0)
        elif isinstance(kernel, LoopEndKernel):
            in_branch.pop()
        temporaries = [buffer for buffer in buffers if buffer in bytes_of]
        for buffer in temporaries:
            if buffer in plan.slot_of or buffer in plan.dynamic:
                continue
            if symbols_of(bytes_of[buffer]).issubset(at_entry) and not in_branch[-1]:
                plan.slot_of[buffer] = _take_slot(bytes_of[buffer], needs, free)
            else:
                slot = dynamic_free.pop() if dynamic_free else next(new_dynamic_slots)
                plan.dynamic[buffer] = DynamicBuffer(slot, bytes_of[buffer])
        finished = [buffer for buffer in temporaries if last_use[buffer] == step]
        free += [plan.slot_of[buffer] for buffer in finished if buffer in plan.slot_of]
        dynamic_free += [plan.dynamic[buffer].slot for buffer in finished if buffer in plan.dynamic]
    return plan._replace(slot_bytes=list(map(largest_of, needs)))


def _uses(kernels: Sequence[Kernel]) -> list[list[Buffer]]:
    """Returns each kernel's buffers. One from before a loop is in use until its end, since each step needs it."""
    uses = [buffers_of(kernel) for kernel in kernels]
    first_use = {buffer: step for step, buffers in reversed(list(enumerate(uses))) for buffer in buffers}
    starts = []
    for step, kernel in enumerate(kernels):
        if isinstance(kernel, LoopStartKernel):
            starts.append(step + 1)
        elif isinstance(kernel, LoopEndKernel):
            start = starts.pop()
            uses[step] = list(dict.fromkeys(b for buffers in uses[start:step] for b in buffers if first_use[b] < start))
    return uses


def _take_slot(needed: Size, needs: list[list[Size]], free: list[int]) -> int:
    """Any slot would be right, since it grows to its largest buffer. So examples pick one, and nothing is proved."""
    wanted = example_values(needed)

    def fit(slot: int) -> tuple[bool, bool]:
        largest = list(map(max, zip(*map(example_values, needs[slot]), strict=True)))
        return all(map(ge, largest, wanted)), all(map(ge, wanted, largest))

    if not free:
        free.append(len(needs))
        needs.append([needed])
    # Among equals, the last one freed is still in the cache.
    slot = next((slot for slot in reversed(free) if needs[slot] == [needed]), None)
    if slot is None:
        slot = max(reversed(free[-_MOST_COMPARED:]), key=fit)
    free.remove(slot)
    if needed not in needs[slot] and not any(is_plainly_nonnegative(size - needed) for size in needs[slot]):
        needs[slot] = [*(size for size in needs[slot] if not is_plainly_nonnegative(needed - size)), needed]
    return slot
