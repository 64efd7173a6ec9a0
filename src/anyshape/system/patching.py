"""A change to another library that stands for as long as any thread needs it."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.system.forking import process_lock


class SharedPatch:
    """A context manager. `put` is told whether the change is to stand, and may be told the same twice."""

    def __init__(self, put: Callable[[bool], None]) -> None:
        self._put, self._users, self._lock = put, 0, process_lock()

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *exception: object) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            self._put(self._users > 0)
