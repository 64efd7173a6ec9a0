"""`launch_all(context, frame)`: every launch in order, with the loops around them and the memory that is found late.

It returns a status, and leaves in the frame the number of the launch that failed.
"""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.backends.cpu import abi
from anyshape.backends.cpu.allocation import allocate_output, output_bytes, reserve_arena
from anyshape.backends.cpu.clock import define_tick
from anyshape.backends.cpu.context import SCRATCH, SCRATCH_STRIDE, SYMBOLS, WITNESS, ContextLayout
from anyshape.backends.cpu.ir import Function, Module, Pointer, Value
from anyshape.backends.cpu.kernels import Kernels
from anyshape.backends.cpu.sizes import SizeEmitter
from anyshape.backends.cpu.tasks import ALIGNMENT, CHUNKS_PER_THREAD, Tasks
from anyshape.kernel import Buffer
from anyshape.kernel.loops import BindKernel, Kernel, LoopEndKernel, LoopStartKernel, PythonKernel, buffers_of
from anyshape.schedule import Launch, Schedule
from anyshape.shapes import Checkpoint, Size, symbols_of

_LEAST_CHUNK_WORK = 4000  # A few microseconds: less is not worth another thread's while.


class Launcher:
    def __init__(self, module: Module, schedule: Schedule, layout: ContextLayout, kernels: Kernels, threads: int):
        self._schedule, self._layout, self._kernels, self._threads = schedule, layout, kernels, threads
        self._function = function = Function(module, "launch_all", ["ptr", "ptr"], "i64")
        self._context, self._frame = (Pointer(parameter, "i64") for parameter in function.parameters)
        self._sizes = SizeEmitter(function, layout.read_symbols(self._context, schedule.symbols))
        self._unallocated = {*schedule.memory.late, *schedule.late_outputs}
        define_tick(module)
        function.call("tick", [self._frame, abi.CLOCK_SPARE, 1])
        self._emit_until_loop_end(enumerate(schedule.launches))
        for buffer in schedule.late_outputs:  # No kernel touches one that is certain to be empty.
            self._allocate(buffer)
        function.leave(abi.Status.DONE)

    def _emit_until_loop_end(self, launches: Iterator[tuple[int, Launch]]) -> None:
        for number, launch in launches:
            kernel = launch.kernel
            tasks: Value | int = 1
            for buffer in buffers_of(kernel):
                self._allocate(buffer)
            if isinstance(kernel, LoopEndKernel):
                return
            if isinstance(kernel, LoopStartKernel):
                with self._function.loop(0, self._sizes.size(kernel.length)) as step:
                    (self._context + self._layout.word_of[kernel.step]).store(step)
                    with self._sizes.scope({kernel.step: step}):
                        self._test(number, launch.checkpoint)
                        self._emit_until_loop_end(launches)
            elif isinstance(kernel, BindKernel):
                self._bind(number, kernel, launch.checkpoint)
            elif isinstance(kernel, PythonKernel):
                self._call_python(number, kernel)
            else:
                tasks = self._launch(number, kernel)
            self._function.call("tick", [self._frame, abi.CLOCK_TOTALS + number, tasks])

    def _launch(self, number: int, kernel: Kernel) -> Value | int:
        """Returns the number of its tasks."""
        function, (name, tasks) = self._function, self._kernels.function_for(kernel)
        places = [self._layout.place_of[buffer] for buffer in buffers_of(kernel) if not buffer.is_local]
        function.module.define_integers(f"operands{number}", places)
        operands = function.address_of(f"operands{number}")
        if tasks is None:
            with function.when(function.call(name, [self._context, operands], "i1")):
                self._fail(number, (self._context + WITNESS).load())
            return 1
        count = self._sizes.size(tasks.count)
        most = self._threads * CHUNKS_PER_THREAD if self._threads > 1 else 1
        chunks = (self._sizes.size(tasks.work) // _LEAST_CHUNK_WORK).at_most(most).at_most(count)
        usual_scratch = self._take_late_scratch(tasks)
        function.call("parallel", [function.address_of(name), self._context, operands, count, chunks])
        for word, value in usual_scratch.items():
            (self._context + word).store(value)
        return count

    def _take_late_scratch(self, tasks: Tasks) -> dict[int, Value]:
        """Returns the words of the context that it replaced."""
        if symbols_of(tasks.scratch_bytes).isdisjoint(self._schedule.inner_symbols):
            return {}
        replaced = {word: (self._context + word).load() for word in (SCRATCH, SCRATCH_STRIDE)}
        (self._context + SCRATCH).store(self._reserve(abi.LATE_SCRATCH, tasks.scratch_bytes * self._threads))
        (self._context + SCRATCH_STRIDE).store(self._sizes.size(tasks.scratch_bytes))
        return replaced

    def _call_python(self, number: int, kernel: PythonKernel) -> None:
        function = self._function
        addresses = function.stack("i64", len(kernel.buffers) + 1)
        for position, buffer in enumerate(kernel.buffers):
            (addresses + position).store((self._context + self._layout.place_of[buffer]).load())
        with function.when(function.call("call_python", [number, self._context + SYMBOLS, addresses], "i64") > 0):
            self._fail(number)

    def _bind(self, number: int, kernel: BindKernel, checkpoint: Checkpoint | None) -> None:
        for position, symbol in enumerate(kernel.symbols):
            word = self._context + self._layout.word_of[symbol]
            if kernel.source is not None:
                source = Pointer((self._context + self._layout.place_of[kernel.source]).of("ptr").load(), "i64")
                word.store((source + position).load())
            self._sizes.bind(symbol, word.load())
        self._test(number, checkpoint)

    def _test(self, number: int, checkpoint: Checkpoint | None) -> None:
        for position, check in enumerate(checkpoint.checks if checkpoint else ()):
            with self._function.when(~self._sizes.condition(check.condition)):
                self._fail(number, position)

    def _fail(self, number: int, witness: Value | int = 0) -> None:
        (self._frame + abi.FAILED).store(number)
        (self._frame + abi.WITNESS).store(witness)
        self._function.leave(abi.Status.CHECK_FAILED)

    def _allocate(self, buffer: Buffer) -> None:
        if buffer not in self._unallocated:
            return
        self._unallocated.remove(buffer)
        if late := self._schedule.memory.late.get(buffer):
            address = self._reserve(abi.LATE_SLOTS + late.slot, late.bytes)
        else:
            self._checked(output_bytes(self._schedule.outputs[buffer], buffer.dtype))
            address = allocate_output(self._sizes, self._frame, self._schedule, buffer, self._leave_if)
        (self._context + self._layout.place_of[buffer]).store(address)

    def _reserve(self, part: int, size: Size) -> Value:
        address = reserve_arena(self._frame, part, self._checked(size + ALIGNMENT))
        self._leave_if(address.equals(0))
        return address

    def _checked(self, size: Size) -> Value:
        self._leave_if(self._sizes.overflows(size))
        return self._sizes.size(size)

    def _leave_if(self, is_out_of_memory: Value) -> None:
        with self._function.when(is_out_of_memory):
            self._function.leave(abi.Status.OUT_OF_MEMORY)
