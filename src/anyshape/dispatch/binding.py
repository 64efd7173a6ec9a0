"""Turns the arguments of a Python call into one checked value for each argument of a schema."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from anyshape.dispatch.schema import Schema, Type
from anyshape.errors import ArgumentError
from anyshape.shapes import Expr, SymInt, simplify, specialise

Converter: TypeAlias = Callable[[Any], Any]


class Mismatch(Exception):
    """A value is not of the type that a converter accepts."""


class BindingError(ArgumentError):
    """A call does not fit the operator's schema."""


def _size(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, Expr | SymInt):
        return simplify(value.size if isinstance(value, SymInt) else value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    raise Mismatch


def scalar(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return float(value) if isinstance(value, float | np.floating) else _size(value)


def _float(value: Any) -> float:
    value = scalar(value)
    return float(specialise(value) if isinstance(value, Expr) else value)


def instance_of(*kinds: type) -> Converter:
    def convert(value: Any) -> Any:
        if isinstance(value, kinds):
            return value
        raise Mismatch

    return convert


# The tensor layer adds its own types.
CONVERTERS: dict[str, Converter] = {
    "SymInt": _size,
    "int": lambda value: specialise(_size(value)),
    "float": _float,
    "Scalar": scalar,
    "bool": lambda value: bool(instance_of(bool, np.bool_)(value)),
    "str": instance_of(str),
}


def _converter(kind: Type, numbers_as_tensors: bool) -> Converter:
    if kind.element is None:
        return CONVERTERS["Tensor or number" if numbers_as_tensors and kind.name == "Tensor" else kind.name]
    element = _converter(kind.element, numbers_as_tensors)
    if kind.name == "?":
        return lambda value: None if value is None else element(value)

    def convert_list(value: Any) -> tuple[Any, ...]:
        if isinstance(value, tuple | list):
            return tuple(map(element, value))
        if kind.length is None:
            raise Mismatch
        return (element(value),) * kind.length

    return convert_list


class Binder:
    def __init__(self, schema: Schema, numbers_as_tensors: bool) -> None:
        self._schema = schema
        self._converters = [_converter(argument.type, numbers_as_tensors) for argument in schema.arguments]
        positional = [argument.type for argument in schema.arguments if not argument.keyword_only]
        self._positional = len(positional)
        # As in PyTorch, `x.view(2, 3)` stands for `x.view([2, 3])` when the list is all there is to give.
        others = [str(kind) for kind in positional if kind.name != "Tensor"]
        self._spreads = others in (["int[]"], ["SymInt[]"]) and positional[-1].name == "[]"

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        last = self._positional - 1
        if self._spreads and len(args) > last and not isinstance(args[last], tuple | list):
            args = (*args[:last], args[last:])
        if kwargs or not len(args) == self._positional == len(self._converters):
            args = self._complete(args, kwargs)
        return self.convert(args)

    def convert(self, values: tuple[Any, ...] | list[Any]) -> list[Any]:
        converted: list[Any] = []
        try:
            for convert, value in zip(self._converters, values, strict=True):
                converted.append(convert(value))
        except Mismatch:
            argument, value = self._schema.arguments[len(converted)], values[len(converted)]
            given = type(value).__name__
            if isinstance(value, tuple | list):
                given += f" of {', '.join(dict.fromkeys(type(item).__name__ for item in value)) or 'nothing'}"
            raise self._error(f"the argument `{argument.name}` must be {argument.type}, not {given}") from None
        return converted

    def _complete(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        arguments = self._schema.arguments
        if len(args) > self._positional:
            raise self._error(f"it takes {self._positional} positional arguments, but {len(args)} were given")
        for name in kwargs:
            if not any(argument.name == name for argument in arguments[len(args) :]):
                given = any(argument.name == name for argument in arguments)
                raise self._error(f"the argument `{name}` " + ("was given twice" if given else "does not exist"))
        for argument in arguments[len(args) :]:
            if not argument.has_default and argument.name not in kwargs:
                raise self._error(f"the argument `{argument.name}` is missing")
        return (*args, *(kwargs.get(argument.name, argument.default) for argument in arguments[len(args) :]))

    def _error(self, cause: str) -> BindingError:
        return BindingError(f"{self._schema.full_name}: {cause}", because=[f"its schema is {self._schema}"])
