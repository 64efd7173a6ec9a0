"""sin and cos of vectors, and the inverse trigonometric functions of float32, to within a few units in the last place.

Each table holds a minimax fit in `x**2`, highest power first, of the function and on the interval in its comment.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from anyshape.backends.llvm.ir import Value, Variable, widened
from anyshape.backends.llvm.transcendental import call_math_library, polynomial

# (sin(x) / x - 1) / x**2 and (cos(x) - 1) / x**2 for |x| <= pi / 4
_SIN = (-0.000195147833, 0.00833215715, -0.166666546)
_COS = (2.43829186e-05, -0.00138866748, 0.0416666201, -0.499999997)
# (atan(x) / x - 1) / x**2 for |x| <= 1
_ATAN = (0.00292067901, -0.016367877, 0.0432117811, -0.0755220782, 0.106660018, -0.142110546, 0.199937728, -0.333331527)
# (asin(x) / x - 1) / x**2 for |x| <= 1 / 2
_ASIN = (0.0421663461, 0.0241794939, 0.0454703799, 0.0749529761, 0.166667525)

# In float64, Taylor's series are short enough.
_SERIES = {"float": (_SIN, _COS)} | {
    "double": tuple(tuple((-1) ** n / math.factorial(2 * n + odd) for n in range(8, 0, -1)) for odd in (1, 0))
}
_QUARTER_TURN = Fraction(0x3243F6A8885A308D313198A2E03707344A4093822299F31D0, 2**193)


def _odd(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    return (polynomial(square, coefficients) * square).multiply_add(x, x)


def _bits_of(x: Value) -> Value:
    return x.cast("bitcast", "i32" if x.element == "float" else "i64")


def _reduced(angle: Value, bits: int, parts: int) -> tuple[Value, Value]:
    """Returns the nearest count of quarter turns, in the low bits of an integer, and the rest of the angle.

    A quarter turn is taken off in parts of so few bits that their products with the count are exact, and then the rest.
    """
    rounder = 1.5 * 2 ** (23 if angle.element == "float" else 52)
    shifted, left = angle.multiply_add(2 / math.pi, rounder), _QUARTER_TURN
    whole = shifted - rounder
    for number in range(1, parts + 1):
        unit = Fraction(2) ** (1 - bits * number)
        part = round(left / unit) * unit
        angle, left = whole.multiply_add(-float(part), angle), left - part
    return _bits_of(shifted), whole.multiply_add(-float(left), angle)


def sine_or_cosine(name: str, x: Value) -> Value:
    """Takes float64 too. The maths library gets a huge angle, whose reduction needs hundreds of bits of pi."""
    function, magnitude, is_narrow = x.function, x.intrinsic("fabs"), x.element == "float"
    quarters, rest = map(Variable, _reduced(magnitude, 12 if is_narrow else 33, 3))
    if is_narrow:
        with function.when((is_large := magnitude > 2.0**12).any()):
            count, remainder = _reduced(magnitude.cast("fpext", "double"), 25, 1)
            quarters.set(is_large.select(count.cast("trunc", "i32"), quarters.get()))
            rest.set(is_large.select(remainder.cast("fptrunc", "float"), rest.get()))
    angle, count, top = rest.get(), quarters.get() + int(name == "cos"), 31 if is_narrow else 63
    square, (of_sine, of_cosine) = angle * angle, _SERIES[x.element]
    sine, cosine = _odd(angle, square, of_sine), polynomial(square, of_cosine).multiply_add(square, 1.0)
    sign = (count << top - 1).binary("xor", _bits_of(x) if name == "sin" else 0) & -(2**top)
    found = _bits_of(((count << top) < 0).select(cosine, sine)).binary("xor", sign)
    result, is_huge = Variable(found.cast("bitcast", x.element)), magnitude > 2.0 ** (28 if is_narrow else 20)
    with function.when(is_huge.any()):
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
    return (_bits_of(x) < 0).select(x.like(math.pi) - angle, angle).intrinsic("copysign", y)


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


FLOAT32_INVERSES: dict[str, Callable[..., Value]] = {
    "atan": lambda x: atan2(x, x.like(1.0)),
    "atan2": atan2,
    "asin": asin,
    "acos": acos,
}
