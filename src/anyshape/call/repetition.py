"""A stateful call that is made again and again, such as a decoder's step, from one frame that is kept up to date.

A step streams the weights through the processor's caches, so the Python around it runs several times as slowly as it
would in a tight loop. So this uses no NumPy, and touches only the words that change.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from anyshape.backends.host import abi
from anyshape.call.state import Block, State
from anyshape.passes.kv_cache import KVBuffer
from anyshape.runtime import Entry
from anyshape.runtime.adapter import dense_array
from anyshape.runtime.arenas import ArenaPool
from anyshape.shapes import Size, Symbol
from anyshape.shapes.expr import Atom, terms_of
from anyshape.shapes.floats import as_int64
from anyshape.tensor import Array
from anyshape.tensor import dlpack_layout as dlpack

Reader: TypeAlias = Callable[[Sequence[int]], int]

_free = ctypes.PyDLL(None).free  # It is too quick to be worth releasing the GIL.
_free.argtypes, _free.restype = [ctypes.c_void_p], None
_words_at = ctypes.POINTER(ctypes.c_int64)


class Growth(NamedTuple):
    buffer: KVBuffer
    block: Block
    inputs: Sequence[int]


class Counter(NamedTuple):
    """Numbers of the state that each call gives the value of one formula."""

    formula: Size
    numbers: list[int]  # These are positions among the graph's numbers.
    slots: list[int]  # These are positions among the state's items.


def _reader(size: Size, known: dict[Any, Reader]) -> Reader:
    """Returns a function that computes the size from a frame. `known` has one for each symbol."""
    if isinstance(size, int):
        return lambda frame: size
    if size in known:
        return known[size]
    if isinstance(size, Atom):
        compute, operands = size.compute, [_reader(operand, known) for operand in size.operands]
        return known.setdefault(size, lambda frame: compute(*[read(frame) for read in operands]))
    terms = [(scale, [_reader(atom, known) for atom in atoms]) for atoms, scale in terms_of(size)]

    def total(frame: Sequence[int]) -> int:
        result = 0
        for term, factors in terms:
            for read in factors:
                term *= read(frame)
            result += term
        return result

    return known.setdefault(size, total)


class Repetition:
    """It has the state to itself until `end`. The caller may change the elements of its arrays between calls."""

    def __init__(
        self, entry: Entry, words: Sequence[int], arrays: Mapping[str, tuple[int, Array]], state: State,
        growths: Sequence[Growth], counters: Sequence[Counter],
    ) -> None:  # fmt: skip
        """`arrays` has each plain input's position and value. The program's one output is a vector of int64."""
        self._entry, self._state, self._arrays = entry, state, dict(arrays)
        self._held = held = state.take()
        self._items = list(held.items)
        graph, weights, self._pool = entry.main.graph, entry.prepack(), ArenaPool.shared()
        self._arena = self._pool.take(entry.main.arena_parts)
        self._blank = array("q", bytes(8 * (1 + len(graph.inner_symbols))))
        self._frame = array(
            "q", [self._arena.address, weights.table, weights.fingerprint, 0, 0, 0, *words, *self._blank]
        )
        self._address, self._output = self._frame.buffer_info()[0], entry.outputs.start
        first = abi.HEADER_WORDS
        self._first_axis = [(first := first + len(x.sizes)) - len(x.sizes) for x in graph.inputs]
        self._first_address = abi.HEADER_WORDS + len(graph.symbols)
        places: list[tuple[int, Symbol]] = [*enumerate(graph.symbols, abi.HEADER_WORDS)]
        places += enumerate(graph.inner_symbols, entry.outputs.stop)
        known: dict[Any, Reader] = {symbol: itemgetter(at) for at, symbol in places}
        self._count = _reader(graph.outputs[0].sizes[0], known)
        self._room = [(x.block, _reader(x.buffer.filled, known)) for x in growths]
        formulas = [*(n for x in growths for n in (x.buffer.start, x.buffer.length)), *(x.formula for x in counters)]
        self._readers = [_reader(formula, known) for formula in formulas]
        self._growths = [
            (x.block, [self._first_axis[at] + x.buffer.axis for at in x.inputs], x.inputs) for x in growths
        ]
        self._counters = [([first + at for at in x.numbers], x.slots) for x in counters]

    def replace(self, name: str, new: Array) -> None:
        """Gives an argument another array of the same dtype and rank."""
        at, old = self._arrays[name]
        assert (new.dtype, new.ndim) == (old.dtype, old.ndim)
        self._arrays[name] = at, (new := dense_array(new))
        for word, size in enumerate(new.shape, self._first_axis[at]):
            self._frame[word] = size
        self._frame[self._first_address + at] = new.ctypes.data

    def __call__(self) -> list[int] | None:
        """Returns the result, or None if nothing was done, and an ordinary call must make room or report a failure."""
        frame = self._frame
        for block, filled in self._room:
            if block.window.offset + filled(frame) > block.capacity:
                return None
        if self._entry.native(self._address):
            return None
        output = frame[self._output]
        data = ctypes.c_void_p.from_address(output + 8 * (dlpack.TENSOR + dlpack.DATA))
        result: list[int] = _words_at.from_buffer(data)[: self._count(frame)]
        _free(output)
        values = iter([read(frame) for read in self._readers])
        frame[self._output :] = self._blank
        for block, words, inputs in self._growths:
            start, length = next(values), next(values)
            block.move(start, length)
            for word in words:
                frame[word] = length
            for at, address in zip(inputs, block.addresses, strict=True) if start else ():
                frame[self._first_address + at] = address
        for words, slots in self._counters:
            number = as_int64(next(values))
            for word, slot in zip(words, slots, strict=True):
                frame[word] = self._items[slot] = number
        return result

    def end(self) -> None:
        del self._frame  # A later call must not write to what is no longer its own.
        self._state.put(self._held._replace(items=self._items))
        self._pool.give_back(self._arena)
