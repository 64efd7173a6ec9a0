"""Interning: one object for each distinct value, so that equality is identity."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from anyshape.system.forking import process_lock

T = TypeVar("T")

_objects: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_lock = process_lock()


def intern(make: Callable[..., T], *parts: Hashable) -> T:
    """Returns the one live result of `make(*parts)`."""
    key = (make, parts)
    found = _objects.get(key)
    if found is None:
        with _lock:
            found = _objects.get(key)
            if found is None:
                found = _objects[key] = make(*parts)
    return found


def intern_arguments() -> dict[int, tuple[Any, ...]]:
    """Maps the id of each live interned object to the arguments of `intern` that return it."""
    with _lock:
        entries: list[tuple[Any, Any]] = list(_objects.items())
    return {id(found): (make, *parts) for (make, parts), found in entries}
