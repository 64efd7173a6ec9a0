"""Kernels that are loaded on a GPU, and the table through which host code finds them."""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections.abc import Sequence

from anyshape.backends.cuda import abi, toolchain
from anyshape.backends.cuda.routines import Source, Target
from anyshape.gpu import Device, driver
from anyshape.system.forking import process_lock

_MOST_SHARED_BYTES = 8  # The driver's number for that attribute of a function.


def target_of(device: Device) -> Target:
    return Target(device.architecture, device.processors, device.shared_bytes)


class Function:
    """A kernel on a GPU, which stays loaded for as long as this object lives."""

    def __init__(self, device: Device, name: str, binary: toolchain.Binary) -> None:
        code, text = ctypes.create_string_buffer(binary.code), ctypes.create_string_buffer(name.encode())
        with device:
            module = driver.query("cuModuleLoadData", ctypes.addressof(code))
            weakref.finalize(self, _unloadable.append, (device, module)).atexit = False
            self.handle = driver.query("cuModuleGetFunction", module, ctypes.addressof(text))
            driver.call("cuFuncSetAttribute", self.handle, _MOST_SHARED_BYTES, binary.shared_bytes)
        self.threads, self.shared_bytes = binary.threads, binary.shared_bytes


_loaded: weakref.WeakValueDictionary[tuple[Device, Source], Function] = weakref.WeakValueDictionary()
# Unloading has to wait for the GPU, so it is done when more is loaded, and not whenever the collector runs.
_unloadable: list[tuple[Device, int]] = []
_lock = process_lock()


def load_functions(device: Device, sources: Sequence[Source]) -> list[Function]:
    """Programs share the kernels that they have in common."""
    with _lock:
        found = {source: function for source in sources if (function := _loaded.get((device, source)))}
        while _unloadable:
            owner, module = _unloadable.pop()
            owner.synchronise()
            with owner:
                driver.call("cuModuleUnload", module)
        missing = [source for source in dict.fromkeys(sources) if source not in found]
        binaries = toolchain.binaries_of(missing, target_of(device), driver.query("cuDriverGetVersion"))
        for source, binary in zip(missing, binaries, strict=True):
            found[source] = _loaded[device, source] = Function(device, source.name, binary)
        return [found[source] for source in sources]


class FunctionTable:
    """Kernels with 32-bit indices are loaded at once, so that no shape waits, and 64-bit ones when first launched."""

    def __init__(self, device: Device, sources: Sequence[Source]) -> None:
        self._device, self._sources = device, sources
        self._functions: list[Function] = []
        self._words = array("q", [0] * (2 * len(sources) * abi.FUNCTION_WORDS + 1))
        self.address = self._words.buffer_info()[0]
        self.load(*range(0, 2 * len(sources), 2))

    def load(self, *entries: int) -> None:
        sources = [toolchain.with_indices(self._sources[entry // 2], 64 if entry % 2 else 32) for entry in entries]
        for entry, function in zip(entries, load_functions(self._device, sources), strict=True):
            self._functions.append(function)
            first = entry * abi.FUNCTION_WORDS
            self._words[first + abi.FUNCTION_THREADS] = function.threads
            self._words[first + abi.FUNCTION_SHARED_BYTES] = function.shared_bytes
            self._words[first + abi.FUNCTION_HANDLE] = function.handle  # Last: another thread may be looking.
