"""A compiled function: finds the variant that serves a call, or traces a new one."""

from __future__ import annotations

import functools
import itertools
import logging
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, get_args

from anyshape.call.aliasing import RunEagerly
from anyshape.call.arguments import Arguments
from anyshape.call.fast_path import NOT_TAKEN, FastPath
from anyshape.call.kv_cache import appendable_inputs
from anyshape.call.library import COMPILED_ATTRIBUTE, Frontend, frontends
from anyshape.call.runner import Miss
from anyshape.capture.marks import Mark, marks_by_tensor
from anyshape.capture.recorder import NewStatefulKind, Recorder
from anyshape.capture.shape_policy import Policy
from anyshape.errors import ArgumentError, Error
from anyshape.graph import current_tracer
from anyshape.introspect.frames import user_line, without_machinery
from anyshape.jit.differences import describe
from anyshape.jit.fallbacks import fallbacks_in, warn_of_fallbacks
from anyshape.jit.frame_state import FrameState
from anyshape.jit.history import History, VariantStats
from anyshape.jit.report import Report, build_report
from anyshape.jit.variant import Variant
from anyshape.runtime import BailOut, Program, StaleVariant
from anyshape.runtime.bindings import Bindings
from anyshape.shapes.profiling import Observations
from anyshape.support.timing import stage, timed_compilation
from anyshape.system.forking import process_lock
from anyshape.system.gc import collector_paused

logger = logging.getLogger(__name__)

_TRACES_PER_PROGRAM = 4
_FAST_PATHS_TRIED = 4
_NEW_ARGUMENTS = Miss("its arguments differ from all before in a dtype, a rank, a Python value or their structure")


@dataclass(slots=True)
class _Unserved(Miss):
    """A call that is to run eagerly, though not for want of a variant."""

    should_profile: bool = False  # If so, the eager call is observed, so that the next trace does better.
    is_bail_out: bool = False


_Key = tuple[Hashable, ...]  # It is the spec of the arguments, and then the mode of each front end.
_Misses = list[tuple[VariantStats, Miss]]


@dataclass(frozen=True)
class Options:
    shapes: Policy = "dynamic"
    profile_runs: int = 3
    max_programs: int = 8
    padding: str | int | None = None

    def __post_init__(self) -> None:
        if self.shapes not in get_args(Policy):
            raise ArgumentError(f"shapes must be one of {', '.join(map(repr, get_args(Policy)))}, not {self.shapes!r}")
        for name, count in ("profile_runs", self.profile_runs), ("max_programs", self.max_programs):
            if isinstance(count, bool) or not isinstance(count, int) or count < 1:
                raise ArgumentError(f"{name} must be a whole number of at least 1, not {count!r}")
        if not (self.padding is None or type(self.padding) is str or (type(self.padding) is int and self.padding >= 0)):
            raise ArgumentError(f"padding must be the name or the position of a mask argument, not {self.padding!r}")


def compiled_function_of(compiled: object, caller: str) -> CompiledFunction:
    """Returns the function behind what `compile` returned, which may be a module or have become a method."""
    function = compiled.__func__ if isinstance(compiled, types.MethodType) else compiled
    function = getattr(type(function), COMPILED_ATTRIBUTE, function)
    if not isinstance(function, CompiledFunction):
        kind = type(compiled).__name__
        raise ArgumentError(f"{caller} takes what compile returned, not a plain {kind}", fix="compile it, and call it")
    return function


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], options: Options, owner: Frontend | None = None) -> None:
        """`owner` is a front end that the function needs whatever its arguments are."""
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._owner = function, options, owner
        self._lock = process_lock()
        self._name: str = getattr(self, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        self._profilers = 0
        self._fast_paths: tuple[FastPath, ...]  # They belong to the variants that last served a call in Python.
        self.reset()

    @property
    def programs(self) -> list[Program]:
        """The native programs built so far."""
        return list(self._programs.values())

    @property
    def fallbacks(self) -> list[str]:
        """The operators that PyTorch runs for these programs, because we lack them."""
        return list(dict.fromkeys(name for program in self.programs for name in fallbacks_in(program.graph)))

    def explain(self) -> Report:
        """Reports each program, what it serves and why it was compiled. Print it, or call its `to_html(path)`."""
        with self._lock:
            return build_report(self._history, self.programs, self._options.shapes, self.fallbacks)

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Calls that are made meanwhile, on any thread, time each kernel for the report."""
        with self._lock:
            self._profilers += 1
            self._fast_paths = ()
        try:
            yield
        finally:
            with self._lock:
                self._profilers -= 1

    @contextmanager
    def paused(self) -> Iterator[tuple[list[Variant], Recorder]]:
        """Gives its variants, and the means to trace more. Nothing else compiles meanwhile."""
        with self._lock:
            yield list(itertools.chain(*self._variants.values())), self._recorder

    def reset(self) -> None:
        """Forgets every trace, program and prepacked weight, and all that was learned about shapes."""
        with self._lock:
            self.eager_calls = 0
            self._programs: dict[Hashable, Program] = {}
            self._bindings = Bindings()
            self._variants: dict[Hashable, tuple[Variant, ...]] = {}
            self._fast_paths = ()
            self._spent_traces = 0  # These were made and could not be kept.
            self._cause_of_spending: str | None = None
            self._state = FrameState(self._options.shapes, self._options.profile_runs)
            self._recorder = Recorder(self._function, self._owner, self._state, self._options.padding)
            self._marks_seen: dict[Hashable, dict[int, dict[int, Mark]]] = {}
            self._has_warned = False
            self._history = History(self._name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for fast_path in self._fast_paths:
            if (result := fast_path.take(args, kwargs)) is not NOT_TAKEN:
                return result
        if current_tracer() is not None:  # Inside another compiled function, this one is part of its graph.
            return self._function(*args, **kwargs)
        try:
            start, arguments = perf_counter(), Arguments(args, kwargs, self._recorder.stateful_kinds)
            key = (arguments.spec, *[frontend.mode() for frontend in frontends()])
            if marks_by_tensor:
                self._note_marks(key, arguments)
            variants, misses = self._variants.get(key, ()), _Misses()
            result = self._serve(key, variants, arguments, start, misses)
            return self._answer_miss(key, variants, arguments, misses) if isinstance(result, Miss) else result
        except NewStatefulKind:
            pass
        except Exception as error:
            if isinstance(error, Error) and (error.at is None or error.at.is_in_library):
                error.at = user_line() or error.at
            if not logger.isEnabledFor(logging.INFO):
                error.__traceback__ = without_machinery(error.__traceback__, not isinstance(error, Error))
            raise
        return self(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        module: object = sys.modules.get(self.__module__)
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name  # As a decorator, it has taken the name by which the function would be found.
        return CompiledFunction, (self._function, self._options, self._owner)

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"

    def _answer_miss(self, key: _Key, tried: tuple[Variant, ...], arguments: Arguments, misses: _Misses) -> Any:
        result = misses[-1][1] if misses else _NEW_ARGUMENTS
        with self._lock:
            # Another thread may have compiled while this one waited.
            newer = tuple(variant for variant in self._variants.get(key, ()) if variant not in tried)
            if newer and not result.is_final:
                result = self._serve(key, newer, arguments, perf_counter(), misses)
            if isinstance(result, Miss) and not result.is_final:
                result = self._compile_and_run(key, arguments, result, misses)
        return self._run_eagerly(arguments, result) if isinstance(result, Miss) else result

    def _serve(
        self, key: _Key, variants: tuple[Variant, ...], arguments: Arguments, start: float, misses: _Misses
    ) -> Any:
        """Returns the result of the first variant that serves the call, or the last of the `misses` that it adds."""
        result = _NEW_ARGUMENTS
        for variant in variants:
            if variant.writes_state:
                with self._lock:  # A trace on another thread must not take these writes for its own.
                    result = self._attempt(variant, arguments, start)
            else:
                result = self._attempt(variant, arguments, start)
            if not isinstance(result, Miss):
                is_waiting = variant.awaits_fast_path or (
                    variant.fast_path and variant.fast_path not in self._fast_paths
                )
                if is_waiting or variant is not variants[0]:
                    self._put_first(key, variant, arguments)
                return result
            misses.append((variant.stats, result))
            if result.is_final:
                break
        return result

    def _attempt(self, variant: Variant, arguments: Arguments, start: float) -> Any:
        try:
            if variant.runner.launches_ahead or variant.is_current():
                return self._run(variant, arguments, start)
        except StaleVariant:
            pass
        # Stale variants for other arguments go too, so that none keeps replaced weights alive.
        self._retire(lambda other: other.describe_change() if other is variant or not other.is_current() else None)
        return Miss(variant.stats.retired_because or variant.describe_change())

    def _put_first(self, key: _Key, variant: Variant, arguments: Arguments) -> None:
        if self._lock.acquire(blocking=False):  # It is not worth waiting for a compilation.
            try:
                self._variants[key] = kept = tuple(sorted(self._variants.get(key, ()), key=lambda x: x is not variant))
                if variant.awaits_fast_path:
                    variant.make_fast_path(arguments, key[1:])
                if (
                    variant in kept
                    and (path := variant.fast_path)
                    and path not in self._fast_paths
                    and not self._profilers
                ):
                    self._fast_paths = (path, *self._fast_paths)[:_FAST_PATHS_TRIED]
            finally:
                self._lock.release()

    def _run(self, variant: Variant, arguments: Arguments, start: float) -> Any:
        try:
            return variant.run(arguments, start, self._profilers > 0)
        except BailOut as failure:
            reason = str(failure)
            with self._lock:
                retraces = failure.can_retrace and self._may_trace() and self._may_add_program()
                if retraces:
                    self._spent_traces += 1
                    self._retire(lambda other: f"it bailed out, because {reason}" if other is variant else None)
            return _Unserved(reason, is_final=True, should_profile=retraces, is_bail_out=True)

    def _retire(self, reason_for: Callable[[Variant], str | None]) -> None:
        """Drops each variant for which there is a reason."""
        with self._lock:
            for variant in itertools.chain(*self._variants.values()):
                variant.stats.retired_because = reason_for(variant)
            kept = {key: tuple(x for x in own if not x.stats.retired_because) for key, own in self._variants.items()}
            self._variants, self._fast_paths = {key: own for key, own in kept.items() if own}, ()

    def _note_marks(self, key: Hashable, arguments: Arguments) -> None:
        """A mark stays in force for later calls, until another is made on the same axis."""
        marks = {at: marks_by_tensor[id(x)] for at, x in enumerate(arguments.tensors) if id(x) in marks_by_tensor}
        if not marks or self._marks_seen.get(key) == marks:
            return
        with self._lock:
            self._marks_seen[key] = marks
            names, before = arguments.names(self._function).tensors, dict(self._state.marks)
            for position, by_axis in marks.items():
                slot = names[position], arguments.tensors[position].ndim
                self._state.marks[slot] = before.get(slot, {}) | by_axis
            if self._state.marks != before:
                outdated = self._variants.get(key, ())
                self._spent_traces += len(outdated)
                self._retire(lambda variant: "an argument has a new mark" if variant in outdated else None)

    def _may_trace(self) -> bool:
        made = self._spent_traces + sum(map(len, self._variants.values()))
        return made < _TRACES_PER_PROGRAM * self._options.max_programs

    def _may_add_program(self) -> bool:
        return len(self._programs) < self._options.max_programs

    def _compile_and_run(self, key: _Key, arguments: Arguments, miss: Miss, misses: _Misses) -> Any:
        most = self._options.max_programs
        if not self._may_trace():
            return Miss(f"it has been traced {_TRACES_PER_PROGRAM * most} times, and {self._cause_of_spending or miss}")
        if not self._state.may_compile(arguments.shapes(arguments.names(self._function))):
            return _Unserved("it is being profiled", should_profile=True)
        # Beside PyTorch, one full collection takes a quarter of a second.
        with timed_compilation(self._name) as seconds, collector_paused(makes_all_old=False):
            variant = self._compile(arguments, miss, misses, seconds)
            if isinstance(variant, Miss):
                return variant
            self._variants[key] = (variant, *self._variants.get(key, ()))
            variant.runner.entry.prepack()
            if variant.awaits_fast_path and not any(own.defers_fast_path for own in arguments.frontends):
                variant.make_fast_path(arguments, key[1:])
        result = self._run(variant, arguments, perf_counter())
        if variant.writes_state and not variant.is_current():  # It is kept, since the caller may reset the state.
            self._spent_traces += 1
            self._cause_of_spending = "the code changes its own state at every call"
        return result

    def _compile(self, arguments: Arguments, miss: Miss, misses: _Misses, seconds: dict[str, float]) -> Variant | Miss:
        start, most = perf_counter(), self._options.max_programs
        description = describe(arguments, self._function)
        try:
            with stage("tracing"):
                captured = self._recorder.record(arguments)
        except RunEagerly as reason:
            self._spent_traces += 1
            self._cause_of_spending = str(reason)
            return Miss(str(reason))
        self._state.note_compilation(captured.run)
        self._recorder.to_lift |= captured.rebound
        for earlier in itertools.chain(*self._variants.values()):
            earlier.allow_effects(captured.effects)
        signature = captured.signature
        fingerprint = signature.graph.fingerprint(), (appendable := appendable_inputs(signature))
        if is_new_program := fingerprint not in self._programs:
            if not self._may_add_program():
                self._spent_traces += 1
                return Miss(f"it has {most} program{'s' * (most > 1)}, which is max_programs, and {miss}")
            program = Program(signature.graph, appendable, waits=bool(signature.needing_grad))
            warn_of_fallbacks(program.graph, self._name, known=self.fallbacks)
            self._programs[fingerprint] = program
        number = list(self._programs).index(fingerprint) + 1
        reasons = self._history.reasons_to_compile(description, [(stats, str(why)) for stats, why in misses])
        stats = VariantStats(number, description, signature.checks, captured.own_checks, reasons, start, seconds)
        self._history.note_trace(stats, is_new_program)
        return Variant(captured, self._programs[fingerprint], self._bindings, stats, self._history)

    def _run_eagerly(self, arguments: Arguments, miss: Miss) -> Any:
        self.eager_calls += 1
        start, how = perf_counter(), miss if isinstance(miss, _Unserved) else _Unserved(str(miss))
        try:
            return self._run_observed(arguments) if how.should_profile else self._run_with_warning(arguments, miss)
        finally:
            self._history.note_eager_call(start, str(miss), how.is_bail_out)

    def _run_with_warning(self, arguments: Arguments, miss: Miss) -> Any:
        if not self._has_warned:
            self._has_warned = True
            message = f"anyshape runs {self._name} uncompiled for this call and others like it: {miss}"
            warnings.warn_explicit(message, RuntimeWarning, *(user_line() or ("<unknown>", 0)))
        return self._function(*arguments.args, **arguments.kwargs)

    def _run_observed(self, arguments: Arguments) -> Any:
        run, observations = arguments.shapes(arguments.names(self._function)), Observations()
        with observations.active(), ExitStack() as stack:
            for frontend in frontends():
                stack.enter_context(frontend.observing())
            result = self._function(*arguments.args, **arguments.kwargs)
        with self._lock:
            self._state.note_uncompiled_call(run, observations)
        return result
