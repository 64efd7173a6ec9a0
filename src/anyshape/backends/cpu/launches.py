"""Launches on the CPU: each kernel's tasks go to the thread pool, and memory comes from `malloc`."""

from __future__ import annotations

from anyshape.backends.cpu.allocation import allocate_output, output_bytes, reserve_arena
from anyshape.backends.cpu.kernels import Kernels
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, Tasks
from anyshape.backends.host import abi
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.context import FAILING_VALUE, SCRATCH, SCRATCH_STRIDE, ContextLayout
from anyshape.backends.host.sequencer import Sequencer
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, leave_if
from anyshape.kernel import Buffer
from anyshape.kernel.loops import Kernel, PythonKernel
from anyshape.schedule import Schedule
from anyshape.shapes import Size, symbols_of

_LEAST_CHUNK_WORK = 4000  # A few microseconds: less is not worth another thread's while.


class Launcher(Sequencer):
    _has_parts = True

    def __init__(self, module: Module, schedule: Schedule, layout: ContextLayout, kernels: Kernels, threads: int):
        super().__init__(module, schedule, layout, [*schedule.memory.dynamic, *schedule.dynamic_outputs])
        self._kernels, self._threads = kernels, threads

    def _enter(self, function: Function) -> None:
        super()._enter(function)
        context = self._context
        self._sizes.read_derived(self._layout.derived, lambda word: (context + word).load())

    def _launch(self, number: int, kernel: Kernel) -> Value | int:
        function, (name, tasks, constants) = self._function, self._kernels.functions[number]
        operands = self._operands(number, kernel, constants)
        if tasks is None:
            with function.when(function.call(name, [self._context, operands], "i1")):
                self._fail(number, (self._context + FAILING_VALUE).load())
            return 1
        count = self._sizes.size(tasks.count)
        most = self._threads * CHUNKS_PER_THREAD if self._threads > 1 else 1
        if (chunks := self._sizes.known.get(tasks)) is None:  # A model's layers launch the same tasks.
            chunks = (self._sizes.size(tasks.work) // _LEAST_CHUNK_WORK).at_most(most).at_most(count)
            self._sizes.known[tasks] = chunks
        usual_scratch = self._take_dynamic_scratch(tasks)
        if tasks.remembers:
            scratch, stride = (self._context + SCRATCH).of("ptr").load(), (self._context + SCRATCH_STRIDE).load()
            with function.loop(0, self._threads) as thread:
                (Pointer(scratch, "i8") + thread * stride).of("i64").store(0)
        function.call("parallel", [function.address_of(name), self._context, operands, count, chunks])
        for word, value in usual_scratch.items():
            (self._context + word).store(value)
        return count

    def _call_python(self, number: int, kernel: PythonKernel) -> None:
        self._function.call("return_team", [])
        super()._call_python(number, kernel)

    def _take_dynamic_scratch(self, tasks: Tasks) -> dict[int, Value]:
        """Reserves scratch whose size is found in mid-program, and returns the context's words that it replaced."""
        if symbols_of(tasks.scratch_bytes).isdisjoint(self._schedule.inner_symbols):
            return {}
        replaced = {word: (self._context + word).load() for word in (SCRATCH, SCRATCH_STRIDE)}
        (self._context + SCRATCH).store(self._reserve(abi.DYNAMIC_SCRATCH, tasks.scratch_bytes * self._threads))
        (self._context + SCRATCH_STRIDE).store(self._sizes.size(tasks.scratch_bytes))
        return replaced

    def _memory_for(self, buffer: Buffer) -> Value:
        if dynamic := self._schedule.memory.dynamic.get(buffer):
            return self._reserve(abi.DYNAMIC_SLOTS + dynamic.slot, dynamic.bytes)
        self._checked(output_bytes(self._schedule.outputs[buffer], buffer.dtype))
        return allocate_output(self._sizes, self._frame, self._schedule, buffer)

    def _reserve(self, part: int, size: Size) -> Value:
        address = reserve_arena(self._frame, part, self._checked(size + CACHE_LINE))
        leave_if(address.equals(0), abi.Status.OUT_OF_MEMORY)
        return address
