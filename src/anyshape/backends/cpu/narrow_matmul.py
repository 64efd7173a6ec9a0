"""A batch of products whose right sides are each one small panel: a task is a block of one matrix's rows."""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.panels import pack, spare_elements
from anyshape.backends.cpu.tasks import Tasks, at_most
from anyshape.backends.cpu.tiles import Left, Tile
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Scalar
from anyshape.kernel.loops import MatmulKernel
from anyshape.shapes import Size, ceil_div, extent_of, minimum
from anyshape.tensor import DType

_VECTORS, _MOST_DEPTH, _BLOCK_TILES = 2, 128, 16


def _tile_for(kernel: MatmulKernel, target: Target) -> Tile:
    return Tile(target, kernel.right.dtype, _VECTORS * target.lanes_of(kernel.right.dtype))


def suits_narrow(kernel: MatmulKernel, target: Target) -> Size:
    """Returns 1 at the sizes for which this form is the quickest, and otherwise 0."""
    if kernel.batch.extent == 1:  # One small product takes little time in any form.
        return 0
    is_narrow = at_most(extent_of(kernel.column), _tile_for(kernel, target).width)
    return minimum(is_narrow, at_most(extent_of(kernel.inner), _MOST_DEPTH))


class NarrowMatmulTasks(Tasks):
    def __init__(self, kernel: MatmulKernel, target: Target) -> None:
        self._kernel, self._tile = kernel, (tile := _tile_for(kernel, target))
        batches, rows, depth = map(extent_of, (kernel.batch, kernel.row, kernel.inner))
        self._blocks = ceil_div(rows, _BLOCK_TILES * tile.height)
        self._panel = self.reserve(_MOST_DEPTH * tile.width + spare_elements(tile), tile.dtype)
        self._sums, self._table = (
            self.reserve(tile.height * tile.width, tile.dtype),
            self.reserve(tile.height, DType.int64),
        )
        self.count, self.work = batches * self._blocks, batches * (rows + tile.height) * (depth + 16) * tile.vectors

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, tile, function, left = self._kernel, self._tile, emitter.function, self._kernel.left
        assert isinstance(kernel.right, Scalar)
        panel, sums, table = (part.within(scratch, emitter) for part in (self._panel, self._sums, self._table))
        sizes = self._blocks, extent_of(kernel.row), extent_of(kernel.inner), left.step
        (blocks, rows, depth, step), zero = map(emitter.size, sizes), first.like(0)
        with function.loop(first, end) as task, emitter.scope({kernel.batch: (batch := task // blocks)}):
            top = (task - batch * blocks) * (_BLOCK_TILES * tile.height)
            pack(emitter, tile, kernel.right, (kernel.inner, zero, depth), (kernel.column, zero), panel)
            with function.loop(top, (top + _BLOCK_TILES * tile.height).at_most(rows), tile.height) as start:
                stop = (start + tile.height).at_most(rows)
                with emitter.loop(kernel.row, start, stop, ()) as row:
                    address = emitter.buffers[left.buffer] + emitter.size(left.offset + kernel.row * left.stride)
                    (table.of("ptr") + (row - start)).store(address.address)
                tile.multiply(stop - start, Left(table, depth, 0, step), panel, (sums, tile.width))
                with emitter.loop(kernel.row, start, stop, [kernel.store]) as row:
                    tile.finish_row(emitter, kernel.store, kernel.column, zero, sums + (row - start) * tile.width)
