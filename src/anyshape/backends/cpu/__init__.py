"""The CPU back end: LLVM through llvmlite, with explicit vectors whose width comes from the host."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Callable, Sequence

from anyshape.backends.cpu.entry import entry_module
from anyshape.backends.cpu.ir import Module
from anyshape.backends.cpu.pool import shared_pool
from anyshape.backends.cpu.program import ProgramBuilder
from anyshape.backends.cpu.target import Target, current_target
from anyshape.backends.cpu.toolchain import Library, compile_module
from anyshape.kernel.printer import format_kernel
from anyshape.schedule import Schedule
from anyshape.shapes import SizeCheck, Symbol
from anyshape.timing import stage

__all__ = ["NativeFunction", "Target", "compile_entry", "compile_schedule", "current_target"]

logger = logging.getLogger(__name__)

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class NativeFunction:
    """`call(frame address)` returns a status. It runs without the GIL."""

    def __init__(
        self, module: Module, name: str, target: Target, imports: dict[str, int], callee: object = None
    ) -> None:
        with stage("machine code"):
            self._library = Library(compile_module(module, target), [name], imports)
        self._callee = callee  # Its code must stay mapped.
        self.target = target
        self.address = self._library[name]
        self.call: Callable[[int], int] = _SIGNATURE(self.address)


def compile_schedule(schedule: Schedule, target: Target, call_python: int) -> NativeFunction:
    pool = shared_pool()
    with stage("code generation"):
        module = ProgramBuilder(schedule, target, pool.threads).module
    if logger.isEnabledFor(logging.INFO):
        logger.info("kernels\n%s", "\n".join(dict.fromkeys(format_kernel(step.kernel) for step in schedule.launches)))
        logger.debug("LLVM IR\n%s", module)
    return NativeFunction(module, "run", target, {"parallel": pool.parallel, "call_python": call_python})


def compile_entry(run: NativeFunction, symbols: Sequence[Symbol], checks: Sequence[SizeCheck]) -> NativeFunction:
    return NativeFunction(entry_module(symbols, checks), "entry", run.target, {"run": run.address}, run)
