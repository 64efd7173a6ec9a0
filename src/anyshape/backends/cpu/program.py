"""A whole schedule as one native function, `run(frame)`, shape arithmetic included."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from anyshape.backends.cpu.allocation import allocate_output, first_output_word, output_bytes, reserve_arena
from anyshape.backends.cpu.kernels import Kernels
from anyshape.backends.cpu.launches import Launcher
from anyshape.backends.host import abi
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.context import SCRATCH, SCRATCH_STRIDE, THREADS, ContextLayout, enter_context
from anyshape.backends.host.parts import host_function, in_parts
from anyshape.backends.host.sizes import CheckedSizeEmitter
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, leave_if
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Buffer
from anyshape.schedule import Schedule
from anyshape.shapes import Size, round_up, symbols_of


class ProgramBuilder:
    def __init__(self, schedule: Schedule, target: Target, threads: int) -> None:
        self.module = Module()
        self._schedule, self._threads = schedule, threads
        self._layout = ContextLayout(schedule)
        self._kernels = Kernels(self.module, self._layout, target, schedule.launches)
        Launcher(self.module, schedule, self._layout, self._kernels, threads).emit()
        self._define_allocation()
        self._define_run()

    def _define_run(self) -> None:
        schedule, layout = self._schedule, self._layout
        function = Function(self.module, "run", ["ptr"], "i64")
        frame = Pointer(function.parameters[0], "i64")
        outputs = frame + first_output_word(schedule)
        context, return_symbols = enter_context(frame, schedule, layout)
        (context + layout.word_of[THREADS]).store(self._threads)
        for stage in ("allocate", "launch_all"):
            status = function.call(stage, [context, frame], "i64")
            function.call("return_team", [])
            return_symbols()
            with function.when(status.differs(abi.Status.DONE)):
                with function.loop(0, len(schedule.outputs)) as position:
                    function.call("free", [(outputs + position).of("ptr").load()])
                function.leave(status)
        function.leave(abi.Status.DONE)

    def _define_allocation(self) -> None:
        """`allocate(context, frame)` computes the derived sizes, and finds the memory whose size is known at entry."""
        schedule, layout = self._schedule, self._layout
        function = host_function(self.module, "allocate", ["ptr", "ptr"])
        context, frame = (Pointer(parameter, "i64") for parameter in function.parameters)
        derived = layout.sizes(context)
        for size, word in layout.derived.words.items():
            (context + word).store(derived.size(size))
        dynamic = set(schedule.dynamic_outputs)
        for part, outputs in in_parts(function, [buffer for buffer in schedule.outputs if buffer not in dynamic]):
            self._allocate_outputs(part, outputs)

        sizes = CheckedSizeEmitter(function, {}, lambda symbol: context + layout.word_of[symbol])
        # The slots one after another, then each thread's scratch.
        scratch = (tasks.scratch_bytes for _, tasks, _ in self._kernels.functions.values() if tasks)
        needs: list[Size] = [0, *{need: 0 for need in scratch if symbols_of(need).isdisjoint(schedule.inner_symbols)}]
        slots = [round_up(size, CACHE_LINE) for size in schedule.memory.slot_bytes]
        starts = list(accumulate(map(sizes.size, slots), sizes.add, initial=function.integer(0)))
        on_all_threads = reduce(Value.at_least, (sizes.size(need * self._threads + CACHE_LINE) for need in needs))
        needed = sizes.add(starts[-1], on_all_threads)
        (context + SCRATCH_STRIDE).store(reduce(Value.at_least, map(sizes.size, needs)))
        leave_if(sizes.overflowed, abi.Status.OUT_OF_MEMORY)
        arena = reserve_arena(frame, abi.ENTRY_SLOTS, needed)
        leave_if(arena.equals(0), abi.Status.OUT_OF_MEMORY)
        for word, start in zip([*range(layout.slots, layout.words), SCRATCH], starts, strict=True):
            (context + word).store((Pointer(arena, "i8") + start).address)
        function.leave(abi.Status.DONE)

    def _allocate_outputs(self, function: Function, outputs: Sequence[Buffer]) -> None:
        context, frame = (Pointer(parameter, "i64") for parameter in function.parameters)
        schedule, sizes = self._schedule, self._layout.sizes(context)
        for size in dict.fromkeys(output_bytes(schedule.outputs[buffer], buffer.dtype) for buffer in outputs):
            leave_if(sizes.overflows(size), abi.Status.OUT_OF_MEMORY)
        for buffer in outputs:
            (context + self._layout.place_of[buffer]).store(allocate_output(sizes, frame, schedule, buffer))
