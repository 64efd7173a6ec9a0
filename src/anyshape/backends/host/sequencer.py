"""`launch_all(context, frame)`: every launch in order, with its loops and its dynamically sized buffers.

It returns a status, and leaves in the frame the number of the launch that failed. It runs on the host, wherever the
kernels do.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence

from anyshape.backends.host import abi
from anyshape.backends.host.context import SYMBOLS, ContextLayout
from anyshape.backends.host.parts import host_function, in_parts
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, leave_if
from anyshape.kernel import Buffer
from anyshape.kernel.loops import BindKernel, Kernel, LoopEndKernel, LoopStartKernel, PythonKernel, buffers_of
from anyshape.schedule import Launch, Schedule
from anyshape.shapes import BindingPoint, Size


class Sequencer:
    _has_parts = False  # Whether a long run of launches may be spread over several functions.

    def __init__(self, module: Module, schedule: Schedule, layout: ContextLayout, unallocated: Iterable[Buffer]):
        self._schedule, self._layout, self._unallocated = schedule, layout, dict.fromkeys(unallocated)
        self._enter(host_function(module, "launch_all", ["ptr", "ptr"]))
        _define_tick(module)

    def _enter(self, function: Function) -> None:
        self._function = function
        self._context, self._frame = (Pointer(parameter, "i64") for parameter in function.parameters)
        self._sizes = self._layout.sizes(self._context)

    def emit(self) -> None:
        self._tick(abi.CLOCK_SPARE, 1)
        self._emit_until_loop_end(enumerate(self._schedule.launches))
        for buffer in self._schedule.outputs:  # No kernel touches one that is certain to be empty.
            self._allocate(buffer)
        self._function.leave(abi.Status.DONE)

    def _launch(self, number: int, kernel: Kernel) -> Value | int:
        """Emits the launch of a kernel, and returns the number of its tasks."""
        raise NotImplementedError

    def _memory_for(self, buffer: Buffer) -> Value:
        raise NotImplementedError

    def _readable(self, source: Pointer, words: int) -> Pointer:
        """Returns the first words of a buffer, in memory that the host can read."""
        return source

    def _tick(self, word: int, tasks: Value | int) -> None:
        self._function.call("tick", [self._frame, word, tasks])

    def _emit_until_loop_end(self, launches: Iterator[tuple[int, Launch]]) -> None:
        run: list[tuple[int, Launch]] = []
        for number, launch in launches:
            if not isinstance(kernel := launch.kernel, LoopStartKernel | LoopEndKernel):
                run.append((number, launch))
                continue
            self._emit_run(run)
            run = []
            self._allocate_for(kernel)
            if isinstance(kernel, LoopEndKernel):
                return
            with self._function.loop(0, self._sizes.size(kernel.length)) as step:
                (self._context + self._layout.word_of[kernel.step]).store(step)
                with self._sizes.scope({kernel.step: step}):
                    self._test(number, launch.binding_point)
                    self._emit_until_loop_end(launches)
            self._tick(abi.CLOCK_TOTALS + number, 1)
        self._emit_run(run)

    def _emit_run(self, run: Sequence[tuple[int, Launch]]) -> None:
        """Emits launches that have no loop among them. Every symbol is in the context, so any function can do that."""
        outer = self._function, self._context, self._frame, self._sizes
        for function, launches in in_parts(self._function, run) if self._has_parts else [(self._function, run)]:
            if function is not self._function:
                self._enter(function)
            for number, launch in launches:
                self._emit_launch(number, launch)
        self._function, self._context, self._frame, self._sizes = outer

    def _emit_launch(self, number: int, launch: Launch) -> None:
        tasks: Value | int = 1
        self._allocate_for(kernel := launch.kernel)
        if isinstance(kernel, BindKernel):
            self._bind(number, kernel, launch.binding_point)
        elif isinstance(kernel, PythonKernel):
            self._call_python(number, kernel)
        else:
            tasks = self._launch(number, kernel)
        self._tick(abi.CLOCK_TOTALS + number, tasks)

    def _operands(self, number: int, kernel: Kernel, constants: Sequence[int] = ()) -> Value:
        """Returns the address of a table of the positions of the kernel's buffers in the context, then constants."""
        places = [self._layout.place_of[buffer] for buffer in buffers_of(kernel) if not buffer.is_local]
        self._function.module.define_integers(f"operands{number}", [*places, *constants])
        return self._function.address_of(f"operands{number}")

    def _call_python(self, number: int, kernel: PythonKernel) -> None:
        function = self._function
        addresses = function.stack("i64", len(kernel.buffers) + 1)
        for position, buffer in enumerate(kernel.buffers):
            (addresses + position).store((self._context + self._layout.place_of[buffer]).load())
        with function.when(function.call("call_python", [number, self._context + SYMBOLS, addresses], "i64") > 0):
            self._fail(number)

    def _bind(self, number: int, kernel: BindKernel, binding_point: BindingPoint | None) -> None:
        source = None
        if kernel.source is not None:
            address = (self._context + self._layout.place_of[kernel.source]).of("ptr").load()
            source = self._readable(Pointer(address, "i64"), len(kernel.symbols))
        for position, symbol in enumerate(kernel.symbols):
            word = self._context + self._layout.word_of[symbol]
            if source is not None:
                word.store((source + position).load())
            self._sizes.bind(symbol, word.load())
        self._test(number, binding_point)

    def _test(self, number: int, binding_point: BindingPoint | None) -> None:
        for position, check in enumerate(binding_point.checks if binding_point else ()):
            with self._function.when(~self._sizes.condition(check.condition)):
                self._fail(number, position)

    def _fail(self, number: int, failing_value: Value | int = 0) -> None:
        (self._frame + abi.FAILED).store(number)
        (self._frame + abi.FAILING_VALUE).store(failing_value)
        self._function.leave(abi.Status.CHECK_FAILED)

    def _allocate_for(self, kernel: Kernel) -> None:
        for buffer in buffers_of(kernel) if self._unallocated else ():
            self._allocate(buffer)

    def _allocate(self, buffer: Buffer) -> None:
        if buffer in self._unallocated:
            del self._unallocated[buffer]
            (self._context + self._layout.place_of[buffer]).store(self._memory_for(buffer))

    def _checked(self, size: Size) -> Value:
        leave_if(self._sizes.overflows(size), abi.Status.OUT_OF_MEMORY)
        return self._sizes.size(size)


def _define_tick(module: Module) -> None:
    """`tick(frame, word, tasks)` adds the time since the last tick to a word of the call's clock, if any task ran."""
    function = Function(module, "tick", ["ptr", "i64", "i64"], "void")
    function.is_routine = True
    frame, (word, tasks) = Pointer(function.parameters[0], "i64"), function.parameters[1:]
    with function.when((frame + abi.CLOCK).load().differs(0)), function.when(tasks > 0):
        clock, timespec = Pointer((frame + abi.CLOCK).of("ptr").load(), "i64"), function.stack("i64", 2)
        function.call("clock_gettime", [function.constant(time.CLOCK_MONOTONIC, "i32"), timespec], "i32")
        now = timespec.load() * 10**9 + (timespec + 1).load()
        (clock + word).store((clock + word).load() + now - (clock + abi.CLOCK_LAST).load())
        (clock + abi.CLOCK_LAST).store(now)
