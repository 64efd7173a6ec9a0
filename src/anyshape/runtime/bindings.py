"""Programs joined to weights that may change. A function's programs share identical prepacked weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from anyshape.graph import Graph, Value
from anyshape.runtime.adapter import TensorAdapter
from anyshape.runtime.executable import Executable
from anyshape.runtime.weights import Prepacked, Table, Weight, finish_prepacking
from anyshape.support.timing import stage
from anyshape.system.forking import process_lock


class Bindable(Protocol):
    """The part of a `Program` that a binding uses."""

    prepacking: Graph

    def prepacker(self, outputs: tuple[Value, ...], /) -> Executable | None: ...
    def adapter_for(self, library: TensorAdapter, device: str, /) -> TensorAdapter: ...


class Bindings:
    """Holds the bindings of one compiled function, for as long as its variants use them."""

    def __init__(self) -> None:
        self.lock = process_lock()
        self._each: weakref.WeakValueDictionary[Hashable, Binding] = weakref.WeakValueDictionary()

    def bind(self, program: Bindable, weights: Sequence[Weight]) -> Binding:
        weights = [Weight(program.adapter_for(own, own.device_of(x)), x) for own, x in weights]
        key = id(program), *(id(part) for weight in weights for part in weight)
        with self.lock:
            return self._each.setdefault(key, Binding(program, weights, self))

    def drop_stale(self, is_suspect: Callable[[Prepacked], bool]) -> list[Prepacked]:
        """Frees stale or suspect prepacked weights before new ones are made, and returns those that are left."""
        kept = []
        for binding in self._each.values():
            prepacked = binding.prepacked
            if prepacked and prepacked.is_current() and not is_suspect(prepacked):
                kept.append(prepacked)
            else:
                binding.prepacked = None
        return kept


class Binding:
    def __init__(self, program: Bindable, weights: Sequence[Weight], family: Bindings) -> None:
        self._program, self._weights, self._family = program, weights, family
        self.prepacked: Prepacked | None = None

    def current(self, stale: Table | None = None) -> Prepacked | None:
        """Returns the weights, prepacked again if stale, or None if one lacks the traced shape, dtype or device."""
        if (prepacked := self.prepacked) is not None and prepacked is not stale and prepacked.is_current():
            return prepacked
        del prepacked
        graph = self._program.prepacking
        with self._family.lock:
            finish_prepacking(graph)  # A GPU may still be reading the old copy.
            is_suspect = stale.meets if isinstance(stale, Prepacked) and stale is self.prepacked else lambda _: False
            others = self._family.drop_stale(is_suspect)
            if self.prepacked is not None:  # Another thread has prepacked them meanwhile.
                return self.prepacked
            for (adapter, tensor), value in zip(self._weights, graph.weights, strict=True):
                if not adapter.can_read(tensor) or (adapter.shape_of(tensor), adapter.dtype_of(tensor)) != value.type:
                    return None
            with stage("prepacking weights"):
                self.prepacked = fresh = Prepacked(graph, self._program.prepacker, self._weights, others)
            if others:
                self._family.drop_stale(fresh.disagrees_with)
            return fresh
