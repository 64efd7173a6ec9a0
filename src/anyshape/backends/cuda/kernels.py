"""A host function for each distinct kernel: it picks a variant for the sizes, and launches that one's routines."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from anyshape.backends.cuda import abi
from anyshape.backends.cuda.attention import attention_variants
from anyshape.backends.cuda.checks import check_variants
from anyshape.backends.cuda.host import Host
from anyshape.backends.cuda.magnitudes import Magnitudes
from anyshape.backends.cuda.matmul import matmul_variants
from anyshape.backends.cuda.plans import Planner
from anyshape.backends.cuda.routines import LAUNCH, PASSES, Routine, Source, Target, Variant
from anyshape.backends.cuda.rows import row_variants
from anyshape.backends.cuda.scatters import scatter_variants
from anyshape.backends.cuda.sequential import prefix_variants, sort_variants
from anyshape.backends.host.abi import DYNAMIC_SCRATCH, Status
from anyshape.backends.host.context import ContextLayout
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable, leave_if
from anyshape.kernel import Buffer, loops
from anyshape.kernel.loops import Kernel, RowKernel, symbols_read
from anyshape.kernel.rewrite import with_numbered_buffers
from anyshape.shapes import Symbol, maximum

_VARIANTS: dict[type, Callable[[Planner, Any], Iterator[Variant]]] = {
    loops.RowKernel: row_variants,
    loops.MatmulKernel: matmul_variants,
    loops.AttentionKernel: attention_variants,
    loops.PrefixKernel: prefix_variants,
    loops.SortKernel: sort_variants,
    loops.CheckKernel: check_variants,
}


class Kernels:
    def __init__(self, module: Module, layout: ContextLayout, target: Target, hints: Mapping[Symbol, int]) -> None:
        self._module, self._layout, self._target, self._hints = module, layout, target, hints
        self._names: dict[Kernel, str] = {}
        self._known: dict[Kernel, str] = {}  # Before their buffers are numbered.
        self._with_scratch: set[str] = set()
        self.fixed_scratch_bytes = 0
        self.sources: dict[Source, int] = {}

    def function_for(self, kernel: Kernel) -> str:
        """Names a host function of the frame, the context, the places of `buffers_of` and the launch number."""
        if kernel not in self._known:
            numbered, buffers = with_numbered_buffers(kernel)
            if numbered not in self._names:
                self._names[numbered] = f"{type(kernel).__name__}{len(self._names)}"
                self._define(self._names[numbered], numbered, buffers)
            self._known[kernel] = self._names[numbered]
        return self._known[kernel]

    def needs_scratch(self, kernel: Kernel) -> bool:
        """Returns whether the kernel needs scratch memory whose size is not a constant."""
        return self.function_for(kernel) in self._with_scratch

    def launch(self, host: Host, sizes: SizeEmitter, routine: Routine, pointers: Iterable[Value], wide: Value) -> None:
        """`pointers` are the buffers and the scratch memory."""
        entry = wide.cast("zext", "i64") + 2 * self.sources.setdefault(routine.source, len(self.sources))
        parameters = [*pointers, host.word(abi.REPORT), *map(sizes.size, routine.numbers)]
        host.launch(entry, sizes.size(routine.tasks), parameters)

    def _define(self, name: str, kernel: Kernel, buffers: Sequence[Buffer]) -> None:
        is_scatter = isinstance(kernel, RowKernel) and kernel.scattered_over is not None
        plan: Callable[[Planner, Any], Iterator[Variant]] = scatter_variants if is_scatter else _VARIANTS[type(kernel)]
        variants = list(plan(Planner(self._target, buffers, self._hints), kernel))
        function = Function(self._module, name, ["ptr", "ptr", "ptr", "i64"], "i64")
        frame, context, operands = (Pointer(parameter, "i64") for parameter in function.parameters[:3])
        host = Host(function, frame.address)
        sizes = SizeEmitter(function, self._layout.read_symbols(context, symbols_read(kernel)))
        sizes.bind(LAUNCH, function.parameters[3])
        addresses = [(context + (operands + position).load()).load() for position in range(len(buffers))]
        with sizes.scope({PASSES: function.integer(1)}):  # It counts for at most one copy of what is sorted.
            evaluated = (size for variant in variants for routine in variant.routines for size in routine.evaluated)
            wide = Magnitudes(sizes).exceed_32_bits(dict.fromkeys(evaluated))
        for condition, routines in variants:
            with function.when(sizes.condition(condition)), sizes.scope():
                self._launch_variant(host, sizes, routines, addresses, wide)
                function.leave(Status.DONE)

    def _launch_variant(
        self, host: Host, sizes: SizeEmitter, routines: Sequence[Routine], addresses: list[Value], wide: Value
    ) -> None:
        function, scratch_bytes = host.function, reduce(maximum, [routine.scratch_bytes for routine in routines] or [0])
        passes = Variable(function.integer(0))
        if isinstance(scratch_bytes, int):
            self.fixed_scratch_bytes = max(self.fixed_scratch_bytes, scratch_bytes)
            scratch = host.word(abi.FIXED_SCRATCH)
        else:
            self._with_scratch.add(function.name)
            leave_if(sizes.overflows(scratch_bytes), Status.OUT_OF_MEMORY)
            scratch = host.reserve(DYNAMIC_SCRATCH, sizes.size(scratch_bytes))

        def launch(routine: Routine) -> None:
            with sizes.scope({PASSES: passes.get()}):
                self.launch(host, sizes, routine, [*addresses, scratch], wide)

        def repeat(routine: Routine, runs: Value) -> None:
            with function.repeat_while(lambda: (function.integer(1) << passes.get()) < runs):
                launch(routine)
                passes.set(passes.get() + 1)

        for routine in routines:
            if routine.runs_to_merge is None:
                launch(routine)
            else:
                repeat(routine, sizes.size(routine.runs_to_merge))
