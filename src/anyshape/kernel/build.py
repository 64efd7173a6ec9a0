"""Constructors of scalar expressions. They fold what is decided by constants and by the ranges of indices."""

from __future__ import annotations

import operator
from typing import Any

from anyshape.kernel.scalar import (
    Accumulated,
    Apply,
    Branch,
    Buffer,
    Constant,
    IndexValue,
    Indirect,
    Load,
    Reduce,
    Scalar,
)
from anyshape.shapes import Expr, Real, Size, Symbol, eq, le, lies_below, lt, ne
from anyshape.shapes.bounds import bounds
from anyshape.support.interning import intern
from anyshape.tensor import DType, convert_array

_COMPARISONS = {"eq": eq, "ne": ne, "lt": lt, "le": le}
_INDEX_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def constant(value: Any, dtype: DType) -> Scalar:
    """Returns a number or a size as a scalar of `dtype`."""
    if isinstance(value, Expr):
        return cast(intern(IndexValue, value), dtype)
    if isinstance(value, Real):
        return cast(bitcast(index_value(value.bits), DType.float64), dtype)
    exact = convert_array(value, dtype).item()
    return intern(Constant, dtype, repr(float(exact) if dtype.is_floating_point else int(exact)))


def index_value(size: Size) -> Scalar:
    return constant(size, DType.int64)


def load(buffer: Buffer, offset: Size) -> Scalar:
    return intern(Load, buffer, offset)


def accumulated(dtype: DType, *position: Size) -> Scalar:
    return intern(Accumulated, dtype, *position)


def cast(value: Scalar, dtype: DType) -> Scalar:
    if value.dtype is dtype:
        return value
    if isinstance(value, Constant):
        return constant(value.value, dtype)
    return intern(Apply, "cast", dtype, value)


def bitcast(value: Scalar, dtype: DType) -> Scalar:
    """Reinterprets the bits, between float32 and int32 or between float64 and int64."""
    return intern(Apply, "bitcast", dtype, value)


def apply(function: str, *operands: Scalar) -> Scalar:
    dtype = operands[0].dtype
    assert all(operand.dtype is dtype for operand in operands), (function, operands)
    folded = _fold_indices(function, operands) or _fold_logic(function, operands)
    return folded or intern(Apply, function, DType.bool if function in _COMPARISONS else dtype, *operands)


def select(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    if isinstance(condition, Constant):
        return if_true if condition.value else if_false
    return if_true if if_true is if_false else intern(Apply, "select", if_true.dtype, condition, if_true, if_false)


def branch(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    if isinstance(condition, Constant):
        return if_true if condition.value else if_false
    return intern(Branch, condition, if_true, if_false)


def identity_of(function: str, dtype: DType) -> Scalar:
    return constant(neutral_number(function, dtype), dtype)


def neutral_number(function: str, dtype: DType) -> float:
    """Returns what a reduction gives for no elements."""
    low, high = dtype.limits
    return {"add": 0, "mul": 1, "maximum": low, "minimum": high}[function]


def reduce(function: str, indices: tuple[Symbol, ...], body: Scalar) -> Scalar:
    identity = identity_of(function, body.dtype)
    if body is identity or any(index.extent == 0 for index in indices):
        return identity
    return intern(Reduce, function, indices, body) if indices else body


def as_index(value: Scalar, extent: Size) -> Size:
    """Returns an int64 element as an index that is certain to lie in `[0, extent)`."""
    size = as_size(value)
    return size if size is not None and lies_below(size, extent) else intern(Indirect, value, extent)


def as_size(value: Scalar) -> Size | None:
    if isinstance(value, IndexValue):
        return value.size
    return value.value if isinstance(value, Constant) and value.dtype is DType.int64 else None


def _fold_indices(function: str, operands: tuple[Scalar, ...]) -> Scalar | None:
    sizes = [size for size in map(as_size, operands) if size is not None]
    if len(sizes) != 2:
        return None
    if function in _COMPARISONS:
        outcome = _COMPARISONS[function](*sizes)
        return constant(outcome, DType.bool) if isinstance(outcome, bool) else None
    if function in _INDEX_ARITHMETIC:
        result = _INDEX_ARITHMETIC[function](*sizes)
        # Elements wrap at 64 bits and sizes do not, so only what cannot get near that may become a size.
        if _is_modest(result):
            return index_value(result)
    return None


def _is_modest(size: Size) -> bool:
    if isinstance(size, int):
        return abs(size) < 1 << 62
    return all(len(monomial) <= 1 and abs(c) < 1 << 20 for monomial, c in size.terms) or all(
        abs(end) < 1 << 62 for end in bounds(size)
    )


def _fold_logic(function: str, operands: tuple[Scalar, ...]) -> Scalar | None:
    if operands[0].dtype is not DType.bool:
        return None
    if function == "not" and isinstance(operands[0], Constant):
        return constant(not operands[0].value, DType.bool)
    if function in ("and", "or"):
        for one, other in (operands, operands[::-1]):
            if isinstance(one, Constant):
                return other if bool(one.value) == (function == "and") else one
    return None
