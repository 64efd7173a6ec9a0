"""CUDA graphs of the segments of a program that touch only its arena and its weights.

A graph is kept under every number and address that its launches were made from, so it owns no tensor's memory and is
right whenever it is found. It is captured only for a call that has come before: a new shape never waits for one.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable

from anyshape.gpu import Device, driver

MOST_GRAPHS = 256  # For each program.
_MOST_COUNTED = 1 << 14
_CALLS_TO_CAPTURE = 3
_CALLS_TO_REPLACE = 32  # Once the cache is full, so that many shapes in turn do not keep capturing.
_OLDEST_DRIVER = 12030  # The first that keeps overlapping launches in a graph.


class Replays:
    def __init__(self, device: Device) -> None:
        self._graphs: OrderedDict[Hashable, int] = OrderedDict()
        self._calls: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._is_supported = driver.query("cuDriverGetVersion") >= _OLDEST_DRIVER
        weakref.finalize(self, _destroy_all, device, self._graphs).atexit = False

    def launch(self, key: Hashable, stream: int) -> bool:
        with self._lock:
            if key not in self._graphs:
                return False
            self._graphs.move_to_end(key)
            driver.call("cuGraphLaunch", self._graphs[key], stream)
            return True

    def is_worth_capturing(self, key: Hashable) -> bool:
        if not self._is_supported:
            return False
        with self._lock:
            if len(self._calls) >= _MOST_COUNTED:
                self._calls.clear()
            self._calls[digest := hash(key)] += 1
            if self._calls[digest] < (_CALLS_TO_CAPTURE if len(self._graphs) < MOST_GRAPHS else _CALLS_TO_REPLACE):
                return False
            del self._calls[digest]
            return True

    def add(self, key: Hashable, graph: int, stream: int) -> None:
        """Instantiates a captured graph, stores it under the key, and launches it."""
        ready = driver.query("cuGraphInstantiateWithFlags", graph, 0)
        with self._lock:
            if key in self._graphs or len(self._graphs) >= MOST_GRAPHS:
                replaced = key if key in self._graphs else next(iter(self._graphs))
                driver.call("cuGraphExecDestroy", self._graphs.pop(replaced))
            self._graphs[key] = ready
            driver.call("cuGraphLaunch", ready, stream)


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    driver.call("cuStreamIsCapturing", stream, ctypes.addressof(status))
    return status.value != 0


def _destroy_all(device: Device, graphs: dict[Hashable, int]) -> None:
    with device:
        for graph in graphs.values():
            driver.call("cuGraphExecDestroy", graph)
