"""Rarer pointwise functions, as formulas of the common ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anyshape.frontends.torch.aten.complex_arithmetic import hypot_in_float64
from anyshape.frontends.torch.aten.slopes import with_slopes
from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, Translation, ours, translates
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.bits import shift_left
from anyshape.ops.creation import filled
from anyshape.ops.pointwise import convert, where
from anyshape.ops.rules import require_floating, require_same_dtype
from anyshape.tensor import DEFAULT_FLOAT, DType, Tensor, result_type

_LARGE = 2.0**28  # From this size on, `x * x + 1` rounds to `x * x`.


def _asinh(x: Tensor) -> Tensor:
    size = where(x < 0, -x, x)
    near, far = size.clamp_max(_LARGE), size.clamp_min(_LARGE)
    result = where(
        size > _LARGE, far.log() + math.log(2), (near + near * near / (1 + (near * near + 1).sqrt())).log1p()
    )
    return where(x < 0, -result, result)


def _acosh(x: Tensor) -> Tensor:
    above, far = x.clamp_max(_LARGE) - 1, x.clamp_min(_LARGE)
    return where(x > _LARGE, far.log() + math.log(2), (above + above.sqrt() * (above + 2).sqrt()).log1p())


def _sinc(x: Tensor) -> Tensor:
    angle = where(x == 0, 1, x) * math.pi
    return where(x == 0, 1, angle.sin() / angle)


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


def _slope_of_logit(x: Tensor, eps: float | None = None) -> Tensor:
    low, outside = (eps, 0) if eps is not None and eps >= 0 else (0, math.nan)
    return where((x < low) | (x > 1 - low), outside, 1 / (x * (1 - x)))


def _entropy(x: Tensor) -> Tensor:
    return where(x < 0, -math.inf, where(x == 0, 0, -x * x.log()))


def _of_one(formula: Translation) -> Translation:
    return lambda x, *args: in_floats(x, lambda x: formula(x, *args))


def _of_two(formula: Callable[[Tensor, Tensor], Tensor]) -> Translation:
    """Translates a binary formula. Either operand may be a number, and integers become floats."""

    def translation(*operands: Any) -> Tensor:
        dtype = result_type(operands)
        dtype = dtype if dtype.is_floating_point else DEFAULT_FLOAT
        tensors = (x if isinstance(x, Tensor) else filled((), x, DType.float64) for x in operands)
        return convert(formula(*(convert(x, dtype.arithmetic) for x in tensors)), dtype)

    return translation


def _times_logarithm(logarithm: Translation, pole: int) -> Translation:
    """Zero times a logarithm that is not finite is zero."""
    return with_slopes(
        lambda x, y: where((x == 0) & (y == y), 0, x * logarithm(y)),
        lambda x, y: where((x == 0) & (y <= pole), 0, logarithm(y)),
        lambda x, y: x / (y - pole),
    )


TRANSLATIONS |= {
    "asinh": _of_one(_asinh),
    "acosh": _of_one(with_slopes(_acosh, lambda x: (x * x - 1).rsqrt())),
    "atanh": _of_one(lambda x: (x.log1p() - (-x).log1p()) / 2),
    "sinc": _of_one(_sinc),
    "logit": _of_one(with_slopes(_logit, _slope_of_logit)),
    "special_entr": _of_one(with_slopes(_entropy, lambda x: -1 - x.log())),
    "deg2rad": _of_one(lambda x: x * (math.pi / 180)),
    "rad2deg": _of_one(lambda x: x * (180 / math.pi)),
    "angle": _of_one(lambda x: where(x < 0, math.pi, where(x == x, 0, x))),
    "xlogy": _of_two(_times_logarithm(ours("log"), 0)),
    "special_xlog1py": _of_two(_times_logarithm(ours("log1p"), -1)),
    "sgn": ours("sign"),
    "isposinf": lambda x: x.isinf() & (x > 0),
    "isneginf": lambda x: x.isinf() & (x < 0),
}


@translates("heaviside")
def _heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    require_same_dtype("heaviside", x, at_zero)
    return where(x == 0, at_zero, convert(x > 0, x.dtype))


@translates("hypot")
def _hypot(x: Tensor, other: Tensor) -> Tensor:
    if result_type((x, other)) is DType.float64 or not result_type((x, other)).is_floating_point:
        raise NotTranslated
    return hypot_in_float64(x, other)


def _logaddexp2(x: Tensor, other: Tensor) -> Tensor:
    dtype = result_type((x, other))
    require_floating("logaddexp2", x.new_empty((), dtype=dtype))
    return convert((x.double() * math.log(2)).logaddexp(other.double() * math.log(2)) / math.log(2), dtype)


TRANSLATIONS["logaddexp2"] = with_slopes(
    _logaddexp2, lambda x, y: 1 / (1 + (y - x).exp2()), lambda x, y: 1 / (1 + (x - y).exp2())
)


@translates("pow")
def _power(x: Any, exponent: Any) -> Tensor:
    dtype = result_type((x, exponent))
    if dtype.is_floating_point or not isinstance(exponent, Tensor):
        return ours("pow")(x, exponent)
    if isinstance(x, Tensor) or x != 2:
        raise NotTranslated
    return shift_left(1, convert(exponent, dtype))
