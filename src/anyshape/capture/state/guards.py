"""Checks, at every call, that the state which a trace could read is as it was."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from anyshape.capture.state.sources import Source
from anyshape.runtime.guard_table import UNCHANGED, GuardTable
from anyshape.tensor import Array

_compare_memory = ctypes.CDLL(None).memcmp
_compare_memory.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class StateGuards:
    """The common case, that everything is the very same object, is found by one sweep in native code."""

    def __init__(self, places: Sequence[Source], arrays: Sequence[Array]) -> None:
        self._places = places
        # NumPy counts no writes, and computes with the arrays that it is not tracing, so their contents are compared.
        self._arrays = [(array, array.copy(order="K")) for array in arrays if not array.dtype.hasobject]
        self.guards = GuardTable()
        self._probed: list[Source | None] = []  # For each probe, the place that has the last word when it fails.
        for place in places:
            place.add_guards(self.guards)
            self._probed += [place] * (len(self.guards) - len(self._probed))
        for pair in self._arrays:
            self.guards.same(True, _same_bytes, *pair)
            self._probed.append(None)

    def holds(self) -> bool:
        try:
            while (number := self.guards.first_failure()) != UNCHANGED:
                if (place := self._probed[number]) is None or place.has_changed():
                    return False
                # An equal number or string has been put in place of another, and that may well happen again.
                self.guards.replace(number, False, place.has_changed)
        except (RuntimeError, AttributeError, ValueError):  # Resized by another thread, or deleted.
            return False
        return True

    def describe_change(self) -> str | None:
        changes = (place.describe_change() for place in self._places if place.has_changed())
        if not all(_same_bytes(array, copy) for array, copy in self._arrays):
            return "a NumPy array that the code reads has been written to"
        try:
            return next(changes, None)
        except RuntimeError:  # Resized by another thread.
            return None

    def accept(self, changed: Sequence[Source]) -> None:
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
