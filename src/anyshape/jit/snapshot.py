"""Checks, at every call, that the state which a trace could read is as it was."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from itertools import chain, repeat
from operator import call, is_
from typing import Any

import numpy as np

from anyshape.jit.places import ABSENT, Name, Whole
from anyshape.jit.reachable import Reachable
from anyshape.tensor import Array

_compare_memory = ctypes.CDLL(None).memcmp
_compare_memory.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class Snapshot:
    """The common case, that nothing changed, is found by sweeps that run in C."""

    def __init__(self, state: Reachable) -> None:
        self.places = state.places
        wholes = [place for place in self.places if isinstance(place, Whole)]
        names = [place for place in self.places if isinstance(place, Name)]
        self._empty = [place.container for place in wholes if not place.contents]
        self._views = [view for place in wholes if place.contents for view in place.views]
        self._lookups: list[Callable[..., Any]] = [place.namespace.get for place in names]
        self._names = [place.name for place in names]
        self._others = [place for place in self.places if not isinstance(place, Whole | Name)]
        self._lengths = list(map(len, self._views))
        self._values = list(self._sweep())
        # NumPy counts no writes, and computes with the arrays that it is not tracing, so their contents are compared.
        self._arrays = [(array, array.copy(order="K")) for array in state.arrays if not array.dtype.hasobject]

    def holds(self) -> bool:
        if self._arrays and not all(_same_bytes(array, copy) for array, copy in self._arrays):
            return False
        try:
            if (
                not any(self._empty)
                and list(map(len, self._views)) == self._lengths
                and all(map(is_, self._sweep(), self._values))
            ):
                return not (self._others and any(place.has_changed() for place in self._others))
            if any(place.has_changed() for place in self.places):
                return False
            self._values = list(self._sweep())  # Only equal numbers and strings were put in place of others.
        except RuntimeError:  # Another thread resized a container under the sweep.
            return False
        return True

    def _sweep(self) -> chain[Any]:
        return chain(chain.from_iterable(self._views), map(call, self._lookups, self._names, repeat(ABSENT)))


def _same_bytes(array: Array, copy: Array) -> bool:
    if array.shape != copy.shape or array.dtype != copy.dtype:
        return False
    if array.strides == copy.strides:
        return not _compare_memory(array.ctypes.data, copy.ctypes.data, array.nbytes)
    return np.asarray(array).tobytes() == np.asarray(copy).tobytes()
