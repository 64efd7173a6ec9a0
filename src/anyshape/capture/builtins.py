"""Versions of builtins for traced code: `len`, `int` and the like keep numbers symbolic, and `getattr` is observed.

On ordinary values they all give what Python's own give.
"""

from __future__ import annotations

import builtins
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce, wraps
from types import ModuleType
from typing import Any

import numpy as np

from anyshape.call.library import frontend_of, frontends
from anyshape.call.unreadable import UNREADABLE
from anyshape.introspect.observation import RunEagerly, current_observation
from anyshape.shapes import Symbolic, SymFloat
from anyshape.shapes.floats import LIBRARY_FUNCTIONS
from anyshape.shapes.numbers import extremum, is_infinite, library_function, to_user_bool
from anyshape.shapes.numpy_scalars import python_number
from anyshape.system.patching import Patch, Patches


def _is_traced(value: object) -> bool:
    return any(frontend.traced_tensor(value) is not None for frontend in frontends())


def _len(value: Any, /) -> Any:
    return value.shape[0] if _is_traced(value) and value.ndim else len(value)


def _type(value: Any, *rest: Any, **options: Any) -> type:
    if value is UNREADABLE:
        raise RunEagerly("the code uses an argument that is written in C")
    if len(rest) == 2 and isinstance(rest[1], dict):  # A new class belongs to the caller's module.
        rest = rest[0], {"__module__": sys._getframe(1).f_globals.get("__name__"), **rest[1]}
    return value.__class__ if isinstance(value, Symbolic) or _is_traced(value) else type(value, *rest, **options)


def _id(value: object, /) -> int:
    if isinstance(value, Symbolic) or _is_traced(value):
        raise RunEagerly("the code takes the id() of a tensor or a number that it computes or is passed")
    return id(value)


def _reflection(original: Callable[..., Any], stores: bool) -> Callable[..., Any]:
    def reflect(owner: object, name: Any, /, *rest: Any) -> Any:
        current_observation().note_attribute(owner, name, stores)
        return original(owner, name, *rest)

    return reflect


def _vars(*owner: Any) -> Any:
    if not owner:
        return sys._getframe(1).f_locals
    current_observation().note_all_attributes(*owner)
    return vars(*owner)


def _conversion(kind: type, symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return kind(*args, **kwargs)
        # A module's buffer is also read at run time. An ndarray is left out: its `item` accepts more than `int` does.
        is_buffer = frontend_of(type(args[0])) is not None and type(args[0]) is not np.ndarray
        number = args[0].item() if is_buffer or _is_traced(args[0]) else python_number(args[0])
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
    """Wraps a function of `math`. The original runs if no argument is symbolic, or if `symbolic` returns None."""

    @wraps(original := getattr(math, name))
    def function(*args: Any) -> Any:
        result = symbolic(*map(python_number, args)) if any(isinstance(x, Symbolic) for x in args) else None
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


# By the id of each original, the name of our version among the builtins. It is no identifier, so it hides nothing.
HIDDEN_NAMES: dict[int, str] = {}
HIDDEN_CLASSES: set[str] = set()


class Redirect(Patch):
    """Adds the replacement to the builtins under a hidden name, which capture/redirection.py makes functions load."""

    when = "while tracing, in the functions that the trace can reach"

    def install(self, owner: Any, name: str, original: Any) -> None:
        HIDDEN_NAMES[id(original)] = hidden = f"<traced {original.__name__}>"
        setattr(builtins, hidden, self.replacement)
        if isinstance(original, type):
            HIDDEN_CLASSES.add(hidden)


_BY_NAME: tuple[Callable[..., Any], ...] = getattr, hasattr, setattr, delattr
REFLECTION = frozenset(map(id, (*_BY_NAME, vars)))  # The profile hook is not told what these are passed.
_HIDES_NAMES = "an attribute that is used by a computed name is not guarded"
_FIXES_NUMBERS = "it fixes a symbolic number to one value"
Patches(
    Redirect("builtins:len", _len, "it fixes a traced tensor's first size"),
    Redirect("builtins:min", _extremum(min), "it guards on the order of symbolic numbers"),
    Redirect("builtins:max", _extremum(max), "it guards on the order of symbolic numbers"),
    Redirect("builtins:int", _conversion(int, lambda number: math.trunc(number + 0)), _FIXES_NUMBERS),
    Redirect("builtins:float", _conversion(float, lambda number: number * 1.0), _FIXES_NUMBERS),
    Redirect("builtins:type", _type, "the type of a symbolic number or a traced tensor is not the real one's"),
    Redirect("builtins:id", _id, "the identity of a traced tensor is not the real one's"),
    Redirect("builtins:vars", _vars, _HIDES_NAMES),
    *(Redirect(f"builtins:{x.__name__}", _reflection(x, x in (setattr, delattr)), _HIDES_NAMES) for x in _BY_NAME),
    Redirect("math:", _math_module, "its functions fix a symbolic number to one value"),
    *(Redirect(f"math:{name}", function, _FIXES_NUMBERS) for name, function in _MATH.items()),
)
