"""The way into a program for one trace: its guards and requirements, in native code."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.backends.host import abi
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.ir import Function, Module, Pointer
from anyshape.shapes import SizeCheck, Symbol


def entry_module(symbols: Sequence[Symbol], checks: Sequence[SizeCheck]) -> Module:
    module = Module()
    function = Function(module, "entry", ["ptr"], "i64")
    frame = Pointer(function.parameters[0], "i64")
    sizes = SizeEmitter(function, {symbol: (frame + (abi.HEADER_WORDS + i)).load() for i, symbol in enumerate(symbols)})
    for number, check in enumerate(checks):
        with function.when(~sizes.condition(check.condition)):
            (frame + abi.FAILED).store(number)
            function.leave(abi.Status.REQUIREMENT_FAILED if check.error_template else abi.Status.GUARD_FAILED)

    samples = Pointer((frame + abi.FINGERPRINT).of("ptr").load(), "i64")
    with function.loop(0, samples.load()) as sample:
        pair = samples + (sample * 2 + 1)
        with function.when(Pointer(pair.of("ptr").load(), "i64").load().differs((pair + 1).load())):
            function.leave(abi.Status.WEIGHTS_CHANGED)
    function.leave(function.call("run", [frame], "i64"))
    return module
