"""A compiled function: finds the trace that serves a call, or makes one."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from anyshape.errors import ArgumentError
from anyshape.graph import current_tracer
from anyshape.jit.arguments import Arguments
from anyshape.jit.frontend import Frontend, frontends
from anyshape.jit.trace import Miss, Trace
from anyshape.jit.tracing import record
from anyshape.runtime import Program, WeightsReplaced
from anyshape.source import user_line

_TRACES_PER_PROGRAM = 4
_NEW_ARGUMENTS = Miss("its arguments differ from all before in a dtype, a rank, a Python value or their structure")
_NEW_STATE = Miss("an attribute, a global or a weight that the code reads has changed")


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], max_programs: int, owner: Frontend | None = None) -> None:
        """`owner` is a front end that the function needs whatever its arguments are."""
        if isinstance(max_programs, bool) or not isinstance(max_programs, int) or max_programs < 1:
            raise ArgumentError(f"max_programs must be a whole number of at least 1, not {max_programs!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._max_programs, self._owner = function, max_programs, owner
        self._lock = threading.RLock()
        self.reset()

    @property
    def programs(self) -> list[Program]:
        """The native programs built so far."""
        return list(self._programs.values())

    @property
    def fallbacks(self) -> list[str]:
        """The operators that PyTorch runs for these programs. There are none: one that we lack is an error."""
        return []

    def reset(self) -> None:
        """Forgets every trace, program and prepared weight."""
        with self._lock:
            self.eager_calls = 0
            self._programs: dict[Hashable, Program] = {}
            self._traces: dict[Hashable, tuple[Trace, ...]] = {}
            self._spent_traces = 0  # Those that were made and could not be kept.
            self._cause_of_spending: str | None = None
            self._to_carry: set[Hashable] = set()
            self._has_warned = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_tracer() is not None:  # Inside another compiled function, this one is part of its graph.
            return self._function(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        key = (arguments.signature, *[frontend.mode() for frontend in frontends()])
        traces = self._traces.get(key, ())
        result = self._serve(key, traces, arguments)
        if isinstance(result, Miss):
            with self._lock:
                # Another thread may have compiled while this one waited.
                newer = tuple(trace for trace in self._traces.get(key, ()) if trace not in traces)
                if newer:
                    result = self._serve(key, newer, arguments)
                if isinstance(result, Miss):
                    result = self._compile_and_run(key, arguments, result)
            if isinstance(result, Miss):
                return self._run_uncompiled(arguments, result)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        module: object = sys.modules.get(self.__module__)
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name  # As a decorator, it has taken the name by which the function would be found.
        return CompiledFunction, (self._function, self._max_programs, self._owner)

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"

    def _serve(self, key: Hashable, traces: tuple[Trace, ...], arguments: Arguments) -> Any:
        miss = _NEW_ARGUMENTS
        for trace in traces:
            if trace.writes_state:
                with self._lock:  # A trace on another thread must not take these writes for its own.
                    result = self._attempt(trace, arguments)
            else:
                result = self._attempt(trace, arguments)
            if type(result) is not Miss:
                if trace is not traces[0]:
                    self._put_first(key, trace)
                return result
            miss = result
        return miss

    def _attempt(self, trace: Trace, arguments: Arguments) -> Any:
        try:
            if trace.snapshot.holds():
                return trace.run(arguments)
        except WeightsReplaced:
            pass
        self._drop_stale_traces(trace)
        return _NEW_STATE

    def _put_first(self, key: Hashable, trace: Trace) -> None:
        if self._lock.acquire(blocking=False):  # Not worth waiting for a compilation.
            try:
                self._traces[key] = tuple(sorted(self._traces.get(key, ()), key=lambda other: other is not trace))
            finally:
                self._lock.release()

    def _drop_stale_traces(self, stale: Trace) -> None:
        """Those of other signatures too, so that none keeps replaced weights alive."""
        with self._lock:
            kept = {
                key: tuple(trace for trace in traces if trace is not stale and trace.snapshot.holds())
                for key, traces in self._traces.items()
            }
            self._traces = {key: traces for key, traces in kept.items() if traces}

    def _compile_and_run(self, key: Hashable, arguments: Arguments, miss: Miss) -> Any:
        limit = _TRACES_PER_PROGRAM * self._max_programs
        if self._spent_traces + sum(map(len, self._traces.values())) >= limit:
            return Miss(f"it has been traced {limit} times, and {self._cause_of_spending or miss}")
        recording = record(self._function, arguments, self._owner, self._to_carry)
        self._to_carry |= recording.rebound
        for earlier in itertools.chain(*self._traces.values()):
            earlier.allow_effects(recording.effects)
        fingerprint = recording.graph.fingerprint()
        if fingerprint not in self._programs:
            if len(self._programs) >= self._max_programs:
                self._spent_traces += 1
                return Miss(f"it has {self._max_programs} programs, which is max_programs, and {miss}")
            self._programs[fingerprint] = Program(recording.graph)
        trace = Trace(recording, self._programs[fingerprint])
        self._traces[key] = (trace, *self._traces.get(key, ()))
        result = trace.run(arguments)
        assert not isinstance(result, Miss), f"the trace turned away its own example: {result}"
        if trace.writes_state and not trace.snapshot.holds():  # Kept all the same: the caller may reset the state.
            self._spent_traces += 1
            self._cause_of_spending = "the code changes its own state at every call"
        return result

    def _run_uncompiled(self, arguments: Arguments, miss: Miss) -> Any:
        self.eager_calls += 1
        if not self._has_warned:
            self._has_warned = True
            name, line = getattr(self, "__qualname__", "the function"), user_line()
            message = f"anyshape runs {name} uncompiled for this call and others like it: {miss}"
            warnings.warn_explicit(message, RuntimeWarning, *(line or ("<unknown>", 0)))
        return self._function(*arguments.args, **arguments.kwargs)
