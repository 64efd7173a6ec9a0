"""The states that earlier generations left, from which a prompt that begins alike goes on."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from anyshape.call.state import State
from anyshape.system.forking import process_lock
from anyshape.tasks.generation.description import Description
from anyshape.tensor import Array

_LEAST_WORTH_REUSING = 32  # In tokens, unless they are a whole earlier prompt.


class Prefix(NamedTuple):
    state: State
    tokens: Array  # The state has been fed these.
    mask: Array  # This is the mask of the prompt, which is the first of those.
    reused: int  # This many of the prompt's tokens came from an earlier state.


class Prefixes:
    """Each generation takes one out and puts one back, so there are never more than have run at the same time."""

    def __init__(self, description: Description) -> None:
        self._description, self._lock = description, process_lock()
        self._kept: list[Prefix] = []

    def keep(self, prefix: Prefix) -> None:
        with self._lock:
            self._kept.append(prefix)

    def take(self, tokens: Array, mask: Array) -> tuple[State, int] | None:
        """Returns a state that has been fed the first of these tokens, and their number."""
        with self._lock:
            if not self._kept:
                return None
            lengths = [_reusable(prefix, tokens, mask) for prefix in self._kept]
            prefix = self._kept.pop(lengths.index(length := max(lengths)))
        return (prefix.state, length) if length and self._go_back(prefix, length) else None

    def _go_back(self, prefix: Prefix, length: int) -> bool:
        """A recurrent state cannot, and neither can a window that has begun to slide."""
        state, before, description = prefix.state, prefix.tokens.shape[1], self._description
        if length == before:
            return True
        counts = all(type(count := state.get(path)) is int and count == before for path in description.counters)
        if not (description.growing and counts and state.crop(description.growing, before, length)):
            return False
        for path in description.counters:
            state[path] = length
        return True


def _reusable(prefix: Prefix, tokens: Array, mask: Array) -> int:
    earlier = prefix.mask.shape[1]
    if len(prefix.tokens) != len(tokens) or prefix.mask.all() != mask.all():
        return 0
    if np.array_equal(prefix.tokens[:, :earlier], tokens) and np.array_equal(prefix.mask, mask):
        return prefix.reused  # A call that is repeated computes in the same way, so it rounds in the same way.
    most = min(prefix.tokens.shape[1], tokens.shape[1] - 1)
    old_mask = np.pad(prefix.mask, ((0, 0), (0, max(most - earlier, 0))), constant_values=1)
    is_same = ((prefix.tokens[:, :most] == tokens[:, :most]) & (old_mask[:, :most] == mask[:, :most])).all(0)
    length = most if is_same.all() else int(is_same.argmin())
    return length if length >= min(earlier, _LEAST_WORTH_REUSING) else 0
