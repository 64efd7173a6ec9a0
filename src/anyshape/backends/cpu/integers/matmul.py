"""Matmul and convolution in integers: one task for each block of rows and group of panels.

A thread rounds a block once, into its scratch memory, so no kernel has to run before this one. Each tile of its rows
then meets every panel of a group, and prefetches its share of the next group. The epilogue runs along those rows.
"""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.integers import amx
from anyshape.backends.cpu.integers.rows import LANES, RowFormat
from anyshape.backends.cpu.integers.tiles import MOST_ROWS_WITH_CODES, IntegerTile
from anyshape.backends.cpu.matmul import find_runs
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, Tasks
from anyshape.backends.cpu.tiles import share
from anyshape.backends.cpu.vectors.widths import MOST_LANES, width_for
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import IntegerMatmulKernel
from anyshape.ops.quantization import WORD_BYTES, radices_of
from anyshape.schedule.nests import count_of
from anyshape.shapes import Size, ceil_div, extent_of, floor_div, maximum, minimum, specialise
from anyshape.tensor import DType

_BLOCK_BYTES, _GROUP_BYTES = 192 << 10, 128 << 10  # A block and two groups stay in the second-level cache.
_MOST_FETCHED = 1024  # Bytes of a row. The processor then goes on by itself.
_BLOCK_ROWS = 64, 256
_MOST_COLUMNS = 256  # In a group. A tile's sums stay in the first-level cache.


class IntegerMatmulTasks(Tasks):
    remembers = True

    def __init__(self, kernel: IntegerMatmulKernel, target: Target) -> None:
        self._kernel, layout, bits = kernel, target.integer_layout, 8 * kernel.panels.dtype.itemsize
        self._tile = tile = IntegerTile(target, bits)
        self._may_use_amx, self._is_unsigned = "amx-int8" in target.extensions and bits == 8, layout.is_unsigned
        self._is_unsigned &= bits == 8
        rows, depth, columns = extent_of(kernel.row), specialise(extent_of(kernel.inner)), extent_of(kernel.column)
        self._runs = specialise(count_of(kernel.left.taps))
        self._length, self._padded = depth // self._runs, depth + -depth % layout.depth_multiple
        radices = tuple(radices_of(depth)) if kernel.equalizer else ()
        limits_pairs = layout.limits_pairs and bits == 8
        is_even = limits_pairs and (self._runs == 1 or self._length % 2 == 0)
        self._format = RowFormat(kernel.left.buffer.dtype, bits, radices, limits_pairs, is_even)

        # These are in words. The gap keeps a tile's rows out of each other's cache sets.
        self._steps = self._padded * bits // 32
        self._stored_steps = depth // 8 if kernel.has_codes else self._steps
        self._pitch = self._steps + -self._steps % 16 + CACHE_LINE // WORD_BYTES

        # Groups are counted in spans, which are as many columns as the widest step of an epilogue.
        spans, span_bytes = ceil_div(columns, MOST_LANES), MOST_LANES * self._steps * WORD_BYTES
        most_spans = min(max(_GROUP_BYTES // span_bytes, 1), _MOST_COLUMNS // MOST_LANES)
        most_rows = min(max(_BLOCK_BYTES // (self._pitch * WORD_BYTES), _BLOCK_ROWS[0]), _BLOCK_ROWS[1])
        most_rows = _BLOCK_ROWS[0] if specialise(spans) <= most_spans else most_rows
        self._unit = amx.SIDE if self._may_use_amx else tile.height
        self._units = ceil_div(rows, self._unit)
        self._blocks = self._count_blocks(rows, columns, most_rows)
        for_threads = floor_div(spans * self._blocks, THREADS * CHUNKS_PER_THREAD)
        self._group_columns = minimum(maximum(for_threads, 1), most_spans) * MOST_LANES
        self._groups = ceil_div(columns, self._group_columns)
        self.count = self._blocks * self._groups
        self.work = (rows + tile.height) * ceil_div(columns, target.lanes) * (self._steps + 16)

        room, self._sums_pitch = most_rows + 2 * amx.HEIGHT, most_spans * MOST_LANES + LANES
        self._rounded = self.reserve(1, DType.int64)  # It is one more than the number of the block that is held.
        self._integers = self.reserve(room * self._pitch, DType.int32)
        self._summaries = self.reserve(2 * room, DType.int32)
        self._sums = self.reserve(amx.HEIGHT * self._sums_pitch, DType.int32)
        self._floats = self.reserve(self._padded + LANES, DType.float32)
        self._table = self.reserve(room * self._runs, DType.int64)
        self._zeros = self.reserve(self._length if kernel.left.limits else 0, kernel.left.buffer.dtype)
        self._decoded = self.reserve(most_spans * span_bytes * kernel.has_codes, DType.uint8)

    def _count_blocks(self, rows: Size, columns: Size, most_rows: int) -> Size:
        """Threads that share a block each round it, and those that do not each read all the panels."""
        blocks = ceil_div(rows, minimum(floor_div(floor_div(columns, 3) + floor_div(rows, THREADS), 2) + 1, most_rows))
        return minimum(minimum(blocks, THREADS) * ceil_div(blocks, THREADS), self._units)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        function, held = emitter.function, self._rounded.within(scratch, emitter)
        sizes = extent_of(self._kernel.row), self._units, self._blocks, self._groups
        rows, units, blocks, groups = map(emitter.size, sizes)
        uses_amx, earlier = Variable(function.constant(False, "i1")), function.stack("i8", amx.CONFIGURATION_BYTES)
        if self._may_use_amx:
            with function.when(rows > self._tile.height):
                uses_amx.set(amx.start(function, earlier))
        with function.loop(first, end) as task, emitter.scope({self._kernel.batch: first.like(0)}):
            block = task // groups
            top, bottom = ((unit * self._unit).at_most(rows) for unit in share(units, block, blocks))
            with function.when(held.load().differs(block + 1)), emitter.scope():
                self._round_block(emitter, top, bottom, scratch)
                held.store(block + 1)
            self._emit_task(emitter, top, bottom, task - block * groups, uses_amx.get(), scratch)
        if self._may_use_amx:
            with function.when(uses_amx.get()):
                amx.finish(function, earlier)

    def _round_block(self, emitter: Emitter, top: Value, bottom: Value, scratch: Pointer) -> None:
        kernel, function = self._kernel, emitter.function
        parts = self._table, self._zeros, self._floats, self._integers, self._summaries
        table, zeros, floats, integers, summaries = (part.within(scratch, emitter) for part in parts)
        find_runs(emitter, kernel.left, (kernel.row, top, bottom), table, zeros, top.like(self._length))
        if spare := self._padded - self._runs * self._length:
            (floats + self._runs * self._length).clear(spare * DType.float32.itemsize)
        equalizer = emitter.buffers[kernel.equalizer] if kernel.equalizer else floats
        round_row = self._format.routine(function.module, emitter.target)
        with function.loop(0, bottom - top) as row:
            if self._runs == 1:  # The next row is in another cache, and nothing else would ask for it in time.
                ahead = Pointer((table.of("ptr") + (row + 1).at_most(bottom - top - 1)).load(), "i8")
                with function.loop(0, min(self._length * self._format.dtype.itemsize, _MOST_FETCHED), CACHE_LINE) as at:
                    (ahead + at).prefetch(1)
            results = integers + row * self._pitch, self._padded, summaries + row * 2
            function.call(round_row, [table + row * self._runs, self._runs, self._length, equalizer, floats, *results])

    def _emit_task(
        self, emitter: Emitter, top: Value, bottom: Value, group: Value, uses_amx: Value, scratch: Pointer
    ) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        integers, sums = (part.within(scratch, emitter) for part in (self._integers, self._sums))
        size, height = emitter.size(self._group_columns), uses_amx.select(amx.HEIGHT, top.like(tile.height))
        start = group * size
        stop, tiles = (
            (start + size).at_most(emitter.size(extent_of(kernel.column))),
            (bottom - top + height - 1) // height,
        )
        stored = emitter.buffers[kernel.panels].of("i32") + start * self._stored_steps
        panels, steps, routine = stored, top.like(self._steps), function.address_of(tile.routine(function.module))
        if self._may_use_amx:
            routine = uses_amx.select(function.address_of(amx.routine(function.module)), routine)
        if kernel.has_codes:
            decoded, decodes = self._decoded.within(scratch, emitter).of("i32"), bottom - top > MOST_ROWS_WITH_CODES
            with function.when(decodes), function.loop(0, stop - start, tile.width) as column:
                codes = stored + column * self._stored_steps
                tile.decode(codes, top.like(self._stored_steps), decoded + column * self._steps)
            panels = Pointer(decodes.select(decoded.address, stored.address), "i32")
            steps = decodes.select(steps, self._stored_steps)
            routine = decodes.select(routine, function.address_of(tile.routine(function.module, has_codes=True)))
        panel_bytes = tile.width * self._stored_steps * WORD_BYTES
        share_bytes = (tiles + (panel_bytes - 1)) // tiles
        distance = size * (self._stored_steps * WORD_BYTES)
        with function.loop(0, tiles) as part, emitter.scope():
            first = top + part * height
            last = (first + height).at_most(bottom)
            with function.loop(0, stop - start, tile.width) as column:
                ahead = (stored + column * self._stored_steps).of("i8") + (distance + part * share_bytes)
                left = last - first, integers + (first - top) * self._pitch, self._pitch
                right = steps, panels + column * steps
                function.call(routine, [*left, *right, sums + column, self._sums_pitch, ahead, share_bytes])
            with emitter.loop(kernel.row, first, last, [kernel.store]) as row:
                summary = self._summaries.within(scratch, emitter) + (row - top) * 2
                self._finish_row(emitter, start, stop, sums + ((row - first) * self._sums_pitch - start), summary)

    def _finish_row(self, emitter: Emitter, start: Value, stop: Value, sums: Pointer, summary: Pointer) -> None:
        kernel, offset = self._kernel, (summary + 1).load()
        scale = summary.of("float").load() if self._format.dtype.is_floating_point else None

        def step() -> None:
            assert emitter.lanes is not None
            total = (sums + emitter.lanes.first).load(emitter.lanes.width)
            total = total - offset if self._is_unsigned else total
            emitter.accumulated = total if scale is None else total.cast("sitofp", "float") * scale
            emitter.store(kernel.store)

        if not emitter.is_whole(extent_of(kernel.column)):
            emitter.vector_loop(kernel.column, start, stop, step, [kernel.store])
            return
        with emitter.entered(start, stop, [kernel.store]):
            emitter.steps(kernel.column, start, stop, width_for(kernel.column, emitter.target, kernel.store), step)
