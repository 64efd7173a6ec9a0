"""Training through a trace: its results get a backward, which is one more native program for every shape.

Many calls have gradients on and are never differentiated. So where a call can be repeated, it runs the ordinary program
and saves nothing; the first backward repeats it, and from then on the forward saves what the backward reads.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref

from anyshape.call.arguments import Inputs
from anyshape.call.runner import CallLog, Runner
from anyshape.call.signature import Placement
from anyshape.call.tree import Values, builder
from anyshape.capture.outcomes import Captured
from anyshape.graph import Value
from anyshape.passes.min_cut_partition import CopyOf, SavedKey
from anyshape.runtime import Entry, Program, Weight
from anyshape.runtime.bindings import Bindings
from anyshape.runtime.executable import Frame
from anyshape.shapes import Symbol
from anyshape.support.timing import stage, timed_compilation
from anyshape.system.forking import process_lock
from anyshape.training.backwards import Backwards, Compiler, Forward, flat_runner, run_flat
from anyshape.training.ends import Ends
from anyshape.training.joint_graph import Request, Saved, compile_for_training, programs_of
from anyshape.training.linking import link
from anyshape.training.snapshot import Snapshot
from anyshape.training.topology import components_of

_Originals = Mapping[Value, tuple[ref[Any], Hashable]]  # These are arguments that were copied, with their versions.


class TrainingRunner(Runner):
    """Runs the forward, and links its outputs to the library's autograd."""

    def __init__(self, captured: Captured, ends: Ends, program: Program, bindings: Bindings, log: CallLog) -> None:
        signature, graph, frontend = captured.signature, captured.signature.graph, ends.frontend
        assert frontend.autograd is not None
        self._captured, self._ends, self._autograd, self._lock = captured, ends, frontend.autograd, process_lock()
        self._compiler = compiler = Compiler(frontend, frontend.autograd, program, bindings, log.stats.seconds)
        self._views = [builder(tree) for _, tree in captured.views]
        sources = [*(signature.inputs[at] for at in ends.leaves.values()), *compiler.placements(ends.trained.values())]
        points = [signature.outputs[at] for at in ends.positions]
        points += [Placement(frontend, graph.device)] * len(self._views)
        self._backwards = Backwards(compiler, ends.joint, lambda x: sources if x.target is None else [points[x.target]])
        self._components = components_of(
            graph, captured.flow, ends.joint.leaves, ends.joint.points, len(ends.positions), ends.visible
        )

        self._saving: Entry | None = None
        self._saved = Saved([], [], set(), [])
        self._snapshot: Snapshot | None = None
        has_all_inputs = len(ends.arguments) == len(graph.inputs) and len(ends.weights) == len(graph.weights)
        is_repeatable = has_all_inputs and not (graph.calls_python or signature.of_kind("copy"))
        # A snapshot would have to hash a weight that is read live, at each call.
        saves = not is_repeatable or programs_of(program) or graph.unfoldable
        entry = self._start_saving() if saves else compiler.entry_to(program, signature.checks, captured.weights)
        super().__init__(signature, entry, [weight.tensor for weight in captured.weights], captured.written, None, log)
        self.is_repeatable = False

    def _lacks_backward(self, frontend: object) -> bool:
        return frontend is not self._ends.frontend

    def run(self, inputs: Inputs, start: float = 0.0, is_profiled: bool = False) -> Any:
        if not self._saving:
            self._snapshot = snapshot = self._snapshot or Snapshot.of(self._ends.frontend, self._ends.weights)
            # A hook may count on each call saving as many tensors, and weights that change are being trained.
            if self._autograd.intercepts_saving() or not snapshot.is_current():
                self._start_saving()
        return super().run(inputs, start, is_profiled)

    def _start_saving(self) -> Entry:
        compiler, ends = self._compiler, self._ends
        with self._lock, timed_compilation("a forward", compiler.seconds):
            if not self._saving:
                with stage("autograd"):
                    self._saved = Context().run(ends.joint.saved, ends.arguments, ends.weights)
                forward = compile_for_training(compiler.program, "forward", ends.joint.forward(self._saved.made))
                self._saving = compiler.entry_to(forward, self._captured.signature.checks, self._captured.weights)
                self.entry, self._snapshot = self._saving, None
            return self._saving

    def _before_commit(
        self, entry: Entry, frame: Frame, outputs: list[Any], values: Values, inputs: Inputs, is_profiled: bool
    ) -> None:
        ends, autograd, arguments, snapshot = self._ends, self._autograd, inputs.tensors, None
        originals: _Originals = {}
        kept: dict[SavedKey, Any]
        if entry is self._saving:
            program = self._compiler.program
            wrap = program.adapter_for(ends.frontend, program.graph.device).wrap_output
            blocks = zip(frame[entry.outputs][len(outputs) :], self._saved.made, self._saved.keys, strict=True)
            kept = {key: wrap(block, value.dtype) for block, value, key in blocks}
            kept.update((value, arguments[ends.arguments[value]]) for value in self._saved.arguments)
        else:  # The caller is free to overwrite any argument that the backward itself does not read.
            kept = {value: autograd.copy(arguments[at]) for value, at in ends.arguments.items()}
            given = [arguments[at] for at in ends.arguments.values()]
            originals = dict(
                zip(ends.arguments, zip(map(ref, given), autograd.versions(given), strict=True), strict=True)
            )
            snapshot = self._snapshot or Snapshot.of(ends.frontend, ends.weights)
        leaves, trained = [arguments[at] for at in ends.leaves.values()], ends.trained.values()
        versions = dict(zip(ends.weights, autograd.versions(list(ends.weights.values())), strict=True))
        histories = [*map(autograd.history_of, leaves), *trained]
        pinned = {value: ends.frontend.views["detach"](ends.weights[value]) for value in self._saved.viewed}
        forward = Forward(values.sizes(), ends.weights, versions, pinned, histories, {}, is_profiled)
        points = _Points(ends.positions, outputs, self._views, values, forward.results)
        for component in self._components:
            own = kept
            if component.may_read and not snapshot:
                own = {x: kept[x] for x in kept if (x.value if isinstance(x, CopyOf) else x) in component.may_read}
            call = _Call(forward, list(own), snapshot, originals)
            link(
                autograd, component, points, [*leaves, *trained], list(own.values()), partial(self._differentiate, call)
            )
        super()._before_commit(entry, frame, outputs, values, inputs, is_profiled)

    def _differentiate(
        self, call: _Call, request: Request, kept: Sequence[Any], gradients: Sequence[Any]
    ) -> Mapping[int, Any]:
        forward, saved = call.forward, dict(zip(call.kept, kept, strict=True))
        if call.snapshot:
            saved = call.repeated or self._repeat(forward.sizes, saved, call.snapshot)
            call.repeated = saved if self._autograd.current_pass().keeps_graph else None
            for value in self._saved.arguments:  # Derivatives see a write through `.data`, as they do in later calls.
                find, version = call.originals[value]
                if (original := find()) is not None and self._autograd.versions([original]) == [version]:
                    saved = saved | {value: original}
            forward = forward._replace(pinned=call.snapshot.moved(self._saved.viewed, forward.weights))
        found = self._backwards.run(forward, request, saved, gradients)
        return found if request.target is None else dict(zip([request.target], found.values(), strict=False))

    def _repeat(
        self, sizes: Mapping[Symbol, int], given: Mapping[SavedKey, Any], snapshot: Snapshot
    ) -> dict[SavedKey, Any]:
        """Runs a forward again, and returns what it would have saved."""
        compiler, entry = self._compiler, self._start_saving()
        if not snapshot.is_current():
            weights = [Weight(compiler.frontend.reader_of(x), x) for x in snapshot.earlier_weights()]
            entry = compiler.entry_to(entry.program, entry.checks, weights)
        outputs = [Placement(compiler.frontend, entry.program.graph.device)] * len(entry.program.graph.outputs)
        made = run_flat(flat_runner(entry, compiler.placements(given.values()), outputs), sizes, list(given.values()))
        saved = dict(zip(self._saved.keys, made[len(self.signature.outputs) :], strict=True))
        return saved | {value: given[value] for value in self._saved.arguments}


@dataclass(slots=True)
class _Call:
    """One forward, until its backward."""

    forward: Forward
    kept: list[SavedKey]
    snapshot: Snapshot | None  # If it has one, it has saved nothing, and what it keeps are its arguments.
    originals: _Originals
    repeated: dict[SavedKey, Any] | None = None


@dataclass(slots=True)
class _Points:
    positions: Sequence[int]
    outputs: list[Any]
    views: Sequence[Callable[[Values], Any]]
    values: Values
    linked: dict[int, Callable[[], Any]]

    def __getitem__(self, at: int) -> Any:
        view = at - len(self.positions)
        return self.outputs[self.positions[at]] if view < 0 else self.views[view](self.values)

    def __setitem__(self, at: int, result: Any) -> None:
        self.outputs[self.positions[at]], self.linked[at] = result, ref(result)
