"""NumPy's scalars with symbolic values: an `np.float32` argument, or what `np.ceil(n / 4)` gives."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from anyshape.shapes.conditions import Condition, all_of, ge, le
from anyshape.shapes.environment import can_guard, guard
from anyshape.shapes.expr import Size, Symbol
from anyshape.shapes.floats import Real, bits_of, call
from anyshape.shapes.numbers import (
    Symbolic,
    SymBool,
    bits_of_number,
    compare_floats,
    condition_of,
    size_of_number,
    to_user,
    to_user_bool,
    to_user_float,
    value_of,
)

SYMBOLIC_TYPES = (np.int32, np.int64, np.float32, np.float64)
FLOAT_TYPES = (float, np.float32, np.float64)
BINARY_OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "divmod": np.divmod, "pow": np.power, "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


class NotSymbolic(Exception):
    """An operation has no symbolic form for these operands, so NumPy must run it on their values."""


class NumpyScalar(Symbolic):
    """It is no `SymInt` or `SymFloat`, so code that does not know of it takes its value, under a guard."""

    def __init__(self, number: Symbolic, kind: type) -> None:
        self.number: Any = number
        self.builtin, self.dtype = kind, np.dtype(kind)

    shape, ndim, size = (), 0, 1

    def value(self) -> Any:
        return self.builtin(self.number.value())

    def value_at(self, values: Mapping[Symbol, int]) -> Any:
        return self.builtin(self.number.value_at(values))

    @property
    def expression(self) -> Size | Real | None:
        return self.number.expression

    def item(self) -> Any:
        return self.number

    tolist = item

    def astype(self, dtype: Any, **options: Any) -> Any:
        try:
            return numpy_scalar(converted(self.number, np.dtype(dtype)), np.dtype(dtype).type)
        except NotSymbolic:
            return self.value().astype(dtype, **options)

    def __index__(self) -> int:
        return operator.index(self.value() if self.dtype.kind == "i" else self.builtin())

    def __bool__(self) -> bool:
        return bool(self.number)

    def __neg__(self) -> Any:
        return np.negative(self)

    def __abs__(self) -> Any:
        return np.absolute(self)

    def __invert__(self) -> Any:
        return np.invert(self)

    def __floor__(self) -> Any:
        return math.floor(self.number)

    def __ceil__(self) -> Any:
        return math.ceil(self.number)

    def __trunc__(self) -> Any:
        return math.trunc(self.number)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.number) if digits is None else round(self.value(), digits)

    def __repr__(self) -> str:
        return repr(self.value())

    def __str__(self) -> str:
        return str(self.value())


def numpy_scalar(number: Any, kind: type) -> Any:
    """Returns `kind(number)` for a number that `kind` holds exactly. A bool is decided, as a comparison of sizes is."""
    if isinstance(number, SymBool) and not can_guard(number.condition):
        return number
    if kind not in SYMBOLIC_TYPES or not isinstance(number, Symbolic):
        return kind(value_of(number))
    # A library that accepts only its own number classes names a subclass of both.
    return getattr(type(number), "numpy_class", NumpyScalar)(number, kind)


def python_number(value: Any) -> Any:
    """Returns the Python number in a symbolic NumPy scalar, and anything else as it is."""
    return value.number if isinstance(value, NumpyScalar) else value


def insist(condition: Condition) -> None:
    """Guards on the usual case. NumPy does not raise in the others, so this cannot be a requirement."""
    if not (can_guard(condition) and guard(condition)):
        raise NotSymbolic


def insist_below(bits: Size, limit: float) -> None:
    insist(compare_floats("lt", call("abs", bits), bits_of(limit)))


def converted(number: Any, dtype: np.dtype[Any]) -> Any:
    """Returns the Python number that `number` becomes in an array of this dtype."""
    if dtype.kind == "b":
        return to_user_bool(condition_of(number))
    if dtype.type not in SYMBOLIC_TYPES or (bits := bits_of_number(number)) is None:
        raise NotSymbolic
    if dtype.kind == "f":
        return to_user_float(call("float32", bits) if dtype.itemsize == 4 else bits)
    if (size := size_of_number(number)) is None:
        insist_below(bits, 2.0**62)
        size = call("trunc", bits)
    if dtype.itemsize == 4:
        insist(all_of(ge(size, -(2**31)), le(size, 2**31 - 1)))
    return to_user(size)


def _operator(name: str, ufunc: np.ufunc, is_reflected: bool) -> Callable[[NumpyScalar, Any], Any]:
    def method(self: NumpyScalar, other: Any) -> Any:
        if isinstance(other, numbers.Number | np.generic | np.ndarray):
            return ufunc(other, self) if is_reflected else ufunc(self, other)
        return getattr(self.value(), name)(other) if isinstance(other, list | tuple) else NotImplemented

    return method


for _name, _ufunc in (BINARY_OPERATORS | COMPARISONS).items():
    for _prefix in ("", "r") if _name in BINARY_OPERATORS else ("",):
        setattr(NumpyScalar, f"__{_prefix}{_name}__", _operator(f"__{_prefix}{_name}__", _ufunc, bool(_prefix)))
