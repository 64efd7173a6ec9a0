"""Training through a trace: its results get a backward, which is one more native program for every shape.

Many calls have gradients on and are never differentiated. So where a call can be repeated, it runs the ordinary program
and saves nothing; the first backward repeats it, and from then on the forward saves what the backward reads.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import Context
from typing import Any

from anyshape.call.library import Frontend
from anyshape.capture.recorder import Captured
from anyshape.errors import GradientError, UnsupportedError
from anyshape.graph import Value
from anyshape.graph.flow import refusal
from anyshape.jit.history import VariantStats
from anyshape.runtime import BailOut, Entry, Program, StaleVariant, Weight
from anyshape.runtime.adapter import TensorAdapter
from anyshape.runtime.bindings import Bindings
from anyshape.runtime.executable import Frame
from anyshape.shapes import SizeCheck, Symbol
from anyshape.support.timing import stage, timed_compilation
from anyshape.system.forking import process_lock
from anyshape.tensor.options import CPU
from anyshape.training.joint_graph import MOST_HALVES, BackwardHalf, Halves, compiled_half, halves_of


def training_for(recording: Captured, program: Program, bindings: Bindings, record: VariantStats) -> Training | None:
    frontend = next((x.frontend for x in recording.outputs if x.needs_grad and x.frontend.autograd), None)
    return Training(recording, program, bindings, record, frontend) if frontend else None


class Training:
    def __init__(
        self, recording: Captured, program: Program, bindings: Bindings, record: VariantStats, frontend: Frontend
    ) -> None:
        assert frontend.autograd is not None
        self._recording, self._program, self._record = recording, program, record
        self._bindings = bindings
        self._frontend, self._autograd = frontend, frontend.autograd
        self._lock = process_lock()
        graph, written = recording.graph, recording.write_backs
        self._positions = [at for at, x in enumerate(recording.outputs) if x.needs_grad and x.frontend is frontend]

        # Of the library's own tensors: an argument's position among the call's, and the weights themselves.
        self._arguments = {
            value: at
            for value, at in zip(graph.inputs, recording.input_order, strict=False)
            if recording.homes[at][0] is frontend and not any(x.weight is None and x.position == at for x in written)
        }
        own = {
            value: x
            for value, (library, x) in zip(graph.weights, recording.weights, strict=True)
            if library is frontend
        }
        self._weights = {value: x for value, x in own.items() if not any(x is write.weight for write in written)}
        self._trained = {value: x for value, x in own.items() if x.requires_grad}
        self._leaves = {value: at for value, at in recording.leaves.items() if recording.homes[at][0] is frontend}
        outputs = [graph.outputs[at] for at in self._positions]
        changed = {write.position for write in written if write.weight is None}
        if any(changed & set(group) and set(self._leaves.values()) & set(group) for group in recording.layout.groups):
            cause = "backward is not supported where compiled code writes to memory of an argument that requires grad"
            recording.flow.refusal = refusal(cause, "pass a clone() of it")
        # Autograd would walk the history of the others too, which an earlier backward may have freed.
        reached = recording.flow.reached_from(outputs)
        if not recording.flow.refusal and not reached.isdisjoint([*self._leaves, *self._trained]):
            self._leaves = {value: at for value, at in self._leaves.items() if value in reached}
            self._trained = {value: x for value, x in self._trained.items() if value in reached}
        self._devices = [recording.homes[at][1] for at in self._leaves.values()]
        self._devices += map(frontend.device_of, self._trained.values())
        self._halves = Halves(graph, recording.flow, [*self._leaves, *self._trained], outputs)

        self._saving: Entry | None = None
        self._made: list[Value] = []  # What that gives after the function's own outputs.
        self._kept: list[Value] = []  # The arguments that a backward may read.
        self._backwards: dict[tuple[int, ...], list[_Backward]] = {}
        is_repeatable = not (graph.calls_python or written) and len(self._arguments) == len(graph.inputs)
        if is_repeatable and not halves_of(program):
            self._entry = self._entry_to(program, recording.checks, recording.weights)
        else:
            self._start_saving()

    @property
    def entry(self) -> Entry:
        """For the next call. Whoever intercepts saved tensors may count on each call saving as many."""
        return self._start_saving() if not self._saving and self._autograd.intercepts_saving() else self._entry

    def _start_saving(self) -> Entry:
        with self._lock, timed_compilation("a forward", self._record.seconds):
            if not self._saving:
                with stage("autograd"):
                    self._made, self._kept = Context().run(self._halves.saved, self._arguments, self._weights)
                forward = compiled_half(self._program, "forward", self._halves.forward(self._made))
                self._saving = self._entry = self._entry_to(forward, self._recording.checks, self._recording.weights)
            return self._saving

    def link(self, entry: Entry, frame: Frame, outputs: list[Any], arguments: Sequence[Any], is_profiled: bool) -> None:
        """Gives a history to the outputs of a call that has just run."""
        has_saved = entry is self._saving
        if has_saved:
            kept = self._saved_by(entry, frame, [arguments[self._arguments[value]] for value in self._kept])
        else:  # The caller is free to overwrite any argument that the backward itself does not read.
            kept = [self._autograd.copy(arguments[at]) for at in self._arguments.values()]
        sources = [*(arguments[at] for at in self._leaves.values()), *self._trained.values()]
        call = _Call(self, entry.sizes(frame), has_saved, is_profiled)
        results = self._autograd.link([outputs[at] for at in self._positions], sources, kept, call.backward)
        for at, result in zip(self._positions, results, strict=True):
            outputs[at] = result

    def _saved_by(self, entry: Entry, frame: Frame, arguments: list[Any]) -> list[Any]:
        wrap_output, blocks = self._adapter_of(None).wrap_output, frame[entry.outputs][len(self._recording.outputs) :]
        return [*(wrap_output(block, value.dtype) for block, value in zip(blocks, self._made, strict=True)), *arguments]

    def repeat(self, sizes: Mapping[Symbol, int], arguments: Sequence[Any]) -> list[Any]:
        """What a call would have saved."""
        entry, given = self._start_saving(), dict(zip(self._arguments, arguments, strict=True))
        frame = _run(entry, sizes, [(self._adapter_of(x), x) for x in arguments])
        assert not isinstance(frame, SizeCheck)
        for block, output in zip(frame[entry.outputs], self._recording.outputs, strict=False):
            self._adapter_of(None).wrap_output(block, output.dtype)  # That frees it.
        return self._saved_by(entry, frame, [given[value] for value in self._kept])

    def versions(self) -> dict[Value, Hashable]:
        return dict(zip(self._weights, self._autograd.versions(list(self._weights.values())), strict=True))

    def backward(self, call: _Call, saved: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        starts = tuple(at for at, gradient in enumerate(gradients) if gradient is not None)
        given = dict(zip([*self._made, *self._kept], saved, strict=True)) | self._weights
        found: list[Any] = [None] * len(self._devices)
        if not starts:
            return found
        for half, entry in self._backwards_for(starts, given, call.sizes):
            _require_unchanged(call.versions, self.versions(), half.taken)
            tensors = [*map(given.__getitem__, half.taken), *(gradients[at] for at in starts)]
            inputs = [(self._adapter_of(tensor), tensor) for tensor in tensors]
            if half.seeder:
                inputs.append((self._program.adapter_for(half.seeder, CPU), half.seeder.draw_seed()))
            try:
                frame = _run(entry, call.sizes, inputs, call.is_profiled)
            except StaleVariant:
                continue
            except BailOut as failure:
                raise UnsupportedError(f"the compiled backward cannot go on, because {failure}") from None
            if not isinstance(frame, SizeCheck):
                for at, block, value in zip(half.reached, frame[entry.outputs], half.graph.outputs, strict=True):
                    found[at] = self._program.adapter_for(self._frontend, self._devices[at]).wrap_output(
                        block, value.dtype
                    )
                return found
        raise AssertionError("a backward refused the call that it was made for")

    def _backwards_for(
        self, starts: tuple[int, ...], given: Mapping[Value, Any], sizes: Mapping[Symbol, int]
    ) -> Iterator[_Backward]:
        """Those that may serve, and then a new one."""
        current = [one for one in self._backwards.get(starts, ()) if one[0].state_guards.holds()]
        yield from current
        with self._lock, timed_compilation("a backward", self._record.seconds):
            with stage("autograd"):
                half = Context().run(self._halves.backward, self._frontend, starts, given, sizes)
            new = half, self._entry_to(compiled_half(self._program, "backward", half.graph), half.checks, half.weights)
            self._backwards[starts] = [new, *current][:MOST_HALVES]
        yield new

    def _entry_to(self, program: Program, checks: Sequence[SizeCheck], weights: Sequence[Weight]) -> Entry:
        return Entry(program, checks, self._bindings.bind(program, weights))

    def _adapter_of(self, tensor: Any) -> TensorAdapter:
        """With no tensor, for those on the program's own device."""
        home = self._recording.graph.device if tensor is None else self._frontend.device_of(tensor)
        return self._program.adapter_for(self._frontend, home)


_Backward = tuple[BackwardHalf, Entry]


class _Call:
    """One forward, until its backward."""

    def __init__(self, training: Training, sizes: Mapping[Symbol, int], has_saved: bool, is_profiled: bool) -> None:
        self._training, self.sizes, self._has_saved, self.is_profiled = training, sizes, has_saved, is_profiled
        self.versions = training.versions()
        self._repeated: list[Any] | None = None

    def backward(self, kept: Sequence[Any], gradients: Sequence[Any], may_run_again: bool) -> list[Any]:
        saved = kept if self._has_saved else self._repeated
        if saved is None:
            _require_unchanged(self.versions, self._training.versions(), list(self.versions))
            saved = self._training.repeat(self.sizes, kept)
        self._repeated = list(saved) if may_run_again and not self._has_saved else None
        return self._training.backward(self, saved, gradients)


def _require_unchanged(before: Mapping[Value, Hashable], now: Mapping[Value, Hashable], read: Sequence[Value]) -> None:
    for value in read if before != now else ():
        if before.get(value) != now.get(value):
            raise GradientError(
                f"the backward needs {value.name or 'a tensor'}, which has been modified by an inplace operation"
                " since the compiled forward read it",
                fix="call backward() before the optimiser's step, or run the forward again",
            )


def _run(
    entry: Entry, sizes: Mapping[Symbol, int], inputs: Sequence[tuple[TensorAdapter, Any]], is_profiled: bool = False
) -> Frame | SizeCheck:
    dense = [(adapter, adapter.dense(tensor)) for adapter, tensor in inputs]
    numbers = map(sizes.__getitem__, entry.program.graph.symbols)
    return (entry.call_profiled if is_profiled else entry.call)(
        [*numbers, *(adapter.address(tensor) for adapter, tensor in dense)]
    )
