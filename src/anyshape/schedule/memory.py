"""The memory plan: temporaries share the slots of an arena, whose sizes are expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anyshape.kernel import Buffer
from anyshape.shapes import Size, is_nonnegative, maximum


class MemoryPlan(NamedTuple):
    slot_bytes: list[Size]
    slot_of: dict[Buffer, int]


def plan_memory(uses: Sequence[Sequence[Buffer]], bytes_of: Mapping[Buffer, Size]) -> MemoryPlan:
    """`uses` lists what each kernel touches. A buffer holds its slot from its first kernel through its last."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    plan = MemoryPlan([], {})
    free: list[int] = []
    for step, buffers in enumerate(uses):
        temporaries = [buffer for buffer in buffers if buffer in bytes_of]
        for buffer in temporaries:
            if buffer not in plan.slot_of:
                plan.slot_of[buffer] = _take_slot(bytes_of[buffer], plan.slot_bytes, free)
        free += [plan.slot_of[buffer] for buffer in temporaries if last_use[buffer] == step]
    return plan


def _take_slot(needed: Size, slot_bytes: list[Size], free: list[int]) -> int:
    if not free:
        slot_bytes.append(needed)
        return len(slot_bytes) - 1

    def fit(slot: int) -> tuple[bool, ...]:
        size = slot_bytes[slot]
        return size == needed, is_nonnegative(size - needed), is_nonnegative(needed - size)

    slot = max(reversed(free), key=fit)  # Among equals, the last one freed is still in the cache.
    free.remove(slot)
    slot_bytes[slot] = maximum(slot_bytes[slot], needed)
    return slot
