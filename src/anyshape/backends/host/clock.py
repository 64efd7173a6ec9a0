"""`tick(frame, word, tasks)`: if any task ran, adds the time since the last tick to a word of the call's clock."""

from __future__ import annotations

import time

from anyshape.backends.host import abi
from anyshape.backends.llvm.ir import Function, Module, Pointer


def define_tick(module: Module) -> None:
    function = Function(module, "tick", ["ptr", "i64", "i64"], "void")
    frame, (word, tasks) = Pointer(function.parameters[0], "i64"), function.parameters[1:]
    with function.when((frame + abi.CLOCK).load().differs(0)), function.when(tasks > 0):
        clock, timespec = Pointer((frame + abi.CLOCK).of("ptr").load(), "i64"), function.stack("i64", 2)
        function.call("clock_gettime", [function.constant(time.CLOCK_MONOTONIC, "i32"), timespec], "i32")
        now = timespec.load() * 10**9 + (timespec + 1).load()
        (clock + word).store((clock + word).load() + now - (clock + abi.CLOCK_LAST).load())
        (clock + abi.CLOCK_LAST).store(now)
