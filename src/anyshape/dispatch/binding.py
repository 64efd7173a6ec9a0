"""Turns the arguments of a Python call into one checked value for each argument of a schema."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from anyshape.dispatch.parts import CODES, Argument, Type, name_of_code
from anyshape.dispatch.schema import Schema
from anyshape.errors import ArgumentError, SchemaError
from anyshape.shapes import Expr, Real, SymFloat, SymInt, simplify, specialise, to_user, to_user_float
from anyshape.shapes.numpy_scalars import NumpyScalar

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
        return _size(value.number) if isinstance(value, NumpyScalar) else int(value)
    raise Mismatch


def scalar(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, SymFloat | Real):
        return to_user_float(value.bits)
    if isinstance(value, NumpyScalar):
        return scalar(value.number)
    return float(value) if isinstance(value, float | np.floating) else _size(value)


def _float(value: Any) -> float:
    value = scalar(value)
    return value if isinstance(value, float) else to_user(value) * 1.0 if isinstance(value, Expr) else float(value)


def _or_its_element(convert: Converter) -> Converter:
    """Extends a converter to accept a 0-d tensor in place of a number, as PyTorch does."""
    return lambda value: convert(value.item() if getattr(value, "ndim", None) == 0 else value)


def instance_of(*kinds: type) -> Converter:
    def convert(value: Any) -> Any:
        if isinstance(value, kinds):
            return value
        raise Mismatch

    return convert


# The tensor layer adds its own types.
CONVERTERS: dict[str, Converter] = {
    "SymInt": _or_its_element(_size),
    "int": lambda value: specialise(_size(value)),
    "float": _float,
    "Scalar": _or_its_element(scalar),
    "bool": lambda value: bool(instance_of(bool, np.bool_)(value)),
    "str": instance_of(str),
}
# The classes of the values that a kernel gets for each type, the usual one first. The tensor layer adds its own.
PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "SymInt": (int, SymInt),
    "int": (int,),
    "float": (float,),
    "Scalar": (float, int, bool, SymInt),
    "bool": (bool,),
    "str": (str,),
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


def _ready_types(kind: Type, numbers_as_tensors: bool) -> frozenset[type]:
    """Returns the classes whose exact instances need no conversion."""
    if kind.name == "?" and kind.element is not None:
        return _ready_types(kind.element, numbers_as_tensors) | {type(None)}
    numbers = PYTHON_TYPES["Scalar"] if numbers_as_tensors and kind.name == "Tensor" else ()
    return frozenset((*PYTHON_TYPES.get(kind.name, ()), *numbers)) - {SymInt}


def describe(value: Any) -> str:
    """Names the class of a value for an error message, so that another library's `Tensor` does not read as ours."""
    package, name = str(type(value).__module__).partition(".")[0], type(value).__name__
    if isinstance(value, tuple | list):
        return f"{name} of {', '.join(dict.fromkeys(map(describe, value))) or 'nothing'}"
    return "None" if value is None else name if package in ("builtins", "anyshape") else f"{package}.{name}"


class Binder:
    def __init__(self, schema: Schema, numbers_as_tensors: bool = False) -> None:
        self.schema, self.numbers_as_tensors = schema, numbers_as_tensors
        arguments = schema.arguments
        if schema.variadic:
            raise SchemaError(f"{schema.full_name}: an operator cannot take `...`", fix="take a list instead")
        for argument in (*arguments, *schema.returns):
            if argument.type.base not in CONVERTERS:
                usable = ", ".join(name for name in CONVERTERS if name.isidentifier())
                raise SchemaError(
                    f"{schema.full_name}: an operator cannot take or return the type {argument.type}",
                    because=[f"the usable types are {usable}, and their lists and optionals"],
                )
        self.converters = [_converter(argument.type, numbers_as_tensors) for argument in arguments]
        self.ready_types = [_ready_types(argument.type, numbers_as_tensors) for argument in arguments]
        self.defaults = tuple(map(self._default, arguments, self.converters))
        self._position_of = {argument.name: i for i, argument in enumerate(arguments)}
        # A call with this many positional arguments needs no others.
        self._enough = max((i + 1 for i, argument in enumerate(arguments) if not argument.has_default), default=0)
        positional = [argument.type for argument in arguments if not argument.keyword_only]
        self._positional = len(positional)
        # As in PyTorch, `x.view(2, 3)` means `x.view([2, 3])` if the list is the only non-tensor positional argument.
        others = [str(kind) for kind in positional if kind.name != "Tensor"]
        self._spreads = others in (["int[]"], ["SymInt[]"]) and positional[-1].name == "[]"
        # This many positional arguments, with the remaining defaults, make a complete call.
        self.usual_count = None if self._spreads or self._enough > self._positional else self._positional

    def complete(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Returns one unconverted value for each argument of the schema."""
        last = self._positional - 1
        if self._spreads and len(args) > last and not isinstance(args[last], tuple | list):
            args = (*args[:last], args[last:])
        if len(args) > self._positional:
            raise self._error(f"it takes {self._positional} positional arguments, but {len(args)} were given")
        return self.fill(args, kwargs)

    def fill(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Appends the keyword arguments and the defaults to `args`, which may include keyword-only arguments."""
        count = len(args)
        values = [*args, *self.defaults[count:]]
        for name, value in kwargs.items():
            position = self._position_of.get(name, -1)
            if position < count:
                raise self._error(f"the argument `{name}` " + ("does not exist" if position < 0 else "was given twice"))
            values[position] = value
        for argument in self.schema.arguments[count : self._enough]:
            if not argument.has_default and argument.name not in kwargs:
                raise self._error(f"the argument `{argument.name}` is missing")
        return values

    def convert(self, values: Sequence[Any]) -> list[Any]:
        if len(values) != len(self.converters):
            raise self._error(f"it takes {len(self.converters)} arguments, but {len(values)} were given")
        try:
            return [convert(value) for convert, value in zip(self.converters, values, strict=True)]
        except Mismatch:
            raise self.mismatch(values) from None

    def mismatch(self, values: Sequence[Any]) -> BindingError:
        """Returns the error that names the first value which does not convert."""
        for argument, convert, value in zip(self.schema.arguments, self.converters, values, strict=True):
            try:
                convert(value)
            except Mismatch:
                return self._error(f"the argument `{argument.name}` must be {argument.type}, not {describe(value)}")
        return self._error("an argument has the wrong type")

    def _default(self, argument: Argument, convert: Converter) -> Any:
        def decode(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(decode, value))
            if value is None or argument.type.base not in CODES:
                return value
            if (name := name_of_code(argument.type.base, value)) is None:
                raise SchemaError(f"{self.schema.full_name}: the default of `{argument}` is not one that we support")
            if name == "bfloat16":
                import ml_dtypes  # noqa: F401  (teaches NumPy the name)
            return np.dtype(name) if argument.type.base == "ScalarType" else name

        return convert(decode(argument.default)) if argument.has_default else None

    def _error(self, cause: str) -> BindingError:
        return BindingError(f"{self.schema.full_name}: {cause}", because=[f"its schema is {self.schema}"])
