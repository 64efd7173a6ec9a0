"""A call like the last one skips nearly all of our Python, unless it writes in place or carries state."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from anyshape import dispatch
from anyshape.call.library import frontends
from anyshape.call.trampoline import TensorAccess, gate
from anyshape.capture.marks import marks_by_tensor
from anyshape.graph import current_tracer
from anyshape.jit.arguments import Arguments
from anyshape.jit.parameters import Parameters, TooIntricate
from anyshape.jit.results import Call, FromOutputs
from anyshape.runtime.arenas import ArenaPool
from anyshape.runtime.bindings import Binding
from anyshape.runtime.guard_table import GuardTable
from anyshape.shapes import SizeCheck
from anyshape.shapes.floats import LARGEST_NUMBER
from anyshape.tensor.options import CPU

if TYPE_CHECKING:
    from anyshape.jit.variant import Trace

NOT_TAKEN = object()


class FastPath:
    """It never reports anything: whatever is amiss, the call takes the usual way, which does."""

    def __init__(self, trace: Trace, parameters: Parameters, modes: Sequence[Hashable], access: TensorAccess) -> None:
        entry, recipe = trace.entry, trace.recording.result
        graph, main = entry.program.graph, entry.main
        self._entry, self._binding = entry, cast(Binding, entry.binding)
        self._record, self._note_call = trace.record, trace.note_call
        self._recipe, self._symbols = recipe, (*graph.symbols, *main.inner_symbols)
        self._gives_one_output = type(recipe) is FromOutputs and not recipe.present and not recipe.position
        self._pool, self._arena_parts = ArenaPool.shared(), main.arena_parts

        self._parameters, self._sizes, self._trace = parameters, 2 * len(parameters.table), weakref.ref(trace)
        surroundings = GuardTable()
        surroundings.same(None, current_tracer)
        surroundings.same(0, len, marks_by_tensor)
        surroundings.equal(trace.revision, dispatch.revision)
        for own, mode in zip(frontends(), modes, strict=False):
            own.guard_mode(surroundings, mode)
        frame = len(graph.symbols), main.outputs, main.outputs.stop + len(main.inner_symbols)
        watches, address = (surroundings, trace.state_guards.guards), entry.address if type(self) is FastPath else 0
        self._enter = gate(parameters.table, LARGEST_NUMBER, frame, address, access, watches)

    @staticmethod
    def of(trace: Trace, arguments: Arguments, modes: Sequence[Hashable]) -> FastPath | None:
        """For calls like this one, for which the trace was made."""
        recording = trace.recording
        homes = {*recording.homes, *((output.frontend, output.device) for output in recording.outputs)}
        if len(homes) != 1 or not trace.is_repeatable or recording.shared_records:
            return None
        ((frontend, device),) = homes
        if device != CPU or recording.graph.is_on_gpu or not frontend.access:
            return None
        try:
            parameters = Parameters(recording, arguments, frontend, trace.grown)
        except TooIntricate:
            return None
        return (_WithRecords if parameters.nodes else FastPath)(trace, parameters, modes, frontend.access)

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, or `NOT_TAKEN`."""
        start, prepacked = perf_counter(), self._binding.prepacked
        if prepacked is None:
            return NOT_TAKEN
        arena = self._pool.take(self._arena_parts)
        try:
            found = self._enter(args, kwargs, arena.address, prepacked.summary)
        except Exception:
            found = None
        self._pool.give_back(arena)
        if found is None:
            return NOT_TAKEN
        sizes = found[self._sizes]
        (record := self._record).calls += 1
        self._note_call((start, perf_counter(), record, sizes))
        if self._gives_one_output:
            return found[self._sizes + 1]
        outputs, tensors = found[self._sizes + 1 :], list(map(found.__getitem__, self._parameters.tensors))
        return self._recipe(Call(outputs, tensors, lambda: dict(zip(self._symbols, sizes, strict=True)), ()))


class _WithRecords(FastPath):
    """Native code reads the arguments and compares the state. The trace does the rest."""

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start, trace, places, arguments = perf_counter(), self._trace(), self._parameters, Arguments((), {})
        try:
            if trace is None or (found := self._enter(args, kwargs, 0, 0)) is None:
                return NOT_TAKEN
            records, words = arguments.records, found[self._sizes]
            arguments.tensors += map(found.__getitem__, places.tensors)
            records.nodes += map(found.__getitem__, places.nodes)
            records.holders += map(found.__getitem__, places.holders)
            if not trace.recording.state.isdisjoint(map(id, records.nodes)):
                return NOT_TAKEN
            frame, leases = trace.launch(self._entry, words, arguments.tensors, is_profiled=False)
        except Exception:
            return NOT_TAKEN
        found.clear()
        if isinstance(frame, SizeCheck):
            return NOT_TAKEN
        result = trace.finish(self._entry, frame, leases, [arguments], is_profiled=False)
        self._record.calls += 1
        self._note_call((start, perf_counter(), self._record, words))
        return result
