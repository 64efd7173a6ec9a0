"""IR text to object code, and object code to addresses. Nothing here needs a C compiler."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from anyshape import cache as disk_cache
from anyshape.backends.cpu.ir import Module
from anyshape.backends.cpu.target import Target, runnable_targets

_library_numbers = itertools.count()

# llvmlite takes this lock for each call. We hold it for longer: a target machine serves one compilation at a time,
# and a forked child must not inherit half of one.
LLVM_LOCK = llvm.ffi.lib._lock
os.register_at_fork(before=LLVM_LOCK.__enter__, after_in_parent=LLVM_LOCK.__exit__, after_in_child=LLVM_LOCK.__exit__)


class Library:
    """Machine code that stays mapped for as long as this object lives."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        with LLVM_LOCK:
            self._handle = builder.link(_linker(), f"anyshape{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        return self._handle[name]


def compile_module(module: Module, target: Target) -> bytes:
    with LLVM_LOCK:
        return _machine(target).emit_object(_optimised(module, _machine(target)))


def cache_key(target: Target, *parts: str) -> str | None:
    return disk_cache.key_of(llvmlite.__version__, str(llvm.llvm_version_info), repr(target), *parts)


def compile_or_fetch(module: Module, target: Target) -> bytes:
    """Through the disk cache, by the module's text."""
    code = disk_cache.get(key := cache_key(target, "module", str(module)))
    if code is None:
        disk_cache.put(key, code := compile_module(module, target))
    return code


def assembly_of(module: Module, target: Target) -> str:
    """The same code as text. The target need not be one that this processor runs."""
    with LLVM_LOCK:
        return _machine(target).emit_assembly(_optimised(module, _machine(target)))


def _optimised(module: Module, machine: Any) -> Any:
    """The IR is already vectorised and hoisted: a full pipeline would triple the time and gain nothing."""
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return parsed


def _new_machine(target: Target) -> Any:
    if target in runnable_targets().values():  # The other targets would cost megabytes of memory.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, 2, "pic", "small")


_machine = cache(_new_machine)


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_new_machine(next(iter(runnable_targets().values()))), use_jit_link=True)
