"""IR text to object code, and object code to addresses. Nothing here needs a C compiler."""

from __future__ import annotations

import atexit
import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from anyshape import settings
from anyshape.backends.llvm import cache as disk_cache
from anyshape.backends.llvm.ir import Module, Part
from anyshape.backends.llvm.private import LLVM_LOCK, UnlockedEmission
from anyshape.backends.llvm.target import Target, runnable_targets

_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 32
_MOST_PARTS, _LEAST_LINES_IN_PART = 8, 120
_routines: dict[tuple[str, Any], bytes] = {}  # The code of the latest ones, by text and machine.
_MOST_ROUTINES = 256

# A target machine serves one compilation at a time, and a forked child must not inherit half of one. llvmlite's lock
# would not do: a compilation waits for its threads, on which a collection may free an object of llvmlite's.
COMPILING = threading.RLock()
for _lock in LLVM_LOCK, COMPILING:  # These hooks take them in the reverse order.
    os.register_at_fork(before=_lock.__enter__, after_in_parent=_lock.__exit__, after_in_child=_lock.__exit__)
    atexit.register(_lock.__enter__)  # For good: a daemon thread must not be in LLVM while its globals are destroyed.
# Held while a part of the compiler is first imported: a child would wait for ever for the rest of a module. A fork
# takes it before the others, which a finaliser may need in mid-import.
IMPORTING = threading.RLock()
os.register_at_fork(before=IMPORTING.acquire, after_in_parent=IMPORTING.release, after_in_child=IMPORTING.release)


class Library:
    """Machine code that stays mapped for as long as this object lives."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        while code:
            start = len(code) - 8 - int.from_bytes(code[-8:], "little")
            builder.add_object_img(code[start:-8])
            code = code[:start]
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        with COMPILING:
            number = next(_library_numbers)
            self._handle = builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"anyshape{number}")

    def __getitem__(self, name: str) -> int:
        return self._handle[name]


def compile_module(module: Module, target: Target) -> bytes:
    """Returns object files, each followed by its length. A large module is compiled in parts, in parallel."""
    threads = min(settings.thread_count(), _MOST_PARTS)
    parts = module.parts(threads, _LEAST_LINES_IN_PART)
    with COMPILING:
        machine = _machine(target)
        objects = {part: _routines.get((part.text, machine), b"") if part.is_routine else b"" for part in parts}
        missing, jobs = [part for part in parts if not objects[part]], dict[Part, _Emission]()
        for part in missing:
            if threads > 1 and part is not missing[-1] and part.text.count("\n") >= _LEAST_LINES_IN_PART:
                # After a Ctrl-C this runs on by itself, so no later compilation gets its machine.
                jobs[part] = _Emission(part.text, _new_machine(target, part.is_optimised))
                jobs[part].start()
            else:
                jobs[part] = _Emission(part.text, machine if part.is_optimised else _new_machine(target, False))
        for part, job in sorted(jobs.items(), key=lambda pair: pair[1].has_thread):
            objects[part] = job.result()
            if part.is_routine:
                _routines[part.text, machine] = objects[part]
        while len(_routines) > _MOST_ROUTINES:
            del _routines[next(iter(_routines))]
    return b"".join(code + len(code).to_bytes(8, "little") for code in objects.values())


class _Emission:
    """Emits the machine code of one part of a module, on a thread of its own if `start` is called."""

    def __init__(self, text: str, machine: Any) -> None:
        self._emission = UnlockedEmission(machine, _optimised(text, machine))
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with suppress(RuntimeError):  # With no thread to be had, `result` does the work.
            (thread := threading.Thread(target=self._emission.run, name="anyshape compiler")).start()
            self._thread = thread

    @property
    def has_thread(self) -> bool:
        return self._thread is not None

    def result(self) -> bytes:
        if self._thread:
            self._thread.join()
        else:
            self._emission.run()
        return self._emission.take_code()


def cache_key(target: Target, *parts: str) -> str | None:
    return disk_cache.key_of(llvmlite.__version__, str(llvm.llvm_version_info), repr(target), *parts)


def compile_or_fetch(module: Module, target: Target) -> bytes:
    """Compiles a module through the disk cache, with the module's text as the key."""
    code = disk_cache.get(key := cache_key(target, "module", str(module)))
    if code is None:
        disk_cache.put(key, code := compile_module(module, target))
    return code


def _optimised(text: str, machine: Any) -> Any:
    """The IR is already vectorised and hoisted: a full pipeline would triple the time and gain nothing."""
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return parsed


def _new_machine(target: Target, optimises: bool = True) -> Any:
    if target in runnable_targets().values():  # The other targets would cost megabytes of memory.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, 2 if optimises else 0, "pic", "small")


_machine = cache(_new_machine)


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps 10 KB of each library that it has ever held, so it is retired, and goes with its last library."""
    return llvm.create_lljit_compiler(_new_machine(next(iter(runnable_targets().values()))), use_jit_link=True)
