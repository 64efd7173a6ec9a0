"""The kernel of a `cat` of many pieces. It follows tables, so its code hardly grows with their number."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.host.abi import Status
from anyshape.backends.host.context import ContextLayout
from anyshape.backends.host.parts import host_function
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.elements import memory_type
from anyshape.backends.llvm.ir import Function, Pointer, Value, Variable
from anyshape.kernel import Buffer
from anyshape.kernel.loops import JoinKernel
from anyshape.shapes import ceil_div, floor_div
from anyshape.tensor import DType

_ROWS_IN_TASK = 16  # Even a piece with rows of one element is then read in whole cache lines.
_SHORTEST_MEMCPY = 8  # In elements.


class JoinTasks(Tasks):
    """A task copies a few rows of one piece."""

    def __init__(self, kernel: JoinKernel, layout: ContextLayout) -> None:
        self._kernel, self._layout = kernel, layout
        self._lengths = {length: number for number, length in enumerate(dict.fromkeys(kernel.lengths))}
        self._values = self.reserve(len(self._lengths), DType.int64)
        self._starts = self.reserve(len(kernel.pieces) + 1, DType.int64)
        self.count = ceil_div(kernel.rows, _ROWS_IN_TASK) * len(kernel.pieces)
        self.work = kernel.rows * (floor_div(kernel.width, 4) + 4 * len(kernel.pieces))

    def emit_with_table(
        self, context: Pointer, buffers: Sequence[Buffer], address_at: Callable[[Value | int], Value], scratch: Pointer
    ) -> None:
        """`address_at` gives the address of the buffer at a position in `buffers`."""
        kernel, sizes = self._kernel, self._layout.sizes(context)
        function, element = sizes.function, memory_type(kernel.target.dtype)
        first, end = function.parameters[2:4]
        position_of, count = {buffer: position for position, buffer in enumerate(buffers)}, len(kernel.pieces)
        positions = _table(function, "positions", map(position_of.__getitem__, kernel.pieces))
        starts, rows = self._find_starts(sizes, scratch), sizes.size(kernel.rows)
        target, width = Pointer(address_at(position_of[kernel.target]), element), (starts + count).load()
        with function.loop(first, end) as task:
            block = task // count
            piece, first_row = task - block * count, block * _ROWS_IN_TASK
            source, start = Pointer(address_at((positions + piece).load()), element), (starts + piece).load()
            length = (starts + (piece + 1)).load() - start
            with function.loop(first_row, (first_row + _ROWS_IN_TASK).at_most(rows)) as row:
                _copy(target + (row * width + start), source + row * length, length, kernel.target.dtype)

    def _find_starts(self, sizes: SizeEmitter, scratch: Pointer) -> Pointer:
        """Returns a table of where each piece starts in a row of the result, and of where the last one ends."""
        function = sizes.function
        values, starts = (place.within(scratch, sizes) for place in (self._values, self._starts))
        measure = host_function(function.module, f"{function.name}_measure", ["ptr", "ptr"])
        context, found = (Pointer(parameter, "i64") for parameter in measure.parameters)
        for number, length in enumerate(map(self._layout.sizes(context).size, self._lengths)):
            (found + number).store(length)
        measure.leave(Status.DONE)
        function.call(measure.name, [function.parameters[0], values], "i64")
        numbers = _table(function, "lengths", map(self._lengths.__getitem__, self._kernel.lengths))
        start = Variable(function.integer(0))
        starts.store(start.get())
        with function.loop(0, len(self._kernel.pieces)) as piece:
            start.set(start.get() + (values + (numbers + piece).load()).load())
            (starts + (piece + 1)).store(start.get())
        return starts


def _table(function: Function, name: str, numbers: Iterable[int]) -> Pointer:
    function.module.define_integers(name := f"{function.name}_{name}", list(numbers))
    return Pointer(function.address_of(name), "i64")


def _copy(target: Pointer, source: Pointer, length: Value, dtype: DType) -> None:
    function, is_short = length.function, length < _SHORTEST_MEMCPY
    with function.when(is_short), function.loop(0, length) as position:
        (target + position).store((source + position).load())
    with function.when(~is_short):
        function.call(
            "llvm.memcpy.p0.p0.i64", [target, source, length * dtype.itemsize, function.constant(False, "i1")]
        )
