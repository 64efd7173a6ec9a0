"""Functions that are defined at their first call, so that a program holds one copy of their code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anyshape.backends.llvm.ir import Function, Pointer, Value


def call_shared(
    name: str, define: Callable[..., None], arguments: Sequence[Value | Pointer], returns: str = "void"
) -> Value:
    """Calls `define(*arguments)` as a function. The name and the arguments' types must determine its code."""
    values = [each.address if isinstance(each, Pointer) else each for each in arguments]
    caller, name = values[0].function, "_".join([name, *(each.element for each in arguments)])
    if name not in caller.module.functions:
        parameters = Function(caller.module, name, [value.type for value in values], returns).parameters
        pairs = zip(parameters, arguments, strict=True)
        define(*(Pointer(own, given.element) if isinstance(given, Pointer) else own for own, given in pairs))
    return caller.call(name, values, returns)
