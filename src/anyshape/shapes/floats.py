"""Symbolic floats. Each is a size that holds the float's 64 bits, so guards, frames and rewrites see only integers."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anyshape.shapes.bounds import is_nonnegative
from anyshape.shapes.expr import Call, Size, Symbol
from anyshape.support.interning import intern

LARGEST = 2**63 - 1
LARGEST_NUMBER = 2**62  # The largest int argument that can be symbolic. A larger one is a constant.


def as_int64(number: int) -> int:
    """Returns the low 64 bits of the number, as a signed integer."""
    return (number + 2**63) % 2**64 - 2**63


def bits_of(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def float_of(bits: int) -> float:
    return struct.unpack("d", struct.pack("q", bits))[0]


@dataclass(frozen=True, eq=False)
class Real:
    """A float among the arguments of a node. As with a size, `==` asks whether two are the same expression."""

    bits: Size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Reports `float`, so that dtype promotion treats it as one."""
        return float

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Real) and other.bits == self.bits

    def __hash__(self) -> int:
        return hash(self.bits)

    def __repr__(self) -> str:
        return repr(self.bits)


@dataclass(frozen=True)
class Function:
    """A scalar function that never raises: like machine code, it gives NaN, infinity or a clamped value instead."""

    python: Callable[..., Any]
    result: type = float
    template: str | None = None
    takes_floats: bool = True
    keeps_sign: bool = False  # Whether the result is never below zero when no operand is.


def _saturated(rounding: Callable[[float], int]) -> Function:
    def to_integer(number: float) -> int:
        return 0 if math.isnan(number) else min(rounding(min(max(number, -(2.0**63)), 2.0**63)), LARGEST)

    return Function(to_integer, int, keeps_sign=True)


def _divide(numerator: float, divisor: float) -> float:
    return numerator / divisor if divisor else numerator * math.copysign(math.inf, divisor)


def _to_float32(number: float) -> float:
    try:
        return struct.unpack("<f", struct.pack("<f", number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


# Python calls the C library for these, and so does generated code.
LIBRARY_FUNCTIONS = (
    "acos", "asin", "atan", "atan2", "cos", "cosh", "erf", "exp", "expm1", "log", "log10", "log1p", "log2", "pow",
    "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
FUNCTIONS: dict[str, Function] = {
    "add": Function(operator.add, template="({} + {})", keeps_sign=True),
    "sub": Function(operator.sub, template="({} - {})"),
    "mul": Function(operator.mul, template="({}*{})", keeps_sign=True),
    "div": Function(_divide, template="({}/{})", keeps_sign=True),
    "neg": Function(operator.neg, template="(-{})"),
    "abs": Function(abs, keeps_sign=True),
    "min": Function(min, keeps_sign=True),
    "max": Function(max, keeps_sign=True),
    "eq": Function(operator.eq, bool, "({} == {})"),
    "lt": Function(operator.lt, bool, "({} < {})"),
    "le": Function(operator.le, bool, "({} <= {})"),
    "floor": _saturated(math.floor),
    "ceil": _saturated(math.ceil),
    "trunc": _saturated(math.trunc),
    "round": _saturated(round),
    "float": Function(float, takes_floats=False, keeps_sign=True),
    "float32": Function(_to_float32, keeps_sign=True),
    # Tests whether its operand can be computed in 64 bits.
    "fits": Function(lambda size: abs(size) <= LARGEST, bool, takes_floats=False),
    **{name: Function(getattr(math, name), keeps_sign=name in ("sqrt", "exp")) for name in LIBRARY_FUNCTIONS},
}


def call(name: str, *operands: Size) -> Size:
    """Applies a function of `FUNCTIONS`. Floats go in and out as their bits, and a bool as 0 or 1."""
    constants = [operand for operand in operands if isinstance(operand, int)]
    return _compute(name, *constants) if len(constants) == len(operands) else intern(_new_call, name, *operands)


def holds_float(atom: Size) -> bool:
    """Tells whether a size is the bits of a float."""
    if isinstance(atom, Call):
        return FUNCTIONS[atom.function].result is float
    return isinstance(atom, Symbol) and atom.is_float


def _compute(name: str, *operands: int) -> int:
    function = FUNCTIONS[name]
    try:
        result = function.python(*(map(float_of, operands) if function.takes_floats else operands))
    except (ValueError, OverflowError) as error:
        result = math.inf if isinstance(error, OverflowError) else math.nan
    return bits_of(result) if function.result is float else int(result)


def _new_call(name: str, *operands: Size) -> Call:
    function = FUNCTIONS[name]
    shown = [float_of(x) if function.takes_floats and isinstance(x, int) else x for x in operands]
    text = function.template.format(*shown) if function.template else f"{name}({', '.join(map(str, shown))})"
    has_no_sign = function.result is bool or (function.result is int and is_never_negative(operands[0]))
    ends = 0 if has_no_sign else -math.inf, 1 if function.result is bool else math.inf
    return Call(text, name, lambda *values: _compute(name, *values), ends, *operands)


def is_never_negative(bits: Size) -> bool:
    if not isinstance(bits, Call):
        return isinstance(bits, int) and bits >= 0
    if bits.function == "float":
        return is_nonnegative(bits.operands[0])
    return FUNCTIONS[bits.function].keeps_sign and all(map(is_never_negative, bits.operands))
