"""A program's weights, what was prepacked from them, and the guards that notice writes to them."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape.backends.host import abi
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.gpu import DeviceArray, device_named
from anyshape.graph import Graph, Value
from anyshape.graph.ir import argument_key
from anyshape.runtime.adapter import MemoryExtent, TensorAdapter, copy_of_memory
from anyshape.runtime.executable import Executable, address_of
from anyshape.runtime.guard_table import UNCHANGED, GuardTable
from anyshape.system.forking import cached_property
from anyshape.tensor import Array, DType

_FINGERPRINT_WORDS = 3  # For each weight on a GPU.
_NO_FINGERPRINT = array("q", [0, 0])


class Weight(NamedTuple):
    adapter: TensorAdapter
    tensor: Any


class MemoryExtents:
    def __init__(self, each: list[MemoryExtent]) -> None:
        self.each = each
        self._starts = sorted(one.start for one in each if one.start < one.stop)
        self._stops = sorted(one.stop for one in each if one.start < one.stop)

    def count_meeting(self, other: MemoryExtent) -> int:
        return self.count_between(other.start, other.stop)

    def count_between(self, start: int, stop: int) -> int:
        return bisect_left(self._starts, stop) - bisect_right(self._stops, start) if start < stop else 0


class Table:
    """The addresses of a program's weights. `memory` keeps them alive.

    `summary` is the address of the two words that the native trampoline reads: the addresses of the guard table
    (0 if there are no guards) and of the weight table.
    """

    fingerprint = address_of(_NO_FINGERPRINT)

    def __init__(self, addresses: array[int], memory: object, guard_table: int = 0) -> None:
        self.table = address_of(addresses)
        summary = array("q", [guard_table, self.table])
        self.summary = address_of(summary)
        self._memory = addresses, summary, memory

    @property
    def prepacked(self) -> Table:
        """Returns this table, so that fixed weights can be read like a `Binding`."""
        return self

    def current(self, stale: Table | None = None) -> Table:
        return self


def address_of_array(x: Array | DeviceArray) -> int:
    return x.address if isinstance(x, DeviceArray) else x.ctypes.data


class Block:
    """One allocation for the outputs of some prepackers. NumPy asks for huge pages, so the weights stream faster."""

    def __init__(self, executables: Iterable[Executable]) -> None:
        size = sum(bytes_of(value) + CACHE_LINE for one in executables for value in one.graph.inputs)
        self._rest = np.empty(size, np.uint8)

    def take(self, value: Value) -> Array:
        start = -self._rest.ctypes.data % CACHE_LINE
        taken, self._rest = self._rest[start : start + bytes_of(value)], self._rest[start + bytes_of(value) :]
        return taken


def bytes_of(weight: Value) -> int:
    return math.prod(size for size in weight.sizes if isinstance(size, int)) * weight.dtype.itemsize


def run_prepacking(executable: Executable, addresses: array[int], block: Block) -> Sequence[Array | DeviceArray]:
    given = list(map(block.take, executable.graph.inputs))
    status, frame = executable.call(executable.run, address_of(addresses), 0, list(map(address_of_array, given)))
    if status != abi.Status.DONE:
        raise executable.error(status, frame)
    made = zip(frame[executable.outputs], executable.graph.outputs, strict=False)
    return given or [executable.wrap_output(output, value.dtype) for output, value in made]


class Prepacked(Table):
    """Prepacked weights and their guards. It is immutable, so a running call is safe while a thread prepacks anew."""

    def __init__(
        self,
        prepacking: Graph,
        prepacker: Callable[[tuple[Value, ...]], Executable | None],
        weights: Sequence[Weight],
        others: Sequence[Prepacked],
    ) -> None:
        """Reuses whatever `others` have prepacked in the same way from the same weights."""
        read = {operand for node in prepacking.nodes for operand in node.operands}
        groups: dict[tuple[TensorAdapter, bool], list[Any]] = defaultdict(list)
        for (adapter, tensor), value in zip(weights, prepacking.weights, strict=True):
            groups[adapter, value in read or not adapter.is_dense(tensor)].append(tensor)
        self.guards = GuardTable()
        for (adapter, are_copied), tensors in groups.items():
            adapter.add_guards(self.guards, tensors, are_copied)

        self._places = [(own.addresses, tensors, own.addresses(tensors)) for (own, _), tensors in groups.items()]
        self._graph, self._weights = prepacking, weights
        memory: list[object] = []
        addresses = array("q")
        for adapter, tensor in weights:
            dense = adapter.dense(tensor)
            memory.append(adapter.pinned(dense))
            addresses.append(adapter.address(dense))
        self._words: dict[int, list[int]] = {}
        if prepacking.is_on_gpu:
            found = _fingerprints(prepacking, addresses, read)
            self._words = {id(weights[position].tensor): [word for _, word in own] for position, own in found.items()}
            flat = [pair for own in found.values() for pair in own]
            pairs = DeviceArray.upload(device_named(prepacking.device), np.array(flat, np.int64), DType.int64)
            self.fingerprint = address_of(words := array("q", [pairs.address, len(flat)]))
            memory += pairs, words

        self.results = self._borrow(others)
        missing = tuple(value for value in prepacking.outputs if value not in self.results)
        if executable := prepacker(missing):
            self.results.update(zip(missing, run_prepacking(executable, addresses, Block([executable])), strict=True))
        addresses.extend(address_of_array(self.results[value]) for value in prepacking.outputs)
        finish_prepacking(prepacking)
        if not self.is_current():  # Another thread wrote meanwhile, and may later put the old values back.
            self.guards.same(True, bool)
        super().__init__(addresses, memory, self.guards.address)

    def is_current(self) -> bool:
        try:
            return self.guards.first_failure() == UNCHANGED
        except (RuntimeError, BufferError):  # A weight has become something that has no address.
            return False

    def meets(self, other: Prepacked) -> bool:
        """Returns whether the two were prepacked from a common weight."""
        return other is self or not self._words.keys().isdisjoint(other._words)

    def disagrees_with(self, other: Prepacked) -> bool:
        """Returns whether the two hold different fingerprints of a common weight."""
        return any(self._words.get(tensor, words) != words for tensor, words in other._words.items())

    def _borrow(self, others: Sequence[Prepacked]) -> dict[Value, Array | DeviceArray]:
        formulas: dict[Hashable, int] = {}
        available: dict[int, Array | DeviceArray] = {}
        for other in others:
            # This is asked after our own guards were added, so that no write can fall between the two.
            if other._graph.device == self._graph.device and other.is_current() and not self.disagrees_with(other):
                numbers = other._numbered(formulas)
                available.update((numbers[value], result) for value, result in other.results.items())
        numbers = self._numbered(formulas) if available else {}
        return {value: available[numbers[value]] for value in self._graph.outputs if numbers.get(value) in available}

    def _numbered(self, formulas: dict[Hashable, int]) -> dict[Value, int]:
        """Values that are computed alike from the same tensors get the same number."""
        pairs = zip(self._graph.weights, self._weights, strict=True)
        numbers = {value: formulas.setdefault(id(weight.tensor), len(formulas)) for value, weight in pairs}
        for node in self._graph.nodes:
            call = node.primitive, argument_key(node.args, numbers.__getitem__)
            for position, result in enumerate(node.results):
                numbers[result] = formulas.setdefault((call, position, result.type), len(formulas))
        return numbers

    def is_in_place(self) -> bool:
        """Returns whether the weights are safe to read, even if stale. A resized storage gives up its memory."""
        return all(read(tensors) == addresses for read, tensors, addresses in self._places)

    @cached_property
    def memory_extents(self) -> MemoryExtents:
        return MemoryExtents([adapter.memory_extent(tensor) for adapter, tensor in self._weights])


def finish_prepacking(prepacking: Graph) -> None:
    """Waits for the whole GPU, since calls may come on any of its streams."""
    if prepacking.is_on_gpu:
        device_named(prepacking.device).synchronise()


def _fingerprints(prepacking: Graph, addresses: Sequence[int], read: set[Value]) -> dict[int, list[tuple[int, int]]]:
    """Returns a few (address, word) pairs of each weight on a GPU that prepacking reads, which calls compare there.

    The replay of a CUDA graph, such as a captured optimiser's step, writes without any sign on the host.
    """
    fingerprints = {}
    for position, (value, address) in enumerate(zip(prepacking.weights, addresses, strict=True)):
        last = bytes_of(value) - 8
        if value in read and last >= 0:
            offsets = (last * number // (_FINGERPRINT_WORDS - 1) for number in range(_FINGERPRINT_WORDS))
            places = (address + offset // 8 * 8 for offset in offsets)
            fingerprints[position] = [
                (at, int(copy_of_memory(prepacking.device, at, (), DType.int64))) for at in places
            ]
    return fingerprints
