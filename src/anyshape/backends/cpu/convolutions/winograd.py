"""Winograd's F(2x2, 3x3): 16 products give a square of four results, for which a direct convolution needs 36.

Unless transformed panels were prepacked, each slice of the plain ones is transformed just before its use. The plain
ones also serve a block that is computed directly. One is if the image is too small to gain, or if a result is not
finite: the transforms subtract, and so turn infinity into NaN. Larger squares would save more, but they round worse,
and let an element disturb results whose windows do not hold it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from anyshape.backends.cpu.blocks import Axis, drain
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.matmul import find_runs
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.cpu.tiles import Left, Prefetch, Tile, share
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.calls import call_shared
from anyshape.backends.llvm.elements import from_memory
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import WinogradKernel
from anyshape.schedule.nests import count_of
from anyshape.shapes import ceil_div, extent_of, floor_div, maximum, minimum
from anyshape.tensor import DType

_BLOCK_BYTES = 256 << 10  # The transformed squares of a block stay in the second-level cache,
_BLOCK_SQUARES = 60, 96  # unless they would be too few to pay for transforming the panels.
_PREPACKED_BLOCK_SQUARES = 54
_SLICE_BYTES, _MOST_STEPS = 32 << 10, 128  # For one of the 16 products. Half as much, if it is transformed here.
_FILTER_COST = 80  # Transforming a panel takes as long as multiplying it by this many rows.
_SPARE = 16  # Elements between planes, so that they do not fall into the same sets of the cache.


class WinogradTasks(Tasks):
    """A task is a block of squares and a group of panels."""

    def __init__(self, kernel: WinogradKernel, target: Target) -> None:
        self._kernel = kernel
        self._tile = tile = Tile(target, kernel.panels.dtype, extent_of(kernel.column))
        batches, squares, runs = extent_of(kernel.batch), extent_of(kernel.square), count_of(kernel.left.taps)
        self._layers = floor_div(runs, 16)  # The taps along any third axis.
        depth = self._layers * kernel.channels
        self._panels = ceil_div(extent_of(kernel.column), tile.width)
        fitting = floor_div(_BLOCK_BYTES // (16 * tile.dtype.itemsize), depth)
        most = minimum(maximum(fitting, _BLOCK_SQUARES[0]), _BLOCK_SQUARES[1])
        most = most if kernel.transformed is None else _PREPACKED_BLOCK_SQUARES
        self._blocks = ceil_div(squares, most)
        # Each thread that takes a part of a block transforms it again, so the parts are few.
        self._groups = minimum(THREADS * maximum(3 - batches * self._blocks, 1), self._panels)
        self._table = self.reserve(most * runs, DType.int64)
        self._zeros = self.reserve(kernel.channels, tile.dtype)
        self._transformed = self.reserve(16 * (most * (depth + _SPARE) + _SPARE), tile.dtype)
        self._rows = self.reserve(most * 36 * self._layers, DType.int64)
        self._sums = self.reserve(16 * (most * tile.width + _SPARE), tile.dtype)
        self._results = self.reserve((4 * most + target.lanes) * tile.width, tile.dtype)
        self.count = batches * self._blocks * self._groups
        self.work = batches * (squares + tile.height) * self._panels * 16 * depth * tile.vectors

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        extents = [extent_of(index) for index in (kernel.square, kernel.y, kernel.x)]
        sizes = self._groups, self._blocks, self._panels, self._layers, kernel.channels, *extents
        groups, blocks, panels, layers, channels, squares, height, width = map(emitter.size, sizes)
        parts = self._table, self._zeros, self._transformed, self._rows, self._sums, self._results
        table, zeros, transformed, rows, sums, results = (part.within(scratch, emitter) for part in parts)
        sides = [height.at_most(2), width.at_most(2)]
        pays = squares * 18 + _FILTER_COST < squares * sides[0] * sides[1] * 9  # Its transforms cost two products.
        with function.loop(first // groups, (end - 1) // groups + 1) as all_blocks:
            batch = all_blocks // blocks
            top, bottom = share(squares, all_blocks - batch * blocks, blocks)
            with emitter.scope({kernel.batch: batch}):
                find_runs(emitter, kernel.left, (kernel.square, top, bottom), table, zeros, channels)
                block = [bottom - top, layers, channels]
                with function.when(pays):
                    _call(_transform_squares, tile, [*block, table, transformed])
                start = (first - all_blocks * groups).at_least(0) * panels // groups
                stop = (end - all_blocks * groups).at_most(groups) * panels // groups
                with function.loop(start, stop) as number, emitter.scope():
                    before = (batch * panels + number) * layers * channels * tile.width
                    panel = emitter.buffers[kernel.panels] + before * 9
                    is_done = Variable(function.constant(False, "i1"))
                    with function.when(pays):
                        if kernel.transformed is None:
                            _call(_transform_and_multiply, tile, [*block, transformed, panel, rows, sums])
                        else:
                            filters = emitter.buffers[kernel.transformed] + before * 16
                            _call(_multiply_prepacked, tile, [*block, transformed, filters, rows, sums])
                        is_done.set(_call(_transform_sums, tile, [bottom - top, sums, results], "i1"))
                    with function.when(~is_done.get()):
                        _call(_multiply_directly, tile, [*block, *sides, table, panel, rows, results])
                    self._finish(emitter, top, bottom, number * tile.width, is_done.get().select(2, sides[1]), results)

    def _finish(
        self, emitter: Emitter, top: Value, bottom: Value, column: Value, side: Value, results: Pointer
    ) -> None:
        """Runs the epilogue on the block's part of each line of squares. The results are `[y, square, x, column]`."""
        kernel, tile, function = self._kernel, self._tile, emitter.function
        height, width = emitter.size(extent_of(kernel.y)), emitter.size(extent_of(kernel.x))
        down, across = (height + 1) >> 1, (width + 1) >> 1
        stop, is_whole = (
            tile.end_of_panel(emitter, kernel.column, column),
            tile.holds_whole_vectors(emitter, kernel.column),
        )
        with function.loop(top // across, (bottom - 1) // across + 1) as line:
            plane, first = line // down, (line * across).at_least(top)
            y, x = (line - plane * down) * 2, (first - line * across) * 2
            axes = (
                Axis(kernel.y, y, (y + 2).at_most(height), (bottom - top) * side * tile.width),
                Axis(kernel.x, x, ((bottom - line * across) * 2).at_most(width), tile.width),
                Axis(kernel.column, column, stop, 1, is_whole),
            )
            with emitter.scope({kernel.plane: plane}):
                drain(emitter, kernel.store, axes, results + (first - top) * side * tile.width)


def _call(
    define: Callable[..., None], tile: Tile, arguments: Sequence[Value | Pointer], returns: str = "void"
) -> Value:
    name = f"winograd{define.__name__}_{tile.panel_dtype.short}_{tile.width}"
    return call_shared(name, partial(define, tile), arguments, returns)


def _of_image(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a - c, b + c, c - b, b - d]


def _of_filter(a: Value, b: Value, c: Value) -> list[Value]:
    """The middle two are twice Winograd's, and `_of_sums` halves their products."""
    ends = a + c
    return [a, ends + b, ends - b, c]


def _of_sums(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [(b + c).multiply_add(0.5, a), (b - c) * 0.5 - d]


def _steps_in(size: int, tile: Tile) -> int:
    return min(size // (tile.width * tile.dtype.itemsize), _MOST_STEPS)


def _pitches(count: Value, depth: Value) -> tuple[Value, Value]:
    """Returns how far apart the transformed squares lie, and how far their 16 planes."""
    pitch = (depth + (_SPARE - 1)) & -_SPARE
    return pitch, count * pitch + _SPARE


def _transform_squares(tile: Tile, count: Value, layers: Value, channels: Value, table: Pointer, out: Pointer) -> None:
    function, lanes = count.function, tile.target.lanes_of(tile.dtype)
    pitch, plane = _pitches(count, layers * channels)
    with function.loop(0, count) as square, function.loop(0, layers) as layer:
        runs = table.of("ptr") + (square * layers + layer) * 16
        with function.loop(0, channels, lanes) as next_channel:
            channel = next_channel.at_most(channels - lanes)  # The last vector may overlap the one before it.
            taps = [(Pointer((runs + tap).load(), tile.element) + channel).load(lanes) for tap in range(16)]
            place = out + (square * pitch + layer * channels + channel)
            for row in zip(*(_of_image(*taps[x::4]) for x in range(4)), strict=True):
                for value in _of_image(*row):
                    place.store(value)
                    place += plane


def _transform_filters(
    tile: Tile, row: Value, start: Value, stop: Value, channels: Value, panel: Pointer, out: Pointer
) -> None:
    """Transforms a slice of a panel's depth, for one row of the 16 products."""
    function, lanes, steps = row.function, tile.target.lanes_of(tile.dtype), _steps_in(_SLICE_BYTES // 2, tile)
    with function.loop(start // channels, (stop - 1) // channels + 1) as layer:
        first, end = (layer * channels).at_least(start), ((layer + 1) * channels).at_most(stop)
        taps = [panel + (layer * 8 + tap) * channels * tile.width for tap in range(9)]
        for y in range(4):
            with function.when(row.equals(y)), function.loop(first * tile.width, end * tile.width, lanes) as at:
                weights = [from_memory((tap + at).load(lanes), tile.panel_dtype, tile.target) for tap in taps]
                place = out + (at - start * tile.width)
                for x, value in enumerate(_of_filter(*(_of_filter(*weights[x::3])[y] for x in range(3)))):
                    (place + x * (steps * tile.width + _SPARE)).store(value)


def _multiply_rows(
    tile: Tile, count: Value, left: Left, panel: Pointer, sums: Pointer, adds: Value, ahead: Pointer
) -> None:
    """Multiplies `count` rows by a slice of a panel, and meanwhile fetches as much from `ahead`."""
    function, tiles = count.function, (count + (tile.height - 1)) // tile.height
    least, cursor = count // tiles, Variable(function.integer(0))
    with function.loop(0, tiles) as part:
        start, height = cursor.get(), least + (part < count - least * tiles).cast("zext", "i64")
        cursor.set(start + height)
        own = left._replace(table=left.table + start * left.pitch)
        fetched = Prefetch(ahead, function.integer(left.length) * tile.step_bytes, part, tiles)
        tile.multiply(height, own, panel, (sums + start * tile.width, tile.width), adds, fetched)


def _list_squares(count: Value, squares: Pointer, pitch: Value, table: Pointer) -> None:
    with count.function.loop(0, count) as square:
        (table.of("ptr") + square).store((squares + square * pitch).address)


def _multiply_prepacked(tile: Tile, count: Value, layers: Value, channels: Value, *memory: Pointer) -> None:
    function, depth, (squares, filters, table, sums) = count.function, layers * channels, memory
    (pitch, plane), steps = _pitches(count, depth), _steps_in(_SLICE_BYTES, tile)
    _list_squares(count, squares, pitch, table)
    with function.loop(0, 16) as number, function.loop(0, slices := (depth + (steps - 1)) // steps) as position:
        start, stop = share(depth, position, slices)
        right, own = filters + (number * depth + start) * tile.width, sums + number * (count * tile.width + _SPARE)
        left = Left(table, stop - start, number * plane + start)
        _multiply_rows(tile, count, left, right, own, position, right + (stop - start) * tile.width)


def _transform_and_multiply(
    tile: Tile,
    count: Value,
    layers: Value,
    channels: Value,
    squares: Pointer,
    panel: Pointer,
    table: Pointer,
    sums: Pointer,
) -> None:
    function, depth, steps = count.function, layers * channels, _steps_in(_SLICE_BYTES // 2, tile)
    wide, (pitch, plane) = Tile(tile.target, tile.dtype, tile.width), _pitches(count, depth)
    filters, slices = function.stack(tile.element, 4 * (steps * tile.width + _SPARE)), (depth + (steps - 1)) // steps
    _list_squares(count, squares, pitch, table)
    with function.loop(0, slices) as position:
        start, stop = share(depth, position, slices)
        following = panel + (stop // channels * 8 * channels + stop) * tile.width
        with function.loop(0, 16) as number:
            with function.when((number & 3).equals(0)):
                _call(_transform_filters, tile, [number >> 2, start, stop, channels, panel, filters])
            left = Left(table, stop - start, number * plane + start)
            right, own = (
                filters + (number & 3) * (steps * tile.width + _SPARE),
                sums + number * (count * tile.width + _SPARE),
            )
            _multiply_rows(
                wide, count, left, right, own, position, following + (number * 9 >> 4) * channels * tile.width
            )


def _transform_sums(tile: Tile, count: Value, sums: Pointer, results: Pointer) -> None:
    """Returns whether all the results are finite."""
    function, lanes, size = count.function, tile.target.lanes_of(tile.dtype), count * tile.width
    zeros = Variable(function.constant(0, tile.element, lanes))
    with function.loop(0, size, tile.width) as square, function.loop(0, tile.width, lanes) as column:
        products = [(sums + (size + _SPARE) * number + (square + column)).load(lanes) for number in range(16)]
        rows = zip(*(_of_sums(*products[x::4]) for x in range(4)), strict=True)
        values = [value for row in rows for value in _of_sums(*row)]
        for (y, x), value in zip(itertools.product(range(2), repeat=2), values, strict=True):
            (results + ((size * y + square) * 2 + column + x * tile.width)).store(value)
        zeros.set((values[0] + values[1] + (values[2] + values[3])).multiply_add(0, zeros.get()))
    function.leave(~zeros.get().differs(0).any())


def _multiply_directly(
    tile: Tile, count: Value, layers: Value, channels: Value, height: Value, width: Value, *memory: Pointer
) -> None:
    """A square has `height` by `width` results, and its 16 runs hold the 9 of each."""
    function, (runs, panel, table, results) = count.function, memory
    entry = Variable(function.integer(0))
    with (
        function.loop(0, height) as y,
        function.loop(0, count) as square,
        function.loop(0, width) as x,
        function.loop(0, layers) as layer,
        function.loop(0, 3) as down,
        function.loop(0, 3) as across,
    ):
        (table + entry.get()).store((runs + ((square * layers + layer) * 16 + (y + down) * 4 + x + across)).load())
        entry.set(entry.get() + 1)
    steps = _SLICE_BYTES // tile.step_bytes
    with function.loop(0, layers * 9) as run, function.loop(0, channels, steps) as start:
        left = Left(table + run, (channels - start).at_most(steps), start, pitch=layers * 9)
        right = panel + (run * channels + start) * tile.width
        ahead = right + function.integer(left.length) * tile.width
        _multiply_rows(tile, height * count * width, left, right, results, run + start, ahead)
