"""Programs joined to weights that may change. Those of one function share whatever they prepare alike."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from anyshape.forking import process_lock
from anyshape.runtime.weights import Prepared, Table, Weight, finish_preparing
from anyshape.timing import stage

if TYPE_CHECKING:
    from anyshape.runtime.program import Program


class Bindings:
    """Those of one compiled function, for as long as its traces use them."""

    def __init__(self) -> None:
        self.lock = process_lock()
        self._each: weakref.WeakValueDictionary[Hashable, Binding] = weakref.WeakValueDictionary()

    def bind(self, program: Program, weights: Sequence[Weight]) -> Binding:
        weights = [Weight(program.exchange_for(own, own.device_of(x)), x) for own, x in weights]
        key = id(program), *(id(part) for weight in weights for part in weight)
        with self.lock:
            return self._each.setdefault(key, Binding(program, weights, self))

    def drop_stale(self, is_suspect: Callable[[Prepared], bool]) -> list[Prepared]:
        """Frees old copies before new ones are made, and gives what is left. A suspect counts as stale."""
        kept = []
        for binding in self._each.values():
            prepared = binding.prepared
            if prepared and prepared.is_current() and not is_suspect(prepared):
                kept.append(prepared)
            else:
                binding.prepared = None
        return kept


class Binding:
    def __init__(self, program: Program, weights: Sequence[Weight], family: Bindings) -> None:
        self._program, self._weights, self._family = program, weights, family
        self.prepared: Prepared | None = None

    def current(self, stale: Table | None = None) -> Prepared | None:
        """None if a weight no longer has the shape, dtype and device that were traced."""
        if (prepared := self.prepared) is not None and prepared is not stale and prepared.is_current():
            return prepared
        del prepared
        graph = self._program.preparation
        with self._family.lock:
            finish_preparing(graph)  # A GPU may still be reading the old copy.
            others = self._family.drop_stale(
                stale.meets if isinstance(stale, Prepared) and stale is self.prepared else _none
            )
            if self.prepared is not None:  # Another thread has prepared it meanwhile.
                return self.prepared
            for (exchange, tensor), value in zip(self._weights, graph.weights, strict=True):
                if not exchange.can_read(tensor) or (tuple(tensor.shape), exchange.dtype_of(tensor)) != value.type:
                    return None
            with stage("preparing weights"):
                self.prepared = fresh = Prepared(graph, self._program.preparer, self._weights, others)
            if others:
                self._family.drop_stale(fresh.disagrees_with)
            return fresh


def _none(prepared: Prepared) -> bool:
    return False
