"""Interning: one object for each distinct value, so that equality is identity."""

from __future__ import annotations

import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from anyshape.system.forking import process_lock

T = TypeVar("T")


class _Reference(weakref.ref[Any]):
    __slots__ = ("key",)
    key: Hashable


# A `WeakValueDictionary` does the same in twice the time.
_references: dict[Hashable, _Reference] = {}
_lock = process_lock()


def intern(make: Callable[..., T], *parts: Hashable) -> T:
    """Returns the one live result of `make(*parts)`."""
    key = (make, parts)
    if (reference := _references.get(key)) is not None and (found := reference()) is not None:
        return found
    with _lock:
        if (reference := _references.get(key)) is None or (found := reference()) is None:
            reference = _Reference(found := make(*parts), _forget)
            reference.key = key
            _references[key] = reference
    return found


def _forget(dead: _Reference, remove: Any = _remove_dead_weakref, references: object = _references) -> None:
    """Removes the entry unless a new object has taken it. The defaults outlive the module, at exit."""
    remove(references, dead.key)


def intern_arguments() -> dict[int, tuple[Any, ...]]:
    """Maps the id of each live interned object to the arguments of `intern` that return it."""
    entries: list[tuple[Any, Any]] = [(key, reference()) for key, reference in _references.copy().items()]
    return {id(found): (make, *parts) for (make, parts), found in entries if found is not None}
