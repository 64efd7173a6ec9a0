"""Cumulative sums, products, maxima and minima along an axis."""

from __future__ import annotations

from functools import partial

from anyshape.errors import DTypeError
from anyshape.ops.creation import filled, positions
from anyshape.ops.definition import composite
from anyshape.ops.indexing import at_least_a_vector
from anyshape.ops.loops import Tensors, scan
from anyshape.ops.ordering import picked_along
from anyshape.ops.pointwise import convert, maximum, where
from anyshape.ops.reductions import NAMED_PAIR, Extreme, in_dtype_of_total
from anyshape.ops.rules import axis_of, require_floating
from anyshape.ops.searching import halvings
from anyshape.ops.sequential import Cumulative, positions_of_extremes
from anyshape.shapes import require
from anyshape.tensor import DType, Tensor


def _cumulative(x: Tensor, dim: int, function: str) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return Cumulative.operator(x, axis, function) if x.ndim else x.clone()


def _cumulative_total(name: str, function: str, x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    require(dtype is not DType.bool, f"{name} cannot make bool tensors", error=DTypeError)
    return _cumulative(in_dtype_of_total(x, dtype), dim, function)


def _cumulative_extreme(function: str, x: Tensor, dim: int) -> Extreme:
    values = _cumulative(x, dim, function)
    index = positions_of_extremes(at_least_a_vector(x), at_least_a_vector(values), axis_of(dim, x.ndim))
    return Extreme(values, index.view(x.sizes))


_TOTAL = "(Tensor x, int dim, *, ScalarType? dtype=None) -> Tensor"
composite(f"anyshape::cumsum{_TOTAL}")(partial(_cumulative_total, "cumsum", "add"))
composite(f"anyshape::cumprod{_TOTAL}")(partial(_cumulative_total, "cumprod", "mul"))
composite(f"anyshape::cummax(Tensor x, int dim) -> {NAMED_PAIR}")(partial(_cumulative_extreme, "maximum"))
composite(f"anyshape::cummin(Tensor x, int dim) -> {NAMED_PAIR}")(partial(_cumulative_extreme, "minimum"))


@composite("anyshape::logcumsumexp(Tensor x, int dim) -> Tensor")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Scans by doubling each element's span. Subtracting one maximum from a whole line would lose its small start."""
    require_floating("logcumsumexp", x)
    axis, lines = axis_of(dim, x.ndim), convert(at_least_a_vector(x), DType.float64)

    def widen(carried: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        sums, span = carried
        earlier = positions(sums.sizes, axis) - span
        return [where(earlier < 0, sums, sums.logaddexp(picked_along(sums, axis, maximum(earlier, 0)))), span * 2], []

    (sums, _), _ = scan(widen, [lines, filled((), 1, DType.int64)], [halvings(lines.sizes[axis])])
    return convert(sums, x.dtype).view(x.sizes)
