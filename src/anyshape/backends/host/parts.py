"""Keeps host functions short, since LLVM takes more than twice as long on a function of twice the length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from anyshape.backends.host.abi import Status
from anyshape.backends.llvm.ir import Function, leave_if

T = TypeVar("T")

_MOST_ITEMS = 48


def in_parts(function: Function, items: Sequence[T]) -> Iterator[tuple[Function, Sequence[T]]]:
    """Yields runs of the items, each with the function in which to emit its code.

    That is `function` itself if the items are few. Otherwise it is a new one with the same parameters, which
    `function` calls, and whose status it returns unless that is `DONE`.
    """
    if len(items) <= _MOST_ITEMS:
        yield function, items
        return
    module, parameters = function.module, [parameter.element for parameter in function.parameters]
    for start in range(0, len(items), _MOST_ITEMS):
        part = Function(module, f"{function.name}_part{len(module.functions)}", parameters, "i64")
        yield part, items[start : start + _MOST_ITEMS]
        part.leave(Status.DONE)
        status = function.call(part.name, function.parameters, "i64")
        leave_if(status.differs(Status.DONE), status)
