"""Shifts, and the hash that random tensors are made of in compiled code."""

from __future__ import annotations

import numpy as np

from anyshape.dispatch import Operator
from anyshape.errors import DTypeError
from anyshape.kernel import Scalar, apply, constant, select
from anyshape.ops.definition import register_primitive
from anyshape.ops.pointwise import Domain, Elementwise
from anyshape.shapes.floats import as_int64
from anyshape.tensor import Array, DType, TensorType, Typed

# SplitMix64 (Steele, Lea and Flood, 2014): a step of the counter, then rounds that each shift, xor and multiply.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


class _OnIntegers(Elementwise):
    dtypes = frozenset(dtype for dtype in DType if not dtype.is_floating_point and dtype is not DType.bool)

    def shape(self, *operands: Typed) -> TensorType:
        kind = super().shape(*operands)
        if kind.dtype not in self.dtypes:
            raise DTypeError(f"{self} is not defined for {kind.dtype} tensors")
        return kind


class _OnWords(_OnIntegers):
    dtypes = frozenset({DType.int64})


def _shifts_within(count: Scalar) -> tuple[Scalar, Scalar]:
    """Returns whether the shift count is below the bit width and not negative, and a count that is safe to use."""
    most = constant(8 * count.dtype.itemsize - 1, count.dtype)
    fits = apply("eq", apply("and", count, most), count)
    return fits, select(fits, count, most)


def _lower_left(x: Scalar, count: Scalar) -> Scalar:
    fits, count = _shifts_within(count)
    return select(fits, apply("shl", x, count), constant(0, x.dtype))


def _lower_right(x: Scalar, count: Scalar) -> Scalar:
    fits, count = _shifts_within(count)
    shifted = apply("shr", x, count)
    return shifted if x.dtype.is_signed else select(fits, shifted, constant(0, x.dtype))


def _hashed(key: Array, counter: Array) -> Array:
    state = key.astype(np.uint64) + counter.astype(np.uint64) * np.uint64(_STEP)
    for count, factor in _ROUNDS:
        state = (state ^ (state >> np.uint64(count))) * np.uint64(factor)
    return state.astype(np.int64)


def _word(bits: int) -> Scalar:
    return constant(as_int64(bits), DType.int64)


def _lower_hashed(key: Scalar, counter: Scalar) -> Scalar:
    state = apply("add", key, apply("mul", counter, _word(_STEP)))
    for count, factor in _ROUNDS:
        upper = apply("and", apply("shr", state, _word(count)), _word((1 << 64 - count) - 1))
        state = apply("mul", apply("xor", state, upper), _word(factor))
    return state


def _define(name: str, operands: str, definition: Elementwise) -> Operator:
    return register_primitive(f"prim::{name}({operands}) -> Tensor", definition, numbers_as_tensors=True)


# A count that is negative, or as large as the width, shifts every bit out.
shift_left = _define("shift_left", "Tensor x, Tensor count", _OnIntegers(Domain.BITS, np.left_shift, _lower_left, ()))
shift_right = _define(
    "shift_right", "Tensor x, Tensor count", _OnIntegers(Domain.BITS, np.right_shift, _lower_right, ())
)
random_bits = _define("random_bits", "Tensor key, Tensor counter", _OnWords(Domain.BITS, _hashed, _lower_hashed, ()))
