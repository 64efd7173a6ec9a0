"""A compiled function: finds the trace that serves a call, or makes one."""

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
from anyshape.call.fast_path import NOT_TAKEN, FastPath
from anyshape.call.library import COMPILED_ATTRIBUTE, Frontend, frontends
from anyshape.capture.marks import Mark, marks_by_tensor
from anyshape.capture.recorder import NewRecordKind, Recorder
from anyshape.errors import ArgumentError, Error
from anyshape.graph import current_tracer
from anyshape.introspect.frames import user_line, without_machinery
from anyshape.jit.arguments import Arguments
from anyshape.jit.differences import describe
from anyshape.jit.fallbacks import fallbacks_in, warn_of_fallbacks
from anyshape.jit.frame_state import FrameState, Policy
from anyshape.jit.growing import growable_inputs
from anyshape.jit.history import History, VariantStats
from anyshape.jit.report import Report, build_report
from anyshape.jit.variant import Miss, Trace
from anyshape.runtime import BailOut, Program, StaleVariant
from anyshape.runtime.bindings import Bindings
from anyshape.shapes.profiling import Observations
from anyshape.support.timing import stage, timed_compilation
from anyshape.system.forking import process_lock
from anyshape.system.gc import collector_paused

logger = logging.getLogger(__name__)

_TRACES_PER_PROGRAM = 4
_SHORTCUTS_TRIED = 4
_NEW_ARGUMENTS = Miss("its arguments differ from all before in a dtype, a rank, a Python value or their structure")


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
    """What `compile` returned may be a stand-in for a module, or have become a method."""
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
        self._shortcuts: tuple[FastPath, ...]  # Of the traces that last served a call the usual way.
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
        """Each program, what it serves and why it was compiled. Print it, or call its `to_html(path)`."""
        with self._lock:
            return build_report(self._history, self.programs, self._options.shapes, self.fallbacks)

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Calls that are made meanwhile, on any thread, time each kernel for the report."""
        with self._lock:
            self._profilers += 1
            self._shortcuts = ()
        try:
            yield
        finally:
            with self._lock:
                self._profilers -= 1

    @contextmanager
    def paused(self) -> Iterator[tuple[list[Trace], Recorder]]:
        """Its traces, and the means to make more. Nothing else compiles meanwhile."""
        with self._lock:
            yield list(itertools.chain(*self._traces.values())), self._recorder

    def reset(self) -> None:
        """Forgets every trace, program and prepared weight, and all that was learned about shapes."""
        with self._lock:
            self.eager_calls = 0
            self._programs: dict[Hashable, Program] = {}
            self._bindings = Bindings()
            self._traces: dict[Hashable, tuple[Trace, ...]] = {}
            self._shortcuts = ()
            self._spent_traces = 0  # Those that were made and could not be kept.
            self._cause_of_spending: str | None = None
            self._state = FrameState(self._options.shapes, self._options.profile_runs)
            self._recorder = Recorder(self._function, self._owner, self._state, self._options.padding)
            self._marks_seen: dict[Hashable, dict[int, dict[int, Mark]]] = {}
            self._has_warned = False
            self._history = History(self._name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for shortcut in self._shortcuts:
            if (result := shortcut.take(args, kwargs)) is not NOT_TAKEN:
                return result
        if current_tracer() is not None:  # Inside another compiled function, this one is part of its graph.
            return self._function(*args, **kwargs)
        try:
            start, arguments = perf_counter(), Arguments(args, kwargs, (), self._recorder.record_kinds)
            key = (arguments.signature, *[frontend.mode() for frontend in frontends()])
            if marks_by_tensor:
                self._note_marks(key, arguments)
            traces = self._traces.get(key, ())
            result = self._serve(key, traces, arguments, start)
            return self._answer_miss(key, traces, arguments, result) if type(result) is Miss else result
        except NewRecordKind:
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

    def _answer_miss(
        self, key: tuple[Hashable, ...], tried: tuple[Trace, ...], arguments: Arguments, result: Any
    ) -> Any:
        with self._lock:
            # Another thread may have compiled while this one waited.
            newer = tuple(trace for trace in self._traces.get(key, ()) if trace not in tried)
            if newer and not result.is_final:
                result = self._serve(key, newer, arguments, perf_counter(), result)
            if type(result) is Miss and not result.is_final:
                result = self._compile_and_run(key, arguments, result)
        return self._run_uncompiled(arguments, result) if type(result) is Miss else result

    def _serve(
        self, key: Hashable, traces: tuple[Trace, ...], arguments: Arguments, start: float, miss: Miss = _NEW_ARGUMENTS
    ) -> Any:
        for trace in traces:
            if trace.writes_state:
                with self._lock:  # A trace on another thread must not take these writes for its own.
                    result = self._attempt(trace, arguments, start)
            else:
                result = self._attempt(trace, arguments, start)
            if type(result) is not Miss:
                if trace is not traces[0] or (trace.shortcut and trace.shortcut not in self._shortcuts):
                    self._put_first(key, trace)
                return result
            result.by, result.earlier, miss = trace.record, miss, result
            if miss.is_final:
                break
        return miss

    def _attempt(self, trace: Trace, arguments: Arguments, start: float) -> Any:
        try:
            if trace.launches_ahead or trace.is_current():
                return self._run(trace, arguments, start)
        except StaleVariant:
            pass
        # Those of other signatures too, so that none keeps replaced weights alive.
        self._retire(lambda other: other.describe_change() if other is trace or not other.is_current() else None)
        return Miss(trace.record.retired_because or trace.describe_change())

    def _put_first(self, key: Hashable, trace: Trace) -> None:
        if self._lock.acquire(blocking=False):  # Not worth waiting for a compilation.
            try:
                self._traces[key] = traces = tuple(sorted(self._traces.get(key, ()), key=lambda one: one is not trace))
                if trace in traces and trace.shortcut and trace.shortcut not in self._shortcuts and not self._profilers:
                    self._shortcuts = (trace.shortcut, *self._shortcuts)[:_SHORTCUTS_TRIED]
            finally:
                self._lock.release()

    def _run(self, trace: Trace, arguments: Arguments, start: float) -> Any:
        try:
            return trace.run(arguments, start, self._profilers > 0)
        except BailOut as failure:
            reason = str(failure)
            with self._lock:
                retraces = failure.can_retrace and self._has_room_for_trace() and self._has_room_for_program()
                if retraces:
                    self._spent_traces += 1
                    self._retire(lambda other: f"it bailed out, because {reason}" if other is trace else None)
            return Miss(reason, is_final=True, teaches=retraces, is_bail_out=True)

    def _retire(self, reason_for: Callable[[Trace], str | None]) -> None:
        """Drops each trace for which there is a reason."""
        with self._lock:
            for trace in itertools.chain(*self._traces.values()):
                trace.record.retired_because = reason_for(trace)
            kept = {
                key: tuple(trace for trace in traces if not trace.record.retired_because)
                for key, traces in self._traces.items()
            }
            self._traces, self._shortcuts = {key: traces for key, traces in kept.items() if traces}, ()

    def _note_marks(self, key: Hashable, arguments: Arguments) -> None:
        """A mark stays in force for later calls, until another is made on the same axis."""
        marks = {at: marks_by_tensor[id(x)] for at, x in enumerate(arguments.tensors) if id(x) in marks_by_tensor}
        if not marks or self._marks_seen.get(key) == marks:
            return
        with self._lock:
            self._marks_seen[key] = marks
            names, before = arguments.names(self._function).tensors, dict(self._state.marks)
            for position, by_axis in marks.items():
                place = names[position], arguments.tensors[position].ndim
                self._state.marks[place] = before.get(place, {}) | by_axis
            if self._state.marks != before:
                outdated = self._traces.get(key, ())
                self._spent_traces += len(outdated)
                self._retire(lambda trace: "an argument has a new mark" if trace in outdated else None)

    def _has_room_for_trace(self) -> bool:
        made = self._spent_traces + sum(map(len, self._traces.values()))
        return made < _TRACES_PER_PROGRAM * self._options.max_programs

    def _has_room_for_program(self) -> bool:
        return len(self._programs) < self._options.max_programs

    def _compile_and_run(self, key: tuple[Hashable, ...], arguments: Arguments, miss: Miss) -> Any:
        most = self._options.max_programs
        if not self._has_room_for_trace():
            return Miss(f"it has been traced {_TRACES_PER_PROGRAM * most} times, and {self._cause_of_spending or miss}")
        if not self._state.may_compile(arguments.shapes(arguments.names(self._function))):
            return Miss("it is being profiled", teaches=True)
        # Beside PyTorch, one full collection takes a quarter of a second.
        with timed_compilation(self._name) as seconds, collector_paused(makes_all_old=False):
            trace = self._compile(arguments, miss, seconds)
            if isinstance(trace, Miss):
                return trace
            self._traces[key] = (trace, *self._traces.get(key, ()))
            trace.entry.prepack()
            trace.shortcut = FastPath.of(trace, arguments, modes=key[1:])
        result = self._run(trace, arguments, perf_counter())
        if trace.writes_state and not trace.state_guards.holds():  # Kept all the same: the caller may reset the state.
            self._spent_traces += 1
            self._cause_of_spending = "the code changes its own state at every call"
        return result

    def _compile(self, arguments: Arguments, miss: Miss, seconds: dict[str, float]) -> Trace | Miss:
        start, most = perf_counter(), self._options.max_programs
        description = describe(arguments, self._function)
        try:
            with stage("tracing"):
                recording = self._recorder.record(arguments)
        except RunEagerly as reason:
            self._spent_traces += 1
            self._cause_of_spending = str(reason)
            return Miss(str(reason))
        self._state.note_compilation(recording.run)
        self._recorder.to_carry |= recording.rebound
        for earlier in itertools.chain(*self._traces.values()):
            earlier.allow_effects(recording.effects)
        appendable = growable_inputs(recording, arguments)
        fingerprint = recording.graph.fingerprint(), appendable
        if is_new_program := fingerprint not in self._programs:
            if not self._has_room_for_program():
                self._spent_traces += 1
                return Miss(f"it has {most} program{'s' * (most > 1)}, which is max_programs, and {miss}")
            program = Program(recording.graph, appendable, waits=any(x.needs_grad for x in recording.outputs))
            warn_of_fallbacks(program.graph, self._name, known=self.fallbacks)
            self._programs[fingerprint] = program
        number = list(self._programs).index(fingerprint) + 1
        reasons = self._history.reasons_to_compile(description, miss.refusals())
        record = VariantStats(number, description, recording.checks, recording.own_checks, reasons, start, seconds)
        self._history.note_trace(record, is_new_program)
        return Trace(recording, self._programs[fingerprint], self._bindings, record, self._history)

    def _run_uncompiled(self, arguments: Arguments, miss: Miss) -> Any:
        self.eager_calls += 1
        start = perf_counter()
        try:
            return self._run_observed(arguments) if miss.teaches else self._run_with_warning(arguments, miss)
        finally:
            self._history.note_eager_call(start, str(miss), miss.is_bail_out)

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
