"""NumPy's ufuncs, and the other functions that work on each element by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.frontends.numpy.operands import as_dtype, as_floats, as_tensor, is_weak, promoted
from anyshape.frontends.numpy.ordering import nonzero
from anyshape.frontends.numpy.table import UFUNCS, Function, offers
from anyshape.ops import pointwise
from anyshape.ops.pointwise import convert, where
from anyshape.shapes import require
from anyshape.tensor import DType, Tensor
from anyshape.tensor.lookup import named_operator

_COMPARISONS = {
    "equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip
_RENAMED = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow", "negative": "neg", "positive": "clone",
    "fabs": "abs", "invert": "bitwise_not", "rint": "round", **_COMPARISONS,
}  # fmt: skip
_SAME = """
    add bitwise_and bitwise_or bitwise_xor cos cosh exp exp2 expm1 isfinite isinf isnan log log10 log1p log2 logaddexp
    logical_and logical_not logical_or logical_xor maximum minimum sin sinh sqrt square tan tanh
"""


def _define(name: str, formula: Function) -> None:
    """`formula` gets tensors of the dtypes that NumPy's own loop would."""
    ufunc = getattr(np, name)

    def call(*operands: Any, dtype: Any = None) -> Tensor:
        operands = tuple(x if is_weak(x) else as_tensor(x) for x in operands)
        kinds = [x.dtype.numpy if isinstance(x, Tensor) else x.__class__ for x in operands]
        signature = (*[None] * len(kinds), None if dtype is None else np.dtype(dtype))
        *inputs, output = ufunc.resolve_dtypes((*kinds, None), signature=signature)
        if name in _COMPARISONS and inputs[0].kind in "iu" and any(map(is_weak, operands)):
            inputs = [np.int64, np.int64]  # A Python integer is compared exactly, even where it would not fit.
        tensors: list[Any] = [as_dtype(operand, kind) for operand, kind in zip(operands, inputs, strict=True)]
        if name == "power" and type(operands[1]) in (int, float):
            tensors[1] = operands[1]  # A constant exponent has cheaper forms.
        return as_dtype(formula(*tensors), output)

    UFUNCS[ufunc] = call


def _zero_for_zero_divisor(divide: Function) -> Function:
    return lambda x, divisor: (
        divide(x, divisor) if x.dtype.is_floating_point else where(divisor == 0, 0, divide(x, divisor))
    )


def _also_on_bools(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.clone() if x.dtype is DType.bool else getattr(x, name)()


_FORMULAS: dict[str, Function] = {
    **{name: named_operator(f"anyshape::{_RENAMED.get(name, name)}") for name in (*_SAME.split(), *_RENAMED)},
    **{name: _also_on_bools(name) for name in ("abs", "ceil", "floor", "trunc")},
    "floor_divide": _zero_for_zero_divisor(pointwise.floored_quotient),
    "remainder": _zero_for_zero_divisor(pointwise.floored_rest),
    "fmod": _zero_for_zero_divisor(pointwise.truncated_rest),
    "reciprocal": lambda x: 1 / x if x.dtype.is_floating_point else where(abs(x) == 1, x, 0),
    "sign": lambda x: where(x.isnan(), x, x.sign()),
    "fmax": lambda x, other: where(other.isnan() | (x > other), x, other),
    "fmin": lambda x, other: where(other.isnan() | (x < other), x, other),
    "matmul": lambda x, other: x.long() @ other.long() if x.dtype is DType.bool else x @ other,
}
for _name, _formula in _FORMULAS.items():
    _define(_name, _formula)


@offers("where")
def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    require(x is not None and y is not None, "where needs both of x and y, or neither", error=ArgumentError)
    return where(as_dtype(condition, bool), *promoted(x, y))


@offers("clip")
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    x = as_tensor(x).clone()
    for bound, ufunc in (a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum):
        if type(bound) is int and x.dtype.numpy.kind in "iu":
            bound = sorted([*x.dtype.limits, bound])[1]  # A bound beyond the dtype's range clips nothing.
        x = x if bound is None else UFUNCS[ufunc](x, bound)
    return x


@offers("round", "around")
def _round(x: Tensor, decimals: int = 0) -> Tensor:
    if x.dtype.numpy.kind in "iu" and decimals >= 0:
        return x.clone()
    if decimals == 0:
        return UFUNCS[np.rint](x)
    scale, floats = 10.0 ** abs(decimals), as_floats(x)
    return convert((floats * scale).round() / scale if decimals > 0 else (floats / scale).round() * scale, x.dtype)


@offers("nan_to_num")
def _nan_to_num(x: Tensor, *, nan: float = 0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    return x.nan_to_num(nan, posinf, neginf)


@offers("isclose")
def _is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    x, y = promoted(a, float(b) if is_weak(b) else as_floats(b))
    close = (abs(x - y) <= atol + rtol * abs(y)) & y.isfinite() | (x == y)
    return close | x.isnan() & y.isnan() if equal_nan else close
