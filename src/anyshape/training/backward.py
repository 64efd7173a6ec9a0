"""Training through a trace: its results get a backward, which is one more native program for every shape.

Many calls have gradients on and are never differentiated. So where a call can be repeated, it runs the ordinary program
and saves nothing; the first backward repeats it, and from then on the forward saves what the backward reads.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import Context
from typing import Any

from anyshape.call.arguments import Inputs
from anyshape.call.library import Frontend
from anyshape.call.runner import CallLog, Miss, Runner
from anyshape.call.signature import CallSignature, Placement
from anyshape.call.tree import Leaf, Node, Values
from anyshape.capture.outcomes import Captured
from anyshape.errors import GradientError, UnsupportedError
from anyshape.graph import Value
from anyshape.graph.flow import refusal
from anyshape.runtime import BailOut, Entry, Program, StaleVariant, Weight
from anyshape.runtime.bindings import Bindings
from anyshape.runtime.executable import Frame
from anyshape.shapes import SizeCheck, Symbol
from anyshape.support.timing import stage, timed_compilation
from anyshape.system.forking import process_lock
from anyshape.training.joint_graph import MOST_PROGRAMS, BackwardGraph, JointGraph, compile_for_training, programs_of


class TrainingRunner(Runner):
    """Runs the forward, and links its outputs to the library's autograd."""

    def __init__(self, captured: Captured, program: Program, bindings: Bindings, log: CallLog) -> None:
        signature, graph = captured.signature, captured.signature.graph
        frontend = next(own for at in signature.needing_grad if (own := signature.outputs[at].frontend).autograd)
        assert frontend.autograd is not None
        self._captured, self._program, self._bindings, self._seconds = captured, program, bindings, log.stats.seconds
        self._frontend, self._autograd, self._lock = frontend, frontend.autograd, process_lock()
        self._positions = [at for at in signature.needing_grad if signature.outputs[at].frontend is frontend]
        written = {mutation.target[:2] for mutation in signature.of_kind("copy")}

        # These have only the library's own tensors: an argument's position among the call's, or a weight itself.
        inputs = zip(graph.inputs, signature.input_order, strict=False)
        mine = {at for at, placement in enumerate(signature.inputs) if placement.frontend is frontend}
        self._arguments = {value: at for value, at in inputs if at in mine and ("input", at) not in written}
        pairs = zip(graph.weights, captured.weights, strict=True)
        weights = {value: x for value, (library, x) in pairs if library is frontend}
        changed = {graph.weights[at] for kind, at in written if kind == "weight"}
        self._weights = {value: x for value, x in weights.items() if value not in changed}
        self._trained = {value: x for value, x in weights.items() if x.requires_grad}
        self._leaves = {value: at for value, at in captured.leaves.items() if at in mine}
        outputs, flow = [graph.outputs[at] for at in self._positions], captured.flow
        overwritten = (group for group in signature.layout.groups if any(("input", at) in written for at in group))
        if any(set(group) & set(self._leaves.values()) for group in overwritten):
            cause = "backward is not supported where compiled code writes to memory of an argument that requires grad"
            flow.refusal = refusal(cause, "pass a clone() of it")
        # Autograd would walk the history of the others too, which an earlier backward may have freed.
        reached = flow.reached_from(outputs)
        if not flow.refusal and not reached.isdisjoint([*self._leaves, *self._trained]):
            self._leaves = {value: at for value, at in self._leaves.items() if value in reached}
            self._trained = {value: x for value, x in self._trained.items() if value in reached}
        self._gradients = [signature.inputs[at] for at in self._leaves.values()]
        self._gradients += self._placements(self._trained.values())
        self._joint = JointGraph(graph, flow, [*self._leaves, *self._trained], outputs)

        self._saving: Entry | None = None
        self._made: list[Value] = []  # The saving forward gives these after the function's own outputs.
        self._kept: list[Value] = []  # A backward may read these arguments.
        self._backwards: dict[tuple[int, ...], list[tuple[BackwardGraph, Runner]]] = {}
        is_repeatable = not (graph.calls_python or written) and len(self._arguments) == len(graph.inputs)
        saves = not is_repeatable or programs_of(program)
        entry = self._start_saving() if saves else self._entry_to(program, signature.checks, captured.weights)
        super().__init__(signature, entry, [weight.tensor for weight in captured.weights], captured.written, None, log)
        self.is_repeatable = False

    def _lacks_backward(self, frontend: object) -> bool:
        return frontend is not self._frontend

    def run(self, inputs: Inputs, start: float = 0.0, is_profiled: bool = False) -> Any:
        if not self._saving and self._autograd.intercepts_saving():  # A hook may count on each call saving as many.
            self._start_saving()
        return super().run(inputs, start, is_profiled)

    def _start_saving(self) -> Entry:
        with self._lock, timed_compilation("a forward", self._seconds):
            if not self._saving:
                with stage("autograd"):
                    self._made, self._kept = Context().run(self._joint.saved, self._arguments, self._weights)
                forward = compile_for_training(self._program, "forward", self._joint.forward(self._made))
                self._saving = self._entry_to(forward, self._captured.signature.checks, self._captured.weights)
                self.entry = self._saving
            return self._saving

    def _before_commit(
        self, entry: Entry, frame: Frame, outputs: list[Any], values: Values, inputs: Inputs, is_profiled: bool
    ) -> None:
        arguments = inputs.tensors
        if has_saved := entry is self._saving:
            wrap = self._program.adapter_for(self._frontend, self._program.graph.device).wrap_output
            blocks = zip(frame[entry.outputs][len(outputs) :], self._made, strict=True)
            kept = [wrap(block, value.dtype) for block, value in blocks]
            kept += [arguments[self._arguments[value]] for value in self._kept]
        else:  # The caller is free to overwrite any argument that the backward itself does not read.
            kept = [self._autograd.copy(arguments[at]) for at in self._arguments.values()]
        sources = [*(arguments[at] for at in self._leaves.values()), *self._trained.values()]
        call = _Call(self, values.sizes(), has_saved, is_profiled)
        results = self._autograd.link([outputs[at] for at in self._positions], sources, kept, call.backward)
        for at, result in zip(self._positions, results, strict=True):
            outputs[at] = result
        super()._before_commit(entry, frame, outputs, values, inputs, is_profiled)

    def repeat(self, sizes: Mapping[Symbol, int], arguments: Sequence[Any]) -> list[Any]:
        """Runs a forward again, and returns what it would have saved."""
        entry, given = self._start_saving(), dict(zip(self._arguments, arguments, strict=True))
        outputs = [Placement(self._frontend, self._program.graph.device)] * len(entry.program.graph.outputs)
        made = _run(_flat_runner(entry, self._placements(arguments), outputs), sizes, arguments)
        return [*made[len(self.signature.outputs) :], *(given[value] for value in self._kept)]

    def versions(self) -> dict[Value, Hashable]:
        return dict(zip(self._weights, self._autograd.versions(list(self._weights.values())), strict=True))

    def backward(self, call: _Call, saved: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        starts = tuple(at for at, gradient in enumerate(gradients) if gradient is not None)
        given = dict(zip([*self._made, *self._kept], saved, strict=True)) | self._weights
        if not starts:
            return [None] * len(self._gradients)
        for backward, runner in self._backwards_for(starts, given, call.sizes):
            _require_unchanged(call.versions, self.versions(), backward.taken)
            tensors = [*map(given.__getitem__, backward.taken), *(gradients[at] for at in starts)]
            try:
                found = _run(runner, call.sizes, tensors, call.is_profiled)
            except StaleVariant:
                continue
            except BailOut as failure:
                raise UnsupportedError(f"the compiled backward cannot go on, because {failure}") from None
            if not isinstance(found, Miss):
                return list(map(dict(zip(backward.reached, found, strict=True)).get, range(len(self._gradients))))
        raise AssertionError("a backward refused the call that it was made for")

    def _backwards_for(
        self, starts: tuple[int, ...], given: Mapping[Value, Any], sizes: Mapping[Symbol, int]
    ) -> Iterator[tuple[BackwardGraph, Runner]]:
        """Yields the backwards that may serve, and then a new one."""
        current = [one for one in self._backwards.get(starts, ()) if one[0].state_guards.holds()]
        yield from current
        with self._lock, timed_compilation("a backward", self._seconds):
            with stage("autograd"):
                new = Context().run(self._joint.backward, self._frontend, starts, given, sizes)
            entry = self._entry_to(compile_for_training(self._program, "backward", new.graph), new.checks, new.weights)
            inputs = self._placements(map(given.__getitem__, new.taken))
            inputs += (self.signature.outputs[self._positions[at]] for at in starts)
            runner = _flat_runner(entry, inputs, [self._gradients[at] for at in new.reached], new.seeder)
            self._backwards[starts] = [(new, runner), *current][:MOST_PROGRAMS]
        yield new, runner

    def _entry_to(self, program: Program, checks: Sequence[SizeCheck], weights: Sequence[Weight]) -> Entry:
        return Entry(program, checks, self._bindings.bind(program, weights))

    def _placements(self, tensors: Iterable[Any]) -> list[Placement]:
        return [Placement(self._frontend, self._frontend.device_of(tensor)) for tensor in tensors]


def _flat_runner(
    entry: Entry, inputs: Sequence[Placement], outputs: Sequence[Placement], seeder: Frontend | None = None
) -> Runner:
    """Returns a runner that takes a list of tensors and the value of every symbol, and returns a list of tensors."""
    graph = entry.program.graph
    tensors = Node(tuple, tuple(Leaf("input", at) for at in range(len(inputs))))
    results = Node(list, tuple(Leaf("output", at) for at in range(len(outputs))))
    orders, arguments = (range(len(inputs)), range(len(graph.symbols))), (tensors, Node(dict, (), ()))
    signature = CallSignature(
        graph, arguments, results, entry.checks, *orders, inputs=inputs, outputs=outputs, seeder=seeder
    )
    return Runner(signature, entry)


def _run(runner: Runner, sizes: Mapping[Symbol, int], tensors: Sequence[Any], is_profiled: bool = False) -> Any:
    numbers = list(map(sizes.__getitem__, runner.signature.graph.symbols))
    return runner.run(Inputs(list(tensors), numbers, [], []), is_profiled=is_profiled)


class _Call:
    """One forward, until its backward."""

    def __init__(self, runner: TrainingRunner, sizes: Mapping[Symbol, int], has_saved: bool, is_profiled: bool) -> None:
        self._runner, self.sizes, self._has_saved, self.is_profiled = runner, sizes, has_saved, is_profiled
        self.versions = runner.versions()
        self._repeated: list[Any] | None = None

    def backward(self, kept: Sequence[Any], gradients: Sequence[Any], may_run_again: bool) -> list[Any]:
        saved = kept if self._has_saved else self._repeated
        if saved is None:
            _require_unchanged(self.versions, self._runner.versions(), list(self.versions))
            saved = self._runner.repeat(self.sizes, kept)
        self._repeated = list(saved) if may_run_again and not self._has_saved else None
        return self._runner.backward(self, saved, gradients)


def _require_unchanged(before: Mapping[Value, Hashable], now: Mapping[Value, Hashable], read: Sequence[Value]) -> None:
    for value in read if before != now else ():
        if before.get(value) != now.get(value):
            raise GradientError(
                f"the backward needs {value.name or 'a tensor'}, which has been modified by an inplace operation"
                " since the compiled forward read it",
                fix="call backward() before the optimiser's step, or run the forward again",
            )
