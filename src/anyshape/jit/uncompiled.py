"""Why a call runs in Python, when to trace it again, and which error it raises."""

from __future__ import annotations

import dis
from collections.abc import Hashable
from dataclasses import dataclass

from anyshape.call.runner import Miss
from anyshape.capture.origins import Origin, origin_of
from anyshape.capture.outcomes import Abandoned
from anyshape.errors import Error, UnsupportedError
from anyshape.introspect.frames import SourceLine
from anyshape.introspect.observation import RunEagerly, Signal

_QUICK_RETRIES = 2
_FRUITLESS_SPLITS = 2
_SECONDS_PER_PART, _FREE_PARTS = 1e-4, 3
_SEEDS_UNSEEN = frozenset({"default_generator", "manual_seed"})  # Compiled parts would not know to draw eager's bits.


@dataclass(slots=True)
class Uncompiled(Miss):
    """A call that is to run in Python: split, if it may be, and otherwise wholly in eager mode."""

    may_split: bool = False
    should_profile: bool = False  # If so, the eager call is observed, so that the next trace does better.
    is_bail_out: bool = False
    is_quiet: bool = False  # If so, the next call is expected to compile, so there is no warning.
    follows: bool = False  # If so, the only reason is that another thread is running the function's Python.
    error: Error | None = None  # A program or a trace raised this. It is raised in place of a like one from Python.
    has_failed: bool = False  # If so, the Python is expected to raise.
    refusal: Refusal | None = None
    notes: tuple[str, ...] = ()  # The trace's error had these, and the one from Python gets them.


class Refusal:
    """What is remembered of an abandoned trace, so that calls of its kind go straight to Python."""

    def __init__(self, key: Hashable, abandoned: Abandoned, earlier: Refusal | None) -> None:
        cause = abandoned.cause
        self.key, self.reason = key, _reason_of(cause)
        self.tested_by: int | None = None  # This thread's Python has yet to show whether the call itself was wrong.
        self.guards, self._is_conditional = abandoned.state_guards, abandoned.is_conditional
        self._failures: int = earlier._failures + 1 if earlier else 1
        self._wait = 0 if self._failures <= _QUICK_RETRIES else 4 ** (self._failures - 1)
        self._fruitless: int = earlier._fruitless if earlier else 0
        self._is_once = isinstance(cause, RunEagerly) and cause.is_once and not earlier
        self._may_split = abandoned.has_started and not _SEEDS_UNSEEN.issubset(abandoned.mentioned)

    def is_due(self) -> bool:
        """Tells whether a new trace might be kept. The waits grow, so that the traces' cost per call tends to zero."""
        if self._wait:
            self._wait -= 1
            return False
        return self._is_once or self._is_conditional or not (self.guards is None or self.guards.holds())

    def outcome(self) -> Uncompiled:
        may_split = self._may_split and self._fruitless < _FRUITLESS_SPLITS and not self._is_once
        return Uncompiled(self.reason, is_final=True, may_split=may_split, is_quiet=self._is_once, refusal=self)

    def note_split(self, native_seconds: float, native_parts: int, eager_parts: int) -> None:
        """Where several parts are eager, the native ones must take long enough to pay for dispatching them all."""
        is_gain = native_seconds > _SECONDS_PER_PART * (native_parts + eager_parts) * (eager_parts > _FREE_PARTS)
        self._fruitless = 0 if is_gain else self._fruitless + 1


def _reason_of(cause: BaseException) -> str:
    at: SourceLine | None = getattr(cause, "at", None)
    if isinstance(cause, Error | Signal):
        text = cause.cause if isinstance(cause, Error) else str(cause)
    else:
        text = f"tracing it raised {type(cause).__name__}: {str(cause).partition(chr(10))[0]}"
    return f"{text} ({at.short}{f': {at.text}' if at.text else ''})" if at else text


def as_error(cause: BaseException) -> BaseException:
    """Returns what to raise for an abandoned trace where the call cannot run in Python."""
    if not isinstance(cause, Signal):
        return cause
    return UnsupportedError(f"this call cannot be one program, because {cause}", at=getattr(cause, "at", None))


def may_stand_in(ours: Error, theirs: BaseException) -> bool:
    """Ours says more than an operator's own error. An error that the user's code raises itself is never replaced."""
    traceback = theirs.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    # Outside compiled code, `torch.cond` runs Dynamo, which wraps any error in one of its own.
    if traceback is None or not isinstance(ours, type(theirs)):
        return origin_of(type(theirs).__module__) is Origin.MACHINERY and isinstance(theirs, RuntimeError)
    frame = traceback.tb_frame
    is_statement = dis.opname[frame.f_code.co_code[traceback.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")
    return not (is_statement and origin_of(frame.f_globals.get("__name__")) is Origin.USER)
