"""exp, log, pow, tanh and erf of float32 vectors, to within a few units in the last place.

Each table holds a minimax fit, highest power first, of the function and on the interval that its comment gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from anyshape.backends.llvm.ir import Value, Variable, widened

# exp(r) for |r| <= ln(2) / 2
_EXP = (0.00138146017, 0.00836871329, 0.0416683877, 0.166665207, 0.499999934, 1.0, 1.0)
# (exp(x) - 1 - x) / x**2 for |x| <= 1
_EXPM1 = (2.75705272e-6, 2.54121656e-5, 1.98476931e-4, 0.00138844704, 0.00833328288, 0.0416667818, 0.166666676, 0.5)
# 2**r for |r| <= 1 / 2
_EXP2 = (0.00132646978, 0.00967151698, 0.0555073385, 0.24022242, 0.693146978, 1.0)
# (tanh(x) / x - 1) / x**2, in x**2, for |x| <= 0.625
_TANH = (-0.00571691999, 0.0206504669, -0.0537434577, 0.133314907, -0.333332839)
# erf(x) / x, in x**2, for |x| <= 0.75
_ERF = (0.00416668498, -0.0263690899, 0.112740456, -0.376119641, 1.12837909)
# log2(erfc(x)) for 0.75 <= x <= 4
_LOG2_ERFC = (0.000285299408, -0.00444063122, 0.032346595, -0.15065422, -0.918332043, -1.62749335, -0.000128390374)
# log2(erfc(x)) / x for 0 <= x <= 4, weighted by erfc(x)
_LOG2_ERFC_FROM_ZERO = (
    0.000100213788,
    -0.0004615332,
    -0.00230231876,
    0.0294525909,
    -0.148963703,
    -0.918328638,
    -1.62791373,
)

_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_LN2_HIGH = 0.693359375  # So short that its product with any exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
LOG2_E = math.log2(math.e)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return reduce(lambda value, c: value.multiply_add(x, c), coefficients[1:], x.like(coefficients[0]))


def _reduced(x: Value, bias: int) -> tuple[Value, Value, Value]:
    """Returns the nearest `n` to `x / ln(2)`, `n + bias` in the place of an exponent, and `x - n * ln(2)`."""
    shifted = x.multiply_add(LOG2_E, _ROUNDER + bias)
    whole = shifted - (_ROUNDER + bias)
    rest = whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, x))
    return whole, shifted.cast("bitcast", "i32") << 23, rest


def exp(x: Value, has_scalef: bool = False) -> Value:
    whole, exponent, rest = _reduced(x.at_least(-104.0).at_most(89.0), 254)
    near_one = polynomial(rest, _EXP)
    if has_scalef and x.lanes >= 16:
        return _scaled(near_one, whole)
    # In two steps, so that results near overflow and underflow come out right.
    second = (x.cast("bitcast", "i32") < 0).select(2.0**-64, x.like(2.0**64))
    return near_one * (exponent - second.cast("bitcast", "i32")).cast("bitcast", "float") * second


def exp_of_nonpositive(x: Value) -> Value:
    """With no overflow to fear, the power of two can be 2**32 times too large, so that it never underflows."""
    _, exponent, rest = _reduced(x.at_least(-104.0), 127 + 32)
    return polynomial(rest, [c * 2.0**-32 for c in _EXP]) * exponent.cast("bitcast", "float")


def one_plus_exp(x: Value) -> Value:
    """With no underflow to fear, the power of two can be half too small, so that it never overflows."""
    _, exponent, rest = _reduced(x.at_least(-64.0).at_most(89.0), 127 - 1)
    return polynomial(rest, [c * 2 for c in _EXP]).multiply_add(exponent.cast("bitcast", "float"), 1.0)


def _scaled(x: Value, exponent: Value) -> Value:
    """Returns `x * 2**exponent`, by an instruction of AVX-512."""
    if x.lanes > 16:
        halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        low, high = (_scaled(x.shuffle(half), exponent.shuffle(half)) for half in halves)
        return low.shuffle(range(x.lanes), high)
    every_lane, usual_rounding = x.function.constant(-1, "i16"), x.function.constant(4, "i32")
    arguments = [x, exponent, x, every_lane, usual_rounding]
    return x.function.call("llvm.x86.avx512.mask.scalef.ps.512", arguments, "float", 16)


def exp2_of_nonpositive(x: Value) -> Value:
    """Returns `2**x`, and exactly zero below -126.5, so that masked scores leave no denormals."""
    return _exp2(x.at_least(-127.0))


def _exp2(x: Value) -> Value:
    shifted = x + (_ROUNDER + 127)
    scale = (shifted.cast("bitcast", "i32") << 23).cast("bitcast", "float")
    return polynomial(x - (shifted - (_ROUNDER + 127)), _EXP2) * scale


def log(x: Value) -> Value:
    is_denormal = x < 2.0**-126
    root_half = 0x3F3504F3
    bits = is_denormal.select(x * 2.0**23, x).cast("bitcast", "i32") - root_half
    exponent = bits.binary("ashr", 23).cast("sitofp", "float") - is_denormal.select(23.0, x.like(0.0))
    mantissa = ((bits & 0x7FFFFF) + root_half).cast("bitcast", "float")  # In [sqrt(1/2), sqrt(2)).
    ratio = (mantissa - 1.0) / (mantissa + 1.0)  # log(mantissa) is 2 * atanh(ratio).
    series = polynomial(ratio * ratio, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)) * ratio
    result = exponent.multiply_add(_LN2_HIGH, exponent.multiply_add(_LN2_LOW, series))
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def tanh(x: Value) -> Value:
    magnitude, square = x.intrinsic("fabs"), x * x
    near_zero = (polynomial(square, _TANH) * square).multiply_add(magnitude, magnitude)
    decay = exp2_of_nonpositive(magnitude * (-2 * LOG2_E))
    far = (x.like(1.0) - decay) / (decay + 1.0)
    return (magnitude < 0.625).select(near_zero, far).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    magnitude = x.intrinsic("fabs").at_most(4.0)
    far = x.like(1.0) - _exp2(polynomial(magnitude, _LOG2_ERFC))
    return (magnitude < 0.75).select(polynomial(x * x, _ERF) * x, far.intrinsic("copysign", x))


def one_plus_erf(x: Value) -> Value:
    """Beside the 1, a small `erf` needs no relative precision, so one formula serves."""
    magnitude = x.intrinsic("fabs").at_most(4.0)
    complement = _exp2(polynomial(magnitude, _LOG2_ERFC_FROM_ZERO) * magnitude)
    return (x.like(1.0) - complement).intrinsic("copysign", x) + 1.0


def expm1(x: Value) -> Value:
    near_zero = polynomial(x, _EXPM1).multiply_add(x * x, x)
    return (x.intrinsic("fabs") < 1.0).select(near_zero, exp(x) - 1.0).intrinsic("copysign", x)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    lost = ((rounded > 0.0) & (rounded < 2.0**24)).select((x - (rounded - 1.0)) / rounded, 0.0)
    return (x.intrinsic("fabs") < 2.0**-24).select(x, log(rounded) + lost)


def power(x: Value, y: Value) -> Value:
    """Works in float64, since an error in `y * log(x)` is one relative to the result. Special cases are as in C."""
    magnitude, root_half = x.intrinsic("fabs"), 0x3FE6A09E667F3BCD
    bits = magnitude.cast("fpext", "double").cast("bitcast", "i64") - root_half
    exponent = (bits >> 32).cast("trunc", "i32").binary("ashr", 20).cast("sitofp", "float")
    # The logarithms of zero, infinity and NaN.
    exponent = (magnitude < math.inf).select((magnitude > 0.0).select(exponent, -math.inf), magnitude)
    mantissa = ((bits & (2**52 - 1)) + root_half).cast("bitcast", "double")
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = polynomial(ratio * ratio, [2 * LOG2_E / n for n in range(13, 0, -2)])
    logarithm = series.multiply_add(ratio, exponent.cast("fpext", "double")) * y.cast("fpext", "double")
    logarithm, rounder = logarithm.at_least(-200.0).at_most(200.0), 1.5 * 2**52 + 1023
    shifted = logarithm + rounder
    rest = polynomial(logarithm - (shifted - rounder), [math.log(2) ** n / math.factorial(n) for n in range(8, -1, -1)])
    result = (rest * (shifted.cast("bitcast", "i64") << 52).cast("bitcast", "double")).cast("fptrunc", "float")

    # From 2**24 on, every float32 is even.
    size = (y.intrinsic("fabs") < 2.0**24).select(y, 0.0)
    whole = size.cast("fptosi", "i32")
    is_whole = whole.cast("sitofp", "float").equals(size)
    result = (y.equals(0.0) | x.equals(1.0) | (x.equals(-1.0) & y.equals(y))).select(1.0, result)
    result = (is_whole & ((whole << 31) < 0)).select(result.intrinsic("copysign", x), result)
    return (~is_whole & (x < 0.0) & (x > -math.inf)).select(math.nan, result)


def fmod(x: Value, divisor: Value) -> Value:
    """In float64 a quotient below 2**24 has the right whole part, and its product with the divisor is exact."""
    x, divisor = widened(x, divisor)
    wide, step = x.cast("fpext", "double"), divisor.cast("fpext", "double")
    is_easy = ((quotient := wide / step).intrinsic("fabs") < 2.0**24) & (divisor.intrinsic("fabs") < math.inf)
    whole = is_easy.select(quotient, 0.0).cast("fptosi", "i32").cast("sitofp", "double")
    rest = Variable((wide - whole * step).cast("fptrunc", "float").intrinsic("copysign", x))
    with x.function.when((~is_easy).any()):
        rest.set(call_math_library("fmod", x, divisor))
    return rest.get()


def call_math_library(name: str, *given: Value) -> Value:
    """Calls a function of C's for each lane in turn."""
    operands = widened(*given)
    function, element, lanes = operands[0].function, operands[0].element, operands[0].lanes
    name += "f" * (element == "float")
    if not lanes:
        return function.call(name, operands, element)
    spilled = [function.stack(element, lanes) for _ in operands]
    for slot, operand in zip(spilled, operands, strict=True):
        slot.store(operand)
    with function.loop(0, lanes) as lane:
        (spilled[0] + lane).store(function.call(name, [(slot + lane).load() for slot in spilled], element))
    return spilled[0].load(lanes)


FLOAT32_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp, "expm1": expm1, "log": log, "log1p": log1p, "pow": power, "tanh": tanh, "erf": erf, "fmod": fmod,
}  # fmt: skip
