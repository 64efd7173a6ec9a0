"""Matmul and convolution whose panels all stay in the second-level cache: one task for each block of rows.

Each tile of rows meets every panel in turn, and the epilogue then runs along whole rows. So the left side is read and
the result is written in the order of memory, which matters when a result takes few products.
"""

from __future__ import annotations

from functools import partial

from anyshape.backends.cpu.bfloat16_matmul import BFloat16MatmulTasks, suits_bfloat16
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.matmul import MatmulTasks, find_runs, if_row_major
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, Tasks, first_that_suits
from anyshape.backends.cpu.tiles import Left, Tile
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Buffer
from anyshape.kernel.loops import MatmulKernel
from anyshape.schedule.nests import count_of
from anyshape.shapes import ceil_div, extent_of, floor_div, maximum, minimum, round_up
from anyshape.tensor import DType

_MOST_BYTES, _MOST_DEPTH, _MOST_COLUMNS = 160 << 10, 512, 768
_MOST_TILES = 16  # In a block.


def packed_matmul_tasks(kernel: MatmulKernel, target: Target) -> Tasks:
    on_amx = suits_bfloat16(kernel, target), partial(BFloat16MatmulTasks, kernel, target)
    return first_that_suits(on_amx, (1, partial(_with_vectors, kernel, target)))


def _with_vectors(kernel: MatmulKernel, target: Target) -> Tasks:
    depth, columns = extent_of(kernel.inner), extent_of(kernel.column)
    if isinstance(depth, int) and isinstance(columns, int) and 0 < depth <= _MOST_DEPTH and columns <= _MOST_COLUMNS:
        is_small = depth * columns * kernel.left.buffer.dtype.itemsize <= _MOST_BYTES
        if is_small and kernel.left.step == 1 and not if_row_major(kernel, kernel.store):
            return ShallowMatmulTasks(kernel, target)
    return MatmulTasks(kernel, target)


class ShallowMatmulTasks(Tasks):
    def __init__(self, kernel: MatmulKernel, target: Target) -> None:
        assert isinstance(kernel.right, Buffer)
        self._kernel, self._right = kernel, kernel.right
        batches, rows, depth, columns = map(extent_of, (kernel.batch, kernel.row, kernel.inner, kernel.column))
        self._tile = tile = Tile(target, kernel.right.dtype, columns)
        self._pitch, self._runs = round_up(columns, tile.width), count_of(kernel.left.taps)
        self._run_length = floor_div(depth, self._runs)
        tiles = floor_div(batches * rows, THREADS * (4 * CHUNKS_PER_THREAD * tile.height))
        self._block_rows = minimum(maximum(tiles, 1), _MOST_TILES) * tile.height
        self._blocks = ceil_div(rows, self._block_rows)
        self._sums = self.reserve(tile.height * self._pitch + target.lanes, tile.dtype)
        self._table = self.reserve(_MOST_TILES * tile.height * self._runs, DType.int64)
        self._zeros = self.reserve(self._run_length if kernel.left.limits else 0, tile.dtype)
        self.count = batches * self._blocks
        self.work = batches * rows * ceil_div(columns, tile.width) * (depth + 16) * tile.vectors

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        sizes = self._blocks, self._block_rows, extent_of(kernel.row), self._pitch, self._runs, self._run_length
        blocks, block_rows, rows, pitch, runs, length = map(emitter.size, sizes)
        sums, table, zeros = (part.within(scratch, emitter) for part in (self._sums, self._table, self._zeros))

        with function.loop(first, end) as task, emitter.scope({kernel.batch: (batch := task // blocks)}):
            top = (task - batch * blocks) * block_rows
            bottom, panels = (top + block_rows).at_most(rows), emitter.buffers[self._right]
            find_runs(emitter, kernel.left, (kernel.row, top, bottom), table, zeros, length)
            with function.loop(top, bottom, tile.height) as start:
                stop = (start + tile.height).at_most(bottom)
                left = Left(table + (start - top) * runs, length, runs=runs, pitch=runs)
                with function.loop(0, pitch, tile.width) as column:
                    panel = panels + (batch * pitch + column) * (runs * length)
                    tile.multiply(stop - start, left, panel, (sums + column, pitch))
                with emitter.loop(kernel.row, start, stop, [kernel.store]) as row:
                    emitter.finish_row(kernel.store, kernel.column, sums + (row - start) * pitch)
