"""Makes calls that change the same memory or Python state take turns, whichever compiled functions they belong to.

A program reads what it changes at its start and writes it at its end, so any update in between would be lost. A call
claims all that it changes in one step, so no order of locks matters. A call that runs in Python may wait for anything,
and so holds no claim: while it runs, a call whose changes it could reach follows it into Python. Uncompiled
code knows of no claims, so a call looks for such code's changes before it makes its own.
"""

from __future__ import annotations

import math
import os
from _thread import _count
from collections.abc import Callable, Collection, Iterable, Sequence
from threading import TIMEOUT_MAX, Lock, get_ident
from time import perf_counter, sleep
from typing import Any, NamedTuple

from anyshape.call.fast_path import NOT_TAKEN, FastPath
from anyshape.runtime.adapter import MemoryExtent, TensorAdapter
from anyshape.system.forking import process_lock

# A holder that runs the user's Python may be waiting for another thread, so it is given only this many seconds.
CALLBACK_PATIENCE, TRACE_PATIENCE = 2.0, 60.0
_POLL_SECONDS = 2e-4

_lock = process_lock()
_held: list[Claim] = []
_python_runs: list[PythonRun] = []
_last_release = 0.0


class Conflict(Exception):
    """Code that holds no claim has changed what a running program is about to replace."""


def watch_writes(tensors: Iterable[tuple[TensorAdapter, Any]]) -> Callable[[], None]:
    """Returns a function that raises `Conflict` once any of the tensors has been written to."""
    before = [(adapter, tensor, adapter.fingerprint(tensor)) for adapter, tensor in tensors]

    def refuse_conflict() -> None:
        if any(adapter.fingerprint(tensor) != seen for adapter, tensor, seen in before):
            raise Conflict

    return refuse_conflict


class Reach(set[int]):
    """The ids of the state that the traces of a function and of its parts have reached."""

    __eq__ = object.__eq__


class PythonRun(NamedTuple):
    thread: int
    reach: Reach
    follows: bool  # If so, it runs in Python only because another thread did.
    is_failing: bool  # If so, it is expected to raise, and so to end soon.

    def start(self) -> None:
        _python_runs.append(self)
        while blocker := _held and _first_in_the_way(lambda claim: claim.is_within(self.reach)):
            blocker.wait()

    def end(self) -> None:
        _python_runs.remove(self)


def released_since(start: float) -> bool:
    """Tells whether a claim has ended since this reading of `perf_counter`."""
    return _last_release >= start


class Claim:
    """A context manager. Claims of one thread never wait for each other."""

    def __init__(
        self,
        objects: Sequence[int],
        state: Collection[int] = (),
        memory: Callable[[], Iterable[MemoryExtent]] = tuple,
        tensors: Sequence[int] = (),
        reach: Reach | None = None,
        patience: float = math.inf,
        is_trace: bool = False,
    ) -> None:
        """The ids are of stateful arguments, of buffers and what holds Python state, and of written arguments.

        `reach` is the function's own, if its Python may change the same. A trace may change any Python state.
        """
        self._objects, self._state, self._memory, self._tensors, self._reach = objects, state, memory, tensors, reach
        self._patience, self._is_trace, self._thread, self._running = patience, is_trace, get_ident(), Lock()
        self._spans: list[tuple[int, int]] | None = None

    def __enter__(self) -> None:
        while True:
            with _lock:
                if not (blocker := _held and _first_in_the_way(self._meets)):
                    self._deadline = perf_counter() + self._patience
                    self._running.acquire()
                    return _held.append(self)
            blocker.wait()

    def __exit__(self, *exception: object) -> None:
        global _last_release
        with _lock:
            _held.remove(self)
            _last_release = perf_counter()
            self._running.release()

    def wait(self) -> None:
        if self._running.acquire(timeout=min(max(self._deadline - perf_counter(), 0), TIMEOUT_MAX)):
            self._running.release()

    def is_within(self, reach: Reach) -> bool:
        return reach is self._reach or not (reach.isdisjoint(self._state) and reach.isdisjoint(self._tensors))

    def python_runs(self) -> list[PythonRun]:
        """Returns the calls on other threads whose Python could change the same."""
        return [run for run in _python_runs.copy() if run.thread != self._thread and self.is_within(run.reach)]

    def let_followers_finish(self) -> None:
        """Without this wait, calls that overlap would follow each other into Python for ever."""
        if _python_runs and all(run.thread != self._thread for run in _python_runs.copy()):
            deadline = perf_counter() + CALLBACK_PATIENCE
            while (runs := self.python_runs()) and all(run.follows for run in runs) and perf_counter() < deadline:
                sleep(_POLL_SECONDS)

    def let_failing_calls_finish(self, deadline: float) -> bool:
        """Returns whether no call that runs in Python is in the way any longer, by this reading of `perf_counter`."""
        while (runs := self.python_runs()) and all(run.is_failing for run in runs) and perf_counter() < deadline:
            sleep(_POLL_SECONDS)
        return not runs and perf_counter() < deadline

    def _meets(self, other: Claim) -> bool:
        if any(one._is_trace and (two._is_trace or two._state) for one, two in ((self, other), (other, self))):
            return True
        if not {*self._state, *self._objects}.isdisjoint((*other._state, *other._objects)):
            return True
        spans = [*self._merged_spans(), *other._merged_spans()]
        return len(_merged(spans)) < len(spans)

    def _merged_spans(self) -> list[tuple[int, int]]:
        """It is asked only when two threads have claims, since a tensor is slow to tell its extent."""
        if self._spans is None:
            self._spans = _merged((x.start, x.stop) for x in self._memory() if x.start < x.stop)
        return self._spans


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        first, last = merged.pop() if merged and start < merged[-1][1] else (start, stop)
        merged.append((first, max(last, stop)))
    return merged


def _first_in_the_way(blocks: Callable[[Claim], bool]) -> Claim | None:
    thread, now = get_ident(), perf_counter()
    return next((x for x in _held.copy() if x._thread != thread and x._deadline > now and blocks(x)), None)


class ClaimingFastPath:
    """A fast path that changes stateful arguments. It claims them before they are read."""

    def __init__(self, path: FastPath, positions: Sequence[int], names: Sequence[str] | None) -> None:
        """Without `names`, some are inside other arguments, and only the general path can find them."""
        self._take, self._positions, self._names = path.take, positions, names

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _count():  # Python has started no other thread.
            return self._take(args, kwargs)
        if self._names is None:
            return NOT_TAKEN
        given = [*(args[at] for at in self._positions if at < len(args)), *map(kwargs.get, self._names)]
        with Claim(list(map(id, given))):
            return self._take(args, kwargs)


def _keep_own_thread() -> None:
    _held[:] = [claim for claim in _held if claim._thread == get_ident()]
    _python_runs[:] = [run for run in _python_runs if run.thread == get_ident()]


os.register_at_fork(after_in_child=_keep_own_thread)
