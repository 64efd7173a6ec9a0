"""A variant's native entry into a program: it tests size guards and requirements."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence

from anyshape.backends.host import abi
from anyshape.backends.host.parts import host_function, in_parts
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.ir import Function, Module, Pointer, leave_if
from anyshape.backends.llvm.target import Target
from anyshape.backends.llvm.toolchain import Library, compile_or_fetch
from anyshape.shapes import SizeCheck, Symbol
from anyshape.support.timing import stage

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class NativeFunction:
    """Linked host code. `call(frame address)` runs it without the GIL, and returns a status."""

    def __init__(self, code: bytes, name: str, target: Target, imports: dict[str, int], callee: object = None) -> None:
        with stage("machine code"):
            self._library = Library(code, [name], imports)
        self._callee = callee  # Its code must stay mapped.
        self.target = target
        self.address = self._library[name]
        self.call: Callable[[int], int] = _SIGNATURE(self.address)


def compile_entry(run: NativeFunction, symbols: Sequence[Symbol], checks: Sequence[SizeCheck]) -> NativeFunction:
    with stage("machine code"):
        code = compile_or_fetch(_entry_module(symbols, checks), run.target)
    return NativeFunction(code, "entry", run.target, {"run": run.address}, run)


def _test(function: Function, word_of: Mapping[Symbol, int], checks: Sequence[tuple[int, SizeCheck]]) -> None:
    frame = Pointer(function.parameters[0], "i64")
    sizes = SizeEmitter(function, {}, lambda symbol: frame + word_of[symbol])
    for number, check in checks:
        with function.when(~sizes.condition(check.condition)):
            (frame + abi.FAILED).store(number)
            function.leave(abi.Status.REQUIREMENT_FAILED if check.error_template else abi.Status.GUARD_FAILED)


def _entry_module(symbols: Sequence[Symbol], checks: Sequence[SizeCheck]) -> Module:
    module = Module()
    function = host_function(module, "entry", ["ptr"])
    frame = Pointer(function.parameters[0], "i64")
    word_of = {symbol: abi.HEADER_WORDS + position for position, symbol in enumerate(symbols)}
    # Each part computes again what its checks share with earlier ones, so the parts must be few.
    for part, numbered in in_parts(function, list(enumerate(checks)), math.isqrt(64 * len(checks))):
        _test(part, word_of, numbered)
    leave_if((frame + abi.FINGERPRINT).load().equals(abi.ONLY_GUARDS), abi.Status.WEIGHTS_CHANGED)
    function.leave(function.call("run", [frame], "i64"))
    return module
