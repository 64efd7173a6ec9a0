"""exp, log and tanh of float64 vectors, to within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable

from anyshape.backends.llvm.ir import Value
from anyshape.backends.llvm.transcendental import LOG2_E, polynomial

_EXPM1 = tuple(1 / math.factorial(n) for n in range(13, 1, -1))  # Taylor's series of (exp(r) - 1 - r) / r**2.
_ATANH = tuple(2 / n for n in range(21, 1, -2))  # That of (2 * atanh(s) / s - 2) / s**2, in s**2.
_ROUNDER = 1.5 * 2**52  # Adding it leaves the nearest integer in the low bits.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # The first times any exponent is exact.


def _reduced(x: Value, bias: int) -> tuple[Value, Value]:
    """Returns `n + bias` in the place of an exponent, and `expm1(x - n * ln(2))`."""
    shifted = x.multiply_add(LOG2_E, _ROUNDER + bias)
    whole = shifted - (_ROUNDER + bias)
    rest = whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, x))
    square = rest * rest
    series = polynomial(square, _EXPM1[::2]).multiply_add(rest, polynomial(square, _EXPM1[1::2]))  # Two short chains.
    return shifted.cast("bitcast", "i64") << 52, series.multiply_add(square, rest)


def exp(x: Value) -> Value:
    exponent, excess = _reduced(x.at_least(-746.0).at_most(710.0), 2046)
    # In two steps, so that results near overflow and underflow come out right.
    second = (x < 0.0).select(2.0**-512, x.like(2.0**512))
    return (excess + 1.0) * (exponent - second.cast("bitcast", "i64")).cast("bitcast", "double") * second


def tanh(x: Value) -> Value:
    exponent, excess = _reduced(x.intrinsic("fabs").at_most(20.0) * 2.0, 1023)
    scale = exponent.cast("bitcast", "double")
    grown = excess.multiply_add(scale, scale - 1.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    is_denormal, root_half = x < 2.0**-1022, 0x3FE6A09E667F3BCD
    bits = is_denormal.select(x * 2.0**52, x).cast("bitcast", "i64") - root_half
    exponent = (bits >> 32).cast("trunc", "i32").binary("ashr", 20).cast("sitofp", "double")
    exponent -= is_denormal.select(52.0, x.like(0.0))
    excess = ((bits & (2**52 - 1)) + root_half).cast("bitcast", "double") - 1.0
    ratio, half_square = excess / (excess + 2.0), excess * excess * 0.5  # log(1 + excess) is 2 * atanh(ratio).
    series = polynomial(square := ratio * ratio, _ATANH).multiply_add(square, half_square)
    result = exponent.multiply_add(_LN2_HIGH, excess - (half_square - ratio.multiply_add(series, exponent * _LN2_LOW)))
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


FLOAT64_FUNCTIONS: dict[str, Callable[..., Value]] = {"exp": exp, "log": log, "tanh": tanh}
