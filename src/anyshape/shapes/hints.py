"""Size hints, for choices that are right at any size. The shape environment cannot see them, so no guard uses them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from anyshape.errors import ArgumentError
from anyshape.shapes.environment import current_environment
from anyshape.shapes.expr import Size, Symbol, evaluate, symbols_of
from anyshape.shapes.numbers import SymInt, size_of_number

_overrides: ContextVar[Mapping[Symbol, int]] = ContextVar("anyshape_hints")


@contextmanager
def hinting(overrides: Mapping[Symbol, int]) -> Iterator[None]:
    token = _overrides.set(overrides)
    try:
        yield
    finally:
        _overrides.reset(token)


def optimization_hint(size: Any, fallback: int = 8192) -> int:
    """Returns a likely value of the size, without a guard. The code must be right for every other value too.

    Each symbol counts as its `hint_override`, or else its value in the traced call, or else `fallback`.
    """
    if not isinstance(size, SymInt):
        if not isinstance(plain := size_of_number(size), int):
            raise ArgumentError(f"optimization_hint takes a size, not {type(size).__name__}")
        return plain
    environment = current_environment()
    given = {**environment.examples, **simplified_hints(_overrides.get({}))}

    def guess(symbol: Symbol) -> int:
        low, high = environment.range_of(symbol)
        return given.get(symbol, int(min(max(fallback, low), high)))

    expression = environment.simplify(size.size)
    found = hinted(expression, {symbol: guess(symbol) for symbol in symbols_of(expression)})
    return fallback if found is None else found


def simplified_hints(overrides: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """Moves each hint to the symbol that has replaced its own."""
    pairs = ((current_environment().simplify(symbol), hint) for symbol, hint in overrides.items())
    return {symbol: hint for symbol, hint in pairs if isinstance(symbol, Symbol)}


def hinted(size: Size, hints: Mapping[Symbol, int]) -> int | None:
    """Evaluates the size on the hints. Returns None if a symbol has no hint, or a divisor is zero."""
    try:
        return evaluate(size, hints)
    except (KeyError, ZeroDivisionError):
        return None
