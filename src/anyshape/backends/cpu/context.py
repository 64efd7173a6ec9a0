"""The context: what `run` keeps on its stack for the kernels. A few header words, the sizes, and a table of addresses.

A launch names its buffers by their places in that table, so kernels that differ only in their buffers share their code.
"""

from __future__ import annotations

from collections.abc import Iterable

from anyshape.backends.cpu.ir import Pointer, Value
from anyshape.backends.cpu.tasks import THREADS
from anyshape.schedule import Schedule
from anyshape.shapes import Symbol

SCRATCH, SCRATCH_STRIDE, WITNESS, SYMBOLS = range(4)


class ContextLayout:
    def __init__(self, schedule: Schedule) -> None:
        memory, symbols = schedule.memory, (*schedule.symbols, *schedule.inner_symbols, THREADS)
        self.word_of = {symbol: SYMBOLS + position for position, symbol in enumerate(symbols)}
        self.table = SYMBOLS + len(symbols)
        unshared = [*schedule.inputs, *schedule.weights, *schedule.outputs, *memory.late]
        self.slots = self.table + len(unshared)
        self.words = self.slots + len(memory.slot_bytes)
        self.place_of = {buffer: self.table + position for position, buffer in enumerate(unshared)}
        self.place_of |= {buffer: self.slots + slot for buffer, slot in memory.slot_of.items()}

    def read_symbols(self, context: Pointer, symbols: Iterable[Symbol]) -> dict[Symbol, Value]:
        wanted = sorted({THREADS, *symbols} & self.word_of.keys(), key=self.word_of.__getitem__)
        return {symbol: (context + self.word_of[symbol]).load() for symbol in wanted}
