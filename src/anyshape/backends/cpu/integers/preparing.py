"""The kernels that rotate rows and that interleave them into panels, which mostly run on weights."""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.integers.rows import rotation_routine
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import InterleaveKernel, RotationKernel
from anyshape.ops.quantization import WORD_BYTES, radices_of
from anyshape.shapes import extent_of, floor_div, specialise
from anyshape.tensor import DType


class RotationTasks(Tasks):
    def __init__(self, kernel: RotationKernel, target: Target) -> None:
        self._kernel, self._length = kernel, specialise(extent_of(kernel.position))
        self._floats = self.reserve(self._length, DType.float32)
        self.count = extent_of(kernel.row)
        self.work = self.count * self._length

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, floats = self._kernel, emitter.function, self._floats.within(scratch, emitter)
        rotate = rotation_routine(function.module, radices_of(self._length), emitter.target)
        with emitter.loop(kernel.row, first, end, ()):
            emitter.fill(floats, kernel.position, kernel.element)
            function.call(rotate, [floats, self._length])
            emitter.finish_row(kernel.store, kernel.position, floats)


class InterleaveTasks(Tasks):
    """A task copies a vector's worth of rows into scratch memory, and gathers a word of each for every step."""

    def __init__(self, kernel: InterleaveKernel, target: Target) -> None:
        self._kernel, self._length = kernel, extent_of(kernel.position)
        self._steps = floor_div(self._length, WORD_BYTES // kernel.panels.dtype.itemsize)
        self._rows = self.reserve(target.lanes * self._length, kernel.panels.dtype)
        self.count = floor_div(extent_of(kernel.row), target.lanes)
        self.work = self.count * self._length * 4

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, lanes = self._kernel, emitter.function, emitter.target.lanes
        rows, length, steps = self._rows.within(scratch, emitter), emitter.size(self._length), emitter.size(self._steps)
        starts = function.lane_numbers(lanes, element="i32") * steps.cast("trunc", "i32")
        with function.loop(first * lanes, end * lanes, lanes) as top:
            with emitter.loop(kernel.row, top, top + lanes, ()) as row:
                emitter.fill(rows + (row - top) * length, kernel.position, kernel.element)
            within = top & (kernel.width - 1)
            words = emitter.buffers[kernel.panels].of("i32") + ((top - within) * steps + within)
            with function.loop(0, steps) as step:
                (words + step * kernel.width).store((rows.of("i32") + step + starts).load(lanes))
