"""Matmul and convolution with packed panels: one task for each block of rows and panel of columns.

A task takes its panel a slice at a time. Every tile of the block uses the slice while it is in the first-level cache,
and they share the work of fetching the next. The epilogue runs on each tile as soon as its last slice is done.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from anyshape.backends.cpu.blocks import Axis, drain, fill
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.panels import Span
from anyshape.backends.cpu.prefetching import Prefetcher
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, Tasks
from anyshape.backends.cpu.tiles import FEW_ROWS, Left, Prefetch, Tile, share
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Buffer, index_value
from anyshape.kernel.loops import MatmulKernel, Matrix, Store
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Load
from anyshape.schedule.nests import count_of
from anyshape.shapes import (
    Size,
    Symbol,
    ceil_div,
    extent_of,
    floor_div,
    loop_index,
    maximum,
    minimum,
    round_up,
    stride_of,
    symbols_of,
)
from anyshape.shapes.algebra import rewrite
from anyshape.shapes.expr import Atom, FloorDiv
from anyshape.shapes.polynomial_division import divide
from anyshape.tensor import DType

_BLOCK_BYTES = 256 << 10  # A block of the left side stays in the second-level cache while the panels stream past.
_BLOCK_ROWS = 96, 192  # Fewer would not pay for bringing a panel in, and more would crowd the cache with their sums.
_SLICE_BYTES = 32 << 10
_SLICES_FETCHED_TOGETHER = 4  # For few rows. Streams that lie pages apart get a tenth more out of memory.

Access = TypeVar("Access", Load, Store)


class MatmulTasks(Tasks):
    def __init__(self, kernel: MatmulKernel, target: Target) -> None:
        assert isinstance(kernel.right, Buffer)
        self._kernel, self._right = kernel, kernel.right
        self._tile = tile = Tile(target, kernel.right.dtype, extent_of(kernel.column))
        batches, rows, depth = extent_of(kernel.batch), extent_of(kernel.row), extent_of(kernel.inner)
        self._panels = ceil_div(extent_of(kernel.column), tile.width)

        # A slice is some whole runs of the left side, or a part of one.
        steps = _SLICE_BYTES // tile.step_bytes
        self._runs = count_of(kernel.left.taps)
        self._run_length = length = floor_div(depth, self._runs)
        self._runs_in_slice = minimum(maximum(floor_div(steps, maximum(length, 1)), 1), self._runs)
        self._slices_in_run = maximum(ceil_div(length, steps), 1)
        self._slices = ceil_div(self._runs, self._runs_in_slice) * self._slices_in_run

        fitting = floor_div(_BLOCK_BYTES // tile.dtype.itemsize, maximum(length, 1))
        block_rows = minimum(maximum(fitting, _BLOCK_ROWS[0]), _BLOCK_ROWS[1])
        # With few panels, the rows must give the threads their tasks.
        for_threads = ceil_div(THREADS * CHUNKS_PER_THREAD, maximum(batches * self._panels, 1))
        self._blocks = maximum(ceil_div(rows, block_rows), minimum(for_threads, ceil_div(rows, 4 * tile.height)))
        # A row-major image is transposed a block at a time, on the way in and on the way out.
        left = kernel.left
        element = Load(left.buffer, left.offset + kernel.row * left.stride + kernel.inner * left.step)
        self._copied = None if left.step == 1 else if_row_major(kernel, element)
        self._turned = if_row_major(kernel, kernel.store)
        self._pitch = round_up(length, target.lanes) + target.lanes
        self._copy = self.reserve((block_rows + target.lanes) * self._pitch if self._copied else 0, tile.dtype)
        self._sums = self.reserve((block_rows + target.lanes) * tile.width, tile.dtype)
        self._table = self.reserve(block_rows * self._runs, DType.int64)
        self._zeros = self.reserve(length if kernel.left.limits else 0, tile.dtype)
        self.count = batches * self._blocks * self._panels
        self.work = batches * (rows + tile.height) * self._panels * (depth + 16) * tile.vectors

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function = self._kernel, emitter.function
        panels, blocks, rows = map(emitter.size, (self._panels, self._blocks, extent_of(kernel.row)))
        with function.loop(first // panels, (end - 1) // panels + 1) as all_blocks:
            batch = all_blocks // blocks
            top, bottom = share(rows, all_blocks - batch * blocks, blocks)
            with emitter.scope({kernel.batch: batch}):
                self._find_rows(emitter, top, bottom, scratch)
                start, stop = (task - all_blocks * panels for task in (first, end))
                with function.loop(start.at_least(0), stop.at_most(panels)) as panel, emitter.scope():
                    self._emit_task(emitter, top, bottom, panel, batch * panels + panel, scratch)

    def _find_rows(self, emitter: Emitter, top: Value, bottom: Value, scratch: Pointer) -> None:
        kernel, table, length = self._kernel, self._table.within(scratch, emitter), emitter.size(self._run_length)
        function, copies = emitter.function, self._transposes(emitter, self._copied)
        with function.when(~copies), emitter.scope():
            zeros = self._zeros.within(scratch, emitter)
            find_runs(emitter, kernel.left, (kernel.row, top, bottom), table, zeros, length)
        if not self._copied:
            return
        (element, images), copy = self._copied, self._copy.within(scratch, emitter)
        pitch, is_whole = emitter.size(self._pitch), emitter.is_whole(self._run_length)
        with function.when(copies), emitter.scope():
            with images.parts(emitter, top, bottom, pitch) as (rows, first):
                fill(
                    emitter, element, [rows, Axis(kernel.inner, top.like(0), length, 1, is_whole)], copy + first * pitch
                )
            with function.loop(0, bottom - top) as row:
                (table.of("ptr") + row).store((copy + row * pitch).address)

    def _transposes(self, emitter: Emitter, split: tuple[object, _Images] | None) -> Value:
        """Returns whether an access is row-major, and its images are large enough to gain by being transposed."""
        if split is None:
            return emitter.function.constant(False, "i1")
        return emitter.size(extent_of(split[1].position)) > emitter.target.lanes - 1

    def _emit_task(
        self, emitter: Emitter, top: Value, bottom: Value, number: Value, among_all: Value, scratch: Pointer
    ) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        sizes = self._runs, self._run_length, self._runs_in_slice, self._slices_in_run, self._slices
        runs, length, runs_in_slice, slices_in_run, slices = map(emitter.size, sizes)
        step = self._transposes(emitter, self._copied).select(1, emitter.size(kernel.left.step))
        turns = self._transposes(emitter, self._turned)
        table, all_sums = self._table.within(scratch, emitter), self._sums.within(scratch, emitter)
        column, tiles = number * tile.width, (bottom - top + (tile.height - 1)) // tile.height
        together = (bottom - top > FEW_ROWS).select(1, top.like(_SLICES_FETCHED_TOGETHER))
        with function.loop(0, slices) as position, emitter.scope():
            group = position // slices_in_run
            first_run = group * runs_in_slice
            skipped, end = share(length, position - group * slices_in_run, slices_in_run)
            own_runs = (runs - first_run).at_most(runs_in_slice)
            panel = emitter.buffers[self._right] + ((among_all * runs + first_run) * length + skipped) * tile.width
            size = own_runs * (end - skipped) * tile.step_bytes
            cursor, spare = Variable(function.integer(0)), bottom - top - (bottom - top) // tiles * tiles
            least = (bottom - top) // tiles
            with function.loop(0, tiles) as part:
                start, height = cursor.get(), least + (part < spare).cast("zext", "i64")
                cursor.set(start + height)
                left = Left(table + (start * runs + first_run), end - skipped, skipped, step, own_runs, runs)
                sums = all_sums + ((slices > 1) | turns).select(start * tile.width, 0)
                turn = (among_all * slices + position) & (together - 1)
                ahead = Prefetch(panel.of("i8") + size * (together - turn), size * together, part + turn, tiles)
                tile.multiply(height, left, panel, (sums, tile.width), position, ahead)
                if self._turned:
                    with function.when(position.equals(slices - 1) & turns), emitter.scope():
                        columns = (column + at for at in share(top.like(tile.width), part, tiles))
                        self._fetch_results(emitter, top, bottom, *columns)
                with (
                    function.when(position.equals(slices - 1) & ~turns),
                    emitter.loop(kernel.row, top + start, top + start + height, [kernel.store]) as row,
                ):
                    own_sums = sums + (row - top - start) * tile.width
                    tile.finish_row(emitter, kernel.store, kernel.column, column, own_sums)
        if self._turned:
            (store, images), stop = self._turned, tile.end_of_panel(emitter, kernel.column, column)
            with function.when(turns), emitter.scope(), images.parts(emitter, top, bottom, tile.width) as (rows, first):
                drain(emitter, store, [rows, Axis(kernel.column, column, stop)], all_sums + first * tile.width)

    def _fetch_results(self, emitter: Emitter, top: Value, bottom: Value, first: Value, end: Value) -> None:
        """A row-major result gets a short run for each column, which the processor would not foresee."""
        assert self._turned
        (store, images), column = self._turned, self._kernel.column
        with images.parts(emitter, top, bottom, 0) as (rows, _):
            spans = {
                rows.symbol: (rows.start, rows.stop),
                column: (first, end.at_most(emitter.size(extent_of(column)))),
            }
            Prefetcher(emitter, store, spans, 1).fetch_part()


class _Images(NamedTuple):
    """The rows of a convolution, as images and positions. A row-major tensor is contiguous only within one image."""

    image: Symbol
    position: Symbol

    @contextmanager
    def parts(self, emitter: Emitter, top: Value, bottom: Value, pitch: Value | int) -> Iterator[tuple[Axis, Value]]:
        """Loops over the images in a block of rows. Yields the positions, and where they start in the block."""
        size = emitter.size(extent_of(self.position))
        with emitter.loop(self.image, top // size, (bottom - 1) // size + 1, ()) as image:
            start, stop = (top - image * size).at_least(0), (bottom - image * size).at_most(size)
            yield Axis(self.position, start, stop, pitch), image * size + start - top


def if_row_major(kernel: MatmulKernel, access: Access) -> tuple[Access, _Images] | None:
    """Returns a load or a store in terms of images and positions, if its positions are adjacent."""
    size = kernel.rows_in_image
    if size is None or size == 1:
        return None
    images = _Images(
        loop_index("image", ceil_div(extent_of(kernel.row), maximum(size, 1))), loop_index("position", size)
    )
    split = Rewriter({kernel.row: images.image * size + images.position})(access)
    return (split, images) if stride_of(split.offset, images.position) == 1 else None


def _by_line(row: Symbol, line: Symbol, x: Symbol, size: Size) -> Size:
    """Puts lines in place of rows. The algebra alone would not see that an image's area is whole lines."""

    def of_lines(atom: Atom) -> Size:
        if isinstance(atom, FloorDiv) and atom.operands[0] is row:
            lines, rest = divide(atom.operands[1], extent_of(x))
            return floor_div(line, lines) if rest == 0 and lines != 0 else atom
        return atom

    return Rewriter({row: line * extent_of(x) + x})(rewrite(size, of_lines, {}))


def find_runs(emitter: Emitter, left: Matrix, rows: Span, table: Pointer, zeros: Pointer, length: Value) -> None:
    """Fills the table with the address of each run of some rows."""
    (row, top, bottom), offset, limits = rows, left.offset + rows[0] * left.stride, left.limits
    runs, along = emitter.size(count_of(left.taps)), rows
    if limits:
        zeros.clear(length * left.buffer.dtype.itemsize)
    with ExitStack() as loops:
        if (size := left.rows_in_line) not in (None, 1) and (limits or stride_of(offset, row) is None):
            # Taking a row apart into its axes needs divisions, which a line's rows share.
            line, x = loop_index("line", ceil_div(extent_of(row), maximum(size, 1))), loop_index("x", size)
            by_line = partial(_by_line, row, line, x)
            offset, limits = by_line(offset), tuple((by_line(position), limit) for position, limit in limits)
            count = emitter.size(size)
            first = loops.enter_context(emitter.loop(line, top // count, (bottom - 1) // count + 1, ())) * count
            along, top = (x, (top - first).at_least(0), (bottom - first).at_most(count)), top - first
        uses = [index_value(size) for size in (offset, *(position for position, _ in limits))]
        run = emitter.function.integer(0)
        for tap in left.taps:
            count = emitter.size(extent_of(tap))
            run = run * count + loops.enter_context(emitter.loop(tap, 0, count, uses))
        # LLVM is not asked to move anything out of a loop, and this one does little else.
        entries, is_inside = table.of("ptr") + (run - top * runs), emitter.function.constant(True, "i1")
        moving = [limit for limit in limits if along[0] in symbols_of(limit[0])]
        for position, limit in (limit for limit in limits if limit not in moving):
            is_inside &= emitter.size(position).compare("ult", emitter.size(limit))
        at = loops.enter_context(emitter.loop(*along, uses))
        for position, limit in moving:
            is_inside &= emitter.size(position).compare("ult", emitter.size(limit))
        address = (emitter.buffers[left.buffer] + emitter.size(offset)).address
        (entries + at * runs).store(is_inside.select(address, zeros.address))
