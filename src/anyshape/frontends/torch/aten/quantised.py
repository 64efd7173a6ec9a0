"""Products of 8-bit integers, and the arithmetic of PyTorch's dynamically quantised linear layers.

An integer product is written as a float64 matmul of converted int8 tensors, which is exact on any back end.
"""

from __future__ import annotations

import math

import numpy as np

from anyshape.frontends.torch.aten.table import NotTranslated, translates
from anyshape.ops.assertions import CheckAll
from anyshape.ops.creation import filled
from anyshape.ops.pointwise import convert, maximum, minimum, where
from anyshape.ops.reductions import largest_over, smallest_over
from anyshape.shapes import eq, known, le, require
from anyshape.tensor import DType, Tensor

_SHIFT = 128  # It takes uint8 to int8.
_MOST_TERMS = (1 << 31) // _SHIFT**2 - 1  # A sum of this many products fits in an int32.
_SCALE_OF_ZEROS, _SMALLEST_SCALE = 0.1, float(np.float32(6.1e-5))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies int8 matrices. A sum that is too large for an int32 wraps around."""
    exact = convert(left, DType.float64) @ convert(right, DType.float64)
    return convert(exact if known(le(right.sizes[0], _MOST_TERMS)) else convert(exact, DType.int64), DType.int32)


def _total(x: Tensor, axis: int) -> Tensor:
    return x.sum(axis, True, dtype=DType.int32)


@translates("_int_mm")
def _int_mm(x: Tensor, other: Tensor) -> Tensor:
    if x.dtype not in (DType.int8, DType.uint8) or other.dtype is not DType.int8:
        raise NotTranslated
    message = "_int_mm cannot multiply tensors of shapes {} and {}"
    require(x.ndim == other.ndim == 2 and eq(x.sizes[1], other.sizes[0]), message, x.sizes, other.sizes)
    if x.dtype is DType.int8:
        return _product(x, other)
    return _product(convert(convert(x, DType.int32) - _SHIFT, DType.int8), other) + _total(other, 0) * _SHIFT


def _scale_and_zero_point(x: Tensor, highest: int) -> tuple[Tensor, Tensor]:
    """Returns both as float32. Each step has the precision of PyTorch's, since a tie can go either way."""
    axes = list(range(x.ndim))
    low, high = minimum(smallest_over(x, axes).reshape(()), 0), maximum(largest_over(x, axes).reshape(()), 0)
    scale = (convert(high, DType.float64) - convert(low, DType.float64)) / highest
    # What eager makes of these depends on the engine and on where they lie, so the call is left to it.
    CheckAll.operator(scale < math.inf, "a dynamically quantised layer cannot take NaN or infinity")
    scale = where(convert(scale, DType.float32).reciprocal() == math.inf, _SCALE_OF_ZEROS, scale)
    # A scale that is too small is raised, and the range grows with it.
    growth = maximum(filled((), _SMALLEST_SCALE, DType.float32) / convert(scale, DType.float32), 1)
    scale = maximum(scale, _SMALLEST_SCALE)
    zero_point = (-convert(low * growth, DType.float64) / scale).round()
    return convert(scale, DType.float32), convert(zero_point, DType.float32)


def require_input(x: Tensor, weight: Tensor) -> None:
    message = "a dynamically quantised layer with a weight of shape {} cannot take a tensor of shape {}"
    require(x.ndim >= 2 and eq(x.sizes[-1], weight.sizes[1]), message, weight.sizes, x.sizes)


def dynamic_linear(x: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor | None, highest: int) -> Tensor:
    """Quantises all of `x` with one scale, to codes up to `highest`, and multiplies by an int8 weight's transpose."""
    scale, zero_point = _scale_and_zero_point(x, highest)
    # PyTorch uses a fused multiply-add. The product of two float32 numbers is exact in float64.
    wide, inverse, offset = (convert(one, DType.float64) for one in (x, scale.reciprocal(), zero_point))
    codes = convert(wide * inverse + offset, DType.float32).round()
    shifted = convert(minimum(maximum(codes, 0), 255) - _SHIFT, DType.int8)
    shortfall = _SHIFT - convert(zero_point, DType.int32)
    total = _product(shifted, weight.T) + shortfall * _total(weight, 1).squeeze(1)
    if zero_points is not None:
        total = total - (_total(shifted, -1) + shortfall * weight.sizes[1]) * zero_points
    return convert(total, DType.float32) * (scale * scales)
