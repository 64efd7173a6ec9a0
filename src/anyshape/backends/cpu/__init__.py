"""The CPU back end: LLVM through llvmlite, with explicit vectors whose width comes from the host."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyshape.backends.cpu.pool import shared_pool
from anyshape.backends.host.entry import NativeFunction
from anyshape.backends.llvm.ir import Module
from anyshape.backends.llvm.target import Target
from anyshape.backends.llvm.toolchain import IMPORTING
from anyshape.support.timing import stage

if TYPE_CHECKING:
    from anyshape.schedule import Schedule


def generate_module(schedule: Schedule, target: Target) -> Module:
    with IMPORTING:
        from anyshape.backends.cpu.program import ProgramBuilder  # Code from the cache needs none of it.

    threads = shared_pool().threads
    with stage("code generation"):
        return ProgramBuilder(schedule, target, threads).module


def link_schedule(code: bytes, target: Target, imports: dict[str, int]) -> NativeFunction:
    return NativeFunction(code, "run", target, imports | {"parallel": shared_pool().parallel})
