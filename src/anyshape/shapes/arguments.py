"""Sizes and floats among the arguments of an operator, which may be nested in tuples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from anyshape.shapes.expr import Expr, Size
from anyshape.shapes.floats import Real, float_of


def sizes_in(argument: Any) -> Iterator[Expr]:
    """Yields the symbolic sizes in an argument, and the bits of its symbolic floats."""
    if isinstance(argument, tuple):
        for item in argument:
            if type(item) is not int:  # Most items are ints, and a generator for each would dominate the cost.
                yield from sizes_in(item)
    elif isinstance(argument, Real):
        yield from sizes_in(argument.bits)
    elif isinstance(argument, Expr):
        yield argument


def is_symbolic(argument: Any) -> bool:
    return next(sizes_in(argument), None) is not None


def map_sizes(argument: Any, replace: Callable[[Expr], Size]) -> Any:
    if isinstance(argument, tuple):
        return tuple([item if type(item) is int else map_sizes(item, replace) for item in argument])
    if isinstance(argument, Real):
        bits = map_sizes(argument.bits, replace)
        return float_of(bits) if isinstance(bits, int) else Real(bits)
    return replace(argument) if isinstance(argument, Expr) else argument
