"""A variant of a compiled function: one trace's guards on Python's state, in front of its runner."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from anyshape import dispatch
from anyshape.call.arguments import Arguments
from anyshape.call.fast_path import FastPath
from anyshape.call.kv_cache import with_appends
from anyshape.call.library import frontends
from anyshape.call.runner import CallLog, Miss, Runner
from anyshape.capture.marks import marks_by_tensor
from anyshape.capture.recorder import Captured
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.sources import Source
from anyshape.graph import current_tracer
from anyshape.jit.history import History, VariantStats
from anyshape.runtime import Entry, Program
from anyshape.runtime.bindings import Bindings
from anyshape.runtime.guard_table import GuardTable
from anyshape.training.backward import TrainingRunner

logger = logging.getLogger(__name__)


def _is_current(revision: int, guards: StateGuards) -> bool:
    return revision == dispatch.revision() and guards.holds()


class Variant:
    def __init__(
        self, captured: Captured, program: Program, bindings: Bindings, stats: VariantStats, history: History
    ) -> None:
        self.captured, self.stats, self.writes_state = captured, stats, bool(captured.written)
        self._revision = dispatch.revision()
        # It is no method, since the runner holds it, and a cycle would keep the weights until a collection.
        self.is_current = partial(_is_current, self._revision, captured.state_guards)
        signature, log = with_appends(captured.signature, program.appends), CallLog(stats, history.calls.append)
        self.runner: Runner
        if any(signature.outputs[at].frontend.autograd for at in signature.needing_grad):
            self.runner = TrainingRunner(captured, program, bindings, log)
        else:
            entry = Entry(program, signature.checks, bindings.bind(program, captured.weights))
            weights = [weight.tensor for weight in captured.weights]
            self.runner = Runner(signature, entry, weights, captured.written, self.is_current, log)
        self.fast_path: FastPath | None = None
        self.awaits_fast_path = self.runner.is_repeatable and not captured.shared_objects
        if logger.isEnabledFor(logging.INFO):
            lines = (f"{'require' if check.error_template else 'guard'} {check}" for check in signature.checks)
            logger.info("%s, program %d:\n  %s", history.name, stats.program, "\n  ".join(lines) or "no conditions")
            logger.debug("%s%s", history.name, signature)

    def make_fast_path(self, arguments: Arguments, modes: Sequence[Hashable]) -> None:
        """Makes one for calls like this, if there can be one. It must turn away all that the general path would."""
        self.awaits_fast_path, guards = False, GuardTable()
        guards.same(None, current_tracer)
        guards.same(0, len, marks_by_tensor)
        guards.equal(self._revision, dispatch.revision)
        for frontend, mode in zip(frontends(), modes, strict=False):
            frontend.guard_mode(guards, mode)
        tables = guards, self.captured.state_guards.table
        self.fast_path = FastPath.of(self.runner, arguments.tensors, tables, self.captured.state)

    def describe_change(self) -> str:
        """Says why the variant is no longer current."""
        if self._revision != dispatch.revision():
            return "a kernel has been registered or removed"
        return self.captured.state_guards.describe_change() or "a weight has been given another shape or dtype"

    def allow_effects(self, effects: list[Source]) -> None:
        """Keeps variants that all write to one log or counter from making each other stale."""
        own = {source.identity for source in self.captured.effects}
        self.captured.state_guards.accept([source for source in effects if source.identity in own])

    def run(self, arguments: Arguments, start: float, is_profiled: bool) -> Any:
        """Returns the result of the call, or the `Miss` that turned it away."""
        captured, positions = self.captured, arguments.positions
        if positions and captured.shared_objects != {x: positions[x] for x in captured.state.intersection(positions)}:
            return Miss("an object that it was passed is also in its own state, or no longer is")
        if not captured.lifted:
            return self.runner.run(arguments, start, is_profiled)
        try:
            arguments.lift([slot.read()[0] for slot in captured.lifted])
            if arguments.lifted != captured.signature.lifted:
                return Miss("an attribute that the code rebinds has changed its dtype, rank or structure")
            return self.runner.run(arguments, start, is_profiled)
        finally:
            arguments.lift(())
