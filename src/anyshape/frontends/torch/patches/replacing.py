"""For the length of a trace, a few of PyTorch's Python functions run our versions, under whatever name they are called.

A call on another thread meanwhile runs the original.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

from anyshape.graph import current_tracer
from anyshape.system.patching import SharedPatch

F = TypeVar("F", bound=Callable[..., Any])

_codes: dict[FunctionType, tuple[CodeType, CodeType]] = {}  # The original, and what stands in for it.


def _forwarding(*args: Any, **kwargs: Any) -> Any:
    target: Any = "the target"
    return target(*args, **kwargs)


def _forwarding_generator(*args: Any, **kwargs: Any) -> Any:
    target: Any = "the target"
    return (yield from target(*args, **kwargs))


def replaces(theirs: Any) -> Callable[[F], F]:
    """Ours is given the original first, and then the call's arguments."""

    def register(ours: F) -> F:
        original = FunctionType(theirs.__code__, theirs.__globals__, None, theirs.__defaults__, theirs.__closure__)
        original.__kwdefaults__ = theirs.__kwdefaults__

        def target(*args: Any, **kwargs: Any) -> Any:
            return ours(original, *args, **kwargs) if current_tracer() else original(*args, **kwargs)

        code = (_forwarding_generator if inspect.isgeneratorfunction(theirs) else _forwarding).__code__
        constants = tuple(target if constant == "the target" else constant for constant in code.co_consts)
        _codes[theirs] = theirs.__code__, code.replace(co_consts=constants)
        return ours

    return register


def _put_codes(are_ours: bool) -> None:
    for function, (original, ours) in _codes.items():
        function.__code__ = ours if are_ours else original


replaced_functions = SharedPatch(_put_codes)  # They are put back, since Dynamo and TorchScript read their code.
