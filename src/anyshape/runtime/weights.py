"""A program's weights, and what was prepared from them."""

from __future__ import annotations

import ctypes
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape.backends.cpu import abi
from anyshape.forking import cached_property
from anyshape.gpu import DeviceArray, device_named
from anyshape.graph import Graph
from anyshape.runtime.exchange import Exchange, Footprint, copy_of_memory
from anyshape.runtime.executable import Executable, address_of
from anyshape.tensor import Array, DType

_SAMPLES_PER_WEIGHT = 3
NO_SAMPLES = array("q", [0, 0, 0])  # For the host, or for a GPU.


class Weight(NamedTuple):
    exchange: Exchange
    tensor: Any


class Footprints:
    def __init__(self, each: list[Footprint]) -> None:
        self.each = each
        self._starts = sorted(one.start for one in each if one.start < one.stop)
        self._stops = sorted(one.stop for one in each if one.start < one.stop)

    def count_meeting(self, other: Footprint) -> int:
        met = bisect_left(self._starts, other.stop) - bisect_right(self._stops, other.start)
        return met if other.start < other.stop else 0


class Table:
    """The addresses of a program's weights, and the words that each call compares. `memory` keeps them alive."""

    def __init__(self, addresses: array[int], samples: array[int], memory: object) -> None:
        self._memory = addresses, samples, memory
        self.table, self.samples = address_of(addresses), address_of(samples)

    def current(self, stale: Table | None = None) -> Table:
        return self


def address_of_array(x: Array | DeviceArray) -> int:
    return x.address if isinstance(x, DeviceArray) else x.ctypes.data


def run_preparation(executable: Executable, addresses: array[int]) -> list[Array | DeviceArray]:
    status, frame = executable.call(executable.run, address_of(addresses), 0, ())
    if status != abi.Status.DONE:
        raise executable.error(status, frame)
    blocks = zip(frame[executable.outputs], executable.graph.outputs, strict=True)
    return [executable.adopt(block, value.dtype) for block, value in blocks]


class Prepared(Table):
    """Immutable, so a call that is running keeps a whole and living set while another thread prepares anew."""

    def __init__(self, preparation: Graph, executable: Executable | None, weights: Sequence[Weight]) -> None:
        by_reader: dict[Callable[[Sequence[Any]], object], list[Any]] = defaultdict(list)
        by_exchange: dict[Exchange, list[Any]] = defaultdict(list)
        for (exchange, tensor), value in zip(weights, preparation.weights, strict=True):
            by_exchange[exchange].append(tensor)
            by_reader[exchange.places if value in preparation.volatile else exchange.stamps].append(tensor)
        self._stamps = [(read, tensors, read(tensors)) for read, tensors in by_reader.items()]

        self._places = [(own.addresses, tensors, own.addresses(tensors)) for own, tensors in by_exchange.items()]
        self._weights = weights
        self._is_reusable = True
        memory, addresses = [], array("q")
        for (exchange, tensor), value in zip(weights, preparation.weights, strict=True):
            dense = exchange.dense(tensor)
            memory.append(exchange.pinned(dense))
            addresses.append(exchange.address(dense))
            if dense is not tensor and value in preparation.volatile and not exchange.sees_every_write:
                self._is_reusable = False  # Nothing would say when the copy has gone stale.
        samples, pairs = _sample(preparation, addresses)
        results = run_preparation(executable, addresses) if executable else []
        addresses.extend(map(address_of_array, results))
        finish_preparing(preparation)
        super().__init__(addresses, samples, (memory, results, pairs))

    def is_current(self) -> bool:
        for read, tensors, stamps in self._stamps:
            if read(tensors) != stamps:
                return False
        return self._is_reusable

    def is_in_place(self) -> bool:
        """Whether it is safe to read, if perhaps stale. A storage that is resized gives up its memory."""
        return all(read(tensors) == addresses for read, tensors, addresses in self._places)

    @cached_property
    def footprints(self) -> Footprints:
        return Footprints([exchange.footprint(tensor) for exchange, tensor in self._weights])


def finish_preparing(preparation: Graph) -> None:
    """Calls may come on any stream of a GPU."""
    if preparation.is_on_gpu:
        device_named(preparation.device).synchronise()


def _sample(preparation: Graph, addresses: Sequence[int]) -> tuple[array[int], DeviceArray | None]:
    """A few words of each weight that was prepared from, for every call to compare, and their copy on a GPU.

    They notice a write that no version counter saw, such as `p.data.add_()`, if it changed the whole weight.
    """
    read = {operand for node in preparation.nodes for operand in node.operands}
    places: list[int] = []
    for value, address in zip(preparation.weights, addresses, strict=True):
        last = math.prod(size for size in value.sizes if isinstance(size, int)) * value.dtype.itemsize - 8
        if value in read and last >= 0:
            offsets = (last * sample // (_SAMPLES_PER_WEIGHT - 1) for sample in range(_SAMPLES_PER_WEIGHT))
            places += (address + (offset // 8 * 8 if preparation.is_on_gpu else offset) for offset in offsets)
    if not preparation.is_on_gpu:
        words = (word for place in places for word in (place, ctypes.c_int64.from_address(place).value))
        return array("q", [len(places), *words]), None
    found = [(place, copy_of_memory(preparation.device, place, (), DType.int64)) for place in places]
    pairs = DeviceArray.upload(device_named(preparation.device), np.array(found, np.int64), DType.int64)
    return array("q", [0, pairs.address, len(places)]), pairs
