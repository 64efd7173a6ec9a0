"""Arithmetic on complex tensors. A real operand has an imaginary part of zero, which makes NaN of an infinity."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from anyshape.frontends.torch.aten.complex import COMPLEX_TRANSLATIONS, Pairs, joined, of_pairs, parts_of
from anyshape.frontends.torch.aten.table import NotTranslated, Translation, ours
from anyshape.ops.einsum import einsum
from anyshape.ops.rules import require_floating, require_same_dtype
from anyshape.tensor import DType, Tensor, result_type

_MOST_FACTORS = 3  # Each one doubles the number of real products.


def _promoted(*operands: Any) -> list[Tensor]:
    """Returns both parts of each operand. A complex dtype is promoted as the dtype of its parts would be."""
    tensors = [x.real if isinstance(x, Pairs) else x for x in operands if isinstance(x, Pairs | Tensor)]
    dtype = result_type(tensors)
    if not dtype.is_floating_point and torch.get_default_dtype() is torch.float32:
        dtype = DType.float32
    if dtype not in (DType.float32, DType.float64):
        raise NotTranslated
    return [part for x in operands for part in parts_of(x, dtype)]


def _polar(length: Tensor, angle: Tensor) -> Pairs:
    require_same_dtype("polar", length, angle)
    require_floating("polar", length)
    return joined(length * angle.cos(), length * angle.sin())


def _sum(sign: int, x: Any, other: Any, alpha: Any = 1) -> Pairs:
    if sign < 0 and any(type(one) is bool or getattr(one, "dtype", None) is DType.bool for one in (x, other)):
        raise NotTranslated
    if isinstance(alpha, bool | complex):
        raise NotTranslated
    a, b, c, d = _promoted(x, other)
    factor, zero = parts_of(sign * alpha, a.dtype)
    return joined(a + (c * factor - d * zero), b + (d * factor + c * zero))


def _product(x: Any, other: Any) -> Pairs:
    a, b, c, d = _promoted(x, other)
    return joined(a * c - b * d, a * d + b * c)


def _quotient(x: Any, other: Any) -> Pairs:
    """Smith's method, which PyTorch uses too. It squares nothing, so it overflows only if the quotient does."""
    (a, b, c, d), where = _promoted(x, other), ours("where")
    is_flat, is_zero = c.abs() >= d.abs(), (c == 0) & (d == 0)
    large, small, p, q = (where(is_flat, one, two) for one, two in ((c, d), (d, c), (a, b), (b, a)))
    ratio = small / where(is_zero, 1, large)
    scale = 1 / where(is_zero, large.abs(), large + small * ratio)
    real, imag = p + where(is_zero, 0, q * ratio), q - where(is_zero, 0, p * ratio)
    return joined(real * scale, where(is_flat, imag, -imag) * scale)


def _exp(x: Pairs) -> Pairs:
    """The magnitude is applied in two halves, since it may overflow where a part does not."""
    a, b, where = x.real, x.imag, ours("where")
    half, is_lost = (a / 2).exp(), a.isinf() & ~b.isfinite()
    real = where(is_lost, half, half * b.cos() * half)
    is_zero = ((b == 0) & ~half.isfinite()) | (a == -math.inf)
    return joined(real, where(is_zero, 0, half * b.sin() * half))


def _conjugate(x: Pairs) -> Pairs:
    return joined(x.real, -x.imag)


def _lazy_conjugate(x: Pairs) -> Pairs:
    return x.copy_of_view(_conjugate(x).parts)


def _power(x: Pairs, exponent: Any) -> Pairs:
    if type(exponent) not in (int, float) or exponent != 2:
        raise NotTranslated
    return _product(x, x)


def _where(condition: Any, x: Any, other: Any) -> Pairs:
    if not (isinstance(condition, Tensor) and condition.dtype is DType.bool):
        raise NotTranslated
    a, b, c, d = _promoted(x, other)
    return joined(ours("where")(condition, a, c), ours("where")(condition, b, d))


def _magnitude(x: Pairs) -> Tensor:
    is_zero = (x.real == 0) & (x.imag == 0)  # There the gradient is zero, where hypot's is NaN.
    hypot = hypot_in_float64 if x.parts.dtype is DType.float32 else _scaled_hypot
    return ours("where")(is_zero, 0, hypot(ours("where")(is_zero, 1, x.real), x.imag))


def hypot_in_float64(x: Tensor, other: Tensor) -> Tensor:
    """Returns `hypot` of float32 or narrower tensors, whose squares cannot overflow in float64."""
    a, b = x.double(), other.double()
    return ours("where")(a.isinf() | b.isinf(), float("inf"), (a * a + b * b).sqrt()).to(result_type((x, other)))


def _scaled_hypot(x: Tensor, other: Tensor) -> Tensor:
    scale = x.abs().maximum(other.abs()).detach()
    a, b = x / scale, other / scale
    return ours("where")(x.isinf() | other.isinf(), float("inf"), (a * a + b * b).sqrt() * scale)


def _multilinear(function: Translation, *factors: Any) -> Pairs:
    """Applies a real function that is linear in each factor, such as a matmul."""
    is_alike = all(isinstance(x, Pairs) and x.parts.dtype is factors[0].parts.dtype for x in factors)
    if not is_alike or len(factors) > _MOST_FACTORS:
        raise NotTranslated

    def expanded(chosen: list[Tensor]) -> tuple[Tensor, Tensor]:
        *earlier, last = factors[: len(factors) - len(chosen)]
        if not earlier:
            return function(last.real, *chosen), function(last.imag, *chosen)
        (a, b), (c, d) = expanded([last.real, *chosen]), expanded([last.imag, *chosen])
        return a - d, b + c

    return joined(*expanded([]))


def _einsum(equation: str, factors: list[Any], path: Any = None) -> Pairs:
    if len(factors) == 1:  # PyTorch may return a view.
        raise NotTranslated
    return _multilinear(lambda *parts: einsum(equation, list(parts)), *factors)


def _linear(x: Any, weight: Any, bias: Any = None) -> Pairs:
    result = _multilinear(ours("linear"), x, weight)
    if bias is None:
        return result
    if not isinstance(bias, Pairs) or (bias.parts.dtype, bias.real.sizes) != (x.parts.dtype, weight.real.sizes[:-1]):
        raise NotTranslated
    return Pairs(result.parts + bias.parts)


def _reduced(name: str, x: Pairs, dims: Any = None, keepdim: bool = False, dtype: object = None) -> Pairs:
    if dtype is not None:
        raise NotTranslated
    total = Pairs(x.parts.sum(axes := x.axes(dims), keepdim))
    return total if name == "sum" else _quotient(total, math.prod(x.parts.shape[axis] for axis in axes))


def _in_place(pure: Translation, x: Pairs, *args: Any, **kwargs: Any) -> Pairs:
    return Pairs(x.parts._update(pure(x, *args, **kwargs).parts))


_OF_PAIRS: dict[str, Translation] = {
    "abs": _magnitude,
    "angle": lambda x: x.imag.atan2(x.real),
    "neg": lambda x: Pairs(-x.parts),
    "exp": _exp,
    "reciprocal": partial(_quotient, 1),
    "conj": _lazy_conjugate,
    "_conj": _lazy_conjugate,
    "mH": lambda x: _lazy_conjugate(COMPLEX_TRANSLATIONS["mT"](x)),
    "square.default": lambda x: _product(x, x),
    "pow.Tensor_Scalar": _power,
    "conj_physical": _conjugate,
    **dict.fromkeys(("sum.default", "sum.dim_IntList"), partial(_reduced, "sum")),
    **dict.fromkeys(("mean.default", "mean.dim"), partial(_reduced, "mean")),
}
_BINARY: dict[str, Translation] = {"add": partial(_sum, 1), "sub": partial(_sum, -1), "mul": _product, "div": _quotient}
COMPLEX_TRANSLATIONS.update({key: of_pairs(translation) for key, translation in _OF_PAIRS.items()})
for _name, _translation in _BINARY.items():
    for _overload in "Tensor", "Scalar":
        COMPLEX_TRANSLATIONS[f"{_name}.{_overload}"] = _translation
        COMPLEX_TRANSLATIONS[f"{_name}_.{_overload}"] = of_pairs(partial(_in_place, _translation))
for _name in "matmul", "mm", "bmm", "mv", "dot":
    COMPLEX_TRANSLATIONS[f"{_name}.default"] = partial(_multilinear, ours(_name))
COMPLEX_TRANSLATIONS.update(
    where=_where, polar=_polar, einsum=_einsum, linear=_linear, rsub=lambda x, other, alpha=1: _sum(-1, other, x, alpha)
)
