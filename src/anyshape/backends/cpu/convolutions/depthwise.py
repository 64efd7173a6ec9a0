"""Depthwise convolutions of images with their channels last, which are read where they lie.

A task is a stretch of one line of results. It lists the address of each position that the stretch reads, or of zeros
for the padding. So the arithmetic knows nothing of the image, and all convolutions with like taps share its code.
"""

from __future__ import annotations

import math
from contextlib import ExitStack

from anyshape.backends.cpu.blocks import piece_of
from anyshape.backends.cpu.convolutions.direct import DirectConvolutionTasks
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.llvm.elements import register_type
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import DirectConvolutionKernel, Window
from anyshape.kernel.scalar import Load
from anyshape.ops.direct_convolution import PANEL
from anyshape.schedule.nests import count_of
from anyshape.shapes import ceil_div, extent_of, stride_of
from anyshape.tensor import DType

_LENGTH, _MOST_TAPS = 8, 7  # A tile's sums and the weights of one row of taps fill the registers.
_STRETCH = 16 * _LENGTH
_LEAST_BYTES = 16  # In a vector.


def direct_convolution_tasks(kernel: DirectConvolutionKernel, target: Target) -> Tasks:
    element = kernel.element
    is_in_place = isinstance(element, Load) and stride_of(element.offset, kernel.channel) == 1
    lanes = math.gcd(target.lanes_of(element.dtype), kernel.groups)
    has_room = kernel.windows[-1].size <= _MOST_TAPS and lanes * element.dtype.itemsize >= _LEAST_BYTES
    if kernel.has_channels_in_lanes and is_in_place and has_room:
        return DepthwiseTasks(kernel, target.lanes_of(element.dtype), lanes)
    return DirectConvolutionTasks(kernel, target)


class DepthwiseTasks(Tasks):
    def __init__(self, kernel: DirectConvolutionKernel, lanes: int, last_lanes: int) -> None:
        """The channels that do not fill a vector of `lanes` take narrower ones."""
        self._kernel, dtype, whole = kernel, kernel.element.dtype, kernel.groups // lanes * lanes
        ranges = (lanes, 0, whole), (last_lanes, whole, kernel.groups)
        self._ranges = [(width, start, stop) for width, start, stop in ranges if start < stop]
        *outer, last = kernel.windows
        self._lines, self._pitch = math.prod(window.size for window in outer), _span(last, _STRETCH)
        self._table = self.reserve(self._lines * self._pitch, DType.int64)
        self._zeros = self.reserve(kernel.groups, dtype)
        self._sums = self.reserve(_LENGTH * kernel.groups, dtype)
        self._stretches = ceil_div(extent_of(last.position), _STRETCH)
        lines = count_of((kernel.image, *(window.position for window in outer)))
        self.count = lines * self._stretches
        self.work = lines * extent_of(last.position) * (-(-kernel.groups // lanes) * (self._lines * last.size + 16))

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, (*outer, last) = self._kernel, emitter.function, self._kernel.windows
        table, zeros, sums = (part.within(scratch, emitter) for part in (self._table, self._zeros, self._sums))
        zeros.clear(kernel.groups * kernel.element.dtype.itemsize)
        panels = emitter.buffers[kernel.panels]
        with function.loop(first, end) as task, emitter.scope():
            rest = task // (stretches := emitter.size(self._stretches))
            stretch = piece_of(emitter, last.position, task - rest * stretches, _STRETCH)
            for window in reversed(outer):
                line, rest = rest, rest // (count := emitter.size(extent_of(window.position)))
                emitter.bind(window.position, line - rest * count)
            emitter.bind(kernel.image, rest)
            self._list_positions(emitter, stretch.start, stretch.stop, table.of("ptr"), zeros)
            with function.loop(stretch.start, stretch.stop, _LENGTH) as start:
                stop, own = (start + _LENGTH).at_most(stretch.stop), table + (start - stretch.start) * last.stride
                for lanes, *channels in self._ranges:
                    tile = _tile_function(function.module, last, kernel.element.dtype, lanes)
                    function.call(tile, [stop - start, own, self._lines, panels, *channels, kernel.groups, sums])
                with emitter.loop(last.position, start, stop, [kernel.store]) as position:
                    emitter.finish_row(kernel.store, kernel.output, sums + (position - start) * kernel.groups)

    def _list_positions(self, emitter: Emitter, start: Value, stop: Value, table: Pointer, zeros: Pointer) -> None:
        """Fills a line of the table for each tap of the other axes, as far as whole tiles read it."""
        kernel, function, last = self._kernel, emitter.function, self._kernel.windows[-1]
        assert isinstance(kernel.element, Load)
        count = (((stop - start + (_LENGTH - 1)) & -_LENGTH) - 1) * last.stride + last.reach
        with ExitStack() as loops:
            line, is_inside = function.integer(0), function.constant(True, "i1")
            for window in kernel.windows:
                is_last = window is last
                tap = loops.enter_context(function.loop(0, count if is_last else window.size))
                position, gap = (start, 1) if is_last else (emitter.size(window.position), window.dilation)
                place = position * window.stride - emitter.size(window.before) + tap * gap
                loops.enter_context(emitter.scope({window.place: place}))
                is_inside &= place.compare("ult", emitter.size(extent_of(window.place)))
                line = line * (self._pitch if is_last else window.size) + tap
            emitter.bind(kernel.channel, function.integer(0))
            found = emitter.buffers[kernel.element.buffer] + emitter.size(kernel.element.offset)
            (table + line).store(is_inside.select(found.address, zeros.address))


def _span(window: Window, positions: int) -> int:
    return (positions - 1) * window.stride + window.reach


def _tile_function(module: Module, window: Window, dtype: DType, lanes: int) -> str:
    """Returns the name of a function that stores the sums of a range of channels at up to `_LENGTH` positions."""
    name = f"depthwise_{dtype.short}x{lanes}_{window.size}_{window.stride}_{window.dilation}"
    if name not in module.functions:
        function = Function(module, name, ["i64", "ptr", "i64", "ptr", "i64", "i64", "i64", "ptr"])
        with function.when(function.parameters[0] > _LENGTH // 2):
            _emit_tile(function, window, register_type(dtype), lanes, _LENGTH)
        _emit_tile(function, window, register_type(dtype), lanes, _LENGTH // 2)
    return name


def _emit_tile(function: Function, window: Window, element: str, lanes: int, length: int) -> None:
    _, table, lines, panels, first, end, channels, results = function.parameters
    terms = sorted(
        (at * window.stride + tap * window.dilation, tap, at) for at in range(length) for tap in range(window.size)
    )
    with function.loop(first, end, lanes) as channel:
        panel = Pointer(panels, element) + ((channel & -PANEL) * lines * window.size + (channel & PANEL - 1))
        sums = [Variable(function.constant(0, element, lanes)) for _ in range(length)]
        with function.loop(0, lines) as line:
            weights = [(panel + line * (window.size * PANEL) + tap * PANEL).load(lanes) for tap in range(window.size)]
            addresses, loaded = Pointer(table, "ptr") + line * _span(window, _STRETCH), {}
            for place, tap, at in terms:
                if place not in loaded:
                    loaded[place] = (Pointer((addresses + place).load(), element) + channel).load(lanes)
                sums[at].set(loaded[place].multiply_add(weights[tap], sums[at].get()))
        for at, total in enumerate(sums):
            (Pointer(results, element) + (channels * at + channel)).store(total.get())
    function.leave()
