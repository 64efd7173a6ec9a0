"""Keeps host functions short, since LLVM takes more than twice as long on a function of twice the length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from anyshape.backends.host.abi import Status
from anyshape.backends.llvm.ir import Function, Module, leave_if

T = TypeVar("T")

_ITEMS_IN_PART = 48
_MOST_OPTIMISED_LINES = 400


def host_function(module: Module, name: str, parameters: Sequence[str]) -> Function:
    """Returns a function that gives a status. Its code runs once in a call, so a long one is not worth optimising."""
    function = Function(module, name, parameters, "i64")
    function.optimised_up_to = _MOST_OPTIMISED_LINES
    return function


def in_parts(function: Function, items: Sequence[T], length: int = 0) -> Iterator[tuple[Function, Sequence[T]]]:
    """Yields runs of the items, of at least this length, each with the function in which to emit its code.

    That is `function` itself if the items are few. Otherwise it is a new one with the same parameters, which
    `function` calls, and whose status it returns unless that is `DONE`.
    """
    length = max(length, _ITEMS_IN_PART)
    if len(items) <= length:
        yield function, items
        return
    module, parameters = function.module, [parameter.element for parameter in function.parameters]
    for start in range(0, len(items), length):
        part = host_function(module, f"{function.name}_part{len(module.functions)}", parameters)
        part.optimised_up_to = 0  # Together they are long.
        yield part, items[start : start + length]
        part.leave(Status.DONE)
        status = function.call(part.name, function.parameters, "i64")
        leave_if(status.differs(Status.DONE), status)
