"""Matmul and convolution of numbers that bfloat16 holds, on AMX. Products are exact, and sums are in float32.

A task is a block of rows and a group of panels. It copies a slice of each side into the layout that AMX reads, so the
operands are those of the other forms, which serve a few rows better.
"""

from __future__ import annotations

from functools import partial

from anyshape.backends.cpu.blocks import Axis, drain, fill
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.integers import amx
from anyshape.backends.cpu.matmul import find_runs, if_row_major
from anyshape.backends.cpu.panels import pack, spare_elements
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, Tasks, at_most
from anyshape.backends.cpu.tiles import Tile, share
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.calls import call_shared
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Buffer
from anyshape.kernel.loops import MatmulKernel
from anyshape.kernel.scalar import Load
from anyshape.schedule.nests import count_of
from anyshape.shapes import Size, ceil_div, extent_of, floor_div, maximum, minimum, round_up
from anyshape.tensor import DType

_LANES, _WIDTH, _UNIT = amx.SIDE, amx.WIDTH, 2 * amx.SIDE  # One instruction takes a unit of steps.
_BLOCK_ROWS, _GROUP_PANELS, _STEPS = 256, 8, 1024  # A slice of each side and the sums fit in the second-level cache.
_ROWS_COPIED, _STEPS_COPIED = 64, 128  # At a time, where they have to pass through scratch memory as float32.
_FEW = 8  # Rows, columns or steps.

Span = tuple[Value, Value]


def suits_bfloat16(kernel: MatmulKernel, target: Target) -> Size:
    """Returns 1 at the sizes for which this form is the quickest, and otherwise 0."""
    if not (kernel.is_bfloat16 and target.multiplies_bfloat16):
        return 0
    rows, columns, depth = map(extent_of, (kernel.row, kernel.column, kernel.inner))
    return 1 - at_most(minimum(rows, minimum(columns, depth)), _FEW)


class BFloat16MatmulTasks(Tasks):
    def __init__(self, kernel: MatmulKernel, target: Target) -> None:
        self._kernel, is_packed = kernel, isinstance(kernel.right, Buffer)
        batches, rows, columns, depth = map(extent_of, (kernel.batch, kernel.row, kernel.column, kernel.inner))
        self._tile = Tile(target, kernel.right.dtype, columns if is_packed else _WIDTH)
        self._runs, self._panels = count_of(kernel.left.taps), ceil_div(columns, _WIDTH)
        self._run_length, self._slices = floor_div(depth, self._runs), ceil_div(depth, _STEPS)
        for_threads = ceil_div(THREADS * (CHUNKS_PER_THREAD // 2), maximum(batches, 1))
        for_few_panels = minimum(ceil_div(for_threads, maximum(self._panels, 1)), ceil_div(rows, amx.HEIGHT))
        self._blocks = maximum(ceil_div(rows, _BLOCK_ROWS), for_few_panels)
        fewest = minimum(ceil_div(for_threads, maximum(self._blocks, 1)), self._panels)
        self._groups = maximum(ceil_div(self._panels, _GROUP_PANELS), fewest)

        steps, self._height = minimum(round_up(depth, _UNIT), _STEPS), minimum(round_up(rows, amx.HEIGHT), _BLOCK_ROWS)
        self._pitch = steps + _UNIT  # The gap keeps a tile's rows out of each other's cache sets.
        self._left = self.reserve((self._height + 1) * self._pitch, DType.int16)
        self._right = self.reserve(steps * _WIDTH, DType.int16)
        self._sums = self.reserve(
            (self._height * minimum(self._panels, _GROUP_PANELS) + _LANES) * _WIDTH, DType.float32
        )
        self._table = self.reserve(_ROWS_COPIED * self._runs, DType.int64)
        self._zeros = self.reserve(self._run_length if kernel.left.limits else 0, DType.float32)
        self._rows = self.reserve((_ROWS_COPIED + _LANES) * self._pitch * (kernel.left.step != 1), DType.float32)
        self._steps = self.reserve(
            0 if is_packed else _STEPS_COPIED * _WIDTH + spare_elements(self._tile), DType.float32
        )
        self.count = batches * self._blocks * self._groups
        self.work = batches * (rows + amx.HEIGHT) * self._panels * (depth + 64)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function = self._kernel, emitter.function
        sizes = self._groups, self._blocks, self._panels, self._slices, extent_of(kernel.row), extent_of(kernel.inner)
        groups, blocks, panels, slices, rows, depth = map(emitter.size, sizes)
        has_amx = amx.start(function, earlier := function.stack("i8", amx.CONFIGURATION_BYTES))
        routine = amx.bfloat16_routine(function, has_amx)
        with function.loop(first, end) as task, emitter.scope({kernel.batch: (batch := task // groups // blocks)}):
            group, tiles = task - task // groups * groups, (rows + (amx.HEIGHT - 1)) // amx.HEIGHT
            top, bottom = (
                (x * amx.HEIGHT).at_most(rows) for x in share(tiles, task // groups - batch * blocks, blocks)
            )
            start, stop = share(panels, group, groups)
            with function.loop(0, slices) as position, emitter.scope():
                units = share((depth + (_UNIT - 1)) // _UNIT, position, slices)
                steps = units[0] * _UNIT, (units[1] * _UNIT).at_most(depth)
                with function.when((slices > 1) | task.equals(first) | group.equals(0)), emitter.scope():
                    self._copy_left(emitter, (top, bottom), steps, scratch)
                with function.loop(start, stop) as panel, emitter.scope():
                    ahead, size = self._copy_right(emitter, panel * _WIDTH, steps, scratch)
                    size = size * amx.HEIGHT // (bottom - top + (amx.HEIGHT - 1) & -amx.HEIGHT)
                    with function.loop(top, bottom, amx.HEIGHT) as row, emitter.scope():
                        last, pitch = (row + amx.HEIGHT).at_most(bottom), emitter.size(self._pitch)
                        place = (slices > 1).select((panel - start) * emitter.size(self._height) + row - top, 0)
                        sums = self._sums.within(scratch, emitter) + place * _WIDTH
                        left = last - row, self._left.within(scratch, emitter) + (row - top) * pitch, pitch >> 1
                        right = (units[1] - units[0]) * amx.SIDE, self._right.within(scratch, emitter)
                        fetched = ahead + (row - top) // amx.HEIGHT * size, size
                        function.call(routine, [*left, *right, sums, _WIDTH, *fetched, position])
                        with function.when(position.equals(slices - 1)):
                            self._finish(emitter, (row, last), panel * _WIDTH, sums)
        with function.when(has_amx):
            amx.finish(function, earlier)

    def _copy_left(self, emitter: Emitter, block: Span, steps: Span, scratch: Pointer) -> None:
        kernel, function, left = self._kernel, emitter.function, self._kernel.left
        table, zeros, floats = (part.within(scratch, emitter) for part in (self._table, self._zeros, self._rows))
        pitch, runs, length = map(emitter.size, (self._pitch, self._runs, self._run_length))
        with function.loop(*block, _ROWS_COPIED) as top, emitter.scope():
            bottom, taken = (top + _ROWS_COPIED).at_most(block[1]), steps
            if left.step == 1:
                find_runs(emitter, left, (kernel.row, top, bottom), table, zeros, length)
            else:
                element = Load(left.buffer, left.offset + kernel.row * left.stride + kernel.inner * left.step)
                inner, taken = Axis(kernel.inner, *steps), (top.like(0), steps[1] - steps[0])
                if split := if_row_major(kernel, element):
                    with split[1].parts(emitter, top, bottom, pitch) as (rows, first):
                        fill(emitter, split[0], [rows, inner], floats + first * pitch)
                else:
                    fill(emitter, element, [Axis(kernel.row, top, bottom, pitch), inner], floats)
                with function.loop(0, bottom - top) as row:
                    (table.of("ptr") + row).store((floats + row * pitch).address)
            target = self._left.within(scratch, emitter) + (top - block[0]) * pitch
            call_shared(
                "narrow_rows", _narrow_rows, [table.of("ptr"), bottom - top, runs, length, *taken, target, pitch]
            )

    def _copy_right(self, emitter: Emitter, column: Value, steps: Span, scratch: Pointer) -> tuple[Pointer, Value]:
        """Returns the memory that the next panel will be copied from, and its size, if that is known."""
        kernel, function, tile = self._kernel, emitter.function, self._tile
        target, (first, end) = self._right.within(scratch, emitter).of("i32"), steps
        if isinstance(kernel.right, Buffer):
            depth, padded = (
                emitter.size(x) for x in (extent_of(kernel.inner), round_up(extent_of(kernel.column), tile.width))
            )
            panels = emitter.buffers[kernel.right] + (emitter.size(kernel.batch) * padded * depth + first * tile.width)
            starts = [(column + strip).at_most(padded - _LANES) for strip in range(0, _WIDTH, _LANES)]
            strips = [panels + (start // tile.width * tile.width * (depth - 1) + start) for start in starts]
            _interleave(tile.width, end - first, target, strips)
            following = (column + (2 * _WIDTH - 1)) // tile.width * tile.width
            return (panels + following * depth).of("i8"), (end - first) * tile.step_bytes
        floats = self._steps.within(scratch, emitter)
        with function.loop(first, end, _STEPS_COPIED) as start, emitter.scope():
            stop = (start + _STEPS_COPIED).at_most(end)
            pack(emitter, tile, kernel.right, (kernel.inner, start, stop), (kernel.column, column), floats)
            strips = [floats + strip for strip in range(0, _WIDTH, _LANES)]
            _interleave(_WIDTH, stop - start, target + (start - first) * (_WIDTH // 2), strips)
        return floats.of("i8"), first.like(0)

    def _finish(self, emitter: Emitter, rows: Span, column: Value, sums: Pointer) -> None:
        kernel, count = self._kernel, extent_of(self._kernel.column)
        columns = Axis(
            kernel.column, column, (column + _WIDTH).at_most(emitter.size(count)), 1, emitter.is_whole(count)
        )
        if split := if_row_major(kernel, kernel.store):
            with split[1].parts(emitter, *rows, _WIDTH) as (positions, first):
                drain(emitter, split[0], [positions, columns], sums + first * _WIDTH)
        else:
            drain(emitter, kernel.store, [Axis(kernel.row, *rows, _WIDTH), columns], sums)


def _narrow_rows(
    table: Pointer, count: Value, runs: Value, length: Value, first: Value, end: Value, target: Pointer, pitch: Value
) -> None:
    """Stores a range of the steps of each row as bfloat16, with zeros up to a whole unit."""
    function, first_run, last_run = count.function, first // length, (end - 1) // length
    with function.loop(0, count) as row:
        line = target + (row * pitch - first)
        with function.loop(first_run, last_run + 1) as run:
            source = Pointer((table + (row * runs + run)).load(), "i32") + (run.like(0) - run * length)
            start, stop = (run * length).at_least(first), ((run + 1) * length).at_most(end)
            with function.loop(start, whole := stop - ((stop - start) & (_UNIT - 1)), _UNIT) as at:
                (line + at).store(((source + at).load(_UNIT) >> 16).cast("trunc", "i16"))
            with function.when(whole < stop):
                exists = function.lane_numbers(_UNIT, element="i32") < (stop - whole).cast("trunc", "i32")
                (line + whole).store(((source + whole).load(_UNIT, exists) >> 16).cast("trunc", "i16"))
        (line + end).store(function.constant(0, "i16", _UNIT))


def _interleave(width: int, count: Value, target: Pointer, strips: list[Pointer]) -> None:
    call_shared(f"interleave_{width}", partial(_define_interleave, width), [count, target, *strips])


def _define_interleave(width: int, count: Value, target: Pointer, *strips: Pointer) -> None:
    """Gives each word a column's elements from two steps, which lie `width` apart. Zeros follow, up to a whole unit."""
    function = count.function

    def halves(strip: Pointer, step: Value, is_high: bool) -> Value:
        if strip.element == "float":
            bits = (strip + step * width).of("i32").load(_LANES)
            return bits & -(1 << 16) if is_high else bits >> 16
        return (strip + step * width).load(_LANES).cast("zext", "i32") << 16 * is_high

    def store(step: Value, has_second: bool) -> None:
        for number, strip in enumerate(strips):
            words = halves(strip, step, False) | (halves(strip, step + 1, True) if has_second else 0)
            (target + (step * (_WIDTH // 2) + number * _LANES)).store(words)

    with function.loop(0, even := count & -2, 2) as step:
        store(step, has_second=True)
    with function.when(even < count):
        store(even, has_second=False)
    done = (count + 1) >> 1
    (target + done * _WIDTH).clear(((done.like(0) - done) & (amx.SIDE - 1)) * (_WIDTH * 4))
