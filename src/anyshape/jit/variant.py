"""A variant of a compiled function: one trace's guards on Python's state, in front of its runner."""

from __future__ import annotations

import logging
import math
from _thread import _count
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any

from anyshape import dispatch
from anyshape.backends.llvm.toolchain import IMPORTING
from anyshape.call.arguments import Arguments
from anyshape.call.fast_path import FastPath
from anyshape.call.kv_cache import with_appends
from anyshape.call.library import frontends
from anyshape.call.runner import CallLog, Miss, Runner
from anyshape.call.tree import Node, Tree, walk
from anyshape.capture.marks import marks_by_tensor
from anyshape.capture.outcomes import Captured
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.lifting import replaced_objects
from anyshape.capture.state.sources import holder_id
from anyshape.graph import current_tracer
from anyshape.jit.claims import CALLBACK_PATIENCE, Claim, ClaimingFastPath, Conflict, Reach, watch_writes
from anyshape.jit.history import History, VariantStats
from anyshape.runtime import Entry, Program
from anyshape.runtime.adapter import MemoryExtent, TensorAdapter
from anyshape.runtime.bindings import Bindings
from anyshape.runtime.guard_table import GuardTable
from anyshape.training.ends import Ends

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Changed(Miss):
    """The state that the variant read has changed."""


def _is_current(revision: int, guards: StateGuards) -> bool:
    return revision == dispatch.revision() and guards.holds()


def _stateful_parameters(positional: Node, keywords: Node) -> tuple[list[int], list[str] | None]:
    """Returns the positions and the names of the stateful arguments. It gives no names if one is inside another."""

    def is_stateful(tree: Tree) -> bool:
        return isinstance(tree, Node) and tree.position is not None

    plain = (x for x in (*positional.children, *keywords.children) if not is_stateful(x))
    names = [name for name, x in zip(keywords.keys or (), keywords.children, strict=True) if is_stateful(x)]
    is_nested = any(is_stateful(x) for tree in plain for _, x in walk(tree))
    return [at for at, x in enumerate(positional.children) if is_stateful(x)], None if is_nested else names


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
        targets = [mutation.target for mutation in captured.signature.mutations]
        self._written_inputs = sorted({x.which for x in targets if x.kind == "input"})
        self._written_weights = [captured.weights[at] for at in {x.which for x in targets if x.kind == "weight"}]
        buffers = (id(weight.tensor) for weight in self._written_weights)
        self._state = frozenset([*map(holder_id, (*captured.written, *captured.lifted)), *buffers])
        self._changes_objects = any(x.kind == "object" for x in targets)
        self._patience = CALLBACK_PATIENCE if captured.signature.graph.calls_python else math.inf
        self.has_effects = bool(targets or self._state)
        self._revision, self._has_argument_guards = dispatch.revision(), bool(captured.argument_guards)
        # It is no method, since the runner holds it, and a cycle would keep the weights until a collection.
        self.is_current = partial(_is_current, self._revision, captured.state_guards)
        signature, log = with_appends(captured.signature, program.appends), CallLog(stats, history.calls.append)
        self.runner: Runner
        if ends:
            with IMPORTING:
                from anyshape.training.runner import TrainingRunner

            self.runner = TrainingRunner(captured, ends, program, bindings, log)
        else:
            entry = Entry(program, signature.checks, bindings.bind(program, captured.weights))
            weights = [weight.tensor for weight in captured.weights]
            self.runner = Runner(signature, entry, weights, captured.written, self.is_current, log)
        self.fast_path: FastPath | ClaimingFastPath | None = None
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
        self.fast_path = path = FastPath.of(self.runner, arguments.tensors, tables, self.captured.state, test)
        if path and self._changes_objects:
            self.fast_path = ClaimingFastPath(path, *_stateful_parameters(*self.captured.signature.arguments))

    def claim(self, arguments: Arguments, reach: Reach) -> Claim:
        """Returns a claim on all that a call changes."""
        return Claim(
            list(map(id, arguments.objects)) if self._changes_objects else (),
            self._state,
            partial(self._written_memory, arguments),
            [id(arguments.tensors[at]) for at in self._written_inputs if at < len(arguments.tensors)],
            reach if self._state or self._written_inputs else None,  # Threads seldom share a KV cache.
            self._patience,
        )

    def _written_tensors(self, arguments: Arguments, with_inputs: bool = True) -> list[tuple[TensorAdapter, Any]]:
        """Another thread may ask, while the call is adding or removing its lifted tensors."""
        given = list(zip(arguments.frontends.copy(), arguments.tensors.copy(), strict=False)) * with_inputs
        return [*self._written_weights, *(given[at] for at in self._written_inputs if at < len(given))]

    def _written_memory(self, arguments: Arguments) -> Iterator[MemoryExtent]:
        for adapter, tensor in self._written_tensors(arguments):
            with suppress(Exception):  # Its own call reports a tensor that has no memory.
                yield adapter.memory_extent(tensor)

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
        if not self.has_effects:
            return self._miss(arguments) or self.runner.run(arguments, start, is_profiled)
        lifted = self._lifted_values()
        try:
            if lifted:
                arguments.lift(lifted)
                if arguments.lifted != self.captured.signature.lifted:
                    return Changed("an attribute that the code rebinds has changed its dtype, rank or structure")
            if _count():  # Python has started other threads.
                written = self._written_tensors(arguments, not arguments.objects)  # Threads share no KV cache.
                arguments.before_commit = partial(self._refuse_conflict, lifted, watch_writes(written))
            del lifted
            return self._miss(arguments) or self.runner.run(arguments, start, is_profiled)
        finally:
            arguments.before_commit = None
            if self.captured.lifted:
                arguments.lift(())

    def _lifted_values(self) -> list[Any]:
        return [slot.read()[0] for slot in self.captured.lifted]

    def _refuse_conflict(self, lifted: list[Any], refuse_writes: Callable[[], None]) -> None:
        # An operator that Python runs may itself change the state that is guarded.
        is_current = not self.captured.written or self.captured.signature.graph.calls_python or self.is_current()
        if not (is_current and all(map(is_, lifted, self._lifted_values()))):
            raise Conflict
        refuse_writes()

    def _miss(self, arguments: Arguments) -> Miss | None:
        captured, positions = self.captured, arguments.positions
        if positions and captured.shared_objects != {x: positions[x] for x in captured.state.intersection(positions)}:
            return Miss("an object that it was passed is also in its own state, or no longer is")
        if captured.written and not captured.changed.isdisjoint(arguments.copied):
            return Miss("a container that it was passed is also one that it changes")
        reason = self._has_argument_guards and captured.argument_guards.failure(arguments.tensors)
        return Changed(reason) if reason else None
