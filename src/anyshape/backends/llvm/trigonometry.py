"""The trigonometric functions of float32 vectors and their inverses, to within a few units in the last place.

Each table holds a minimax fit in `x**2`, highest power first, of the function and on the interval in its comment.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from anyshape.backends.llvm.ir import Value, Variable, widened
from anyshape.backends.llvm.transcendental import call_math_library, polynomial

# (sin(x) / x - 1) / x**2 and (cos(x) - 1) / x**2 for |x| <= pi / 4
_SIN = (-0.000195147833, 0.00833215715, -0.166666546)
_COS = (2.43829186e-05, -0.00138866748, 0.0416666201, -0.499999997)
# (atan(x) / x - 1) / x**2 for |x| <= 1
_ATAN = (0.00292067901, -0.016367877, 0.0432117811, -0.0755220782, 0.106660018, -0.142110546, 0.199937728, -0.333331527)
# (asin(x) / x - 1) / x**2 for |x| <= 1 / 2
_ASIN = (0.0421663461, 0.0241794939, 0.0454703799, 0.0749529761, 0.166667525)

_ROUNDER = 1.5 * 2**52  # Adding it leaves the nearest integer in the low bits.
_HUGE = 2.0**28
_QUARTER_HIGH = math.floor(math.pi / 2 * 2**24) / 2**24  # Its product with an integer up to `_HUGE` is exact.
_QUARTER_LOW = (math.pi / 2 - _QUARTER_HIGH) + math.cos(math.pi / 2)  # The cosine is what a float64 lacks of pi / 2.


def _odd(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    return (polynomial(square, coefficients) * square).multiply_add(x, x)


def _sign_of(x: Value) -> Value:
    return x.cast("bitcast", "i32") & -(2**31)


def _with_sign_flipped(x: Value, sign: Value) -> Value:
    return x.cast("bitcast", "i32").binary("xor", sign).cast("bitcast", "float")


def _periodic(name: str, x: Value) -> Value:
    """Reduces the angle in float64. The maths library takes a huge one, which needs hundreds of bits of pi."""
    magnitude = x.intrinsic("fabs")
    wide = magnitude.cast("fpext", "double")
    shifted = wide.multiply_add(2 / math.pi, _ROUNDER)
    whole, quarters = shifted - _ROUNDER, shifted.cast("bitcast", "i64").cast("trunc", "i32")
    rest = whole.multiply_add(-_QUARTER_LOW, whole.multiply_add(-_QUARTER_HIGH, wide)).cast("fptrunc", "float")
    square = rest * rest
    sine, cosine = _odd(rest, square, _SIN), polynomial(square, _COS).multiply_add(square, 1.0)
    quarters = quarters + 1 if name == "cos" else quarters
    found = _with_sign_flipped(((quarters << 31) < 0).select(cosine, sine), (quarters >> 1) << 31)
    result, is_huge = Variable(found if name == "cos" else _with_sign_flipped(found, _sign_of(x))), magnitude > _HUGE
    with x.function.when(is_huge.any()):
        result.set(is_huge.select(call_math_library(name, x), result.get()))
    return result.get()


def atan2(y: Value, x: Value) -> Value:
    y, x = widened(y, x)
    height, width = y.intrinsic("fabs"), x.intrinsic("fabs")
    is_steep = height > width
    ratio = is_steep.select(width, height) / is_steep.select(height, width)
    ratio = height.equals(width).select((width > 0.0).cast("uitofp", "float"), ratio)  # Both may be 0, or infinite.
    angle = _odd(ratio, ratio * ratio, _ATAN)
    angle = is_steep.select(x.like(math.pi / 2) - angle, angle)
    return (_sign_of(x) < 0).select(x.like(math.pi) - angle, angle).intrinsic("copysign", y)


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """Returns whether `|x|` is over a half, and `acos(|x|)` if so, and else `asin(|x|)`."""
    magnitude = x.intrinsic("fabs")
    is_large = magnitude > 0.5
    square = is_large.select(magnitude.multiply_add(-0.5, 0.5), x * x)
    angle = _odd(is_large.select(square.intrinsic("sqrt"), magnitude), square, _ASIN)
    return is_large, is_large.select(angle + angle, angle)


def asin(x: Value) -> Value:
    is_large, angle = _small_arcsine(x)
    return is_large.select(x.like(math.pi / 2) - angle, angle).intrinsic("copysign", x)


def acos(x: Value) -> Value:
    is_large, angle = _small_arcsine(x)
    far = (x < 0.0).select(x.like(math.pi) - angle, angle)
    return is_large.select(far, x.like(math.pi / 2) - angle.intrinsic("copysign", x))


TRIGONOMETRIC_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "sin": partial(_periodic, "sin"),
    "cos": partial(_periodic, "cos"),
    "atan": lambda x: atan2(x, x.like(1.0)),
    "atan2": atan2,
    "asin": asin,
    "acos": acos,
}
