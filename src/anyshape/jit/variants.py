"""The variants of a compiled function: finds the one that serves a call, or traces a new one."""

from __future__ import annotations

import copy
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from anyshape.call.arguments import Arguments
from anyshape.call.fast_path import FastPath
from anyshape.call.kv_cache import appendable_inputs
from anyshape.call.library import Frontend, frontends
from anyshape.call.runner import Miss
from anyshape.capture.marks import Mark, marks_by_tensor
from anyshape.capture.outcomes import Abandoned, Captured, is_refusal
from anyshape.capture.recorder import NewStatefulKind, Recorder
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.lifting import set_from_outside
from anyshape.capture.state.sources import FREED, holder_id
from anyshape.errors import DataDependentError, Error, OutOfMemoryError, StorageError
from anyshape.introspect.observation import RunEagerly
from anyshape.jit.budget import Budget
from anyshape.jit.claims import CALLBACK_PATIENCE, TRACE_PATIENCE, Claim, ClaimingFastPath, Conflict, released_since
from anyshape.jit.differences import describe
from anyshape.jit.fallbacks import fallbacks_in, warn_of_fallbacks
from anyshape.jit.frame_state import FrameState
from anyshape.jit.history import PROFILED, VariantStats
from anyshape.jit.lifetimes import Lifetimes, objects_in
from anyshape.jit.options import Options
from anyshape.jit.parts import Family
from anyshape.jit.precision import applicable_precision, with_precision
from anyshape.jit.sweeping import sweep, watch
from anyshape.jit.uncompiled import Refusal, Uncompiled, as_error
from anyshape.jit.variant import Changed, Variant
from anyshape.runtime import BailOut, Program, StaleVariant
from anyshape.support.journal import start_pass
from anyshape.support.timing import stage, timed_compilation
from anyshape.training.ends import Ends

_FAST_PATHS_TRIED = 4
_CHEAP_MISS = 2e-4  # A fast path that fails later than this many seconds into its program is dropped.
_NO_BETTER_IN_PYTHON = OutOfMemoryError, StorageError
_NEW_ARGUMENTS = Miss("its arguments differ from all before in a dtype, a rank, a Python value or their structure")

_Key = tuple[Hashable, ...]  # It is the spec of the arguments, and then the mode of each front end.
_Misses = list[tuple[Variant, Miss]]


@dataclass(slots=True)
class _OtherBranch(Miss):
    """The data took another branch than the variant's."""

    seconds: float = 0.0


def _following(is_final: bool = False, reason: str = "another thread is running it in Python") -> Uncompiled:
    return Uncompiled(reason, is_final=is_final, may_split=True, is_quiet=True, follows=True)


class Variants:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        options: Options,
        owner: Frontend | None,
        family: Family,
        part: str | None,
    ) -> None:
        """`part` is its name in reports, if it serves a part of a split call."""
        self._function, self._name, self._options, self._family, self.part = function, name, options, family, part
        self._lock, self._budget = family.lock, Budget(options.max_programs, family.programs)
        self.shapes = FrameState(options.shapes, options.profile_runs)
        self.recorder = Recorder(function, owner, self.shapes, options.padding, not options.strict)
        # They belong to the variants that last served a call in Python.
        self.fast_paths: tuple[FastPath | ClaimingFastPath, ...] = ()
        self._each: dict[Hashable, tuple[Variant, ...]] = {}
        self._refusals: dict[Hashable, Refusal] = {}
        self._is_partly_known = False  # If so, a trace has stopped early, and the rest of the code may change anything.
        self._marks_seen: dict[Hashable, dict[int, dict[int, Mark]]] = {}
        self._times_set: Counter[Hashable] = Counter()
        self._replaced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lifetimes = Lifetimes(self.forget)
        self._changed: set[int] = set()  # Its traces have changed the state that these hold.
        self._traced_at = 0.0

    def __iter__(self) -> Iterator[Variant]:
        return itertools.chain(*self._each.values())

    def obstacles(self) -> list[str]:
        return list(dict.fromkeys(refusal.reason for refusal in self._refusals.values()))

    def suspects(self) -> list[object]:
        return self._lifetimes.suspects()

    def forget(self, dead: Collection[int] = ()) -> None:
        """Drops what it knows of objects that have died, or that have these ids."""
        if not self._lock.acquire(blocking=False):  # The next sweep will do it.
            return
        try:
            gone, keys = self._lifetimes.take_ended(dead)
            for key in keys:
                self._budget.forget(key, sum(one.stats.calls <= 1 for one in self._each.get(key, ())))
                self._marks_seen.pop(key, None)
            self._refusals = {key: x for key, x in self._refusals.items() if not (x.guards in gone or key in keys)}
            if gone:
                self._retire(lambda variant: FREED if variant.captured.state_guards in gone else None)
                slots = (x for one in self for x in (*one.captured.lifted, *one.captured.rebound.values()))
                self.recorder.keep_slots({slot.identity for slot in slots})
        finally:
            self._lock.release()

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the call's result, or an `Uncompiled`."""
        deadline = None
        while True:
            traces, start = self._family.traces, perf_counter()
            arguments = Arguments(args, kwargs, self.recorder.stateful_kinds)
            key = (arguments.spec, *[frontend.mode() for frontend in frontends()])
            if marks_by_tensor:
                self._note_marks(key, arguments)
            misses: _Misses = []
            result = self._try_each(key, arguments, start, misses)
            if not isinstance(result, Miss):
                return result
            if result.is_final:
                return result if isinstance(result, Uncompiled) else Uncompiled(str(result))
            with self._lock:
                # While another thread traced, the state and the arguments may have held its proxies.
                if traces != self._family.traces:
                    continue
                result = self._answer_miss(key, arguments, result, misses)
            if type(result) is not Uncompiled or result.is_final or not result.follows:
                return result
            # Another thread's bad call is no reason for this one to run in Python.
            deadline = deadline or perf_counter() + CALLBACK_PATIENCE
            if not self._claim_for_trace(arguments).let_failing_calls_finish(deadline):
                return result

    def forgive(self, how: Uncompiled) -> None:
        if refusal := how.refusal:
            with self._lock:
                if self._refusals.get(refusal.key) is refusal:
                    del self._refusals[refusal.key]
                self._budget.spend(refusal.key, -1)
                self._budget.forget_last_failure()

    def _try_each(self, key: _Key, arguments: Arguments, start: float, misses: _Misses) -> Any:
        """Returns the result of the first variant that serves the call, or the last of the `misses` that it adds."""
        result, variants = _NEW_ARGUMENTS, self._each.get(key, ())
        for variant in variants:
            result = self._try(key, variant, arguments, start)
            if not isinstance(result, Miss):
                is_waiting = variant.awaits_fast_path or (
                    variant.fast_path and variant.fast_path not in self.fast_paths
                )
                if is_waiting or misses:
                    self._put_first(key, variant, arguments)
                if wasted := misses and sum(miss.seconds for _, miss in misses if isinstance(miss, _OtherBranch)):
                    self._note_waste(key, wasted, perf_counter() - start - wasted)
                return result
            misses.append((variant, result))
            if result.is_final:
                break
        return result

    def _try(self, key: _Key, variant: Variant, arguments: Arguments, start: float, is_new: bool = False) -> Any:
        """What needs the lock comes after the variant's claim has ended, since a trace waits for claims under it."""
        try:
            return (self._run_in_turn if variant.has_effects else self._run)(variant, arguments, start, is_new)
        except StaleVariant:
            if variant.is_current():
                self._retire(lambda other: other.describe_change() if other is variant else None)
            return Changed(variant.stats.retired_because or variant.describe_change())
        except BailOut as failure:
            return self._bail_out(key, variant, failure)

    def _run_in_turn(self, variant: Variant, arguments: Arguments, start: float, is_new: bool) -> Any:
        """Runs a variant that has effects, so that no other thread's update is lost."""
        claim = variant.claim(arguments, self._family.reach)
        if not is_new:
            claim.let_followers_finish()
        with claim:
            if claim.python_runs():
                return _following(is_final=True)
            if arguments.objects and released_since(0 if is_new else start) and not arguments.read_again():
                raise NewStatefulKind
            is_new = is_new and not released_since(self._traced_at)
            # While it compiled, uncompiled code on another thread may have changed what it is about to write.
            return self._run(variant, arguments, start, is_new and threading.active_count() == 1)

    def _run(self, variant: Variant, arguments: Arguments, start: float, is_new: bool) -> Any:
        start_pass()
        began = perf_counter() if variant.captured.is_speculated else 0.0
        try:
            if is_new or variant.runner.launches_ahead or variant.is_current():
                return variant.run(arguments, start, self._family.profilers > 0)
        except StaleVariant:
            raise
        except Conflict:
            return _following(is_final=True, reason="another thread changed its state while its program ran")
        except BailOut as failure:
            if not failure.is_speculated:
                raise
            if (seconds := perf_counter() - began) > _CHEAP_MISS:  # It would run the program a second time.
                self.fast_paths = tuple(path for path in self.fast_paths if path is not variant.fast_path)
                variant.fast_path, variant.awaits_fast_path = None, False
            return _OtherBranch(str(failure), seconds=seconds)
        except Exception as error:
            # On a GPU, eager code meets a bad index with an assertion that ruins the context for every later call.
            is_final = isinstance(error, _NO_BETTER_IN_PYTHON) or variant.captured.signature.graph.is_on_gpu
            if self._options.strict or is_final or arguments.is_committed:
                raise
            ours = error if isinstance(error, Error) else None
            return Uncompiled(
                f"its program raised: {ours.cause if ours else repr(error)}", (), True, error=ours, has_failed=True
            )
        return Changed(variant.stats.retired_because or variant.describe_change())

    def _bail_out(self, key: _Key, variant: Variant, failure: BailOut) -> Uncompiled:
        reason, budget = str(failure), self._budget
        with self._lock:
            is_spent = budget.refuses_trace(key, self._each, reason) or budget.refuses_program(key, reason)
            if retraces := failure.can_retrace and not is_spent:
                budget.spend(key)
                self._retire(lambda other: f"it bailed out, because {reason}" if other is variant else None)
        return Uncompiled(reason, is_final=True, should_profile=retraces, is_bail_out=True)

    def _note_waste(self, key: _Key, wasted: float, served: float) -> None:
        if self._budget.is_wasteful(key, wasted, served, sum(one.stats.calls for one in self._each.get(key, ()))):
            with self._lock:
                reason, variants = "running the wrong branches first costs more than it gains", self._each.get(key, ())
                self._refusals[key] = Refusal(key, Abandoned(RunEagerly(reason), has_started=True), None)
                self._retire(lambda one: reason if one in variants and one.captured.is_speculated else None)

    def _put_first(self, key: _Key, variant: Variant, arguments: Arguments) -> None:
        if self._lock.acquire(blocking=False):  # It is not worth waiting for a compilation.
            try:
                self._each[key] = kept = tuple(sorted(self._each.get(key, ()), key=lambda x: x is not variant))
                if variant.awaits_fast_path:
                    variant.make_fast_path(arguments, key[1:])
                if variant in kept and (path := variant.fast_path) and not self._family.profilers:
                    self.fast_paths = (path, *(x for x in self.fast_paths if x is not path))[:_FAST_PATHS_TRIED]
            finally:
                self._lock.release()

    def _retire(self, reason_for: Callable[[Variant], str | None]) -> None:
        """Drops each variant for which there is a reason."""
        with self._lock:
            for variant in self:
                variant.stats.retired_because = reason_for(variant)
            kept = {key: tuple(x for x in own if not x.stats.retired_because) for key, own in self._each.items()}
            self._each, self.fast_paths = {key: own for key, own in kept.items() if own}, ()

    def _note_marks(self, key: Hashable, arguments: Arguments) -> None:
        """A mark stays in force for later calls, until another is made on the same axis."""
        marks = {at: marks_by_tensor[id(x)] for at, x in enumerate(arguments.tensors) if id(x) in marks_by_tensor}
        if not marks or self._marks_seen.get(key) == marks:
            return
        with self._lock:
            self._marks_seen[key] = marks
            names, before = arguments.names(self._function).tensors, dict(self.shapes.marks)
            for position, by_axis in marks.items():
                slot = names[position], arguments.tensors[position].ndim
                self.shapes.marks[slot] = before.get(slot, {}) | by_axis
            if self.shapes.marks != before:
                outdated = self._each.get(key, ())
                self._budget.spend(key, len(outdated))
                self._retire(lambda variant: "an argument has a new mark" if variant in outdated else None)

    def _answer_miss(self, key: _Key, arguments: Arguments, miss: Miss, misses: _Misses) -> Any:
        budget, why = self._budget, misses[0][1] if misses else miss
        if (refusal := self._refusals.get(key)) and refusal.tested_by not in (None, threading.get_ident()):
            refusal = None
        if refusal and not refusal.is_due():
            return refusal.outcome()
        if self._may_change_state and self._claim_for_trace(arguments).python_runs():
            return refusal.outcome() if refusal else _following()
        is_new_kind = not (misses or refusal or key in self._each)
        is_suspect = all(isinstance(one, Changed | _OtherBranch) for _, one in misses[:1]) and not refusal
        is_suspect &= not (is_new_kind and budget.is_chosen)
        # Other policies leave calls to eager mode on purpose, and so does a limit that the user chose.
        may_split = self._options.shapes == "dynamic" and not budget.is_chosen
        if is_suspect and (reason := budget.pauses_tracing(why)):
            return Uncompiled(reason, may_split=may_split)
        if changed := [variant for variant, one in misses if isinstance(one, Changed)]:
            self._learn_from_change(changed[0])
            if budget.refuses_trace(key, self._each, why):
                self._retire(lambda variant: None if variant.is_current() else variant.describe_change())
        if reason := budget.refuses_trace(key, self._each, miss):
            return refusal.outcome() if refusal else Uncompiled(reason, may_split=may_split)
        if not self.shapes.may_compile(arguments.shapes(arguments.names(self._function))):
            return Uncompiled(PROFILED, should_profile=True)
        if self.part is None and is_new_kind and objects_in(arguments):  # The last model may have been dropped.
            sweep()
        programs = len(self._family.programs)
        # Beside PyTorch, one full collection takes a quarter of a second.
        with timed_compilation(self._name) as seconds:
            variant = self._compile(key, arguments, miss, misses, seconds)
            if isinstance(variant, Uncompiled):
                variant.may_split |= may_split and not variant.refusal
                if is_suspect and not (budget.is_chosen or variant.follows):
                    budget.note_suspect(None)
                return variant
            self._each[key] = (variant, *self._each.get(key, ()))
            self._refusals.pop(key, None)
            if is_suspect and not (is_new_kind and len(self._family.programs) > programs):
                budget.note_suspect(variant.stats)
            with suppress(Error):  # The call that follows meets the error again.
                variant.runner.entry.prepack()
            if variant.awaits_fast_path and not any(own.defers_fast_path for own in arguments.frontends):
                variant.make_fast_path(arguments, key[1:])
        result = self._try(key, variant, arguments, perf_counter(), is_new=True)
        if isinstance(result, Miss):  # Rounding may have taken the program down another branch than the trace.
            return result if isinstance(result, Uncompiled) else Uncompiled(str(result))
        return result

    def _learn_from_change(self, latest: Variant) -> None:
        """A variant is kept for when its state comes back, unless that would keep replaced weights alive."""
        for slot in set_from_outside(list(latest.captured.state_guards.changes())):
            self._times_set[slot.identity] += 1
            if self._times_set[slot.identity] > 1:
                self.recorder.set_from_outside[slot.identity] = emptied = copy.copy(slot)
                emptied.contents = [None]
        replaced = {variant: variant.replaced_objects() for variant in self if not variant.is_current()}
        gone = {
            x for x, old in replaced.items() if not x.is_registered or any(id(y) not in self._replaced for y in old)
        }
        self._retire(lambda variant: variant.describe_change() if variant in gone else None)
        for value in itertools.chain(*replaced.values()):  # One that is replaced a second time has another owner.
            with suppress(TypeError):
                self._replaced[id(value)] = value

    @property
    def _may_change_state(self) -> bool:
        return bool(self._changed) or self._is_partly_known

    def _claim_for_trace(self, arguments: Arguments) -> Claim:
        """A trace puts proxies in the state that the code changes, so nothing that uses it may run beside one."""
        objects, state = list(map(id, arguments.objects)), frozenset(self._changed)
        return Claim(objects, state, reach=self._family.reach, patience=TRACE_PATIENCE, is_trace=True)

    def _record(self, key: _Key, arguments: Arguments) -> tuple[Captured, Ends | None] | Uncompiled:
        self._family.traces += 1
        try:
            with (claim := self._claim_for_trace(arguments)), stage("tracing"):
                if self._may_change_state and claim.python_runs():
                    return _following()
                if arguments.objects and not arguments.read_again():
                    raise NewStatefulKind
                ends = Ends.of(captured := self.recorder.record(arguments))
                if ends and not self._options.strict and (error := ends.refusal()):
                    raise Abandoned(error, captured.state_guards, has_started=True)
        except Abandoned as abandoned:
            self._changed |= abandoned.changed
            self._is_partly_known = True
            is_about_mark = isinstance(abandoned.cause, DataDependentError) and abandoned.cause.is_about_mark
            if not (self._options.strict or is_about_mark or isinstance(abandoned.cause, _NO_BETTER_IN_PYTHON)):
                self._watch(key, arguments, abandoned.state_guards)
                return self._refuse(key, abandoned)
            errors = [as_error(abandoned.cause)]  # A variable would form a cycle with the error's traceback.
        else:
            self._watch(key, arguments, captured.state_guards)
            return captured, ends
        finally:
            self._family.traces += 1
            self._traced_at = perf_counter()
        raise errors.pop()

    def _watch(self, key: _Key, arguments: Arguments, guards: StateGuards | None) -> None:
        self._lifetimes.add(key, objects_in(arguments), guards)
        self._family.reach.update(guards.reached() if guards else ())
        watch(self)

    def _refuse(self, key: _Key, abandoned: Abandoned) -> Uncompiled:
        cause = abandoned.cause
        self._refusals[key] = refusal = Refusal(key, abandoned, self._refusals.get(key))
        self._budget.spend(key, cause=refusal.reason)
        how = refusal.outcome()
        if not is_refusal(cause):
            how.has_failed, how.may_split, how.error = True, False, cause if isinstance(cause, Error) else None
            refusal.tested_by = threading.get_ident()
            how.notes = tuple(getattr(cause, "__notes__", ()))[-1:]
        return how

    def _compile(
        self, key: _Key, arguments: Arguments, miss: Miss, misses: _Misses, seconds: dict[str, float]
    ) -> Variant | Uncompiled:
        start, description, family = perf_counter(), describe(arguments, self._function), self._family
        if isinstance(recorded := self._record(key, arguments), Uncompiled):
            return recorded
        captured, ends = recorded
        self.shapes.note_compilation(captured.run)
        self._changed.update(map(holder_id, (*captured.written, *captured.lifted)))
        signature, programs = captured.signature, family.programs
        precision = applicable_precision(self._options, signature, self._name)
        fingerprint = signature.graph.fingerprint(), (appendable := appendable_inputs(signature)), precision
        if is_new_program := fingerprint not in programs:
            if reason := self._budget.refuses_program(key, miss):
                self._budget.spend(key)
                return Uncompiled(reason)
            graph = with_precision(signature.graph, precision, self._options)
            program = Program(graph, appendable, waits=bool(signature.needing_grad))
            known = [name for other in programs.values() for name in fallbacks_in(other.graph)]
            warn_of_fallbacks(program.graph, self._name, known=known)
            programs[fingerprint] = program
        self._budget.note_program(key, number := list(programs).index(fingerprint) + 1)
        refusals = [(variant.stats, str(why)) for variant, why in misses]
        reasons = family.history.reasons_to_compile(description, refusals, self.part)
        stats = VariantStats(number, description, signature.checks, captured.own_checks, reasons, start, seconds)
        stats.part, stats.is_speculated = self.part, captured.is_speculated
        family.history.note_trace(stats, is_new_program)
        return Variant(captured, ends, programs[fingerprint], family.bindings, stats, family.history)
