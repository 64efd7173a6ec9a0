"""The CPU back end: LLVM through llvmlite, with explicit vectors whose width comes from the host."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from anyshape import settings
from anyshape.backends.cpu.pool import shared_pool
from anyshape.backends.host.entry import entry_module
from anyshape.backends.llvm.ir import Module
from anyshape.backends.llvm.target import Target, current_target
from anyshape.backends.llvm.toolchain import IMPORTING, Library, cache_key, compile_module, compile_or_fetch
from anyshape.shapes import SizeCheck, Symbol
from anyshape.support.timing import stage

if TYPE_CHECKING:
    from anyshape.schedule import Schedule

__all__ = [
    "IMPORTING", "NativeFunction", "Target", "compile_entry", "compile_schedule", "current_target", "key_of_graph",
    "link_schedule", "log_kernels", "shared_pool",
]  # fmt: skip

logger = logging.getLogger(__name__)

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class NativeFunction:
    """`call(frame address)` returns a status. It runs without the GIL."""

    def __init__(self, code: bytes, name: str, target: Target, imports: dict[str, int], callee: object = None) -> None:
        with stage("machine code"):
            self._library = Library(code, [name], imports)
        self._callee = callee  # Its code must stay mapped.
        self.target = target
        self.address = self._library[name]
        self.call: Callable[[int], int] = _SIGNATURE(self.address)


def key_of_graph(spell: Callable[[], str | None], target: Target, variant: str) -> str | None:
    """For the disk cache. There is none while code is logged, since a hit would leave nothing to show."""
    if not settings.cache_bytes() or logger.isEnabledFor(logging.INFO):
        return None
    with stage("cache"):
        spelling = spell()
        return spelling and cache_key(target, "graph", variant, spelling)


def log_kernels(schedule: Schedule, module: Module) -> None:
    if logger.isEnabledFor(logging.INFO):
        from anyshape.kernel.printer import format_kernel

        logger.info("kernels\n%s", "\n".join(dict.fromkeys(format_kernel(step.kernel) for step in schedule.launches)))
        logger.debug("LLVM IR\n%s", module)


def compile_schedule(schedule: Schedule, target: Target, caches_by_text: bool) -> bytes:
    with IMPORTING:
        from anyshape.backends.cpu.program import ProgramBuilder  # Code from the cache needs none of it.

    threads = shared_pool().threads
    with stage("code generation"):
        module = ProgramBuilder(schedule, target, threads).module
    log_kernels(schedule, module)
    with stage("machine code"):
        return (compile_or_fetch if caches_by_text else compile_module)(module, target)


def link_schedule(code: bytes, target: Target, imports: dict[str, int]) -> NativeFunction:
    return NativeFunction(code, "run", target, imports | {"parallel": shared_pool().parallel})


def compile_entry(run: NativeFunction, symbols: Sequence[Symbol], checks: Sequence[SizeCheck]) -> NativeFunction:
    with stage("machine code"):
        code = compile_or_fetch(entry_module(symbols, checks), run.target)
    return NativeFunction(code, "entry", run.target, {"run": run.address}, run)
