"""CUDA graphs of the segments of a program that touch only its arena and its weights.

A graph is kept under every number and address that its launches were made from, so it owns no tensor's memory and is
right whenever it is found. It is built only for a call that has come before: a new shape never waits for one. A graph
only saves time, so if the driver refuses one, the kernels are launched one by one.
"""

from __future__ import annotations

import ctypes
import logging
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

from anyshape.backends.cuda.functions import target_of
from anyshape.errors import Error
from anyshape.gpu import Device, driver
from anyshape.runtime.gpu.graphs import Launch, instantiate

MOST_GRAPHS = 256  # For each program.
_MOST_COUNTED = 1 << 14
_CALLS_TO_BUILD = 3
_CALLS_TO_REPLACE = 32  # Once the cache is full, so that many shapes in turn do not keep building.
_OLDEST_DRIVER = 12030  # The first that keeps overlapping launches in a graph.
_logger = logging.getLogger("anyshape.backends.cuda")


class Replays:
    def __init__(self, device: Device) -> None:
        self._graphs: OrderedDict[Hashable, int] = OrderedDict()
        self._calls: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._overlaps_launches = target_of(device).overlaps_launches
        self._builds_graphs = driver.query("cuDriverGetVersion") >= _OLDEST_DRIVER
        weakref.finalize(self, _destroy_all, device, self._graphs).atexit = False

    def launch(self, key: Hashable, stream: int) -> bool:
        """Returns whether a graph was found and launched."""
        with self._lock:
            if key not in self._graphs:
                return False
            self._graphs.move_to_end(key)
            try:
                driver.call("cuGraphLaunch", self._graphs[key], stream)
            except Error as error:
                self._stop_building(error)
                _destroy(self._graphs.pop(key))
                return False
            return True

    def is_worth_building(self, key: Hashable) -> bool:
        if not self._builds_graphs:
            return False
        with self._lock:
            if len(self._calls) >= _MOST_COUNTED:
                self._calls.clear()
            self._calls[digest := hash(key)] += 1
            if self._calls[digest] < (_CALLS_TO_BUILD if len(self._graphs) < MOST_GRAPHS else _CALLS_TO_REPLACE):
                return False
            del self._calls[digest]
            return True

    def add(self, key: Hashable, launches: Sequence[Launch]) -> None:
        """Keeps a graph of launches that have just been made, for later calls."""
        try:
            graph = instantiate(launches, self._overlaps_launches)
        except Error as error:
            self._stop_building(error)
            return
        with self._lock:
            if key in self._graphs or len(self._graphs) >= MOST_GRAPHS:
                _destroy(self._graphs.pop(key if key in self._graphs else next(iter(self._graphs))))
            self._graphs[key] = graph

    def _stop_building(self, error: Error) -> None:
        self._builds_graphs = False
        _logger.info("a program builds no more CUDA graphs, because %s", error.cause)


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    driver.call("cuStreamIsCapturing", stream, ctypes.addressof(status))
    return status.value != 0


def _destroy(graph: int) -> None:
    driver.function("cuGraphExecDestroy", 1)(graph)  # If this fails the context is lost, and the next launch says so.


def _destroy_all(device: Device, graphs: dict[Hashable, int]) -> None:
    with device:
        for graph in graphs.values():
            _destroy(graph)
