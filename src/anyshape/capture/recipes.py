"""Takes apart a function, a `partial` or the like that traced code has made, so that each call can make its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from functools import WRAPPER_ASSIGNMENTS, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from anyshape.capture.origins import Origin, origin_of
from anyshape.capture.state.sources import ABSENT, Attribute
from anyshape.introspect.rewriting import original_code

_FIELDS = (*WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")


class Recipe(NamedTuple):
    make: Callable[..., Any]
    parts: list[Any]


def recipe_of(value: Any) -> Recipe | None:
    kind = type(value)
    if kind is FunctionType and "<locals>" in value.__code__.co_qualname:  # Any other is as old as its module.
        make = partial(_function, original_code(value.__code__), value.__globals__)
        return Recipe(make, [value.__closure__, *(getattr(value, name) for name in _FIELDS)])
    if kind is CellType:
        return Recipe(CellType, [x for x in Attribute(value, "cell_contents").contents if x is not ABSENT])
    if kind is partial:
        return Recipe(_partial, [value.func, value.args, value.keywords, vars(value)])
    if kind is MethodType:
        return Recipe(MethodType, [value.__func__, value.__self__])
    base = next((base for base in (int, float, str, bytes) if isinstance(value, base)), None)
    if base and kind.__dictoffset__ and not isinstance(value, Enum) and origin_of(kind.__module__) is Origin.USER:
        return Recipe(partial(_with_attributes, base, value), [vars(value)])
    return None


def with_factory(mapping: defaultdict[Any, Any], factory: Callable[[], Any]) -> defaultdict[Any, Any]:
    mapping.default_factory = factory
    return mapping


def _with_attributes(base: Any, value: object, attributes: dict[str, Any]) -> Any:
    vars(made := base.__new__(type(value), *base.__getnewargs__(value))).update(attributes)
    return made


def _function(code: CodeType, scope: dict[str, Any], cells: tuple[CellType, ...] | None, *fields: Any) -> FunctionType:
    function = FunctionType(code, scope, closure=cells)
    for name, value in zip(_FIELDS, fields, strict=True):
        setattr(function, name, value)
    return function


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any], attributes: dict[str, Any]) -> Any:
    made: Any = partial(function)
    made.__setstate__((function, args, keywords, attributes))
    return made
