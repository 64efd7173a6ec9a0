"""Finds operators by name, since this layer may not import them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from anyshape.dispatch import Operator, all_operators, find_operator
from anyshape.dispatch.binding import BindingError


@cache
def named_operator(full_name: str) -> Operator:
    operator = find_operator(full_name)
    assert operator is not None, full_name
    return operator


class Overloads:
    """Operators of one name. A call goes to the first whose schema it fits."""

    def __init__(self, operators: list[Operator]) -> None:
        self.operators = operators

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        causes = []
        for operator in self.operators:
            try:
                return operator(*args, **kwargs)
            except BindingError as error:
                causes.append(error.cause)
        raise BindingError(f"no overload of {self.operators[0].schema.name} fits these arguments", because=causes)


def public_operator(name: str) -> Callable[..., Any] | None:
    """Returns what `anyshape.name` and `tensor.name` stand for."""
    return find_operator(f"anyshape::{name}") or _overloads(name)


@cache
def _overloads(name: str) -> Overloads | None:
    found = [operator for operator in all_operators() if operator.full_name.startswith(f"anyshape::{name}.")]
    return Overloads(found) if found else None
