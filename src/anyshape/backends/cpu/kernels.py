"""A function for each distinct kernel of a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.joining import JoinTasks
from anyshape.backends.cpu.pool import KERNEL_PARAMETERS
from anyshape.backends.cpu.rows.kernel import target_for
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.host.context import FAILING_VALUE, SCRATCH, SCRATCH_STRIDE, ContextLayout
from anyshape.backends.llvm.elements import memory_type
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value
from anyshape.backends.llvm.merging import merge_similar
from anyshape.backends.llvm.target import Target
from anyshape.backends.llvm.toolchain import IMPORTING
from anyshape.kernel import Buffer, loops
from anyshape.kernel.loops import CheckKernel, Kernel, symbols_read
from anyshape.kernel.rewrite import with_numbered_buffers
from anyshape.schedule import Launch

_LEAST_LINES_TO_MERGE = 1000  # Fewer compile quickly as they are.
_RUN_BY_THE_HOST = loops.BindKernel, loops.PythonKernel, loops.LoopStartKernel, loops.LoopEndKernel

# A module of this package is imported only once a program has its kind of kernel.
_TASKS: dict[type, Callable[[Any], str]] = {
    loops.RowKernel: lambda x: "rows.kernel:RowTasks" if x.scattered_over is None else "scatters:ScatterTasks",
    loops.MatmulKernel: lambda x: (
        "shallow_matmul:packed_matmul_tasks" if isinstance(x.right, Buffer) else "thin_matmul:unpacked_matmul_tasks"
    ),
    loops.IntegerMatmulKernel: lambda _: "integers.matmul:IntegerMatmulTasks",
    loops.RotationKernel: lambda _: "integers.preparing:RotationTasks",
    loops.InterleaveKernel: lambda _: "integers.preparing:InterleaveTasks",
    loops.DirectConvolutionKernel: lambda _: "convolutions.depthwise:direct_convolution_tasks",
    loops.CorrelationKernel: lambda _: "convolutions.direct:CorrelationTasks",
    loops.WeightGradientKernel: lambda _: "convolutions.weight_gradients:WeightGradientTasks",
    loops.WinogradKernel: lambda _: "convolutions.winograd:WinogradTasks",
    loops.TransposeKernel: lambda _: "blocks:TransposeTasks",
    loops.AttentionKernel: lambda _: "attention:attention_tasks",
    loops.AttentionGradientKernel: lambda _: "attention_gradients:AttentionGradientTasks",
    loops.FourierKernel: lambda _: "fourier.kernel:FourierTasks",
    loops.PrefixKernel: lambda x: "sequential:CompactionTasks" if x.condition else "sequential:PrefixTasks",
    loops.SortKernel: lambda _: "sorting:SortTasks",
}


class KernelFunction(NamedTuple):
    """It takes a table: the places of its buffers, in the order of `buffers_of`, and then the `constants`."""

    name: str
    tasks: Tasks | None  # None for a check, which runs on the calling thread and returns whether it failed.
    constants: Sequence[int] = ()


class Kernels:
    """`functions` has the function of each launch that needs one, by the launch's number."""

    def __init__(self, module: Module, layout: ContextLayout, target: Target, launches: Sequence[Launch]) -> None:
        self._module, self._layout, self._target = module, layout, target
        self.functions: dict[int, KernelFunction] = {}
        defined: dict[Kernel, KernelFunction] = {}
        buffer_counts: dict[Function, int] = {}
        for number, launch in enumerate(launches):
            if not isinstance(launch.kernel, _RUN_BY_THE_HOST):
                kernel, shared = with_numbered_buffers(launch.kernel)
                if (found := defined.get(kernel)) is None:
                    name = f"{type(kernel).__name__}{len(defined)}"
                    found = defined[kernel] = KernelFunction(name, self._define(name, kernel, shared))
                    buffer_counts[module.functions[name]] = len(shared)
                self.functions[number] = found
        for function in module.functions.values():  # What kernels call, such as a register tile, has no size in it.
            function.is_routine = function not in buffer_counts and function.optimised_up_to == math.inf
        if sum(map(len, buffer_counts)) >= _LEAST_LINES_TO_MERGE:
            merged = merge_similar(buffer_counts, lambda f: Pointer(f.parameters[1], "i64") + buffer_counts[f])
            for number, (name, tasks, _) in self.functions.items():
                if name in merged:
                    self.functions[number] = KernelFunction(merged[name].function.name, tasks, merged[name].table)

    def _define(self, name: str, kernel: Kernel, buffers: Sequence[Buffer]) -> Tasks | None:
        is_check = isinstance(kernel, CheckKernel)
        parameters, returns = (KERNEL_PARAMETERS[:2], "i1") if is_check else (KERNEL_PARAMETERS, "void")
        function = Function(self._module, name, parameters, returns)
        context, operands = (Pointer(parameter, "i64") for parameter in function.parameters[:2])

        def address_at(position: Value | int) -> Value:
            return (context + (operands + position).load()).of("ptr").load()

        @cache
        def word_at(position: int) -> Value:
            with function.at_entry():  # LLVM would not move a load out of a loop.
                return (context + position).load()

        if isinstance(kernel, loops.JoinKernel):
            join = JoinTasks(kernel, self._layout)
            join.emit_with_table(context, buffers, address_at, _scratch_of(function))
            return join
        addresses = {buffer: Pointer(address_at(at), memory_type(buffer.dtype)) for at, buffer in enumerate(buffers)}
        target = target_for(kernel, self._target) if isinstance(kernel, loops.RowKernel) else self._target
        emitter = Emitter(function, target, self._layout.read_symbols(context, symbols_read(kernel)), addresses)
        emitter.read_derived(self._layout.derived, word_at)
        if isinstance(kernel, CheckKernel):
            failed = emitter.value(kernel.failed)
            with function.when(failed):
                (context + FAILING_VALUE).store(emitter.value(kernel.failing_value))
            function.leave(failed)
            return None
        with IMPORTING:
            make_tasks = resolve_name(f"{__package__}.{_TASKS[type(kernel)](kernel)}")
        tasks: Tasks = make_tasks(kernel, target)
        first, end = function.parameters[2:4]
        tasks.emit(emitter, first, end, _scratch_of(function))
        return tasks


def _scratch_of(kernel: Function) -> Pointer:
    context, thread = Pointer(kernel.parameters[0], "i64"), kernel.parameters[-1]
    return Pointer((context + SCRATCH).of("ptr").load(), "i8") + thread * (context + SCRATCH_STRIDE).load()
