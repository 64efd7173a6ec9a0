"""All that `load` makes of a file without its weights' data. The disk cache keeps it, by the text that was verified."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

from anyshape import settings
from anyshape.archive import Contents, StoredProgram, StoredTrace, read_document
from anyshape.backends.llvm.target import current_target
from anyshape.backends.llvm.toolchain import cache_key
from anyshape.call.stateful_runner import growing_inputs, states_of
from anyshape.dispatch.operator import is_overridden
from anyshape.errors import UnsupportedError
from anyshape.passes.kv_cache import WithCapacities
from anyshape.runtime import Program, pickling
from anyshape.runtime.fixed_weights import FixedWeights
from anyshape.tensor import TensorType
from anyshape.tensor.options import CPU

_graph_logger = logging.getLogger("anyshape.passes")


class Plan(NamedTuple):
    contents: Contents
    programs: list[Program]
    weights: FixedWeights


class PlanBuilder:
    """It works in two steps, since nothing may be compiled or stored for a file whose checksum is wrong."""

    def __init__(self, device: str) -> None:
        self._device = device

    def verify(self, document: str, types: dict[str, TensorType]) -> None:
        """The reader sees nothing but these two, so it would say again what it said of them before."""
        self._key = self._key_of(document, types)
        self._cached: Plan | None = pickling.fetch(self._key)
        self.contents = self._cached.contents if self._cached else read_document(document, types)

    def finish(self) -> Plan:
        if self._cached:
            return self._cached
        contents, state = self.contents, self.contents.state
        for stored in contents.programs:
            for trace in stored.traces:
                pairs = zip(stored.graph.weights, trace.weights, strict=True)
                stored.graph.unfoldable.update(value for value, weight in pairs if weight.name in state)
            stored.graph.device = self._device
        programs = [Program(stored.graph, _growing(stored)) for stored in contents.programs]
        weights = FixedWeights([(program, trace.weights) for trace, _, program in uses_of(contents, programs)])
        pickling.store(self._key, plan := Plan(contents, programs, weights))
        return plan

    def _key_of(self, document: str, types: dict[str, TensorType]) -> str | None:
        """There is no key while graphs are logged, or if the passes may run a user's kernel."""
        if self._device != CPU or not settings.cache_bytes() or _graph_logger.isEnabledFor(logging.INFO):
            return None
        tensors = [(name, kind.sizes, kind.dtype.name) for name, kind in types.items()]
        return None if is_overridden() else cache_key(current_target(), "file", document, ascii(tensors))


def _growing(stored: StoredProgram) -> WithCapacities:
    if stored.graph.is_on_gpu and any(states_of(trace.signature) for trace in stored.traces):
        raise UnsupportedError("a loaded function with a stateful argument runs only on a CPU", fix="leave out device=")
    return WithCapacities(set.intersection(*(growing_inputs(trace.signature) for trace in stored.traces)))


def uses_of(contents: Contents, programs: Sequence[Program]) -> list[tuple[StoredTrace, StoredProgram, Program]]:
    pairs = zip(contents.programs, programs, strict=True)
    return [(trace, stored, program) for stored, program in pairs for trace in stored.traces]
