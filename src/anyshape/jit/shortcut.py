"""A call like the last one skips nearly all of our Python, if its arguments are not nested and it changes nothing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from anyshape import dispatch
from anyshape.backends.cpu import abi
from anyshape.containers import is_container
from anyshape.graph import current_tracer
from anyshape.jit.arguments import LARGEST_NUMBER, Arguments, is_symbolic_number
from anyshape.jit.frontend import Frontend, frontends
from anyshape.jit.marks import marks_by_tensor
from anyshape.jit.results import Call, FromOutputs
from anyshape.runtime.arenas import ArenaPool
from anyshape.runtime.bindings import Binding
from anyshape.runtime.gate import Kind, Parameter, TensorAccess, gate, rank_and_dtype
from anyshape.runtime.watch import Watch
from anyshape.tensor.options import CPU

if TYPE_CHECKING:
    from anyshape.jit.trace import Trace

NOT_TAKEN = object()


class Shortcut:
    """It never reports anything: whatever is amiss, the call takes the usual way, which does."""

    def __init__(self, trace: Trace, arguments: Arguments, modes: Sequence[Hashable], frontend: Frontend) -> None:
        access = frontend.access
        assert access is not None
        entry, recipe = trace.entry, trace.recording.result
        graph, main = entry.program.graph, entry.main
        self._entry, self._binding = entry, cast(Binding, entry.binding)
        self._record, self._note_call = trace.record, trace.note_call
        self._recipe, self._symbols = recipe, (*graph.symbols, *main.inner_symbols)
        self._gives_one_output = type(recipe) is FromOutputs and not recipe.present and not recipe.position
        self._pool, self._arena_parts = ArenaPool.shared(), main.arena_parts

        values, tensors = (*arguments.args, *arguments.kwargs.values()), set(map(id, arguments.tensors))
        self._places_of_tensors = [place for place, value in enumerate(values) if id(value) in tensors]
        self._kept = [*arguments.kwargs, *(type(value) if id(value) in tensors else value for value in values)]
        surroundings = Watch()
        surroundings.same(None, current_tracer)
        surroundings.same(0, len, marks_by_tensor)
        surroundings.equal(trace.revision, dispatch.revision)
        for own, mode in zip(frontends(), modes, strict=False):
            own.watch_mode(surroundings, mode)
        frame = len(graph.symbols), main.outputs, main.outputs.stop + len(main.inner_symbols)
        parameters = _parameters(trace, arguments, frontend, access)
        self._enter = gate(
            parameters, LARGEST_NUMBER, frame, entry.address, access, (surroundings, trace.snapshot.watch)
        )

    @staticmethod
    def of(trace: Trace, arguments: Arguments, modes: Sequence[Hashable]) -> Shortcut | None:
        """For calls like this one, for which the trace was made."""
        values, recording = (*arguments.args, *arguments.kwargs.values()), trace.recording
        homes = {*recording.homes, *((output.frontend, output.device) for output in recording.outputs)}
        if len(homes) != 1 or not trace.only_computes or any(is_container(type(value)) for value in values):
            return None
        ((frontend, device),), tensors = homes, set(map(id, arguments.tensors))
        if device != CPU or trace.entry.program.graph.is_on_gpu or not frontend.access or arguments.records.nodes:
            return None
        has_repeats = sum(id(value) in tensors for value in values) > len(tensors)
        return None if has_repeats else Shortcut(trace, arguments, modes, frontend)

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, or `NOT_TAKEN`."""
        start, prepared = perf_counter(), self._binding.prepared
        if prepared is None:
            return NOT_TAKEN
        arena = self._pool.take(self._arena_parts)
        try:
            found = self._enter(args, kwargs, arena.address, prepared.summary)
        except Exception:
            found = None
        self._pool.give_back(arena)
        if found is None:
            return NOT_TAKEN
        self._record.calls += 1
        self._note_call((start, perf_counter(), self._record, found[0]))
        if self._gives_one_output:
            return found[1]
        tensors = list(map((*args, *kwargs.values()).__getitem__, self._places_of_tensors))
        return self._recipe(Call(found[1:], tensors, lambda: dict(zip(self._symbols, found[0], strict=True)), ()))


def _parameters(trace: Trace, arguments: Arguments, frontend: Frontend, access: TensorAccess) -> list[Parameter]:
    recording, word = trace.recording, abi.HEADER_WORDS
    tensors: dict[int, tuple[int, ...]] = {}
    for number, position in enumerate(recording.input_order):
        tensor, address = arguments.tensors[position], abi.HEADER_WORDS + len(recording.graph.symbols) + number
        kind = rank_and_dtype(tensor.ndim, frontend.dtype_of(tensor))
        tensors[id(tensor)] = word, address, kind, id(access.needs_grad(tensor))
        word += tensor.ndim
    numbers = (word + recording.number_order.index(position) for position in range(len(arguments.numbers)))
    parameters = []
    for keyword, value in (*((0, x) for x in arguments.args), *((id(k), x) for k, x in arguments.kwargs.items())):
        if id(value) in tensors:
            parameters.append(Parameter(Kind.TENSOR, keyword, id(type(value)), *tensors[id(value)]))
        elif is_symbolic_number(value):
            number_kind = Kind.FLOAT if type(value) is float else Kind.INTEGER
            parameters.append(Parameter(number_kind, keyword, id(type(value)), next(numbers)))
        else:
            parameters.append(Parameter(Kind.CONSTANT, keyword, id(value)))
    return parameters
