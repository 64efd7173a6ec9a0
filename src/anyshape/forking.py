"""A forked child has only the thread that forked, so it must not wait for a lock that another one held."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def process_lock() -> threading.RLock:
    """For a lock that lives as long as the process. In a child, it is free."""
    lock: Any = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)
    return lock


class cached_property(Generic[T]):
    """Python 3.11's holds one lock for all instances while it computes. Here threads may race, and the first wins."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
