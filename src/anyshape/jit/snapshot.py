"""Checks, at every call, that the state which a trace could read is as it was."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import repeat
from operator import call, iadd
from typing import Any

import numpy as np

from anyshape.jit.places import ABSENT, Attribute, Census, Name, Place, Whole
from anyshape.tensor import Array

_compare_memory = ctypes.CDLL(None).memcmp
_compare_memory.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
# A tuple holds its items' addresses. Comparing those as bytes is `is` for all items at once.
_TUPLE_HEADER, _WORD = tuple.__basicsize__, tuple.__itemsize__


class Snapshot:
    """The common case, that nothing changed, is found by sweeps that run in C."""

    def __init__(self, places: Sequence[Place], arrays: Sequence[Array]) -> None:
        self._places = places
        wholes = [place for place in places if isinstance(place, Whole) and place.is_swept]
        names = [place for place in places if isinstance(place, Name)]
        # An empty closure cell raises ValueError, which a sweep cannot pass over.
        attributes = [place for place in places if isinstance(place, Attribute) and place.contents[0] is not ABSENT]
        counted = [place for place in places if isinstance(place, Census)]
        swept = {*wholes, *names, *attributes, *counted}
        self._others = [place for place in places if place not in swept]
        self._empty = [place.container for place in wholes if not place.contents]
        self._views = [view for place in wholes if place.contents for view in place.views]
        self._sized = [*self._views, *(place.namespace for place in counted)]
        self._lookups: list[Callable[..., Any]] = [place.namespace.get for place in names]
        self._names = [place.name for place in names]
        self._owners, self._attributes = [place.owner for place in attributes], [place.name for place in attributes]
        # Filled by the first check, from a sweep that agreed with the places. The values keep their addresses taken.
        self._seen: tuple[list[int], bytes, tuple[Any, ...]] = [], b"unseen", ()
        # NumPy counts no writes, and computes with the arrays that it is not tracing, so their contents are compared.
        self._arrays = [(array, array.copy(order="K")) for array in arrays if not array.dtype.hasobject]

    def holds(self) -> bool:
        if self._arrays and not all(_same_bytes(array, copy) for array, copy in self._arrays):
            return False
        try:
            found: list[Any] = reduce(iadd, self._views, [])
            if self._names:
                found += map(call, self._lookups, self._names, repeat(ABSENT))
            if self._owners:
                found += map(getattr, self._owners, self._attributes)
            values, lengths, seen = tuple(found), list(map(len, self._sized)), self._seen
            addresses = ctypes.string_at(id(values) + _TUPLE_HEADER, len(values) * _WORD)
            if addresses == seen[1] and lengths == seen[0] and not any(self._empty):
                return not (self._others and any(place.has_changed() for place in self._others))
            if any(place.has_changed() for place in self._places):
                return False
        except (RuntimeError, AttributeError, ValueError):  # Resized by another thread, or deleted.
            return False
        self._seen = lengths, addresses, values  # Equal numbers and strings may have been put in place of others.
        return True

    def describe_change(self) -> str | None:
        changes = (place.describe_change() for place in self._places if place.has_changed())
        if not all(_same_bytes(array, copy) for array, copy in self._arrays):
            return "a NumPy array that the code reads has been written to"
        try:
            return next(changes, None)
        except RuntimeError:  # Resized by another thread.
            return None

    def accept(self, changed: Sequence[Place]) -> None:
        """These changes do not count."""
        by_identity = {place.identity: place for place in changed}
        for place in self._places if changed else ():
            if place.identity in by_identity:
                place.follow(by_identity[place.identity])


def _same_bytes(array: Array, copy: Array) -> bool:
    if array.shape != copy.shape or array.dtype != copy.dtype:
        return False
    if array.strides == copy.strides:
        return not _compare_memory(array.ctypes.data, copy.ctypes.data, array.nbytes)
    return np.asarray(array).tobytes() == np.asarray(copy).tobytes()
