"""All that anyshape takes from llvmlite beyond its documented interface."""

from __future__ import annotations

import ctypes
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from anyshape.system.versions import relying_on

with relying_on("llvmlite", llvmlite.__version__):
    _api = llvm.ffi.lib
    LLVM_LOCK = _api._lock  # llvmlite takes it for each call.
    _emit = _api.LLVMPY_TargetMachineEmitToMemory._cfn
    _start, _size, _dispose = _api.LLVMPY_GetBufferStart, _api.LLVMPY_GetBufferSize, _api.LLVMPY_DisposeMemoryBuffer
    llvm.create_new_module_pass_manager, llvm.JITLibraryBuilder  # noqa: B018  An old release lacks them.


class UnlockedEmission:
    """`machine.emit_object(module)` in two steps, of which the long one takes no lock.

    That is safe where the module has a context of its own, and no other thread is using the machine.
    """

    def __init__(self, machine: Any, module: Any) -> None:
        self._machine, self._module = machine, module
        self._error, self._buffer = ctypes.c_char_p(), None

    def run(self) -> None:
        self._buffer = _emit(self._machine, self._module, 1, ctypes.byref(self._error))

    def take_code(self) -> bytes:
        if not self._buffer:
            raise RuntimeError(self._error.value)
        code = ctypes.string_at(_start(self._buffer), _size(self._buffer))
        _dispose(self._buffer)
        return code
