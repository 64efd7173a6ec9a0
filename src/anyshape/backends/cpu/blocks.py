"""Moves blocks between tensors and scratch memory. Where their layouts differ, squares are transposed in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.llvm.ir import Function, Pointer, Value
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Scalar
from anyshape.kernel.loops import Store, TransposeKernel, loads_of
from anyshape.shapes import Symbol, ceil_div, extent_of, stride_of

_STRIP = 128  # Elements that are transposed at a time, in each of a vector's worth of rows.


class Axis(NamedTuple):
    """A range of one index, whose elements lie `pitch` apart in the block. The last axis of a block has pitch 1."""

    symbol: Symbol
    start: Value
    stop: Value
    pitch: Value | int = 1
    is_whole: bool = False  # Whether the range is known to be whole vectors.


def adjacent_loads(element: Scalar, index: Symbol, apart: int = 1) -> int:
    return sum(stride_of(load.offset, index) == apart for load in loads_of(element))


def fill(emitter: Emitter, element: Scalar, axes: Sequence[Axis], block: Pointer) -> None:
    """Computes the element for a block. It writes whole vectors, so zeros may follow the end of two of the axes."""
    function, lanes, last = emitter.function, emitter.target.lanes, axes[-1]
    along = max(reversed(axes), key=lambda axis: [adjacent_loads(element, axis.symbol, apart) for apart in (1, 2)])

    def fill_row(axis: Axis, row: Pointer) -> None:
        def step() -> None:
            assert emitter.lanes is not None
            value = emitter.value(element).splat(lanes)
            (row + (emitter.lanes.first - axis.start)).store(emitter.mask.select(value, 0) if emitter.mask else value)

        emitter.vector_loop(axis.symbol, axis.start, axis.stop, step, [element], axis.is_whole)

    with _loops(emitter, [axis for axis in axes[:-1] if axis is not along], block, element) as plane:
        if along is last:
            fill_row(last, plane)
            return
        strip = function.stack(block.element, lanes * _STRIP)
        with _pieces(last, lanes) as columns, _pieces(along, _STRIP) as rows, emitter.scope():
            count = columns.stop - columns.start
            if not last.is_whole:
                with function.loop(count, lanes) as column, function.loop(0, rows.stop - rows.start, lanes) as row:
                    (strip + (column * _STRIP + row)).store(function.constant(0, block.element, lanes))
            with _loops(emitter, [columns._replace(pitch=_STRIP)], strip, element) as line:
                fill_row(rows, line)
            corner = plane + ((rows.start - along.start) * along.pitch + (columns.start - last.start))
            _transpose(lanes, (strip, _STRIP), (corner, along.pitch), lanes, rows.stop - rows.start)


def drain(emitter: Emitter, store: Store, axes: Sequence[Axis], block: Pointer) -> None:
    """Runs an epilogue on a block of sums. It reads whole vectors, so the block needs room beyond two of the axes."""
    function, lanes, last = emitter.function, emitter.target.lanes, axes[-1]
    along = max(reversed(axes), key=lambda axis: stride_of(store.offset, axis.symbol) == 1)

    def drain_row(axis: Axis, row: Pointer) -> None:
        def step() -> None:
            assert emitter.lanes is not None
            emitter.accumulated = (row + (emitter.lanes.first - axis.start)).load(lanes)
            emitter.store(store)

        emitter.vector_loop(axis.symbol, axis.start, axis.stop, step, [store], axis.is_whole)

    with _loops(emitter, [axis for axis in axes[:-1] if axis is not along], block, store) as plane:
        if along is last:
            drain_row(last, plane)
            return
        strip = function.stack(block.element, lanes * _STRIP)
        with _pieces(last, lanes) as columns, _pieces(along, _STRIP) as rows, emitter.scope():
            corner = plane + ((rows.start - along.start) * along.pitch + (columns.start - last.start))
            _transpose(lanes, (corner, along.pitch), (strip, _STRIP), rows.stop - rows.start, lanes)
            with _loops(emitter, [columns._replace(pitch=_STRIP)], strip, store) as line:
                drain_row(rows, line)


@contextmanager
def _loops(emitter: Emitter, axes: Sequence[Axis], block: Pointer, use: Scalar | Store) -> Iterator[Pointer]:
    with ExitStack() as loops:
        for axis in axes:
            at = loops.enter_context(emitter.loop(axis.symbol, axis.start, axis.stop, [use]))
            block += (at - axis.start) * axis.pitch
        yield block


@contextmanager
def _pieces(axis: Axis, length: int) -> Iterator[Axis]:
    with axis.start.function.loop(axis.start, axis.stop, length) as start:
        yield axis._replace(start=start, stop=(start + length).at_most(axis.stop))


Rows = tuple[Pointer, Value | int]  # The first row, and the pitch.


def _transpose(lanes: int, source: Rows, target: Rows, height: Value | int, width: Value | int) -> None:
    """Transposes the squares that cover `height` rows of `width` elements."""
    caller, element = source[0].address.function, source[0].element
    name = f"transpose_{element}"
    if name not in caller.module.functions:
        function = Function(caller.module, name, ["ptr", "i64", "ptr", "i64", "i64", "i64"])
        given, apart, wanted, pitch, rows, columns = function.parameters
        with function.loop(0, rows, lanes) as top, function.loop(0, columns, lanes) as left:
            read, written = Pointer(given, element) + (top * apart + left), Pointer(wanted, element) + top
            for number, row in enumerate(_columns_of([read + apart * row for row in range(lanes)])):
                (written + (left + number) * pitch).store(row)
    caller.call(name, [*source, *target, height, width])


def _columns_of(rows: Sequence[Pointer]) -> Iterator[Value]:
    """Loads place groups of four elements, since shuffles within such groups are the quick ones."""
    lanes = len(rows)
    zips = [[lane // 4 * 4 + half + lane % 4 // 2 + lane % 2 * lanes for lane in range(lanes)] for half in (0, 2)]
    for column in range(0, lanes, 4):
        vectors = [(row + column).load(4) for row in rows]
        while len(vectors) > 4:
            pairs = [(vectors[at], vectors[at + 4]) for at in range(len(vectors)) if at % 8 < 4]
            vectors = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
        for _ in range(2):
            vectors = [vectors[row].shuffle(order, vectors[row + 2]) for row in range(2) for order in zips]
        yield from vectors


class TransposeTasks(Tasks):
    _ROWS, _COLUMNS = 256, 32

    def __init__(self, kernel: TransposeKernel, target: Target) -> None:
        self._kernel = kernel
        batches, rows, columns = map(extent_of, (kernel.batch, kernel.row, kernel.column))
        self._counts = ceil_div(rows, self._ROWS), ceil_div(columns, self._COLUMNS)
        self._block = self.reserve(self._ROWS * self._COLUMNS, kernel.element.dtype)
        self.count, self.work = batches * self._counts[0] * self._counts[1], batches * rows * columns

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, (down, across) = self._kernel, map(emitter.size, self._counts)
        block = self._block.within(scratch, emitter)
        with (
            emitter.function.loop(first, end) as task,
            emitter.scope({kernel.batch: (batch := task // across // down)}),
        ):
            line = task // across
            rows = piece_of(emitter, kernel.row, line - batch * down, self._ROWS)._replace(pitch=self._COLUMNS)
            axes = rows, piece_of(emitter, kernel.column, task - line * across, self._COLUMNS)
            fill(emitter, kernel.element, axes, block)
            drain(emitter, kernel.store, axes, block)


def piece_of(emitter: Emitter, index: Symbol, number: Value, length: int, pitch: int = 1) -> Axis:
    """Returns one of the pieces of that length into which the index's range is cut."""
    start, extent = number * length, extent_of(index)
    is_whole = emitter.is_whole(extent) and emitter.is_whole(length)
    return Axis(index, start, (start + length).at_most(emitter.size(extent)), pitch, is_whole)
