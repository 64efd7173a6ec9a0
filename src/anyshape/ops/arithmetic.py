"""Pointwise operators that are made of other pointwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from anyshape.dispatch import Operator
from anyshape.errors import ArgumentError, DivisionByZeroError, DTypeError, UnsupportedError
from anyshape.ops import pointwise
from anyshape.ops.checks import CheckDivisor
from anyshape.ops.creation import filled, positions
from anyshape.ops.definition import composite
from anyshape.ops.pointwise import Convert, convert, mul, where
from anyshape.ops.rules import is_constant, require_floating, require_not_bool, require_same_dtype, require_tensors
from anyshape.shapes import Expr, Size, SymFloat, any_of, eq, mod, ne, require, specialise
from anyshape.tensor import DEFAULT_FLOAT, DType, Tensor, result_type


def in_floats(x: Tensor, formula: Callable[[Tensor], Tensor]) -> Tensor:
    """Evaluates a formula of several steps at full precision, and rounds once."""
    dtype = x.dtype if x.dtype.is_floating_point else DEFAULT_FLOAT
    return convert(formula(convert(x, dtype.arithmetic)), dtype)


def widened(formula: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Promotes the operands, evaluates a formula of several steps at full precision, and rounds once."""
    dtype = result_type(operands)
    return convert(formula(*(convert(x, dtype.arithmetic) for x in operands)), dtype)


def _scaled(x: Any, other: Any, alpha: Any) -> tuple[Any, Any]:
    if is_constant(alpha, 1):
        return x, other
    dtype = result_type((x, other))
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise DTypeError(f"alpha cannot be a float for {dtype} tensors")
    alpha = filled((), alpha, dtype) if dtype is DType.bool else alpha
    return x, mul(convert(other, dtype) if isinstance(other, Tensor) else filled((), other, dtype), alpha)


@composite("anyshape::add(Tensor x, Tensor other, *, Scalar alpha=1) -> Tensor", numbers_as_tensors=True)
def add(x: Any, other: Any, alpha: Any) -> Tensor:
    return pointwise.add(*_scaled(x, other, alpha))


@composite("anyshape::sub(Tensor x, Tensor other, *, Scalar alpha=1) -> Tensor", numbers_as_tensors=True)
def sub(x: Any, other: Any, alpha: Any) -> Tensor:
    return pointwise.sub(*_scaled(x, other, 1 if result_type([other]) is DType.bool else alpha))  # It rejects bool.


@composite("anyshape::addcmul(Tensor x, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor")
def addcmul(x: Tensor, first: Tensor, second: Tensor, value: Any) -> Tensor:
    require_not_bool("addcmul", result_type((x, first, second)))
    return widened(lambda x, first, second: x + filled((), value, x.dtype) * first * second, x, first, second)


@composite("anyshape::addcdiv(Tensor x, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor")
def addcdiv(x: Tensor, first: Tensor, second: Tensor, value: Any) -> Tensor:
    require(result_type((first, second)).is_floating_point, "addcdiv cannot divide integers", error=DTypeError)
    return widened(lambda x, first, second: x + mul(first, value) / second, x, first, second)


def _checked(divide: Operator, x: Any, divisor: Any) -> Tensor:
    result = divide(x, divisor)
    if not result.dtype.is_floating_point:
        if isinstance(divisor, Tensor):
            CheckDivisor.operator(convert(divisor, result.dtype).expand(result.sizes))
        else:
            divides_nothing = any_of(*(eq(size, 0) for size in result.sizes))
            wrapped = mod(divisor, 2 ** (8 * result.dtype.itemsize)) if result.dtype.itemsize < 8 else divisor
            require(any_of(ne(wrapped, 0), divides_nothing), "integer division by zero", error=DivisionByZeroError)
    return result


_BINARY = "(Tensor x, Tensor other) -> Tensor"
floor_divide = composite(f"anyshape::floor_divide{_BINARY}", True)(partial(_checked, pointwise.floored_quotient))
remainder = composite(f"anyshape::remainder{_BINARY}", True)(partial(_checked, pointwise.floored_rest))
fmod = composite(f"anyshape::fmod{_BINARY}", True)(partial(_checked, pointwise.truncated_rest))
_DIVISIONS: dict[str | None, Callable[[Any, Any], Tensor]] = {
    None: pointwise.div,
    "floor": floor_divide,
    "trunc": partial(_checked, pointwise.truncated_quotient),
}


@composite("anyshape::div(Tensor x, Tensor other, *, str? rounding_mode=None) -> Tensor", numbers_as_tensors=True)
def div(x: Any, other: Any, rounding_mode: str | None) -> Tensor:
    if rounding_mode not in _DIVISIONS:
        raise ArgumentError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    has_axes = isinstance(other, Tensor) and other.ndim > 0
    if rounding_mode == "trunc" and has_axes and result_type((x, other)) in (DType.float16, DType.bfloat16):
        return pointwise.div(x, other).trunc()  # Here PyTorch rounds a half-precision quotient first.
    return _DIVISIONS[rounding_mode](x, other)


_CHEAP_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0.5: pointwise.sqrt,
    -0.5: lambda x: 1 / pointwise.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


@composite("anyshape::pow(Tensor x, Tensor exponent) -> Tensor", numbers_as_tensors=True)
def power(x: Any, exponent: Any) -> Tensor:
    dtype = result_type((x, exponent))
    exponent = specialise(exponent) if isinstance(exponent, Expr) and not dtype.is_floating_point else exponent
    by_number = isinstance(x, Tensor) and type(exponent) in (bool, int, float)
    if dtype.is_floating_point:
        cheap = _CHEAP_POWERS.get(exponent) if by_number else None
        return in_floats(x, cheap) if cheap else pointwise.power(x, exponent)
    if not by_number:
        raise UnsupportedError("the operator pow is not supported for integers with an exponent that is not a constant")
    require(exponent >= 0, "an integer cannot be raised to the negative power {}", exponent, error=ArgumentError)
    squares = [convert(x, dtype)]
    while len(squares) < exponent.bit_length():
        squares.append(squares[-1] * squares[-1])
    factors = [square for bit, square in enumerate(squares) if exponent >> bit & 1]
    return reduce(mul, factors, x.new_ones(x.sizes, dtype=dtype))


@composite("anyshape::square(Tensor x) -> Tensor")
def square(x: Tensor) -> Tensor:
    return power(x, 2)


@composite("anyshape::rsqrt(Tensor x) -> Tensor")
def rsqrt(x: Tensor) -> Tensor:
    return power(x, -0.5)


@composite("anyshape::reciprocal(Tensor x) -> Tensor")
def reciprocal(x: Tensor) -> Tensor:
    return pointwise.div(1, x)


def _logarithm(x: Tensor, base: int) -> Tensor:
    """It is in float64, so that a power gives a whole number. Rounding to float32 hides a reciprocal's error."""
    natural = pointwise.log(convert(x, DType.float64))
    return natural / math.log(base) if x.dtype is DType.float64 else natural * (1 / math.log(base))


@composite("anyshape::log2(Tensor x) -> Tensor")
def log2(x: Tensor) -> Tensor:
    return in_floats(x, lambda x: _logarithm(x, 2))


@composite("anyshape::log10(Tensor x) -> Tensor")
def log10(x: Tensor) -> Tensor:
    return in_floats(x, lambda x: _logarithm(x, 10))


@composite("anyshape::exp2(Tensor x) -> Tensor")
def exp2(x: Tensor) -> Tensor:
    return in_floats(x, lambda x: 2.0**x)


@composite("anyshape::logaddexp(Tensor x, Tensor other) -> Tensor")
def logaddexp(x: Tensor, other: Tensor) -> Tensor:
    def formula(x: Tensor, other: Tensor) -> Tensor:
        require_floating("logaddexp", x)
        high, low = where(x > other, x, other), where(x > other, other, x)
        return high + where(isinf(x) & (x == other), 0, low - high).exp().log1p()  # inf - inf would be NaN.

    return widened(formula, x, other)


@composite("anyshape::frac(Tensor x) -> Tensor")
def frac(x: Tensor) -> Tensor:
    require_floating("frac", x)
    return x - x.trunc()


@composite("anyshape::tan(Tensor x) -> Tensor")
def tan(x: Tensor) -> Tensor:
    return in_floats(x, lambda x: x.sin() / x.cos())


@composite("anyshape::sinh(Tensor x) -> Tensor")
def sinh(x: Tensor) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        # Halving the argument overflows no sooner than the result does. expm1 keeps small results exact.
        up, down = (x / 2).expm1(), (x / -2).expm1()
        return (up - down) * ((up + down) / 2 + 1)

    return in_floats(x, formula)


@composite("anyshape::cosh(Tensor x) -> Tensor")
def cosh(x: Tensor) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        up, down = (x / 2).exp(), (x / -2).exp()
        return up / 2 * up + down / 2 * down

    return in_floats(x, formula)


@composite("anyshape::lerp(Tensor x, Tensor end, Tensor weight) -> Tensor", numbers_as_tensors=True)
def lerp(x: Any, end: Any, weight: Any) -> Tensor:
    def from_nearer_end(start: Tensor) -> Tensor:
        share = convert(weight, start.dtype) if isinstance(weight, Tensor) else filled((), weight, start.dtype)
        stop = convert(end, start.dtype)
        is_near = abs(share) < 0.5
        return where(is_near, start, stop) + where(is_near, share, share - 1) * (stop - start)

    require_tensors("lerp", x, end)
    require_floating("lerp", x)
    require_same_dtype("lerp", x, end, weight if isinstance(weight, Tensor) and weight.ndim else None)
    return in_floats(x, from_nearer_end)


@composite("anyshape::sign(Tensor x) -> Tensor")
def sign(x: Tensor) -> Tensor:
    return x.clone() if x.dtype is DType.bool else convert(x > 0, x.dtype) - convert(x < 0, x.dtype)


def _is_nan(bound: Any) -> Any:
    return (
        pointwise.not_equal(filled((), bound, DType.float64), bound) if isinstance(bound, SymFloat) else bound != bound
    )


@composite("anyshape::clamp(Tensor x, Tensor? min=None, Tensor? max=None) -> Tensor", numbers_as_tensors=True)
def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    require(low is not None or high is not None, "clamp needs min, max or both", error=ArgumentError)
    if low is not None and high is not None and result_type((x, low, high)) is DType.bool:
        raise DTypeError("clamp between two bounds is not defined for bool tensors")
    # Not maximum and minimum, which would halve the gradient at a bound. A bound that is NaN wins.
    raised = x if low is None else where(pointwise.less(x, low) | _is_nan(low), low, x)
    return raised if high is None else where(pointwise.greater(raised, high) | _is_nan(high), high, raised)


@composite("anyshape::clamp_min(Tensor x, Tensor min) -> Tensor", numbers_as_tensors=True)
def clamp_min(x: Tensor, low: Any) -> Tensor:
    return clamp(x, low, None)


@composite("anyshape::clamp_max(Tensor x, Tensor max) -> Tensor", numbers_as_tensors=True)
def clamp_max(x: Tensor, high: Any) -> Tensor:
    return clamp(x, None, high)


@composite("anyshape::masked_fill(Tensor x, Tensor mask, Tensor value) -> Tensor", numbers_as_tensors=True)
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        require(value.ndim == 0, "masked_fill needs a single value, not a tensor of shape {}", value.sizes)
    return where(mask, convert(value, x.dtype) if isinstance(value, Tensor) else filled((), value, x.dtype), x)


@composite("anyshape::isnan(Tensor x) -> Tensor")
def isnan(x: Tensor) -> Tensor:
    return x != x


@composite("anyshape::isinf(Tensor x) -> Tensor")
def isinf(x: Tensor) -> Tensor:
    return abs(x) == math.inf if x.dtype.is_floating_point else x.new_zeros(x.sizes, dtype=DType.bool)


@composite("anyshape::isfinite(Tensor x) -> Tensor")
def isfinite(x: Tensor) -> Tensor:
    return abs(x) < math.inf if x.dtype.is_floating_point else x.new_ones(x.sizes, dtype=DType.bool)


@composite("anyshape::nan_to_num(Tensor x, float? nan=None, float? posinf=None, float? neginf=None) -> Tensor")
def nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not x.dtype.is_floating_point:
        return x.clone()
    largest = float(x.dtype.finfo.max)
    capped = where(x == math.inf, largest if high is None else high, x)
    return where(isnan(x), 0 if nan is None else nan, where(x == -math.inf, -largest if low is None else low, capped))


@composite(
    "anyshape::isclose(Tensor x, Tensor other, float rtol=1e-05, float atol=1e-08, bool equal_nan=False) -> Tensor"
)
def isclose(x: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    require_same_dtype("isclose", x, other)
    require(min(rtol, atol) >= 0, "the tolerances {} and {} cannot be negative", rtol, atol, error=ArgumentError)
    same = (x == other) | (isnan(x) & isnan(other)) if equal_nan else x == other
    x, other = (convert(one, one.dtype if one.dtype.is_floating_point else DEFAULT_FLOAT) for one in (x, other))
    gap = abs(x - other)
    return same | (isfinite(gap) & (gap <= abs(other * rtol) + atol))


@composite("anyshape::logical_not(Tensor x) -> Tensor")
def logical_not(x: Tensor) -> Tensor:
    return ~Convert.operator(x, DType.bool)


def _logical(bitwise: Operator, x: Tensor, other: Tensor) -> Tensor:
    return bitwise(convert(x, DType.bool), convert(other, DType.bool))


composite(f"anyshape::logical_and{_BINARY}")(partial(_logical, pointwise.bitwise_and))
composite(f"anyshape::logical_or{_BINARY}")(partial(_logical, pointwise.bitwise_or))
composite(f"anyshape::logical_xor{_BINARY}")(partial(_logical, pointwise.bitwise_xor))


def _triangle(name: str, is_outside: Operator, x: Tensor, diagonal: Size) -> Tensor:
    require(x.ndim >= 2, f"{name} needs a tensor with at least two axes, not shape {{}}", x.sizes)
    right_of_diagonal = positions(x.sizes[-2:], 1) - positions(x.sizes[-2:], 0)
    return masked_fill(x, is_outside(right_of_diagonal, diagonal), 0)


composite("anyshape::tril(Tensor x, SymInt diagonal=0) -> Tensor")(partial(_triangle, "tril", pointwise.greater))
composite("anyshape::triu(Tensor x, SymInt diagonal=0) -> Tensor")(partial(_triangle, "triu", pointwise.less))
