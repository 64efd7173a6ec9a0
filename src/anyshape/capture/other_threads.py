"""Makes other threads wait while they would use Python state that a trace changes.

A trace stores proxies, and afterwards undoes what it has changed. Another thread must neither see those values, nor
have its own change undone or replayed with them. A thread waits only in a function that names such state.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Collection, Hashable, Iterator
from functools import lru_cache
from types import CodeType, FrameType

from anyshape.capture.origins import Origin, origin_of
from anyshape.introspect.summary import strings_in
from anyshape.runtime.guard_table import profile_hook_address
from anyshape.system import cpython
from anyshape.system.forking import process_lock

_POLL_SECONDS, _IDLE_POLLS = 0.1, 600  # A trace that stands still for this many polls may be waiting for the thread.

_lock = process_lock()
_active: list[Exclusion] = []


class Exclusion:
    def __init__(self) -> None:
        self.keys: set[Hashable] = set()  # These are the names of the state, and the ids of its containers.
        self.is_broken = False  # If so, a thread has given up waiting.
        self._thread, self._has_containers, self._ended = threading.get_ident(), False, threading.Event()

    def __enter__(self) -> Exclusion:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    def extend(self, keys: Collection[Hashable]) -> None:
        """From now on, other threads stop before they use these."""
        self.keys.update(keys)
        self._has_containers |= any(type(key) is int for key in keys)
        if not self.keys or is_alone():
            return
        with _lock:
            if self not in _active:
                _active.append(self)
                _set_hooks(is_on=True)
        for frame in self.frames_in_the_way():
            cpython.trace_instructions(frame)

    def end(self) -> None:
        with _lock:
            if self in _active:
                _active.remove(self)
                if not _active:
                    _set_hooks(is_on=False)
        self._ended.set()

    def frames_in_the_way(self) -> list[FrameType]:
        return list(filter(self._concerns, _other_frames())) if self in _active else []

    def _concerns(self, frame: FrameType) -> bool:
        origin = origin_of(frame.f_globals.get("__name__"))
        if origin not in (Origin.USER, Origin.LIBRARY):
            return False
        if not self.keys.isdisjoint(_names_in(frame.f_code)):
            return True
        return self._has_containers and origin is Origin.USER and not self.keys.isdisjoint(cpython.ids_in(frame))

    def _wait_if_concerned(self, frame: FrameType) -> None:
        if self._thread == threading.get_ident() or not self._concerns(frame):
            return
        idle, last = 0, None
        while not (self.is_broken or self._ended.wait(_POLL_SECONDS)):
            top = sys._current_frames().get(self._thread)
            place = top and (id(top), top.f_lasti)
            idle, last = idle + 1 if place == last else 0, place
            self.is_broken |= idle >= _IDLE_POLLS


def is_alone() -> bool:
    return len(sys._current_frames()) == 1


@lru_cache(maxsize=1 << 12)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset((*code.co_names, *code.co_freevars, *code.co_cellvars, *strings_in(code.co_consts)))


def _other_frames() -> Iterator[FrameType]:
    frame: FrameType | None
    for thread, frame in sys._current_frames().items():
        while frame and thread != threading.get_ident():
            yield frame
            frame = frame.f_back


def _on_call(frame: FrameType, _: object) -> None:
    if not _active:
        sys.settrace(None)
    for exclusion in _active.copy():
        exclusion._wait_if_concerned(frame)


def _on_instruction(frame: FrameType, _: object) -> None:
    cpython.trace_instructions(frame, is_on=False)
    _on_call(frame, None)


def _on_new_thread(frame: FrameType, *_: object) -> None:
    cpython.trace_this_thread(profile_hook_address(), _HANDLERS)
    _on_call(frame, None)


_HANDLERS = (_on_call, *[None] * 6, _on_instruction)  # The events are numbered as `PyTrace_CALL` and its kin are.


def _set_hooks(is_on: bool) -> None:
    """A debugger, a coverage tool or another trace keeps its own hook, and then no thread waits."""
    if threading.gettrace() not in (None, _on_new_thread) or type(sys.gettrace()) not in (type(None), tuple):
        return
    threading.settrace(_on_new_thread if is_on else None)
    if not any(map(cpython.has_own_hook, _other_frames())):
        cpython.trace_other_threads(profile_hook_address(), _HANDLERS if is_on else None)


def _keep_own_thread() -> None:
    _active[:] = [x for x in _active if x._thread == threading.get_ident()]


os.register_at_fork(after_in_child=_keep_own_thread)
