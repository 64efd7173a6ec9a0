"""Arithmetic, comparisons and activations."""

from __future__ import annotations

from typing import Any

from anyshape.errors import ArgumentError
from anyshape.frontends.torch.aten.slopes import with_gradients, with_slopes
from anyshape.frontends.torch.aten.table import TRANSLATIONS, Translation, ours, same_as_ours, translates
from anyshape.ops.arithmetic import clamp, in_floats
from anyshape.ops.bits import shift_left, shift_right
from anyshape.ops.pointwise import where
from anyshape.ops.rules import axis_of, require_floating, require_same_dtype
from anyshape.shapes import any_of, eq, floor_div, mod, product, require
from anyshape.tensor import Tensor

same_as_ours("""
    acos asin atan atan2.default
    abs bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos div eq erf exp expm1
    floor floor_divide fmod ge gelu gt isclose isfinite isinf isnan le leaky_relu lerp log log1p log2 logical_and
    logical_not logical_or logical_xor lt masked_fill maximum minimum mul ne neg relu remainder
    round.default sigmoid sign silu sin softplus sqrt square tanh trunc where.self where.Scalar
    where.ScalarSelf where.ScalarOther
    addcdiv addcmul exp2 frac hardsigmoid hardswish log10 mish nan_to_num
""")


def _on_floats(name: str, formula: Translation) -> Translation:
    """Refuses integers, evaluates at full precision, and rounds once."""

    def translation(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        require_floating(name, x)
        return in_floats(x, lambda x: formula(x, *args, **kwargs))

    return translation


def log_sigmoid(x: Tensor) -> Tensor:
    """Avoids clamp and abs, whose slopes at zero would not add up to a half."""
    return where(x < 0, x, 0) - where(x < 0, x, -x).exp().log1p()


def _slope_of_elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Tensor:
    return where(x > 0, 1, (where(x >= 0, 0, x) * input_scale).exp() * alpha * input_scale) * scale


def _with_slope_of_result(name: str, slope: Translation) -> Translation:
    """As in eager, the derivative reads only the result, so the caller may overwrite the operand."""

    def translation(x: Tensor) -> Tensor:
        result = ours(name)(x)
        return with_gradients(result, [x], lambda gradient, _, y: [gradient * in_floats(y, slope)], result)

    return translation


_elu = with_slopes(ours("elu"), _slope_of_elu)
_ON_FLOATS: dict[str, Translation] = {
    "hardshrink": lambda x, limit=0.5: where(abs(x) <= limit, 0, x),
    "softshrink": lambda x, limit=0.5: x - clamp(x, -_not_negative(limit), limit),
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: _elu(x, alpha, scale, input_scale),
    "log_sigmoid": log_sigmoid,
    "round.decimals": lambda x, decimals: (
        (x * 10.0**decimals).round() / 10.0**decimals
        if decimals >= 0
        else (x / 10.0**-decimals).round() * 10.0**-decimals
    ),
}
TRANSLATIONS.update({key: _on_floats(key.partition(".")[0], formula) for key, formula in _ON_FLOATS.items()})
_OTHERS: dict[str, Any] = {
    "sinh": with_slopes(ours("sinh"), ours("cosh")),
    "cosh": with_slopes(ours("cosh"), ours("sinh")),
    "reciprocal": _with_slope_of_result("reciprocal", lambda y: -(y * y)),
    "rsqrt": _with_slope_of_result("rsqrt", lambda y: y * y * y * -0.5),
    "tan": _with_slope_of_result("tan", lambda y: y * y + 1),
    "logaddexp": with_slopes(ours("logaddexp"), lambda x, y: (x - y).sigmoid(), lambda x, y: (y - x).sigmoid()),
    "__and__": ours("bitwise_and"),
    "__or__": ours("bitwise_or"),
    "__xor__": ours("bitwise_xor"),
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], shift_left),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], shift_right),
    "max.other": ours("maximum"),
    "min.other": ours("minimum"),
    # Their overloads for numbers take alpha by position.
    "add": lambda x, other, alpha=1: ours("add")(x, other, alpha=alpha),
    "sub": lambda x, other, alpha=1: ours("sub")(x, other, alpha=alpha),
    "rsub": lambda x, other, alpha=1: ours("sub")(other, x, alpha=alpha),
    "threshold": lambda x, limit, value: x.masked_fill(x <= _as_element_of(x, limit), value),
    "hardtanh": lambda x, low=-1, high=1: _flat_from(x, _as_element_of(x, low), _as_element_of(x, high)),
}
TRANSLATIONS.update(_OTHERS)


def _flat_from(x: Tensor, low: Any, high: Any) -> Tensor:
    """Clamps `x`, with a gradient of zero at the bounds themselves."""
    if not x.dtype.is_floating_point or low != low or high != high:
        return clamp(x, low, high)
    raised = where(x <= low, low, x)
    return where(raised >= high, high, raised)


def _as_element_of(x: Tensor, number: Any) -> Any:
    return int(number) if isinstance(number, float) and not x.dtype.is_floating_point else number


def _not_negative(limit: float) -> float:
    require(limit >= 0, "the limit of softshrink cannot be negative, but is {}", limit, error=ArgumentError)
    return limit


@translates("glu")
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    require_floating("glu", x)
    require(x.ndim > 0, "glu needs a tensor with at least one axis")
    size = x.sizes[axis_of(dim, x.ndim)]
    require(eq(mod(size, 2), 0), "glu cannot halve a size of {}", size)
    half = floor_div(size, 2)
    return in_floats(x, lambda x: x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid())


def _gradients_of_prelu(gradient: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
    """At zero, the first derivatives are those of the left side, and the second those of the right."""
    return [where(x > 0, gradient, gradient * where(x == 0, weight.detach(), weight)), where(x >= 0, 0, gradient * x)]


@translates("prelu")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    require_floating("prelu", x)
    require_same_dtype("prelu", x, weight)
    slopes, channels = product(weight.sizes), x.sizes[1] if x.ndim > 1 else 1
    fits = weight.ndim <= 1 and any_of(eq(slopes, 1), eq(slopes, channels))
    require(fits, "prelu with slopes of shape {} cannot take a tensor of shape {}", weight.sizes, x.sizes)
    weight = weight.reshape([slopes, *[1] * (x.ndim - 2)] if x.ndim > 1 else [])
    return with_gradients(where(x > 0, x, x * weight), [x, weight], _gradients_of_prelu)
