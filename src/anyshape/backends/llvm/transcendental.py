"""exp, log, tanh and erf of float32 vectors, to within a few units in the last place.

Each table holds a minimax fit, highest power first, of the function and on the interval that its comment gives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from anyshape.backends.llvm.ir import Value

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
_EXP = (0.00138146017, 0.00836871329, 0.0416683877, 0.166665207, 0.499999934)
# 2**r for |r| <= 1 / 2
_EXP2 = (0.00132646978, 0.00967151698, 0.0555073385, 0.24022242, 0.693146978, 1.0)
# (tanh(x) / x - 1) / x**2, in x**2, for |x| <= 0.625
_TANH = (-0.00571691999, 0.0206504669, -0.0537434577, 0.133314907, -0.333332839)
# erf(x) / x, in x**2, for |x| <= 0.75
_ERF = (0.00416668498, -0.0263690899, 0.112740456, -0.376119641, 1.12837909)
# log2(erfc(x)) for 0.75 <= x <= 4
_LOG2_ERFC = (0.000285299408, -0.00444063122, 0.032346595, -0.15065422, -0.918332043, -1.62749335, -0.000128390374)

_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_LN2_HIGH = 0.693359375  # So short that its product with any exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
LOG2_E = math.log2(math.e)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return reduce(lambda value, c: value.multiply_add(x, c), coefficients[1:], x.like(coefficients[0]))


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).cast("bitcast", "float")


def exp(x: Value) -> Value:
    x = x.at_least(-104.0).at_most(89.0)
    shifted = x.multiply_add(LOG2_E, _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, x))
    near_one = _polynomial(rest, _EXP).multiply_add(rest * rest, rest) + 1.0
    if x.lanes == 16:  # AVX-512 scales in one instruction.
        every_lane, usual_rounding = x.function.constant(-1, "i16"), x.function.constant(4, "i32")
        arguments = [near_one, whole, near_one, every_lane, usual_rounding]
        return x.function.call("llvm.x86.avx512.mask.scalef.ps.512", arguments, "float", 16)
    # In two steps, so that results near overflow and underflow come out right.
    exponent = shifted.cast("bitcast", "i32") - 0x4B400000
    half = exponent.binary("ashr", 1)
    return near_one * _power_of_two(half) * _power_of_two(exponent - half)


def exp2_of_nonpositive(x: Value) -> Value:
    """Returns `2**x`, and exactly zero below -126.5, so that masked scores leave no denormals."""
    x = x.at_least(-127.0)
    shifted = x + (_ROUNDER + 127)
    scale = (shifted.cast("bitcast", "i32") << 23).cast("bitcast", "float")
    return _polynomial(x - (shifted - (_ROUNDER + 127)), _EXP2) * scale


def log(x: Value) -> Value:
    is_denormal = x < 2.0**-126
    root_half = 0x3F3504F3
    bits = is_denormal.select(x * 2.0**23, x).cast("bitcast", "i32") - root_half
    exponent = bits.binary("ashr", 23).cast("sitofp", "float") - is_denormal.select(23.0, x.like(0.0))
    mantissa = ((bits & 0x7FFFFF) + root_half).cast("bitcast", "float")  # In [sqrt(1/2), sqrt(2)).
    ratio = (mantissa - 1.0) / (mantissa + 1.0)  # log(mantissa) is 2 * atanh(ratio).
    series = _polynomial(ratio * ratio, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)) * ratio
    result = exponent.multiply_add(_LN2_HIGH, exponent.multiply_add(_LN2_LOW, series))
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def tanh(x: Value) -> Value:
    magnitude, square = x.intrinsic("fabs"), x * x
    near_zero = (_polynomial(square, _TANH) * square).multiply_add(magnitude, magnitude)
    decay = exp2_of_nonpositive(magnitude * (-2 * LOG2_E))
    far = (x.like(1.0) - decay) / (decay + 1.0)
    return (magnitude < 0.625).select(near_zero, far).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    magnitude = x.intrinsic("fabs").at_most(4.0)
    far = x.like(1.0) - exp2_of_nonpositive(_polynomial(magnitude, _LOG2_ERFC))
    return (magnitude < 0.75).select(_polynomial(x * x, _ERF) * x, far.intrinsic("copysign", x))


FLOAT32_FUNCTIONS = {"exp": exp, "log": log, "tanh": tanh, "erf": erf}
