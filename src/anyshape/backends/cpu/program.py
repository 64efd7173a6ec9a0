"""A whole schedule as one native function, `run(frame)`, shape arithmetic included.

`run` builds a context on its stack: a few header words, the sizes, and a table of addresses. A launch names its
buffers by their places in that table, so kernels that differ only in their buffers share their code.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from anyshape.backends.cpu import abi
from anyshape.backends.cpu.allocation import describe_output, output_bytes, reserve_arena
from anyshape.backends.cpu.attention import AttentionTasks
from anyshape.backends.cpu.elements import memory_type
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.ir import Function, Module, Pointer, Value
from anyshape.backends.cpu.matmul import MatmulTasks
from anyshape.backends.cpu.pool import KERNEL_PARAMETERS
from anyshape.backends.cpu.rows import RowTasks
from anyshape.backends.cpu.sizes import CheckedSizeEmitter, SizeEmitter
from anyshape.backends.cpu.target import Target
from anyshape.backends.cpu.tasks import ALIGNMENT, CHUNKS_PER_THREAD, THREADS, Tasks
from anyshape.kernel import Buffer
from anyshape.kernel.loops import (
    AttentionKernel,
    CheckKernel,
    Kernel,
    MatmulKernel,
    PythonKernel,
    RowKernel,
    buffers_of,
)
from anyshape.kernel.rewrite import Rewriter
from anyshape.schedule import Schedule
from anyshape.shapes import Size, Symbol, round_up, total

_SCRATCH, _SCRATCH_STRIDE, _WITNESS, _HEADER_WORDS = range(4)
_LEAST_CHUNK_WORK = 4000  # A few microseconds: less is not worth another thread's while.


class ProgramBuilder:
    def __init__(self, schedule: Schedule, target: Target, threads: int) -> None:
        self.module = Module()
        self._schedule, self._target, self._threads = schedule, target, threads
        self._symbols = (*schedule.symbols, THREADS)
        external = [*schedule.inputs, *schedule.weights, *schedule.outputs]
        self._table = _HEADER_WORDS + len(self._symbols)
        self._slots = self._table + len(external)
        self._place = {buffer: self._table + position for position, buffer in enumerate(external)}
        self._place |= {buffer: self._slots + slot for buffer, slot in schedule.memory.slot_of.items()}
        self._kernels: dict[Kernel, tuple[str, Tasks | None]] = {}
        self._define_launches()
        self._define_run()

    def _read_symbols(self, context: Pointer) -> dict[Symbol, Value]:
        return {symbol: (context + (_HEADER_WORDS + i)).load() for i, symbol in enumerate(self._symbols)}

    def _define_launches(self) -> None:
        """`launch_all(context)` returns 0, or one more than the number of the launch that failed."""
        function = Function(self.module, "launch_all", ["ptr"], "i64")
        context = Pointer(function.parameters[0], "i64")
        sizes = SizeEmitter(function, self._read_symbols(context))
        splits: dict[str, tuple[Value, Value]] = {}
        for number, launch in enumerate(self._schedule.launches):
            if isinstance(launch.kernel, PythonKernel):
                self._call_python(context, number, launch.kernel)
                continue
            buffers = buffers_of(launch.kernel)
            name, tasks = self._kernel_for(launch.kernel, buffers)
            self.module.define_integers(f"operands{number}", [self._place[b] for b in buffers if not b.is_local])
            operands = function.address_of(f"operands{number}")
            if tasks is None:
                with function.when(function.call(name, [context, operands], "i1")):
                    function.leave(number + 1)
                continue
            if name not in splits:
                count, most = sizes.size(tasks.count), self._threads * CHUNKS_PER_THREAD if self._threads > 1 else 1
                splits[name] = count, (sizes.size(tasks.work) // _LEAST_CHUNK_WORK).at_most(most).at_most(count)
            function.call("parallel", [function.address_of(name), context, operands, *splits[name]])
        function.leave(0)

    def _call_python(self, context: Pointer, number: int, kernel: PythonKernel) -> None:
        function = context.address.function
        addresses = function.stack("i64", len(kernel.buffers) + 1)
        for position, buffer in enumerate(kernel.buffers):
            (addresses + position).store((context + self._place[buffer]).load())
        with function.when(function.call("call_python", [number, context + _HEADER_WORDS, addresses], "i64") > 0):
            function.leave(number + 1)

    def _kernel_for(self, kernel: Kernel, buffers: Sequence[Buffer]) -> tuple[str, Tasks | None]:
        renamed = {buffer: Buffer(number, buffer.dtype, buffer.is_local) for number, buffer in enumerate(buffers)}
        kernel = Rewriter(relocate=lambda buffer, offset: (renamed[buffer], offset))(kernel)
        if kernel not in self._kernels:
            name = f"{type(kernel).__name__}{len(self._kernels)}"
            self._kernels[kernel] = (
                name,
                self._define_kernel(name, kernel, [b for b in renamed.values() if not b.is_local]),
            )
        return self._kernels[kernel]

    def _define_kernel(self, name: str, kernel: Kernel, buffers: Sequence[Buffer]) -> Tasks | None:
        is_check = isinstance(kernel, CheckKernel)
        function = Function(
            self.module, name, KERNEL_PARAMETERS[: 2 if is_check else None], "i1" if is_check else "void"
        )
        context, operands = (Pointer(parameter, "i64") for parameter in function.parameters[:2])
        addresses = {
            buffer: Pointer((context + (operands + position).load()).of("ptr").load(), memory_type(buffer.dtype))
            for position, buffer in enumerate(buffers)
        }
        emitter = Emitter(function, self._target, self._read_symbols(context), addresses)
        if isinstance(kernel, CheckKernel):
            failed = emitter.value(kernel.failed)
            with function.when(failed):
                (context + _WITNESS).store(emitter.value(kernel.witness))
            function.leave(failed)
            return None
        tasks: Tasks
        if isinstance(kernel, MatmulKernel):
            tasks = MatmulTasks(kernel, self._target)
        elif isinstance(kernel, AttentionKernel):
            tasks = AttentionTasks(kernel, self._target)
        else:
            assert isinstance(kernel, RowKernel)
            tasks = RowTasks(kernel, self._target)
        first, end, thread = function.parameters[2:]
        scratch = Pointer((context + _SCRATCH).of("ptr").load(), "i8") + thread * (context + _SCRATCH_STRIDE).load()
        tasks.emit(emitter, first, end, scratch)
        return tasks

    def _define_run(self) -> None:
        schedule = self._schedule
        function = Function(self.module, "run", ["ptr"], "i64")
        frame = Pointer(function.parameters[0], "i64")
        context = function.stack("i64", self._slots + len(schedule.memory.slot_bytes))
        inputs = frame + (abi.HEADER_WORDS + len(schedule.symbols))
        weights = Pointer((frame + abi.WEIGHTS).of("ptr").load(), "i64")
        _copy(context + _HEADER_WORDS, frame + abi.HEADER_WORDS, len(schedule.symbols))
        (context + (self._table - 1)).store(self._threads)
        _copy(context + self._table, inputs, len(schedule.inputs))
        _copy(context + (self._table + len(schedule.inputs)), weights, len(schedule.weights))

        sizes = CheckedSizeEmitter(function, self._read_symbols(context))
        output_sizes = [sizes.size(output_bytes(shape, buffer.dtype)) for buffer, shape in schedule.outputs.items()]
        self._lay_out_arena(sizes, frame, context)
        blocks = [function.call("malloc", [size], "ptr") for size in output_sizes]

        def give_up(status: abi.Status) -> None:
            for block in blocks:
                function.call("free", [block])
            function.leave(status)

        with function.when(reduce(Value.__or__, (block.equals(0) for block in blocks), function.constant(False, "i1"))):
            give_up(abi.Status.OUT_OF_MEMORY)
        for position, (block, (buffer, shape)) in enumerate(zip(blocks, schedule.outputs.items(), strict=True)):
            (context + self._place[buffer]).store(describe_output(sizes, Pointer(block, "i64"), shape, buffer.dtype))
            (inputs + (len(schedule.inputs) + position)).store(block)
        failed = function.call("launch_all", [context], "i64")
        with function.when(failed > 0):
            (frame + abi.FAILED).store(failed - 1)
            (frame + abi.WITNESS).store((context + _WITNESS).load())
            give_up(abi.Status.CHECK_FAILED)
        function.leave(abi.Status.DONE)

    def _lay_out_arena(self, sizes: CheckedSizeEmitter, frame: Pointer, context: Pointer) -> None:
        """The slots one after another, then each thread's scratch. Leaves if any size so far cannot be had."""
        function = sizes.function
        needs: dict[Size, None] = dict.fromkeys(tasks.scratch_bytes for _, tasks in self._kernels.values() if tasks)
        stride = reduce(Value.at_least, map(sizes.size, needs), function.integer(0))
        slots = [round_up(size, ALIGNMENT) for size in self._schedule.memory.slot_bytes]
        starts = [sizes.size(total(slots[:count])) for count in range(len(slots) + 1)]
        needed = reduce(
            Value.at_least, (sizes.size(total(slots) + need * self._threads + ALIGNMENT) for need in (0, *needs))
        )
        with function.when(sizes.overflowed):
            function.leave(abi.Status.OUT_OF_MEMORY)
        arena = reserve_arena(function, Pointer((frame + abi.ARENA).of("ptr").load(), "i64"), needed)
        with function.when(arena.equals(0)):
            function.leave(abi.Status.OUT_OF_MEMORY)
        for word, start in zip([*range(self._slots, self._slots + len(slots)), _SCRATCH], starts, strict=True):
            (context + word).store((Pointer(arena, "i8") + start).address)
        (context + _SCRATCH_STRIDE).store(stride)


def _copy(target: Pointer, source: Pointer, words: int) -> None:
    if words:
        function = target.address.function
        function.call("llvm.memcpy.p0.p0.i64", [target, source, 8 * words, function.constant(False, "i1")])
