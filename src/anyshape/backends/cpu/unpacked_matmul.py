"""A matmul whose right side is not prepacked, which is true of every matmul in training.

A task is a block of rows and a group of panels. It takes the depth a slice at a time, so that each slice of the left
side serves the whole group from the second-level cache. Its operands come from far away, in short runs that the
processor does not predict, so each tile prefetches a share of what comes next.
"""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.panels import pack, spare_elements
from anyshape.backends.cpu.prefetching import Prefetcher
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.cpu.tiles import Left, Tile, share
from anyshape.backends.cpu.zero_terms import list_steps, merge_zero_rows
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Buffer, Scalar, build, index_value
from anyshape.kernel.loops import MatmulKernel
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Load, indirect_values
from anyshape.shapes import (
    ceil_div,
    extent_of,
    is_negative,
    maximum,
    minimum,
    round_up,
    stride_of,
    substitute,
    symbols_of,
)
from anyshape.tensor import DType

_BLOCK_ROWS = 384  # Each block packs the right side again.
_LEAST_BLOCK_ROWS = 96
_GROUP_BYTES = 1536  # The size of one row of a task's sums.
_SLICE_BYTES = 32 << 10
_MOST_STEPS = 256  # In a slice. With more, the left side's slice would not stay in the cache.
_FEW_TILES = 4  # So few tiles could not hide the latency of a prefetch.
_WIDE = 128  # With shorter rows, looking for zeros would be a noticeable share of the work.
_SHALLOW = 512  # Up to this depth, a whole block of the left side stays in the cache.

_LISTED = Buffer(-1, DType.int64, is_local=True)  # The steps of a slice that add anything.

Span = tuple[Value, Value]


class UnpackedMatmulTasks(Tasks):
    def __init__(self, kernel: MatmulKernel, target: Target) -> None:
        assert isinstance(kernel.right, Scalar)
        self._kernel, self._right, left = kernel, kernel.right, kernel.left
        self._left_offset = left.offset + kernel.row * left.stride
        self._left = build.load(left.buffer, self._left_offset + kernel.inner * left.step)
        self._tile = tile = Tile(target, kernel.right.dtype, extent_of(kernel.column))
        batches, rows, depth = extent_of(kernel.batch), extent_of(kernel.row), extent_of(kernel.inner)
        self._panels = ceil_div(columns := extent_of(kernel.column), tile.width)
        self._steps = min(_SLICE_BYTES // tile.step_bytes, _MOST_STEPS)
        self._slices = maximum(ceil_div(depth, self._steps), 1)
        # Then a slice is copied, so that each step of a tile does not lie in another page.
        self._is_transposed = left.step != 1 and left.stride == 1 and kernel.row not in symbols_of(left.offset)

        # In a linear layer's products, the rows or the steps are tokens, and a gradient is zero for many of them.
        is_wide = [isinstance(size, int) and size >= _WIDE for size in (rows, columns, depth)]
        self._merges_rows = left.step == 1 and is_wide[1] and is_wide[2]
        self._skips_steps = self._is_transposed and is_wide[0] and is_wide[1] and _is_row_major(kernel)

        most = _GROUP_BYTES // tile.step_bytes
        group = most if self._is_transposed else 1 + (most - 1) * is_negative(_SHALLOW - depth)
        sharing = ceil_div(THREADS, maximum(batches, 1))
        even = ceil_div(ceil_div(rows, _BLOCK_ROWS), sharing) * sharing
        self._blocks = minimum(even, ceil_div(rows, _LEAST_BLOCK_ROWS))
        for_threads = ceil_div(2 * THREADS - 1, maximum(batches * self._blocks, 1))
        self._groups = maximum(ceil_div(self._panels, group), minimum(for_threads, self._panels))

        self._slice = self.reserve(self._steps * tile.width + spare_elements(tile), tile.dtype)
        self._height = minimum(round_up(rows, target.lanes), _BLOCK_ROWS)
        self._sums = self.reserve(self._height * tile.width * minimum(group, self._panels), tile.dtype)
        self._table = self.reserve(self._height, DType.int64)
        self._copy = self.reserve(self._height * (self._steps + 1) * self._is_transposed, tile.dtype)
        self._maps = self.reserve((2 * self._height + 1) * self._merges_rows, DType.int64)
        self._listed = self.reserve(self._steps * self._skips_steps, DType.int64)
        self.count = batches * self._blocks * self._groups
        self.work = batches * (rows + tile.height) * self._panels * (depth + 16) * tile.vectors

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function = self._kernel, emitter.function
        sizes = self._groups, self._blocks, self._panels, extent_of(kernel.row)
        groups, blocks, panels, rows = map(emitter.size, sizes)
        with function.loop(first // groups, (end - 1) // groups + 1) as all_blocks:
            batch = all_blocks // blocks
            block = share(rows, all_blocks - batch * blocks, blocks)
            with emitter.scope({kernel.batch: batch}):
                count = self._find_rows(emitter, *block, scratch)
                start, stop = (task - all_blocks * groups for task in (first, end))
                with function.loop(start.at_least(0), stop.at_most(groups)) as group, emitter.scope():
                    self._emit_task(emitter, block, count, share(panels, group, groups), scratch)

    def _find_rows(self, emitter: Emitter, top: Value, bottom: Value, scratch: Pointer) -> Value:
        """Fills the table, and returns how many rows it has."""
        kernel, lanes = self._kernel, emitter.target.lanes
        table, offset = self._table.within(scratch, emitter).of("ptr"), self._left_offset
        with emitter.loop(kernel.row, top, bottom, [index_value(offset)]) as row:
            if self._is_transposed:
                within = (row - top) & (lanes - 1)
                address = self._copy.within(scratch, emitter) + ((row - top - within) * (self._steps + 1) + within)
            else:
                address = emitter.buffers[kernel.left.buffer] + emitter.size(offset)
            (table + (row - top)).store(address.address)
        if not self._merges_rows:
            return bottom - top
        depth, maps = emitter.size(extent_of(kernel.inner)), self._maps.within(scratch, emitter)
        return merge_zero_rows(lanes, self._tile.element, table, bottom - top, depth, maps)

    def _list_steps(self, emitter: Emitter, block: Span, panels: Span, steps: Span, scratch: Pointer) -> Span:
        """Returns the range that the slice's steps have in the list."""
        kernel, listed, width = self._kernel, self._listed.within(scratch, emitter), self._tile.width
        columns = panels[0] * width, (panels[1] * width).at_most(emitter.size(extent_of(kernel.column)))
        sides = []
        for load, index, (start, stop) in (self._left, kernel.row, block), (self._right, kernel.column, columns):
            assert isinstance(load, Load)
            corner, apart = substitute(load.offset, {index: 0, kernel.inner: 0}), stride_of(load.offset, kernel.inner)
            first = emitter.buffers[load.buffer] + (emitter.size(corner) + start)
            sides.append((first, emitter.size(apart or 0), stop - start))
        emitter.buffers[_LISTED] = listed
        return steps[0].like(0), list_steps(emitter.target.lanes, sides[0], sides[1], *steps, listed)

    def _copy_slice(self, emitter: Emitter, element: Scalar, block: Span, steps: Span, scratch: Pointer) -> None:
        """Copies a slice of a transposed left side as strips, each a vector of rows wide."""
        kernel, lanes = self._kernel, emitter.target.lanes
        with emitter.loop(kernel.inner, *steps, ()) as step:
            line = self._copy.within(scratch, emitter) + (step - steps[0]) * lanes

            def copy() -> None:
                assert emitter.lanes is not None
                (line + (emitter.lanes.first - block[0]) * (self._steps + 1)).store(emitter.value(element).splat(lanes))

            emitter.vector_loop(kernel.row, *block, copy, [element])

    def _emit_task(self, emitter: Emitter, block: Span, count: Value, panels: Span, scratch: Pointer) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        (top, bottom), (first, end) = block, panels
        depth, slices = emitter.size(extent_of(kernel.inner)), emitter.size(self._slices)
        table, panel = self._table.within(scratch, emitter), self._slice.within(scratch, emitter)
        tiles, maps = (count + (tile.height - 1)) // tile.height, self._maps.within(scratch, emitter)
        least, spare = count // tiles, count - count // tiles * tiles
        of_left, of_right = self._left, self._right
        if self._skips_steps:
            listed = build.as_index(build.load(_LISTED, kernel.inner), extent_of(kernel.inner))
            of_left, of_right = Rewriter({kernel.inner: listed})((of_left, of_right))
        with function.loop(0, slices) as position, emitter.scope():
            steps, is_last = share(depth, position, slices), position.equals(slices - 1)
            following = share(depth, is_last.select(0, position + 1), slices)
            taken = self._list_steps(emitter, block, panels, steps, scratch) if self._skips_steps else steps
            if self._is_transposed:
                self._copy_slice(emitter, of_left, block, taken, scratch)
            walk = (0, emitter.target.lanes) if self._is_transposed else (steps[0], emitter.size(kernel.left.step))
            spans = {kernel.row: block, kernel.inner: following}
            next_left = Prefetcher(emitter, self._left, spans, tiles * (end - first))
            is_left_new = ~is_last & ((end - first > 1) | first.equals(0))
            with function.loop(first, end) as number, emitter.scope():
                column, ends_group = number * tile.width, number.equals(end - 1)
                pack(emitter, tile, of_right, (kernel.inner, *taken), (kernel.column, column), panel)
                next_column = (ends_group & ~is_last).select(first, number + 1) * tile.width
                next_steps = ends_group.select(following[0], steps[0]), ends_group.select(following[1], steps[1])
                spans = {kernel.inner: next_steps, kernel.column: (next_column, next_column + tile.width)}
                next_right, cursor = Prefetcher(emitter, self._right, spans, tiles), Variable(top.like(0))
                with function.loop(0, tiles) as part, emitter.scope():
                    start = cursor.get()
                    cursor.set(stop := start + least + (part < spare).cast("zext", "i64"))
                    rows = [
                        top + ((maps + (bottom - top + at)).load() if self._merges_rows else at) for at in (start, stop)
                    ]
                    with function.when(tiles > _FEW_TILES):
                        next_right.fetch_part()
                        with function.when(is_left_new):
                            next_left.fetch_part()
                        with function.when(is_last):
                            spans = {kernel.row: (rows[0], rows[1]), kernel.column: (column, column + tile.width)}
                            Prefetcher(emitter, kernel.store, spans, 1).fetch_part()
                    # A tile's sums are kept if another slice adds to them, or a later row of zeros may read them.
                    place = (slices > 1).select((number - first) * emitter.size(self._height) + start, 0)
                    place = (count < bottom - top).select((slices > 1).select(place, start), place)
                    sums = self._sums.within(scratch, emitter) + place * tile.width
                    left = Left(table + start, taken[1] - taken[0], *walk)
                    tile.multiply(stop - start, left, panel, (sums, tile.width), position)
                    with function.when(is_last), emitter.loop(kernel.row, rows[0], rows[1], [kernel.store]) as row:
                        own = (maps + (row - top)).load() if self._merges_rows else row - top
                        tile.finish_row(emitter, kernel.store, kernel.column, column, sums + (own - start) * tile.width)


def _is_row_major(kernel: MatmulKernel) -> bool:
    """Whether the right side is in memory, with its steps evenly apart."""
    if not isinstance(right := kernel.right, Load) or any(indirect_values(right.offset)):
        return False
    apart = stride_of(right.offset, kernel.inner)
    return stride_of(right.offset, kernel.column) == 1 and apart is not None and kernel.column not in symbols_of(apart)
