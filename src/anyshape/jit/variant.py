"""A variant of a compiled function: one trace's guards on Python's state, in front of its runner."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from anyshape import dispatch
from anyshape.call.arguments import Arguments
from anyshape.call.fast_path import FastPath
from anyshape.call.kv_cache import with_appends
from anyshape.call.library import frontends
from anyshape.call.runner import CallLog, Miss, Runner
from anyshape.capture.marks import marks_by_tensor
from anyshape.capture.outcomes import Captured
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.lifting import replaced_objects
from anyshape.graph import current_tracer
from anyshape.jit.history import History, VariantStats
from anyshape.runtime import Entry, Program
from anyshape.runtime.bindings import Bindings
from anyshape.runtime.guard_table import GuardTable
from anyshape.training.ends import Ends
from anyshape.training.runner import TrainingRunner

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Changed(Miss):
    """The state that the variant read has changed."""


def _is_current(revision: int, guards: StateGuards) -> bool:
    return revision == dispatch.revision() and guards.holds()


class Variant:
    def __init__(
        self,
        captured: Captured,
        ends: Ends | None,
        program: Program,
        bindings: Bindings,
        stats: VariantStats,
        history: History,
    ) -> None:
        self.captured, self.stats = captured, stats
        writes_weights = any(mutation.target.kind == "weight" for mutation in captured.signature.mutations)
        self.has_state = bool(captured.written or captured.lifted or writes_weights)
        self._revision, self._has_argument_guards = dispatch.revision(), bool(captured.argument_guards)
        # It is no method, since the runner holds it, and a cycle would keep the weights until a collection.
        self.is_current = partial(_is_current, self._revision, captured.state_guards)
        signature, log = with_appends(captured.signature, program.appends), CallLog(stats, history.calls.append)
        self.runner: Runner
        if ends:
            self.runner = TrainingRunner(captured, ends, program, bindings, log)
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
        test = self.captured.argument_guards.failure if self.captured.argument_guards else None
        self.fast_path = FastPath.of(self.runner, arguments.tensors, tables, self.captured.state, test)

    @property
    def is_registered(self) -> bool:
        """Whether the dispatcher still has the kernels that it was traced with."""
        return self._revision == dispatch.revision()

    def describe_change(self) -> str:
        """Says why the variant is no longer current."""
        if not self.is_registered:
            return "a kernel has been registered or removed"
        return self.captured.state_guards.first_change() or "a weight has been given another shape or dtype"

    def replaced_objects(self) -> list[object]:
        """Returns the tensors and the objects that it keeps alive, though the state no longer holds them."""
        return replaced_objects(self.captured.state_guards.changes())

    def run(self, arguments: Arguments, start: float, is_profiled: bool) -> Any:
        """Returns the result of the call, or the `Miss` that turned it away."""
        if not self.captured.lifted:
            return self._miss(arguments) or self.runner.run(arguments, start, is_profiled)
        try:
            arguments.lift([slot.read()[0] for slot in self.captured.lifted])
            if arguments.lifted != self.captured.signature.lifted:
                return Changed("an attribute that the code rebinds has changed its dtype, rank or structure")
            return self._miss(arguments) or self.runner.run(arguments, start, is_profiled)
        finally:
            arguments.lift(())

    def _miss(self, arguments: Arguments) -> Miss | None:
        captured, positions = self.captured, arguments.positions
        if positions and captured.shared_objects != {x: positions[x] for x in captured.state.intersection(positions)}:
            return Miss("an object that it was passed is also in its own state, or no longer is")
        if captured.written and not captured.changed.isdisjoint(arguments.copied):
            return Miss("a container that it was passed is also one that it changes")
        reason = self._has_argument_guards and captured.argument_guards.failure(arguments.tensors)
        return Changed(reason) if reason else None
