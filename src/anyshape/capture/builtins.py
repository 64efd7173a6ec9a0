"""Versions of `len`, `int`, `math.sqrt` and the like that keep numbers symbolic, where Python's own would fix them.

All pass ordinary values through.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce, wraps
from types import ModuleType
from typing import Any

import numpy as np

from anyshape.call.library import frontend_of, frontends
from anyshape.shapes import Symbolic, SymFloat
from anyshape.shapes.floats import LIBRARY_FUNCTIONS
from anyshape.shapes.numbers import extremum, is_infinite, library_function, to_user_bool


def _is_traced(value: object) -> bool:
    return any(frontend.traced_tensor(value) is not None for frontend in frontends())


def _len(value: Any, /) -> Any:
    return value.shape[0] if _is_traced(value) and value.ndim else len(value)


def _type(value: Any, *rest: Any, **options: Any) -> type:
    return value.builtin if isinstance(value, Symbolic) else type(value, *rest, **options)


def _conversion(kind: type, symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return kind(*args, **kwargs)
        # A buffer is read when the program runs, too. An array's `item` would accept more than NumPy's `int` does.
        is_buffer = frontend_of(type(args[0])) is not None and type(args[0]) is not np.ndarray
        number = args[0].item() if is_buffer or _is_traced(args[0]) else args[0]
        return symbolic(number) if isinstance(number, Symbolic) else kind(number)

    return convert


def _extremum(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Iterator):
            args = (list(args[0]),)
        values = args[0] if len(args) == 1 else args
        if not kwargs and isinstance(values, tuple | list) and any(isinstance(x, Symbolic) for x in values):
            return reduce(partial(extremum, builtin is max), values)
        return builtin(*args, **kwargs)

    return choose


def _math_function(name: str, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    """`symbolic` gives None where it has no answer."""

    @wraps(original := getattr(math, name))
    def function(*args: Any) -> Any:
        result = symbolic(*args) if any(isinstance(x, Symbolic) for x in args) else None
        return original(*args) if result is None else result

    return function


def _log(x: Any, *base: Any) -> Any:
    return _MATH["log"](x) / _MATH["log"](*base) if base else library_function("log", x)


def _is_infinite(x: Any) -> Any:
    return isinstance(x, SymFloat) and bool(to_user_bool(is_infinite(x.bits)))


_SYMBOLIC_MATH: dict[str, Callable[..., Any]] = {
    **{name: partial(library_function, name) for name in LIBRARY_FUNCTIONS},
    "log": _log,
    "fabs": lambda x: abs(x * 1.0),
    "isnan": lambda x: bool(x != x),
    "isinf": _is_infinite,
    "isfinite": lambda x: bool(abs(x * 1.0) < math.inf),
}
_MATH = {name: _math_function(name, symbolic) for name, symbolic in _SYMBOLIC_MATH.items()}
_math_module = ModuleType("math")
vars(_math_module).update(vars(math), **_MATH)

REPLACEMENTS: dict[Any, Any] = {
    len: _len,
    min: _extremum(min),
    max: _extremum(max),
    int: _conversion(int, lambda number: math.trunc(number + 0)),
    float: _conversion(float, lambda number: number * 1.0),
    type: _type,
    math: _math_module,
    **{getattr(math, name): function for name, function in _MATH.items()},
}
