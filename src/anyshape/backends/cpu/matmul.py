"""Matmul: one task for each block of rows and panel of columns. The epilogue runs on each tile while it is hot."""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.ir import Pointer, Value
from anyshape.backends.cpu.target import Target
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, THREADS, Tasks
from anyshape.backends.cpu.tiles import Tile, share
from anyshape.kernel import Buffer
from anyshape.kernel.loops import MatmulKernel
from anyshape.shapes import ceil_div, extent_of, floor_div, maximum, minimum

_BLOCK_BYTES = 256 << 10  # Of the left side. It stays in the second-level cache while the panels stream past.
_LEAST_BLOCK_ROWS = 96  # Fewer would not pay for bringing a panel in.


class MatmulTasks(Tasks):
    def __init__(self, kernel: MatmulKernel, target: Target) -> None:
        super().__init__()
        self._kernel = kernel
        self._tile = tile = Tile(target, kernel.right.dtype)
        batches, rows, depth = extent_of(kernel.batch), extent_of(kernel.row), extent_of(kernel.inner)
        self._panels = ceil_div(extent_of(kernel.column), tile.width)
        block_rows = maximum(floor_div(_BLOCK_BYTES // tile.dtype.itemsize, maximum(depth, 1)), _LEAST_BLOCK_ROWS)
        # With few panels, the rows must give the threads their tasks.
        for_threads = ceil_div(THREADS * CHUNKS_PER_THREAD, maximum(batches * self._panels, 1))
        self._blocks = maximum(ceil_div(rows, block_rows), minimum(for_threads, ceil_div(rows, 4 * tile.height)))
        self._panel = None if isinstance(kernel.right, Buffer) else self.reserve(depth * tile.width, tile.dtype)
        self.count = batches * self._blocks * self._panels
        self.work = batches * (rows + tile.height) * self._panels * (depth + 16) * target.tile_vectors

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function = self._kernel, emitter.function
        panels, blocks = emitter.size(self._panels), emitter.size(self._blocks)
        rows, depth = emitter.size(extent_of(kernel.row)), emitter.size(extent_of(kernel.inner))
        with function.loop(first, end) as task:
            all_blocks = task // panels
            batch, column = all_blocks // blocks, (task - all_blocks * panels) * self._tile.width
            with emitter.scope({kernel.batch: batch}):
                if isinstance(kernel.right, Buffer):
                    panel = emitter.buffers[kernel.right] + column * depth
                else:
                    assert self._panel is not None
                    panel = self._panel.within(scratch, emitter)
                    self._tile.pack(emitter, kernel.right, kernel.inner, kernel.column, column, panel)
                self._emit_block(emitter, *share(rows, all_blocks - batch * blocks, blocks), column, depth, panel)

    def _emit_block(
        self, emitter: Emitter, top: Value, bottom: Value, column: Value, depth: Value, panel: Pointer
    ) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        left, stride = (
            emitter.buffers[kernel.left.buffer] + emitter.size(kernel.left.offset),
            emitter.size(kernel.left.stride),
        )
        sums = function.stack(tile.element, tile.height * tile.width)
        tiles = (bottom - top + (tile.height - 1)) // tile.height
        # The tiles share the work of fetching the next panel, which follows this one in memory.
        pace = (tiles + (tile.width * tile.dtype.itemsize - 1)) // tiles
        next_panel = (panel + depth * tile.width).of("i8")
        with function.loop(0, tiles) as number:
            start, stop = (top + row for row in share(bottom - top, number, tiles))
            prefetch = (next_panel + number * pace * depth, pace) if self._panel is None else None
            tile.multiply(stop - start, depth, (left + start * stride, stride), panel, (sums, tile.width), prefetch)
            with emitter.loop(kernel.row, start, stop, [kernel.store]) as row:
                tile.finish_row(emitter, kernel.store, kernel.column, column, sums + (row - start) * tile.width)
