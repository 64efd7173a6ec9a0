"""Code that runs when an object dies. A trace must not make it run once more, and a guard must not put it off."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Container, Iterable, Iterator, Set
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from anyshape.call.library import frontend_of
from anyshape.capture.origins import Origin, origin_of
from anyshape.capture.state.containers import Entries, Items
from anyshape.capture.state.definitions import has_finalizer
from anyshape.capture.state.sources import Slot, Source, holder_id
from anyshape.support.pytree import is_container, parts_of
from anyshape.system import cpython

_REFERENCE_TYPES: tuple[type, ...] = weakref.ref, *weakref.ProxyTypes
_LASTING = type, ModuleType, FunctionType
_DEEPEST = 4


def young_references() -> list[Any]:
    """Returns the weak references with callbacks that were made since the last collection."""
    return [
        x for x in gc.get_objects(0) if issubclass(type(x), _REFERENCE_TYPES) and cpython.callback_of(x) is not None
    ]


def behind(callback: Any) -> Any:
    """Returns the function that a callback runs, or the owner of a method that is written in C."""
    if type(callback) in (partial, MethodType):
        return behind(callback.func if type(callback) is partial else callback.__func__)
    return callback.__self__ if type(callback) is BuiltinFunctionType else callback


def is_users(callback: Any) -> bool:
    """Weak containers have callbacks too, which only tidy up."""
    is_finalize = type(callback) is weakref.finalize
    target = behind((callback.peek() or (None, None))[1] if is_finalize else callback)
    if type(target) is FunctionType:
        origin = origin_of(target.__globals__.get("__name__"))
        return origin is Origin.USER or (is_finalize and origin is Origin.STANDARD)
    return target is not None and type(target) is not dict and origin_of(type(target).__module__) is not Origin.OURS


def is_watched(value: object) -> bool:
    """Tells whether some of the user's code runs when an object dies."""
    if not gc.is_tracked(value) or issubclass(type(value), _LASTING):
        return False
    return has_finalizer(type(value)) or any(is_users(cpython.callback_of(x)) for x in weakref.getweakrefs(value))


def watched_in(values: Iterable[Any], depth: int = _DEEPEST) -> Iterator[int]:
    """Yields the ids of such objects among the values, and among their items and attributes."""
    for value in filter(gc.is_tracked, values):
        if is_watched(value):
            yield id(value)
        elif depth and not (frontend_of(kind := type(value)) or issubclass(kind, _LASTING)):
            has_parts = is_container(kind) or origin_of(kind.__module__) is Origin.USER
            yield from watched_in(parts_of(value).children, depth - 1) if has_parts else ()


class Weakened(Source):
    """Stands for a source that holds watched objects, and knows those by weak references."""

    def __init__(self, source: Source, watched: Container[int]) -> None:
        self._source, self._watched = source, watched
        self.identity, self.path, self.contents = holder_id(source), source.path, self._weakly(source.contents)
        source.contents = []

    def read(self) -> list[Any]:
        return self._weakly(self._source.read())

    def _weakly(self, values: list[Any]) -> list[Any]:
        return [weakref.ref(x) if id(x) in self._watched and type(x).__weakrefoffset__ else x for x in values]

    def describe_change(self) -> str:
        return f"`{self.path}` has changed"


def weakened(source: Source, watched: Set[int]) -> list[Source]:
    """Returns sources that guard the same, and keep alive none of the objects with these ids."""
    if not isinstance(source, Entries | Items | Slot) or watched.isdisjoint(map(id, source.contents)):
        return [source]
    if not isinstance(source, Entries):
        return [Weakened(source, watched)]
    pairs = zip(source.contents[::2], source.contents[1::2], strict=True)
    slots = [source.slot(key, value) for key, value in pairs if id(value) in watched]
    source.lifted = source.lifted.union(slot.name for slot in slots)  # The other keys keep their native guard.
    source.settle()
    return [source, *(Weakened(slot, watched) for slot in slots)]
