"""The weights as a forward found them, for a backward that repeats that forward."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from anyshape.call.library import Frontend
from anyshape.graph import Value
from anyshape.runtime.guard_table import UNCHANGED, GuardTable
from anyshape.training.backwards import modified

_MOST_COPIED = 1 << 26  # In bytes. A model that is never trained should not pay for a copy of all its weights.

_shared: WeakValueDictionary[Hashable, Snapshot] = WeakValueDictionary()


class Snapshot:
    """It copies the smallest weights, and notices any write to the others."""

    def __init__(self, frontend: Frontend, weights: Mapping[Value, Any]) -> None:
        assert frontend.autograd is not None
        self._weights, self._copies, total = list(weights.values()), dict[int, Any](), 0
        self._copied, self._others = GuardTable(), GuardTable()
        by_size = sorted(weights.items(), key=lambda pair: _bytes_of(pair[0]))
        small = [tensor for value, tensor in by_size if (total := total + _bytes_of(value)) <= _MOST_COPIED]
        frontend.add_guards(self._copied, small, True)
        frontend.add_guards(self._others, [tensor for _, tensor in by_size[len(small) :]], True)
        self._frontend, self._addresses = frontend, frontend.addresses(self._weights)
        self._copies = {id(tensor): frontend.autograd.copy(tensor) for tensor in small}

    @staticmethod
    def of(frontend: Frontend, weights: Mapping[Value, Any]) -> Snapshot:
        key = tuple(map(id, weights.values()))
        if (snapshot := _shared.get(key)) is None or not snapshot.is_current():
            snapshot = _shared[key] = Snapshot(frontend, weights)
        return snapshot

    def is_current(self) -> bool:
        return self._copied.first_failure() == UNCHANGED and self._others.first_failure() == UNCHANGED

    def moved(self, values: Iterable[Value], weights: Mapping[Value, Any]) -> dict[Value, Any]:
        """Returns the copies of those weights that have been given other memory."""
        addresses = zip(self._weights, self._addresses, self._frontend.addresses(self._weights), strict=True)
        moved = {id(tensor) for tensor, before, now in addresses if before != now}
        return {value: self._copies[id(weights[value])] for value in values if id(weights[value]) in moved}

    def earlier_weights(self) -> list[Any]:
        if self._others.first_failure() != UNCHANGED:
            raise modified(None)
        return [self._copies.get(id(tensor), tensor) for tensor in self._weights]


def _bytes_of(weight: Value) -> int:
    return math.prod(size for size in weight.sizes if isinstance(size, int)) * weight.dtype.itemsize
