"""A compiled function: finds the trace that serves a call, or makes one."""

from __future__ import annotations

import functools
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from anyshape.errors import ArgumentError
from anyshape.graph import current_tracer
from anyshape.jit.arguments import Arguments
from anyshape.jit.frontend import Frontend, frontends
from anyshape.jit.trace import Trace
from anyshape.jit.tracing import record
from anyshape.runtime import Program, WeightsReplaced
from anyshape.shapes import EntryCheck
from anyshape.source import user_line

_TRACES_PER_PROGRAM = 4


class _Miss:
    def __init__(self, reason: str) -> None:
        self.reason = reason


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
            self._has_warned = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_tracer() is not None:  # Inside another compiled function, this one is part of its graph.
            return self._function(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        key = (arguments.signature, *[frontend.mode() for frontend in frontends()])
        traces = self._traces.get(key, ())
        result = self._serve(key, traces, arguments)
        if isinstance(result, _Miss):
            with self._lock:
                # Another thread may have compiled while this one waited.
                newer = tuple(trace for trace in self._traces.get(key, ()) if trace not in traces)
                if newer:
                    result = self._serve(key, newer, arguments)
                if isinstance(result, _Miss):
                    result = self._compile_and_run(key, arguments, result)
            if isinstance(result, _Miss):
                return self._run_uncompiled(arguments, result)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._function, self._max_programs, self._owner)

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"

    def _serve(self, key: Hashable, traces: tuple[Trace, ...], arguments: Arguments) -> Any:
        reason = "its arguments differ from all before in a dtype, a rank, a Python value or their structure"
        for trace in traces:
            try:
                is_current = trace.snapshot is not None and trace.snapshot.holds()
                result = trace.run(arguments) if is_current else None
            except WeightsReplaced:
                is_current = False
            if not is_current:
                reason = "an attribute, a global or a weight that the code reads has changed"
                self._drop_stale_traces(trace)
            elif isinstance(result, EntryCheck):
                reason = f"the guard `{result.condition}` from {result.at} failed"
            else:
                if trace is not traces[0]:
                    self._put_first(key, trace)
                return result
        return _Miss(reason)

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
                key: tuple(
                    trace for trace in traces if trace is not stale and trace.snapshot and trace.snapshot.holds()
                )
                for key, traces in self._traces.items()
            }
            self._traces = {key: traces for key, traces in kept.items() if traces}

    def _compile_and_run(self, key: Hashable, arguments: Arguments, miss: _Miss) -> Any:
        limit = _TRACES_PER_PROGRAM * self._max_programs
        if self._spent_traces + sum(map(len, self._traces.values())) >= limit:
            cause = "the code stores to attributes or globals at every call" if self._spent_traces else miss.reason
            return _Miss(f"it has been traced {limit} times, and {cause}")
        recording = record(self._function, arguments, self._owner)
        fingerprint = recording.graph.fingerprint()
        if fingerprint not in self._programs:
            if len(self._programs) >= self._max_programs:
                self._spent_traces += 1
                return _Miss(f"it has {self._max_programs} programs, which is max_programs, and {miss.reason}")
            self._programs[fingerprint] = Program(recording.graph)
        trace = Trace(recording, self._programs[fingerprint])
        if trace.snapshot is None:
            self._spent_traces += 1
        else:
            self._traces[key] = (trace, *self._traces.get(key, ()))
        result = trace.run(arguments)
        assert not isinstance(result, EntryCheck), f"the trace turned away its own example: {result.condition}"
        return result

    def _run_uncompiled(self, arguments: Arguments, miss: _Miss) -> Any:
        self.eager_calls += 1
        if not self._has_warned:
            self._has_warned = True
            name, line = getattr(self, "__qualname__", "the function"), user_line()
            message = f"anyshape runs {name} uncompiled for this call and others like it: {miss.reason}"
            warnings.warn_explicit(message, RuntimeWarning, *(line or ("<unknown>", 0)))
        return self._function(*arguments.args, **arguments.kwargs)
