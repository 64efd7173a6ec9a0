"""The context: what `run` keeps on its stack for the kernels. A header, the symbols, and a table of addresses.

On a CPU the derived sizes follow, so kernels that differ only in those have the same code but for its constants.
A launch names its buffers by their places in that table, so kernels that differ only in their buffers share their code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from anyshape.backends.host import abi
from anyshape.backends.host.sizes import DerivedSizes, SizeEmitter
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.schedule import Schedule
from anyshape.shapes import Symbol, symbol

SCRATCH, SCRATCH_STRIDE, FAILING_VALUE, SYMBOLS = range(4)
THREADS = symbol("threads", low=1)  # The size of the CPU's thread pool.


class ContextLayout:
    def __init__(self, schedule: Schedule) -> None:
        memory, symbols = schedule.memory, (*schedule.symbols, *schedule.inner_symbols, THREADS)
        self.word_of = {symbol: SYMBOLS + position for position, symbol in enumerate(symbols)}
        self.table = SYMBOLS + len(symbols)
        unshared = [*schedule.inputs, *schedule.weights, *schedule.outputs, *memory.dynamic]
        self.slots = self.table + len(unshared)
        self.words = self.slots + len(memory.slot_bytes)
        self.place_of = {buffer: self.table + position for position, buffer in enumerate(unshared)}
        self.place_of |= {buffer: self.slots + slot for buffer, slot in memory.slot_of.items()}
        self.derived = DerivedSizes([*schedule.symbols, THREADS], self.words)

    def sizes(self, context: Pointer) -> SizeEmitter:
        return SizeEmitter(context.address.function, {}, lambda symbol: context + self.word_of[symbol])

    def read_symbols(self, context: Pointer, symbols: Iterable[Symbol]) -> dict[Symbol, Value]:
        wanted = sorted({THREADS, *symbols} & self.word_of.keys(), key=self.word_of.__getitem__)
        return {symbol: (context + self.word_of[symbol]).load() for symbol in wanted}


def enter_context(frame: Pointer, schedule: Schedule, layout: ContextLayout) -> tuple[Pointer, Callable[[], None]]:
    """Returns a context filled from the frame, and a function that copies back the symbols bound in mid-program."""
    context = frame.address.function.stack("i64", layout.words + len(layout.derived.words))
    inputs, inner_count = frame + (abi.HEADER_WORDS + len(schedule.symbols)), len(schedule.inner_symbols)
    inner = inputs + (len(schedule.inputs) + len(schedule.outputs)), context + (SYMBOLS + len(schedule.symbols))
    weights = Pointer((frame + abi.WEIGHTS).of("ptr").load(), "i64")
    _copy(context + SYMBOLS, frame + abi.HEADER_WORDS, len(schedule.symbols))
    _copy(inner[1], inner[0], inner_count)  # They start as zeros.
    _copy(context + layout.table, inputs, len(schedule.inputs))
    _copy(context + (layout.table + len(schedule.inputs)), weights, len(schedule.weights))
    return context, lambda: _copy(*inner, inner_count)


def _copy(target: Pointer, source: Pointer, words: int) -> None:
    if words:
        function = target.address.function
        function.call("llvm.memcpy.p0.p0.i64", [target, source, 8 * words, function.constant(False, "i1")])
