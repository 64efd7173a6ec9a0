"""A whole schedule as one host function, `run(frame)`, and the sources of the kernels that it launches."""

from __future__ import annotations

from collections.abc import Mapping

from anyshape.backends.cuda import abi
from anyshape.backends.cuda.checks import PAIR_COUNT, WEIGHTS_LAUNCH, weights_check
from anyshape.backends.cuda.emitter import ALIGNMENT
from anyshape.backends.cuda.host import Host, define_launch
from anyshape.backends.cuda.kernels import Kernels
from anyshape.backends.cuda.launches import Launcher, define_wait_and_tick
from anyshape.backends.cuda.routines import LAUNCH, Target
from anyshape.backends.host.abi import ENTRY_SLOTS, FINGERPRINT, Status
from anyshape.backends.host.context import ContextLayout, enter_context
from anyshape.backends.host.sizes import CheckedSizeEmitter, SizeEmitter
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, leave_if
from anyshape.schedule import Schedule
from anyshape.shapes import Symbol, round_up, total


class ProgramBuilder:
    def __init__(self, schedule: Schedule, target: Target, hints: Mapping[Symbol, int], is_prepacked: bool) -> None:
        """`is_prepacked` says that calls will bring a weight fingerprint to compare."""
        self.module = Module()
        self._schedule, self._layout, self._target = schedule, ContextLayout(schedule), target
        self._kernels = Kernels(self.module, self._layout, target, hints)
        define_launch(self.module, target)
        define_wait_and_tick(self.module)
        launcher = Launcher(self.module, schedule, self._layout, self._kernels)
        launcher.emit()
        self._define_run(is_prepacked, has_checks=launcher.last_check is not None)
        self.sources = list(self._kernels.sources)

    def _define_run(self, is_prepacked: bool, has_checks: bool) -> None:
        function = Function(self.module, "run", ["ptr"], "i64")
        host = Host(function, function.parameters[0])
        context, return_symbols = enter_context(host.frame, self._schedule, self._layout)
        waits = function.constant(has_checks, "i1")
        if is_prepacked:
            waits |= self._compare_weights(host, is_last=not has_checks)
        self._place_slots(host, context)
        status = function.call("launch_all", [context, host.frame], "i64")
        return_symbols()
        with function.when(status.equals(Status.DONE) & waits):
            host.call_driver("cuEventSynchronize", host.word(abi.EVENT))
            host.leave_if_reported()
        function.leave(status)

    def _compare_weights(self, host: Host, is_last: bool) -> Value:
        """Launches the comparison of the weight fingerprint, and returns whether there was anything to compare."""
        function, fingerprint = host.function, Pointer((host.frame + FINGERPRINT).of("ptr").load(), "i64")
        count = (fingerprint + abi.FINGERPRINT_PAIR_COUNT).load()
        with function.when(count > 0):
            sizes = SizeEmitter(function, {PAIR_COUNT: count, LAUNCH: function.integer(WEIGHTS_LAUNCH)})
            pointers = (fingerprint + abi.FINGERPRINT_PAIRS).load(), function.integer(0)
            self._kernels.launch(host, sizes, weights_check(self._target), pointers, function.constant(False, "i1"))
            if is_last:
                host.call_driver("cuEventRecord", host.word(abi.EVENT), host.word(abi.STREAM))
        return count > 0

    def _place_slots(self, host: Host, context: Pointer) -> None:
        sizes = CheckedSizeEmitter(host.function, self._layout.read_symbols(context, self._schedule.symbols))
        slots = [
            round_up(size, ALIGNMENT) for size in (*self._schedule.memory.slot_bytes, self._kernels.fixed_scratch_bytes)
        ]
        *starts, scratch, needed = (sizes.size(total(slots[:count])) for count in range(len(slots) + 1))
        leave_if(sizes.overflowed, Status.OUT_OF_MEMORY)
        arena = host.reserve(ENTRY_SLOTS, needed)
        (host.workspace + abi.FIXED_SCRATCH).store(arena + scratch)
        for slot, start in enumerate(starts):
            (context + (self._layout.slots + slot)).store(arena + start)
