"""Fork-safe locks. A child has only the thread that forked, so it must not wait for a lock that another one held."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from anyshape.system.cpython import free_lock_after_fork

T = TypeVar("T")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def process_lock() -> threading.RLock:
    """Returns a reentrant lock that is free in a forked child, unless the thread that forked holds it."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            free_lock_after_fork(lock)


os.register_at_fork(after_in_child=_free_locks)


class cached_property(Generic[T]):
    """A cached property with no lock, unlike Python 3.11's, which has one for all instances. The first thread wins."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
