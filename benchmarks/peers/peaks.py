"""The most that this machine does on our threads: float32 multiply-adds in registers, and bytes from memory."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from anyshape.backends.llvm.ir import Function, Module, Pointer, Variable
from anyshape.backends.llvm.target import current_target
from anyshape.backends.llvm.toolchain import Library, compile_module

_SUMS = 12  # Enough to hide an instruction's latency, and few enough for the registers.
_STEPS = 10**7
_BYTES = 512 << 20  # More than any cache holds.
_TRIES = 7


def measure_peaks(threads: int) -> dict[str, float]:
    """Operations a second and bytes a second, at the best of a few tries."""
    target, module = current_target(), Module()
    _define(module, "arithmetic", target.lanes, reads_memory=False)
    _define(module, "memory", target.lanes, reads_memory=True)
    library = Library(compile_module(module, target), ["arithmetic", "memory"], {})
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    # The sum touches every page. Untouched ones would all be read from one page of zeros.
    parts = [np.zeros(_BYTES // threads // 4, np.float32) + 0 for _ in range(threads)]
    reads = len(parts[0]) // (_SUMS * target.lanes)
    with ThreadPoolExecutor(threads) as pool:

        def least_seconds(function: Callable[..., Any], steps: int) -> float:
            times = []
            for _ in range(_TRIES):
                start = time.perf_counter()
                list(pool.map(lambda part: function(part.ctypes.data, steps), parts))
                times.append(time.perf_counter() - start)
            return min(times)

        operations = 2 * _SUMS * target.lanes * _STEPS * threads
        return {
            "arithmetic": operations / least_seconds(signature(library["arithmetic"]), _STEPS),
            "memory": _BYTES / least_seconds(signature(library["memory"]), reads),
        }


def _define(module: Module, name: str, lanes: int, reads_memory: bool) -> None:
    function = Function(module, name, ["ptr", "i64"])
    data, steps = Pointer(function.parameters[0], "float"), function.parameters[1]
    sums, factor = [Variable((data + number * lanes).load(lanes)) for number in range(_SUMS)], data.load(lanes)
    with function.loop(0, steps) as step:
        for number, total in enumerate(sums):
            # Each sum reads its own stretch: one stream of reads does not fill the queue to memory.
            term = (data + (steps * number + step) * lanes).load(lanes) if reads_memory else factor
            total.set(term.multiply_add(factor, total.get()))
    for number, total in enumerate(sums):
        (data + number * lanes).store(total.get())
