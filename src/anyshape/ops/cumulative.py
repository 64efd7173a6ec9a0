"""Running sums, products and extremes along an axis."""

from __future__ import annotations

from anyshape.ops.definition import composite
from anyshape.ops.pointwise import convert
from anyshape.ops.rules import axis_of
from anyshape.ops.sequential import Running
from anyshape.tensor import DType, Tensor


def _running(x: Tensor, dim: int, function: str) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return Running.operator(x, axis, function) if x.ndim else x.clone()


@composite("anyshape::cumsum(Tensor x, int dim, *, ScalarType? dtype=None) -> Tensor")
def cumsum(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return _running(convert(x, dtype or (x.dtype if x.dtype.is_floating_point else DType.int64)), dim, "add")
