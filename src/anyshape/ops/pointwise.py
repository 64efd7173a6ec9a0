"""Primitives that work on each element by itself. They broadcast and promote as PyTorch does."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from anyshape.dispatch import Operator
from anyshape.errors import DTypeError
from anyshape.kernel import Index, Scalar, Source, apply, broadcast_index, cast, constant, select
from anyshape.ops.definition import Pattern, Primitive, primitive, quietly, register_primitive
from anyshape.ops.rules import broadcast
from anyshape.tensor import DEFAULT_FLOAT, Array, DType, Tensor, TensorType, Typed, convert_array, result_type
from anyshape.tensor.dtype import from_numpy_dtype


class Domain(Enum):
    ANY = auto()
    NUMBERS = auto()  # Rejects bool.
    DIFFERENCES = auto()  # Rejects a bool operand, even if the other is not bool.
    BITS = auto()  # Rejects floats.
    REALS = auto()  # Computes in floats, whatever it is given.
    COMPARISON = auto()


def element(operand: Any, result: TensorType, index: Index, dtype: DType) -> Scalar:
    """Returns the element of a tensor or a number at the result's index, broadcast and cast to `dtype`."""
    if isinstance(operand, Source):
        return cast(operand.at(broadcast_index(index, result.sizes, operand.sizes)), dtype)
    return constant(operand, dtype)


def _broadcast_operands(*operands: Any) -> tuple[Any, ...]:
    return broadcast(*(getattr(operand, "sizes", ()) for operand in operands))


def _is_tensor(operand: Any) -> bool:
    return hasattr(operand, "dtype")


# Takes (gradient, result, *operands), and returns the gradient of one operand.
Derivative = Callable[..., Tensor]


def _passed_on(gradient: Tensor, *_: Tensor) -> Tensor:
    return gradient


def _negated(gradient: Tensor, *_: Tensor) -> Tensor:
    return -gradient


def _flat(gradient: Tensor, *_: Tensor) -> Tensor:
    return gradient.new_zeros(gradient.sizes)


def _unless_beaten(gradient: Tensor, beaten: Tensor, tied: Tensor) -> Tensor:
    return where(beaten, 0, where(tied, gradient / 2, gradient))


def _squared_distance(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x*x + y*y`, but 1 at the origin, where the gradient of atan2 is taken to be zero."""
    return where((x == 0) & (y == 0), 1, x * x + y * y)


class Elementwise(Primitive):
    pattern = Pattern.POINTWISE

    def __init__(
        self,
        domain: Domain,
        on_arrays: Callable[..., Any],
        on_scalars: Callable[..., Scalar],
        derivatives: tuple[Derivative, ...],
    ) -> None:
        self.domain, self.on_arrays, self.on_scalars, self.derivatives = domain, on_arrays, on_scalars, derivatives
        self.derivative_reads_values = not {_passed_on, _negated, _flat}.issuperset(derivatives)

    def cpu_kernel(self) -> Callable[..., Any]:
        run, on_arrays = self.run, self.on_arrays
        plain_dtypes = () if self.domain is Domain.BITS else (DType.float32, DType.float64)

        def kernel(*operands: Any) -> Any:
            x, other = operands[0], operands[-1]
            is_plain = type(x) is type(other) is Tensor and x.dtype is other.dtype and x.dtype in plain_dtypes
            if is_plain and x.sizes == other.sizes != ():  # NumPy needs no help with types or shapes.
                return Tensor(quietly(on_arrays, x._data, other._data) if operands[1:] else quietly(on_arrays, x._data))
            return run(*operands)

        return kernel

    def derivative(self, position: int, gradient: Tensor, result: Tensor, *operands: Any) -> Tensor:
        values = (x if _is_tensor(x) else gradient.new_full((), x, dtype=result.dtype.arithmetic) for x in operands)
        return self.derivatives[position](gradient, result, *values)

    def shape(self, *operands: Any) -> TensorType:
        dtype = self._common_dtype(operands)
        has_bool = self.domain is Domain.DIFFERENCES and any(result_type([x]) is DType.bool for x in operands)
        if has_bool or (self.domain is Domain.NUMBERS and dtype is DType.bool):
            raise DTypeError(f"{self} is not defined for bool tensors", fix="use ~, &, | or ^, or convert to a number")
        if self.domain is Domain.BITS and dtype.is_floating_point:
            raise DTypeError(f"{self} needs bool or integer tensors, not {dtype}")
        return TensorType(_broadcast_operands(*operands), DType.bool if self.domain is Domain.COMPARISON else dtype)

    def reference(self, result: TensorType, *operands: Any) -> Any:
        dtype = result.dtype
        if self.domain is Domain.COMPARISON:
            dtype = result_type(
                TensorType(x.shape, from_numpy_dtype(x.dtype)) if _is_tensor(x) else x for x in operands
            )
        return self.on_arrays(
            *(convert_array(convert_array(x, self._entry(x, dtype)), dtype.arithmetic) for x in operands)
        )

    def lower(self, result: TensorType, index: Index, *operands: Any) -> Scalar:
        dtype = self._common_dtype(operands)
        values = [cast(element(x, result, index, self._entry(x, dtype)), dtype.arithmetic) for x in operands]
        return cast(self.on_scalars(*values), result.dtype)

    def _common_dtype(self, operands: tuple[Any, ...]) -> DType:
        dtype = result_type(operands)
        return DEFAULT_FLOAT if self.domain is Domain.REALS and not dtype.is_floating_point else dtype

    def _entry(self, operand: Any, dtype: DType) -> DType:
        """Returns the dtype that an operand is first cast to. A number is not rounded to half precision."""
        return dtype if _is_tensor(operand) or self.domain is Domain.COMPARISON else dtype.arithmetic


def _define(
    name: str,
    arity: int,
    domain: Domain,
    on_arrays: Callable[..., Any],
    lowering: str | Callable[..., Scalar],
    *derivatives: Derivative,
) -> Operator:
    on_scalars = (lambda *values: apply(lowering, *values)) if isinstance(lowering, str) else lowering
    schema = f"{name}({'Tensor x, Tensor other' if arity == 2 else 'Tensor x'}) -> Tensor"
    return register_primitive(schema, Elementwise(domain, on_arrays, on_scalars, derivatives), arity == 2)


def _real(name: str, on_arrays: Callable[..., Any], derivative: Derivative) -> Operator:
    return _define(f"anyshape::{name}", 1, Domain.REALS, on_arrays, name, derivative)


def _rounding(name: str, on_arrays: Callable[..., Any]) -> Operator:
    return _define(
        f"anyshape::{name}",
        1,
        Domain.NUMBERS,
        lambda x: on_arrays(x) if x.dtype.kind == "f" else x.copy(),
        lambda x: apply(name, x) if x.dtype.is_floating_point else x,
        _flat,
    )


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _lower_sigmoid(x: Scalar) -> Scalar:
    one = constant(1, x.dtype)
    return apply("div", one, apply("add", one, apply("exp", apply("neg", x))))


def _truncated_quotient(x: Array, divisor: Array) -> Array:
    return np.trunc(x / divisor) if x.dtype.kind == "f" else (x - np.fmod(x, divisor)) // divisor


def _lower_truncated_quotient(x: Scalar, divisor: Scalar) -> Scalar:
    quotient = apply("div", x, divisor)
    return apply("trunc", quotient) if x.dtype.is_floating_point else quotient


def _rounded_the_wrong_way(rest: Scalar, divisor: Scalar) -> Scalar:
    """Returns whether a truncating division, which left `rest`, gave a quotient above the floor."""
    zero = constant(0, rest.dtype)
    return apply("and", apply("ne", rest, zero), apply("xor", apply("lt", rest, zero), apply("lt", divisor, zero)))


def _lower_remainder(x: Scalar, divisor: Scalar) -> Scalar:
    rest = apply("fmod", x, divisor)
    return select(_rounded_the_wrong_way(rest, divisor), apply("add", rest, divisor), rest)


def _lower_floored_quotient(x: Scalar, divisor: Scalar) -> Scalar:
    rest = apply("fmod", x, divisor)
    correction = cast(_rounded_the_wrong_way(rest, divisor), x.dtype)
    if not x.dtype.is_floating_point:
        return apply("sub", apply("div", x, divisor), correction)
    # Dividing first would round 1 // 0.1 up to 10.
    quotient = apply("round", apply("sub", apply("div", apply("sub", x, rest), divisor), correction))
    return select(apply("eq", divisor, constant(0, x.dtype)), apply("div", x, divisor), quotient)


exp = _real("exp", np.exp, lambda g, y, x: g * y)
expm1 = _real("expm1", np.expm1, lambda g, y, x: g * (y + 1))
log = _real("log", np.log, lambda g, y, x: g / x)
log1p = _real("log1p", np.log1p, lambda g, y, x: g / (x + 1))
sqrt = _real("sqrt", np.sqrt, lambda g, y, x: g / (y * 2))
sin = _real("sin", np.sin, lambda g, y, x: g * x.cos())
cos = _real("cos", np.cos, lambda g, y, x: -g * x.sin())
asin = _real("asin", np.arcsin, lambda g, y, x: g / (1 - x * x).sqrt())
acos = _real("acos", np.arccos, lambda g, y, x: -g / (1 - x * x).sqrt())
atan = _real("atan", np.arctan, lambda g, y, x: g / (1 + x * x))
tanh = _real("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
erf = _real("erf", _erf, lambda g, y, x: g * (-x * x).exp() * (2 / math.sqrt(math.pi)))
sigmoid = _define(
    "anyshape::sigmoid", 1, Domain.REALS, lambda x: 1 / (1 + np.exp(-x)), _lower_sigmoid,
    lambda g, y, x: g * y * (1 - y),
)  # fmt: skip

floor = _rounding("floor", np.floor)
ceil = _rounding("ceil", np.ceil)
trunc = _rounding("trunc", np.trunc)
round_half_even = _rounding("round", np.rint)

neg = _define("anyshape::neg", 1, Domain.NUMBERS, np.negative, "neg", _negated)
absolute = _define("anyshape::abs", 1, Domain.NUMBERS, np.abs, "abs", lambda g, y, x: g * x.sign())
add = _define("prim::add", 2, Domain.ANY, np.add, "add", _passed_on, _passed_on)
sub = _define("prim::sub", 2, Domain.DIFFERENCES, np.subtract, "sub", _passed_on, _negated)
mul = _define("anyshape::mul", 2, Domain.ANY, np.multiply, "mul", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
div = _define(
    "prim::div", 2, Domain.REALS, np.divide, "div",
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -g * (a / b / b),
)  # fmt: skip
power: Operator = _define(
    "prim::pow", 2, Domain.REALS, np.power, "pow",
    lambda g, y, a, b: where(b == 0, 0, g * b * power(a, convert(b, y.dtype) - 1)),
    lambda g, y, a, b: where((a == 0) & (b >= 0), 0, g * y * convert(a, y.dtype).log()),
)  # fmt: skip
atan2 = _define(
    "anyshape::atan2", 2, Domain.REALS, np.arctan2, "atan2",
    lambda g, y, a, b: g * b / _squared_distance(a, b),
    lambda g, y, a, b: -g * a / _squared_distance(a, b),
)  # fmt: skip
maximum = _define(
    "anyshape::maximum", 2, Domain.ANY, np.maximum, "maximum",
    lambda g, y, a, b: _unless_beaten(g, a < b, a == b),
    lambda g, y, a, b: _unless_beaten(g, b < a, a == b),
)  # fmt: skip
minimum = _define(
    "anyshape::minimum", 2, Domain.ANY, np.minimum, "minimum",
    lambda g, y, a, b: _unless_beaten(g, a > b, a == b),
    lambda g, y, a, b: _unless_beaten(g, b > a, a == b),
)  # fmt: skip

# These four do not check for a zero divisor. The composites that call them do.
floored_quotient = _define(
    "prim::floor_divide", 2, Domain.NUMBERS, np.floor_divide, _lower_floored_quotient, _flat, _flat
)
truncated_quotient = _define(
    "prim::trunc_divide", 2, Domain.NUMBERS, _truncated_quotient, _lower_truncated_quotient, _flat, _flat
)
floored_rest = _define(
    "prim::remainder", 2, Domain.NUMBERS, np.remainder, _lower_remainder,
    _passed_on, lambda g, y, a, b: -g * floored_quotient(a, b),
)  # fmt: skip
truncated_rest = _define(
    "prim::fmod", 2, Domain.NUMBERS, np.fmod, "fmod",
    _passed_on, lambda g, y, a, b: -g * truncated_quotient(a, b),
)  # fmt: skip

bitwise_not = _define("anyshape::bitwise_not", 1, Domain.BITS, np.invert, "not")
bitwise_and = _define("anyshape::bitwise_and", 2, Domain.BITS, np.bitwise_and, "and")
bitwise_or = _define("anyshape::bitwise_or", 2, Domain.BITS, np.bitwise_or, "or")
bitwise_xor = _define("anyshape::bitwise_xor", 2, Domain.BITS, np.bitwise_xor, "xor")

equal = _define("anyshape::eq", 2, Domain.COMPARISON, np.equal, "eq")
not_equal = _define("anyshape::ne", 2, Domain.COMPARISON, np.not_equal, "ne")
less = _define("anyshape::lt", 2, Domain.COMPARISON, np.less, "lt")
less_equal = _define("anyshape::le", 2, Domain.COMPARISON, np.less_equal, "le")
greater = _define("anyshape::gt", 2, Domain.COMPARISON, np.greater, lambda x, other: apply("lt", other, x))
greater_equal = _define("anyshape::ge", 2, Domain.COMPARISON, np.greater_equal, lambda x, other: apply("le", other, x))


@primitive("anyshape::where(Tensor condition, Tensor x, Tensor other) -> Tensor", numbers_as_tensors=True)
class Where(Primitive):
    pattern = Pattern.POINTWISE

    def shape(self, condition: Any, x: Any, other: Any) -> TensorType:
        if result_type([condition]) is not DType.bool:
            raise DTypeError(f"the condition must be a bool tensor, not {result_type([condition])}")
        return TensorType(_broadcast_operands(condition, x, other), result_type((x, other)))

    def reference(self, result: TensorType, condition: Any, x: Any, other: Any) -> Array:
        return np.where(condition, convert_array(x, result.dtype), convert_array(other, result.dtype))

    def lower(self, result: TensorType, index: Index, condition: Any, *choices: Any) -> Scalar:
        chosen = (element(choice, result, index, result.dtype) for choice in choices)
        return select(element(condition, result, index, DType.bool), *chosen)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, condition: Any, *_: Any) -> Tensor:
        return where(condition, gradient, 0) if position == 1 else where(condition, 0, gradient)


@primitive("prim::convert(Tensor x, ScalarType dtype) -> Tensor")
class Convert(Primitive):
    pattern = Pattern.POINTWISE
    derivative_reads_values = False

    def shape(self, x: Typed, dtype: DType) -> TensorType:
        return TensorType(x.sizes, dtype)

    def reference(self, result: TensorType, x: Array, dtype: DType) -> Array:
        return x.copy() if x.dtype == dtype.numpy else convert_array(x, dtype)

    def lower(self, result: TensorType, index: Index, x: Source, dtype: DType) -> Scalar:
        return cast(x.at(index), dtype)

    def derivative(self, position: int, gradient: Tensor, *_: Any) -> Tensor:
        return gradient


where: Operator = Where.operator


def convert(x: Any, dtype: DType) -> Any:
    """Converts `x` to the dtype, or returns `x` itself if it has that dtype already."""
    return x if x.dtype is dtype else Convert.operator(x, dtype)
