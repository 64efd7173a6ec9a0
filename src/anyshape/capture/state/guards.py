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
    """One native check finds the common case, in which every source holds the very same object as before."""

    def __init__(self, sources: Sequence[Source], arrays: Sequence[Array]) -> None:
        self._sources = sources
        # NumPy counts no writes, and computes with the arrays that it is not tracing, so their contents are compared.
        self._arrays = [(array, array.copy(order="K")) for array in arrays if not array.dtype.hasobject]
        self.table = GuardTable()
        self._guarded: list[Source | None] = []  # When a guard fails, its source has the last word.
        for source in sources:
            source.add_guards(self.table)
            self._guarded += [source] * (len(self.table) - len(self._guarded))
        for pair in self._arrays:
            self.table.same(True, _same_bytes, *pair)
            self._guarded.append(None)

    def holds(self) -> bool:
        try:
            while (number := self.table.first_failure()) != UNCHANGED:
                if (source := self._guarded[number]) is None or source.has_changed():
                    return False
                # An equal number or string has been put in place of another, and that may well happen again.
                self.table.replace(number, False, source.has_changed)
        except (RuntimeError, AttributeError, ValueError):  # It was deleted, or resized by another thread.
            return False
        return True

    def describe_change(self) -> str | None:
        changes = (source.describe_change() for source in self._sources if source.has_changed())
        if not all(_same_bytes(array, copy) for array, copy in self._arrays):
            return "a NumPy array that the code reads has been written to"
        try:
            return next(changes, None)
        except RuntimeError:  # Another thread has resized it.
            return None

    def accept(self, changed: Sequence[Source]) -> None:
        """Makes these changes the new starting point."""
        by_identity = {source.identity: source for source in changed}
        for source in self._sources if changed else ():
            if source.identity in by_identity:
                source.follow(by_identity[source.identity])


def _same_bytes(array: Array, copy: Array) -> bool:
    if array.shape != copy.shape or array.dtype != copy.dtype:
        return False
    if array.strides == copy.strides:
        return not _compare_memory(array.ctypes.data, copy.ctypes.data, array.nbytes)
    return np.asarray(array).tobytes() == np.asarray(copy).tobytes()
