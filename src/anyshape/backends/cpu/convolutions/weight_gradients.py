"""The gradient of a convolution's weight: a product whose depth is the positions of all the images.

A task is a part of the positions, and a block of the input and the output channels. It copies a slice of the positions
into planes, one for each tap, and multiplies each by the gradient's. For 3x3 taps the planes are the 16 of Winograd's
F(3x3, 2x2), which cover a square of four positions. Its transforms subtract, and so turn infinity into NaN: a task
whose results are not finite starts again without them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from anyshape.backends.cpu.blocks import Axis, drain, piece_of
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.matmul import find_runs
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.cpu.tiles import Left, Tile, share
from anyshape.backends.llvm.calls import call_shared
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import Patches, WeightGradientKernel
from anyshape.shapes import Size, ceil_div, extent_of
from anyshape.tensor import DType

_SLICE_ELEMENTS = 1 << 16  # The planes of a slice stay in the second-level cache,
_STEPS = 64, 128  # unless it would have too few steps to pay for adding its sums.
_FINISH_COST = 24  # Transforming the sums takes as long as this many steps.


def _even_piece(count: int, most: int, unit: int) -> int:
    """Returns the length of equal pieces of about `most`, in whole units."""
    pieces = -(-count // most)
    return -(-count // (pieces * unit)) * unit


class _Planes(NamedTuple):
    """Each plane is strips of `width` channels, and each strip has a line for each step."""

    width: int
    strips: int
    steps: int

    @property
    def strip_size(self) -> int:
        return (self.steps + 1) * self.width  # The spare line keeps the strips in different sets of the cache.

    @property
    def size(self) -> int:
        return self.strips * self.strip_size


class WeightGradientTasks(Tasks):
    def __init__(self, kernel: WeightGradientKernel, target: Target) -> None:
        self._kernel, dtype = kernel, kernel.positions.image.buffer.dtype
        groups, outputs, inputs, taps = kernel.groups, kernel.outputs, kernel.inputs, kernel.taps
        self._tile = tile = Tile(target, dtype, outputs)
        side, lanes = 192 if taps == 1 else 64, target.lanes_of(dtype)
        self._inputs = _even_piece(inputs, side if taps <= 16 else 16, lanes)
        self._outputs = _even_piece(outputs, side, tile.width)
        self._groups = _even_piece(groups, max(side // max(inputs, outputs), 1), 1)
        self._counts = -(-groups // self._groups), -(-inputs // self._inputs), -(-outputs // self._outputs)
        planes = 16 if kernel.squares else taps
        in_step = planes * self._inputs + (16 if kernel.squares else 1) * self._outputs
        self._steps = steps = _STEPS[in_step * _STEPS[1] <= _SLICE_ELEMENTS]
        width = min(self._inputs, max(lanes, 16))
        self._image = _Planes(width, -(-self._inputs // width), steps)
        self._gradient = _Planes(tile.width, self._outputs // tile.width, steps)

        self._runs = [self.reserve(steps * planes, DType.int64), self.reserve(steps * 4, DType.int64)]
        self._zeros = self.reserve(groups * max(inputs, outputs), dtype)
        self._left = self.reserve(planes * self._image.size, dtype)
        self._right = self.reserve((16 if kernel.squares else 1) * self._gradient.size, dtype)
        self._rows = self.reserve(planes * self._inputs, DType.int64)
        self._panel_size = planes * (self._inputs + 1) * tile.width
        self._sums = self.reserve(self._groups * self._gradient.strips * self._panel_size, dtype)
        self._results = self.reserve((taps * self._inputs + target.lanes) * tile.width, dtype)
        self.count = extent_of(kernel.part) * (self._counts[0] * self._counts[1] * self._counts[2])
        depth = extent_of(kernel.positions.step) + _FINISH_COST
        self.work = depth * (groups * taps * (inputs + 2) * -(-outputs // lanes))

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, (bundles, down, across) = self._kernel, emitter.function, self._counts
        with (
            function.loop(first, end) as task,
            emitter.scope({kernel.part: (part := task // (bundles * down * across))}),
        ):
            line, bundle = task // across, task // (down * across)
            groups = piece_of(emitter, kernel.group, bundle - part * bundles, self._groups)
            start = (line - bundle * down) * self._inputs
            inputs = start, (start + self._inputs).at_most(kernel.inputs) - start
            block = groups, inputs, piece_of(emitter, kernel.column, task - line * across, self._outputs)
            spans, pays = self._spans(emitter, part)
            in_squares, is_done = Variable(pays), Variable(pays.like(False))
            with function.repeat_while(lambda: ~is_done.get()), emitter.scope():
                is_transformed = in_squares.get()
                for patches, span in spans:
                    with function.when(is_transformed if patches is kernel.squares else ~is_transformed):
                        self._sum(emitter, patches, span, *block, scratch)
                is_done.set(self._finish(emitter, is_transformed, *block, scratch))
                in_squares.set(pays.like(False))

    def _spans(self, emitter: Emitter, part: Value) -> tuple[list[tuple[Patches, tuple[Value, Value]]], Value]:
        """Returns the part's steps in each form, and whether the squares are worth their transforms."""
        kernel, parts = self._kernel, emitter.size(extent_of(self._kernel.part))
        positions = emitter.size(extent_of(kernel.positions.step))
        if kernel.squares is None:
            return [(kernel.positions, share(positions, part, parts))], emitter.function.constant(False, "i1")
        sizes: Sequence[Size] = (*kernel.sides, *(ceil_div(side, 2) for side in kernel.sides))
        height, width, down, across = (emitter.size(size).at_least(1) for size in sizes)
        squares = emitter.size(extent_of(kernel.squares.step))
        lines = share(squares // across, part, parts)
        top, bottom = ((line // down * (height - down * 2) + line * 2) * width for line in lines)
        spans = [(kernel.positions, (top, bottom)), (kernel.squares, (lines[0] * across, lines[1] * across))]
        return spans, squares * 18 + _FINISH_COST < positions * 9

    def _sum(
        self,
        emitter: Emitter,
        patches: Patches,
        span: tuple[Value, Value],
        groups: Axis,
        inputs: tuple[Value, Value],
        outputs: Axis,
        scratch: Pointer,
    ) -> None:
        kernel, tile, function, in_squares = self._kernel, self._tile, emitter.function, patches is self._kernel.squares
        parts = *self._runs, self._zeros, self._left, self._right, self._rows, self._sums
        of_image, of_gradient, zeros, left, right, rows, sums = (part.within(scratch, emitter) for part in parts)
        image, gradient, count = self._image, self._gradient, inputs[1]
        planes, columns = 16 if in_squares else kernel.taps, outputs.stop - outputs.start
        with function.loop(0, planes) as plane, function.loop(0, count) as channel:
            place = plane * image.size + channel // image.width * (image.strip_size - image.width) + channel
            (rows.of("ptr") + (plane * count + channel)).store((left + place).address)
        length = span[1] - span[0]
        slices = ((length + (self._steps - 1)) // self._steps).at_least(1)
        with function.loop(0, slices) as number, emitter.scope():
            top, bottom = (span[0] + at for at in share(length, number, slices))
            for matrix, table, width in (
                (patches.image, of_image, kernel.inputs),
                (patches.gradient, of_gradient, kernel.outputs),
            ):
                channels = function.integer(kernel.groups * width)
                find_runs(emitter, matrix, (patches.step, top, bottom), table, zeros, channels)
            with function.loop(groups.start, groups.stop) as group:
                own = bottom - top, group * kernel.inputs + inputs[0], count
                if in_squares:
                    self._copy(_of_image, 16, image, of_image, 16, left, *own)
                else:
                    with function.loop(0, planes) as tap:
                        self._copy(_unchanged, 1, image, of_image + tap, planes, left + tap * image.size, *own)
                transform, runs = (_of_gradient, 4) if in_squares else (_unchanged, 1)
                own = bottom - top, group * kernel.outputs + outputs.start, columns
                self._copy(transform, runs, gradient, of_gradient, runs, right, *own)
                with (
                    function.loop(0, 16 if in_squares else 1) as plane,
                    function.loop(0, (columns + (tile.width - 1)) // tile.width) as strip,
                ):
                    panel = right + (plane * gradient.size + strip * gradient.strip_size)
                    totals = sums + ((group - groups.start) * gradient.strips + strip) * self._panel_size
                    height = count if in_squares else count * planes
                    sizes = [height, bottom - top, function.integer(image.width), number]
                    memory = [rows + plane * count, panel, totals + plane * (count + 1) * tile.width]
                    call_shared(f"multiply_rows_{tile.width}", partial(_multiply, tile), [*memory, *sizes])

    def _copy(
        self,
        transform: Callable[[list[Value]], list[Value]],
        runs: int,
        planes: _Planes,
        table: Pointer,
        pitch: int,
        target: Pointer,
        *sizes: Value,
    ) -> None:
        define = partial(_copy, transform, runs, planes, self._tile.target.lanes_of(self._tile.dtype))
        constants = map(table.address.function.integer, (pitch, planes.size))
        call_shared(
            f"copy{transform.__name__}_{planes.width}_{planes.steps}", define, [target, table, *constants, *sizes]
        )

    def _finish(
        self,
        emitter: Emitter,
        is_transformed: Value,
        groups: Axis,
        inputs: tuple[Value, Value],
        outputs: Axis,
        scratch: Pointer,
    ) -> Value:
        """Stores the block, and returns whether it can stay."""
        kernel, tile, function, (first, count) = self._kernel, self._tile, emitter.function, inputs
        results, is_finite = self._results.within(scratch, emitter), Variable(is_transformed.like(True))
        with (
            emitter.loop(kernel.group, groups.start, groups.stop, ()) as group,
            function.loop(outputs.start, outputs.stop, tile.width) as column,
        ):
            panel = (group - groups.start) * self._gradient.strips + (column - outputs.start) // tile.width
            sums, stop = (
                self._sums.within(scratch, emitter) + panel * self._panel_size,
                tile.end_of_panel(emitter, kernel.column, column),
            )
            with function.when(~is_transformed):
                call_shared(
                    f"by_channel_{tile.width}",
                    partial(_by_channel, tile),
                    [results, sums, count, count.like(kernel.taps)],
                )
            if kernel.squares:
                with function.when(is_transformed):
                    arguments: list[Value | Pointer] = [results, sums, count, stop - column]
                    own = call_shared(f"transform_taps_{tile.width}", partial(_transform_sums, tile), arguments, "i1")
                    is_finite.set(is_finite.get() & own)
            rows = Axis(kernel.row, first * kernel.taps, (first + count) * kernel.taps, tile.width)
            columns = Axis(kernel.column, column, stop, 1, tile.holds_whole_vectors(emitter, kernel.column))
            drain(emitter, kernel.store, [rows, columns], results)
        return is_finite.get()


def _on_both_axes(transform: Callable[..., list[Value]], values: list[Value], side: int) -> list[Value]:
    rows = zip(*(transform(*values[x::side]) for x in range(side)), strict=True)
    return [value for row in rows for value in transform(*row)]


def _unchanged(values: list[Value]) -> list[Value]:
    return values


def _of_image(values: list[Value]) -> list[Value]:
    return _on_both_axes(lambda a, b, c, d: [a - c, b + c, c - b, d - b], values, 4)


def _of_gradient(values: list[Value]) -> list[Value]:
    return _on_both_axes(lambda a, b: [a, a + b, a - b, b], values, 2)


def _of_sums(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    both = b + c
    return [both.multiply_add(0.5, a), (b - c) * 0.5, both.multiply_add(0.5, d)]


def _copy(
    transform: Callable[[list[Value]], list[Value]],
    runs: int,
    planes: _Planes,
    lanes: int,
    target: Pointer,
    table: Pointer,
    pitch: Value,
    plane_size: Value,
    steps: Value,
    first: Value,
    count: Value,
) -> None:
    """Transforms `count` channels of each step's runs, and gives each result its own plane."""
    function, whole = steps.function, count & -lanes

    def move(step: Value, channel: Value, mask: Value | None) -> None:
        starts = [Pointer((table.of("ptr") + (step * pitch + run)).load(), target.element) for run in range(runs)]
        place = target + (channel // planes.width * (planes.strip_size - planes.width) + channel + step * planes.width)
        for value in transform([(start + (first + channel)).load(lanes, mask) for start in starts]):
            place.store(value)
            place = Pointer((place + plane_size).address.frozen(), place.element) if runs > 1 else place

    rest = function.lane_numbers(lanes, element="i32") < (count - whole).cast("trunc", "i32")
    with function.loop(0, steps) as step:
        with function.loop(0, whole, lanes) as channel:
            move(step, channel, None)
        with function.when(whole < count):
            move(step, whole, rest)


def _multiply(
    tile: Tile, rows: Pointer, panel: Pointer, sums: Pointer, count: Value, steps: Value, apart: Value, adds: Value
) -> None:
    function, tiles = count.function, (count + (tile.height - 1)) // tile.height
    least, cursor = count // tiles, Variable(function.integer(0))
    with function.loop(0, tiles) as part:
        start, height = cursor.get(), least + (part < count - least * tiles).cast("zext", "i64")
        cursor.set(start + height)
        tile.multiply(height, Left(rows + start, steps, 0, apart), panel, (sums + start * tile.width, tile.width), adds)


def _by_channel(tile: Tile, results: Pointer, sums: Pointer, count: Value, taps: Value) -> None:
    """The sums are `[tap, channel, column]`, and the results `[channel, tap, column]`."""
    function, lanes = count.function, tile.target.lanes_of(tile.dtype)
    with function.loop(0, taps) as tap, function.loop(0, count) as channel:
        for column in range(0, tile.width, lanes):
            value = (sums + ((tap * count + channel) * tile.width + column)).load(lanes)
            (results + ((channel * taps + tap) * tile.width + column)).store(value)


def _transform_sums(tile: Tile, results: Pointer, sums: Pointer, count: Value, columns: Value) -> None:
    """Returns whether all the results are finite."""
    function, lanes = count.function, tile.target.lanes_of(tile.dtype)
    zeros = Variable(function.constant(0, tile.element, lanes))
    with function.loop(0, count) as channel, function.loop(0, columns, lanes) as column:
        products = [(sums + (((count + 1) * plane + channel) * tile.width + column)).load(lanes) for plane in range(16)]
        values = _on_both_axes(_of_sums, products, 4)
        for tap, value in enumerate(values):
            (results + ((channel * 9 + tap) * tile.width + column)).store(value)
        zeros.set(sum(values[1:], values[0]).multiply_add(0, zeros.get()))
    function.leave(~zeros.get().differs(0).any())
