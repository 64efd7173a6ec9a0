"""Convolutions with too few channels in a group for a matmul's tile, and the gradients of their weights.

A task copies the patch that a box of results reads into scratch memory, with its padding. There every tap is a constant
offset, and nothing is out of bounds. The lanes hold either neighbouring channels or neighbouring positions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from anyshape.backends.cpu.blocks import Axis, adjacent_loads, drain, fill, piece_of
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import CorrelationKernel, DirectConvolutionKernel, Window
from anyshape.ops.direct_convolution import PANEL
from anyshape.schedule.nests import count_of
from anyshape.shapes import ceil_div, extent_of, product

_PATCH_BYTES = 96 << 10
_LONGEST_BOX = 512
_REGISTERS, _MOST_SUMS = 16, 12


class _Boxes:
    """Cuts the positions into boxes, each a multiple of `units`, and lays out a box and its patch."""

    def __init__(self, windows: Sequence[Window], units: Sequence[int], depth: int, budget: int, slack: int) -> None:
        """Neighbours along the last axis lie `depth` apart. A patch should have at most `budget` positions."""
        self.windows, self.units, self.sizes = windows, units, list(units)
        while axes := [axis for axis in range(len(units)) if self._may_grow(axis, budget)]:
            self.sizes[max(axes, key=self._waste)] *= 2
        spans = self._spans()
        spans[-1] += slack
        self.patch_size, *self.patch_pitches = (depth * math.prod(spans[axis:]) for axis in range(len(spans) + 1))
        self.size, *self.pitches = (depth * math.prod(self.sizes[axis:]) for axis in range(len(spans) + 1))
        self.counts = [ceil_div(extent_of(w.position), size) for w, size in zip(windows, self.sizes, strict=True)]

    def _spans(self) -> list[int]:
        return [(size - 1) * w.stride + w.reach for w, size in zip(self.windows, self.sizes, strict=True)]

    def _may_grow(self, axis: int, budget: int) -> bool:
        window, size, spans = self.windows[axis], self.sizes[axis], self._spans()
        if isinstance(extent := extent_of(window.position), int) and size >= extent:
            return False
        grown = math.prod(spans) // spans[axis] * (spans[axis] + size * window.stride)
        return size * window.stride < window.reach - 1 or (size < _LONGEST_BOX and grown <= budget)

    def _waste(self, axis: int) -> float:
        """Neighbouring patches overlap, and each run along memory takes a while to start."""
        window, start = self.windows[axis], 16 * (axis == len(self.sizes) - 1)
        return (window.reach - 0.5 + start) / (self.sizes[axis] * window.stride)

    def box(self, emitter: Emitter, number: Value) -> tuple[list[Axis], Value]:
        """Returns the box with that number, and the number of its image."""
        axes: list[Axis] = []
        for axis, window in reversed(list(enumerate(self.windows))):
            rest = number // (count := emitter.size(self.counts[axis]))
            own = piece_of(emitter, window.position, number - rest * count, self.sizes[axis], self.pitches[axis])
            axes.insert(0, own)
            number = rest
        return axes, number

    def patch(self, emitter: Emitter, box: Sequence[Axis]) -> tuple[list[Axis], Value]:
        """Returns the part of the box's patch that is not padding, and its offset in the patch."""
        axes, offset = [], emitter.function.integer(0)
        for window, axis, pitch in zip(self.windows, box, self.patch_pitches, strict=True):
            first, last = (at * window.stride - emitter.size(window.before) for at in (axis.start, axis.stop - 1))
            stop = (last + window.reach).at_most(emitter.size(extent_of(window.place)))
            axes.append(Axis(window.place, first.at_least(0), stop, pitch))
            offset += (axes[-1].start - first) * pitch
        return axes, offset

    def clear(self, box: Sequence[Axis], patch: Pointer, itemsize: int) -> None:
        """Zeroes the patch as far as whole tiles read it."""
        window, unit = self.windows[0], self.units[0]
        count = (box[0].stop - box[0].start + (unit - 1)) // unit * unit
        patch.clear(((count - 1) * window.stride + window.reach) * (self.patch_pitches[0] * itemsize))

    @contextmanager
    def tiles(self, box: Sequence[Axis], patch: Pointer, sums: Pointer) -> Iterator[tuple[Pointer, Pointer]]:
        """Loops over the box a unit at a time, and yields the unit's corner in both blocks."""
        with ExitStack() as loops:
            for window, axis, unit, pitch in zip(self.windows, box, self.units, self.patch_pitches, strict=True):
                at = loops.enter_context(axis.start.function.loop(0, axis.stop - axis.start, unit))
                patch, sums = patch + at * (window.stride * pitch), sums + at * axis.pitch
            yield patch, sums


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)


class DirectConvolutionTasks(Tasks):
    """A task is a box of one image, and a bundle of groups. Its tile is a few output channels by `_length` vectors."""

    def __init__(self, kernel: DirectConvolutionKernel, target: Target) -> None:
        self._kernel, windows, dtype = kernel, kernel.windows, kernel.element.dtype
        self._lanes, rank, groups = target.lanes_of(dtype), len(windows), kernel.groups
        self._inputs, self._outputs = kernel.inputs, kernel.outputs
        self._width = _largest_divisor(self._outputs, _MOST_SUMS // 2)
        self._length = min(_MOST_SUMS // self._width, 8)
        units = [1] * rank
        if kernel.has_channels_in_lanes:
            self._bundle, self._axis = PANEL, rank - 1
            planes, depth = (1, 1), PANEL
        else:
            is_transposed = adjacent_loads(kernel.element, kernel.channel) > 0
            self._bundle = min(max(PANEL // self._inputs, 1), groups) if is_transposed else 1
            self._axis, units[-1] = max(rank - 2, 0), target.lanes
            planes, depth = (self._bundle * self._inputs, self._bundle * self._outputs), 1
        self._is_in_row = rank == 1 and not kernel.has_channels_in_lanes  # Then a tile's vectors lie end to end.
        units[self._axis] = self._length * (self._lanes if self._is_in_row else 1)
        units[-1] = math.lcm(units[-1], target.lanes)
        budget = _PATCH_BYTES // (dtype.itemsize * depth * max(planes))
        self._boxes = boxes = _Boxes(windows, units, depth, budget, target.lanes + windows[-1].stride)
        self._planes = planes[0]
        # `fill` and `drain` may overrun any axis by a vector.
        spare = (boxes.patch_pitches[0], boxes.pitches[0]) if depth > 1 else (boxes.patch_size, boxes.size)
        self._patch = self.reserve(planes[0] * boxes.patch_size + target.lanes * spare[0], dtype)
        self._sums = self.reserve(planes[1] * boxes.size + target.lanes * spare[1], dtype)
        self._bundles = -(-groups // self._bundle)
        self.count = extent_of(kernel.image) * product(boxes.counts) * self._bundles
        results = count_of((kernel.image, kernel.output, *(window.position for window in windows)))
        self.work = results * -(-(self._inputs * math.prod(window.size for window in windows) + 16) // target.lanes)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, boxes = self._kernel, emitter.function, self._boxes
        patch, sums = self._patch.within(scratch, emitter), self._sums.within(scratch, emitter)
        with function.loop(first // self._bundles, (end - 1) // self._bundles + 1) as number, emitter.scope():
            box, image = boxes.box(emitter, number)
            inside, offset = boxes.patch(emitter, box)
            with function.loop(0, self._planes) as plane:  # The bundles have the same padding.
                boxes.clear(box, patch + plane * boxes.patch_size, kernel.element.dtype.itemsize)
            start, stop = (task - number * self._bundles for task in (first, end))
            with (
                function.loop(start.at_least(0), stop.at_most(self._bundles)) as bundle,
                emitter.scope({kernel.image: image}),
            ):
                channels = piece_of(emitter, kernel.channel, bundle, self._bundle * self._inputs)
                outputs = piece_of(emitter, kernel.output, bundle, self._bundle * self._outputs)
                if kernel.has_channels_in_lanes:
                    read, written = [*inside, channels], [*box, outputs]
                else:
                    read = [channels._replace(pitch=boxes.patch_size), *inside]
                    written = [outputs._replace(pitch=boxes.size), *box]
                fill(emitter, kernel.element, read, patch + offset)
                self._convolve(emitter, box, outputs, patch, sums)
                drain(emitter, kernel.store, written, sums)

    def _convolve(self, emitter: Emitter, box: list[Axis], outputs: Axis, patch: Pointer, sums: Pointer) -> None:
        kernel, function, boxes = self._kernel, emitter.function, self._boxes
        in_lanes, count = kernel.has_channels_in_lanes, outputs.stop - outputs.start
        panel_size = self._inputs * math.prod(window.size for window in kernel.windows) * PANEL
        with function.loop(0, count, self._lanes if in_lanes else self._width) as own:
            channels = [outputs.start + own + extra for extra in range(self._width)]
            weights = [
                emitter.buffers[kernel.panels] + (at // PANEL * panel_size + (at & PANEL - 1)) for at in channels
            ]
            patch += own if in_lanes else own // self._outputs * (self._inputs * boxes.patch_size)
            sums += own if in_lanes else own * boxes.size
            with boxes.tiles(box, patch, sums) as (corner, results):
                # A unit is whole vectors of float32, and so may hold more than one tile.
                in_tile = self._length if in_lanes else self._lanes * (self._length if self._is_in_row else 1)
                with function.loop(0, (box[-1].stop - box[-1].start).at_most(boxes.units[-1]), in_tile) as at:
                    place = corner + at * (kernel.windows[-1].stride * boxes.patch_pitches[-1])
                    self._emit_tile(place, weights, results + at * boxes.pitches[-1])

    def _emit_tile(self, patch: Pointer, weights: list[Pointer], results: Pointer) -> None:
        """Some taps along the tile are unrolled, so that one load serves several of its vectors."""
        function, windows, boxes, lanes = patch.address.function, self._kernel.windows, self._boxes, self._lanes
        along, pitch = windows[self._axis], boxes.patch_pitches[self._axis]
        apart, places = (
            lanes if self._is_in_row else 1,
            list(itertools.product(range(self._width), range(self._length))),
        )
        unrolled = _largest_divisor(along.size, (_REGISTERS - 1 - len(places)) // self._width)
        sums = {place: Variable(function.constant(0, patch.element, lanes)) for place in places}
        in_panel = [PANEL * math.prod(window.size for window in windows[axis:]) for axis in range(len(windows) + 1)]
        with ExitStack() as loops:
            channel = loops.enter_context(function.loop(0, self._inputs))
            patch, row = patch + channel * boxes.patch_size, channel * in_panel[0]
            for axis, window in enumerate(windows):
                at = loops.enter_context(function.loop(0, window.size, unrolled if axis == self._axis else 1))
                patch, row = patch + at * (window.dilation * boxes.patch_pitches[axis]), row + at * in_panel[axis + 1]
            terms = [
                ((vector * apart * along.stride + tap * along.dilation) * pitch, (output, tap), (output, vector))
                for output, vector in places
                for tap in range(unrolled)
            ]
            loaded: dict[object, Value] = {}
            # The more numerous factors pass through one register, and the others are held.
            for offset, (output, tap), place in sorted(terms) if self._width <= self._length else terms:
                if offset not in loaded:
                    loaded[offset] = self._load(patch + offset)
                if (output, tap) not in loaded:
                    weight = weights[output] + row + tap * in_panel[self._axis + 1]
                    loaded[output, tap] = weight.load(lanes * self._kernel.has_channels_in_lanes).splat(lanes)
                sums[place].set(loaded[offset].multiply_add(loaded[output, tap], sums[place].get()))
        for (output, vector), total in sums.items():
            (results + (output * boxes.size + vector * apart * boxes.pitches[self._axis])).store(total.get())

    def _load(self, first: Pointer) -> Value:
        stride = 1 if self._kernel.has_channels_in_lanes else self._kernel.windows[-1].stride
        wide = first.load(self._lanes * stride)
        return wide if stride == 1 else wide.shuffle(range(0, wide.lanes, stride))


class CorrelationTasks(Tasks):
    """A task is one image and a bundle of channels, which are in the lanes. Its tile is a sum for each of some taps."""

    def __init__(self, kernel: CorrelationKernel, target: Target) -> None:
        self._kernel, windows, dtype = kernel, kernel.windows, kernel.element.dtype
        self._lanes, budget = target.lanes_of(dtype), _PATCH_BYTES // (dtype.itemsize * PANEL)
        self._boxes = boxes = _Boxes(windows, [1] * len(windows), PANEL, budget, target.lanes)
        by_axis = [
            [tap * window.dilation * pitch for tap in range(window.size)]
            for window, pitch in zip(windows, boxes.patch_pitches, strict=True)
        ]
        offsets = [sum(parts) for parts in itertools.product(*by_axis)]
        self._taps, tiles = len(offsets), -(-len(offsets) // 10)
        self._length = -(-len(offsets) // tiles)
        self._offsets = offsets + [0] * (-len(offsets) % self._length)
        self._patch = self.reserve(boxes.patch_size + target.lanes * boxes.patch_pitches[0], dtype)
        self._factors = self.reserve(boxes.size + target.lanes * boxes.pitches[0], dtype)
        self._sums = self.reserve((len(self._offsets) + target.lanes) * PANEL, dtype)
        self._bundles = ceil_div(extent_of(kernel.channel), PANEL)
        self.count = extent_of(kernel.image) * self._bundles
        self.work = self.count * count_of(tuple(window.position for window in windows)) * (self._taps + 8)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, boxes, itemsize = (
            self._kernel,
            emitter.function,
            self._boxes,
            self._kernel.element.dtype.itemsize,
        )
        patch, factors, sums = (part.within(scratch, emitter) for part in (self._patch, self._factors, self._sums))
        bundles, count = emitter.size(self._bundles), emitter.size(product(boxes.counts))
        function.module.define_integers(table := f"{function.name}_taps", self._offsets)
        with function.loop(first, end) as task, emitter.scope({kernel.image: (image := task // bundles)}):
            channels = piece_of(emitter, kernel.channel, task - image * bundles, PANEL)
            sums.clear(len(self._offsets) * PANEL * itemsize)
            with function.loop(0, count) as number, emitter.scope():
                box, _ = boxes.box(emitter, number)
                inside, offset = boxes.patch(emitter, box)
                with function.when((count > 1) | task.equals(first)):
                    boxes.clear(box, patch, itemsize)
                fill(emitter, kernel.element, [*inside, channels], patch + offset)
                fill(emitter, kernel.factor, [*box, channels], factors)
                with (
                    function.loop(0, channels.stop - channels.start, self._lanes) as lane,
                    function.loop(0, len(self._offsets), self._length) as tap,
                ):
                    offsets = Pointer(function.address_of(table), "i64") + tap
                    self._emit_tile(box, offsets, patch + lane, factors + lane, sums + (tap * PANEL + lane))
            taps = Axis(kernel.tap, function.integer(0), function.integer(self._taps), PANEL)
            drain(emitter, kernel.store, [taps, channels], sums)

    def _emit_tile(self, box: list[Axis], table: Pointer, patch: Pointer, factors: Pointer, totals: Pointer) -> None:
        function, lanes = patch.address.function, self._lanes
        offsets = [(table + tap).load() for tap in range(self._length)]
        sums = [Variable(function.constant(0, patch.element, lanes)) for _ in offsets]
        with self._boxes.tiles(box, patch, factors) as (corner, place):
            # Hidden from LLVM, which would otherwise advance one address for each tap.
            factor, corner = place.load(lanes), Pointer(corner.address.frozen(), corner.element)
            for offset, total in zip(offsets, sums, strict=True):
                total.set((corner + offset).load(lanes).multiply_add(factor, total.get()))
        for tap, total in enumerate(sums):
            (totals + tap * PANEL).store((totals + tap * PANEL).load(lanes) + total.get())
