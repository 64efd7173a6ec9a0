"""A program's weights, and what was prepared from them."""

from __future__ import annotations

import ctypes
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from anyshape.backends.cpu import abi
from anyshape.graph import Graph
from anyshape.runtime.exchange import Exchange, Footprint, adopt_array
from anyshape.runtime.executable import Executable, address_of
from anyshape.tensor import Array

_SAMPLES_PER_WEIGHT = 3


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


def run_preparation(executable: Executable, addresses: array[int]) -> list[Array]:
    status, frame = executable.call(executable.run, address_of(addresses), 0, ())
    if status != abi.Status.DONE:
        raise executable.error(status, frame)
    blocks = zip(frame[executable.outputs], executable.graph.outputs, strict=True)
    return [adopt_array(block, value.dtype) for block, value in blocks]


class Prepared(Table):
    """Immutable, so a call that is running keeps a whole and living set while another thread prepares anew."""

    def __init__(self, preparation: Graph, executable: Executable | None, weights: Sequence[Weight]) -> None:
        by_reader: dict[Callable[[Sequence[Any]], object], list[Any]] = defaultdict(list)
        for (exchange, tensor), value in zip(weights, preparation.weights, strict=True):
            by_reader[exchange.places if value in preparation.volatile else exchange.stamps].append(tensor)
        self._stamps = [(read, tensors, read(tensors)) for read, tensors in by_reader.items()]

        self._weights = weights
        self._is_reusable = True
        memory, addresses = [], array("q")
        for (exchange, tensor), value in zip(weights, preparation.weights, strict=True):
            dense = exchange.dense(tensor)
            memory.append(exchange.pinned(dense))
            addresses.append(exchange.address(dense))
            if dense is not tensor and value in preparation.volatile:
                self._is_reusable = False  # Nothing would say when the copy has gone stale.
        samples = _sample(preparation, addresses)
        results = run_preparation(executable, addresses) if executable else []
        addresses.extend(result.ctypes.data for result in results)
        super().__init__(addresses, samples, (memory, results))

    def is_current(self) -> bool:
        for read, tensors, stamps in self._stamps:
            if read(tensors) != stamps:
                return False
        return self._is_reusable

    @cached_property
    def footprints(self) -> Footprints:
        return Footprints([exchange.footprint(tensor) for exchange, tensor in self._weights])


def _sample(preparation: Graph, addresses: Sequence[int]) -> array[int]:
    """A few words of each weight that was prepared from, for every call to compare.

    They notice a write that no version counter saw, such as `p.data.add_()`, if it changed the whole weight.
    """
    read = {operand for node in preparation.nodes for operand in node.operands}
    words = array("q", [0])
    for value, address in zip(preparation.weights, addresses, strict=True):
        last = math.prod(size for size in value.sizes if isinstance(size, int)) * value.dtype.itemsize - 8
        if value in read and last >= 0:
            for sample in range(_SAMPLES_PER_WEIGHT):
                place = address + last * sample // (_SAMPLES_PER_WEIGHT - 1)
                words.extend((place, ctypes.c_int64.from_address(place).value))
                words[0] += 1
    return words
