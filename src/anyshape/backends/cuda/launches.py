"""Launches on a GPU. The host runs ahead of it, and waits only for numbers that it needs and for the last check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby

from anyshape.backends.cuda import abi
from anyshape.backends.cuda.host import Host
from anyshape.backends.cuda.kernels import Kernels
from anyshape.backends.host.abi import CLOCK, DYNAMIC_SLOTS
from anyshape.backends.host.context import ContextLayout
from anyshape.backends.host.sequencer import Sequencer
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value
from anyshape.kernel import Buffer, loops
from anyshape.kernel.loops import CheckKernel, Kernel, PythonKernel, buffers_of, symbols_read
from anyshape.schedule import Schedule
from anyshape.shapes import product

_SHORTEST = 12  # Finding and launching a graph costs as much as a few launches.
_COMPUTING = loops.RowKernel | loops.MatmulKernel | loops.AttentionKernel | loops.PrefixKernel


class Launcher(Sequencer):
    def __init__(self, module: Module, schedule: Schedule, layout: ContextLayout, kernels: Kernels) -> None:
        # An output is asked for just before it is written, when the GPU already has work.
        super().__init__(module, schedule, layout, [*schedule.memory.dynamic, *schedule.outputs])
        self._kernels, self._host = kernels, Host(self._function, self._frame.address)
        checks = (number for number, launch in enumerate(schedule.launches) if isinstance(launch.kernel, CheckKernel))
        self.last_check = max(checks, default=None)
        self._segments = {run[0]: run[-1] for run in _replayable_segments(schedule, kernels.needs_scratch)}
        self._open_segment, self._end_of_segment = ExitStack(), -1

    def _launch(self, number: int, kernel: Kernel) -> int:
        host = self._host
        if number in self._segments:
            self._end_of_segment = self._segments[number]
            self._open_segment.enter_context(self._unless_replayed(number))
        host.call(self._kernels.function_for(kernel), self._context, self._operands(number, kernel), number)
        if number == self._end_of_segment:
            self._open_segment.close()
        if number == self.last_check:
            host.call_driver("cuEventRecord", host.word(abi.EVENT), host.word(abi.STREAM))
        return 1

    @contextmanager
    def _unless_replayed(self, first: int) -> Iterator[None]:
        way = self._host.call_back(abi.BEGIN_SEGMENT, 0, first)
        with self._function.when(way.differs(abi.REPLAYED)):
            yield
            with self._function.when(way.equals(abi.RECORDING)):
                self._host.call_back(abi.END_SEGMENT, 0, 0)

    def _memory_for(self, buffer: Buffer) -> Value:
        if dynamic := self._schedule.memory.dynamic.get(buffer):
            return self._host.reserve(DYNAMIC_SLOTS + dynamic.slot, self._checked(dynamic.bytes))
        shape = self._schedule.outputs[buffer]
        self._checked(product(shape) * buffer.dtype.itemsize)
        words = self._function.stack("i64", len(shape) + 1)
        for position, size in enumerate(shape):
            (words + position).store(self._sizes.size(size))
        return self._host.call_back(abi.NEW_OUTPUT, words, self._schedule.output_positions[buffer])

    def _readable(self, source: Pointer, words: int) -> Pointer:
        copy = self._function.stack("i64", words)
        self._host.call_driver("cuMemcpyDtoHAsync_v2", copy, source, 8 * words, self._host.word(abi.STREAM))
        self._host.wait_for_all()
        return copy

    def _call_python(self, number: int, kernel: PythonKernel) -> None:
        if not kernel.stores_results:  # It must not see what follows a failed check.
            self._host.wait_for_all()
        super()._call_python(number, kernel)

    def _tick(self, word: int, tasks: Value | int) -> None:
        self._function.call("wait_and_tick", [self._frame, word])


def define_wait_and_tick(module: Module) -> None:
    """A call that is timed waits for each kernel in turn."""
    function = Function(module, "wait_and_tick", ["ptr", "i64"])
    host = Host(function, function.parameters[0])
    with function.when((host.frame + CLOCK).load().differs(0)):
        function.call("cuStreamSynchronize", [host.word(abi.STREAM)], "i32")
        function.call("tick", [host.frame, function.parameters[1], 1])


def _replayable_segments(schedule: Schedule, needs_scratch: Callable[[Kernel], bool]) -> Iterator[range]:
    """Yields the runs of launches that a CUDA graph can replay, since the sizes and the arena determine them."""
    steady = {*schedule.weights, *schedule.memory.slot_of}
    depth, flags = 0, []
    for launch in schedule.launches:
        kernel = launch.kernel
        depth += isinstance(kernel, loops.LoopStartKernel) - isinstance(kernel, loops.LoopEndKernel)
        flags.append(
            not depth
            and isinstance(kernel, _COMPUTING)
            and all(buffer.is_local or buffer in steady for buffer in buffers_of(kernel))
            and (not schedule.inner_symbols or symbols_read(kernel).isdisjoint(schedule.inner_symbols))
            and not needs_scratch(kernel)
        )
    start = 0
    for is_replayable, run in groupby(flags):
        stop = start + len(list(run))
        if is_replayable and stop - start >= _SHORTEST:
            yield range(start, stop)
        start = stop
