"""Sorting, and the operators that pick elements by rank. Equal elements keep their order, and NaN is greatest."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from anyshape import shapes
from anyshape.errors import ArgumentError, DTypeError
from anyshape.ops.assertions import CheckAll
from anyshape.ops.creation import filled, positions
from anyshape.ops.definition import composite
from anyshape.ops.indexing import Take, at_least_a_vector
from anyshape.ops.pointwise import convert, less, maximum, mul, sub, where
from anyshape.ops.reductions import NAMED_PAIR, Extreme, require_elements, smallest_over
from anyshape.ops.rules import axis_of, require_not_bool, require_same_dtype
from anyshape.ops.sequential import Argsort
from anyshape.ops.views import Slice
from anyshape.shapes import Size, all_of, ge, gt, le, require
from anyshape.tensor import DType, Tensor
from anyshape.tensor.modes import is_tracing


def picked_along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gathers along an axis with no index check, for indices that are certain to be in range."""
    return Take.operator(x, [index if other == axis else positions(x.sizes, other) for other in range(x.ndim)])


def _first(x: Tensor, axis: int, descending: bool, count: Size) -> Extreme:
    order = Argsort.operator(x.detach(), axis, descending, count)
    return Extreme(picked_along(x, axis, order), order)


@composite("anyshape::argsort(Tensor x, int dim=-1, bool descending=False, *, bool stable=False) -> Tensor")
def argsort(x: Tensor, dim: int, descending: bool, stable: bool) -> Tensor:
    axis, vector = axis_of(dim, x.ndim), at_least_a_vector(x.detach())
    return Argsort.operator(vector, axis, descending, vector.sizes[axis]).view(x.sizes)


@composite(f"anyshape::sort(Tensor x, int dim=-1, bool descending=False, *, bool stable=False) -> {NAMED_PAIR}")
def sort(x: Tensor, dim: int, descending: bool, stable: bool) -> Extreme:
    axis, vector = axis_of(dim, x.ndim), at_least_a_vector(x)
    return Extreme(*(part.view(x.sizes) for part in _first(vector, axis, descending, vector.sizes[axis])))


@composite("anyshape::msort(Tensor x) -> Tensor")
def msort(x: Tensor) -> Tensor:
    return sort(x, 0).values


@composite(f"anyshape::topk(Tensor x, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> {NAMED_PAIR}")
def topk(x: Tensor, k: Size, dim: int, largest: bool, is_sorted: bool) -> Extreme:
    axis, vector = axis_of(dim, x.ndim), at_least_a_vector(x)
    require_not_bool("topk", x.dtype)
    message = "topk cannot take {} elements along dimension {} of shape {}"
    require(all_of(ge(k, 0), le(k, vector.sizes[axis])), message, k, axis, x.sizes)
    if not x.ndim:
        return sort(x)
    return _first(x, axis, largest, k)


def _chosen(x: Tensor, axis: int, index: Tensor, keepdim: bool) -> Extreme:
    found = picked_along(at_least_a_vector(x), axis, index), index
    return Extreme(*(part if keepdim and x.ndim else part.squeeze(axis) for part in found))


def _position_of_rank(keys: Tensor, axis: int, rank: Size) -> Tensor:
    """The schedule sees that only the last rank is read, and selects it without sorting."""
    return Slice.operator(Argsort.operator(keys, axis, False, rank + 1), axis, rank, 1, 1)


def _length_with_elements(name: str, x: Tensor, axis: int) -> Size:
    require_not_bool(name, x.dtype)
    require_elements(name, x, (axis,))
    return at_least_a_vector(x).sizes[axis]


@composite(f"anyshape::kthvalue(Tensor x, SymInt k, int dim=-1, bool keepdim=False) -> {NAMED_PAIR}")
def kthvalue(x: Tensor, k: Size, dim: int, keepdim: bool) -> Extreme:
    axis = axis_of(dim, x.ndim)
    length = _length_with_elements("kthvalue", x, axis)
    require(all_of(ge(k, 1), le(k, length)), "kthvalue needs a k from 1 to {}, not {}", length, k)
    return _chosen(x, axis, _position_of_rank(at_least_a_vector(x.detach()), axis, k - 1).clone(), keepdim)


def _median_along(name: str, x: Tensor, dim: int, keepdim: bool) -> Extreme:
    axis, keys = axis_of(dim, x.ndim), at_least_a_vector(x.detach())
    length = _length_with_elements(name, x, axis)
    if name == "nanmedian":
        numbers = (keys == keys).sum(axis, True)
        rank = (where(numbers == 0, length, numbers) - 1) // 2
        return _chosen(x, axis, picked_along(argsort(keys, axis), axis, rank), keepdim)
    first_nan = smallest_over(where(keys == keys, length, positions(keys.sizes, axis)), (axis,))
    middle = _position_of_rank(keys, axis, shapes.floor_div(length - 1, 2))
    return _chosen(x, axis, where(less(first_nan, length), first_nan, middle), keepdim)


def _median_of_all(name: str, x: Tensor) -> Tensor:
    # With no elements, PyTorch gives NaN, or what x86 converts NaN to.
    no_integer = x.dtype.limits[0] if x.dtype in (DType.int32, DType.int64) else 0
    flat, no_answer = x.flatten(), math.nan if x.dtype.is_floating_point else no_integer
    flat = flat.pad([0, shapes.maximum(1 - flat.sizes[0], 0)], value=no_answer)
    middle = _median_along(name, flat.detach(), 0, False).values
    if not ((x.requires_grad or is_tracing()) and x.dtype.is_floating_point):  # A graph may get a backward later.
        return middle
    ties = (flat == middle) | ((flat != flat) & (middle != middle))  # Ties share the gradient.
    return middle + where(ties & flat.isfinite(), flat - flat.detach(), 0).sum() / ties.sum()


for _name in ("median", "nanmedian"):
    composite(f"anyshape::{_name}.all(Tensor x) -> Tensor")(partial(_median_of_all, _name))
    _along = f"anyshape::{_name}.dim(Tensor x, int dim, bool keepdim=False) -> {NAMED_PAIR}"
    composite(_along)(partial(_median_along, _name))

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


def _quantiles(x: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool) -> Tensor:
    is_wide = x.dtype in (DType.float32, DType.float64)
    require(is_wide, "quantile needs a float32 or float64 tensor, not {}", x.dtype, error=DTypeError)
    is_known = interpolation in (*_ROUNDINGS, "linear", "midpoint")
    require(is_known, "there is no interpolation {!r}", interpolation, error=ArgumentError)
    q = q if isinstance(q, Tensor) else filled((), q, x.dtype)
    require_same_dtype("quantile", x, q)
    require(q.ndim <= 1, "quantile needs a number or a vector of them, not shape {}", q.sizes)
    require(gt(shapes.product(x.sizes), 0), "quantile has no answer for shape {}, which is empty", x.sizes)
    CheckAll.operator((q >= 0) & (q <= 1), "a quantile must lie between 0 and 1")
    if dim is None or not x.ndim:
        axis_of(dim or 0, x.ndim)
        lines = x.reshape([*[1] * (x.ndim * keepdim), shapes.product(x.sizes)])
    else:
        axis = axis_of(dim, x.ndim)
        lines = x.unsqueeze(-1).transpose(axis, -1) if keepdim else x.movedim(axis, -1)
    last, final, numbers = lines.ndim - 1, lines.sizes[-1] - 1, (lines == lines).sum(-1, True)
    if skips_nan:
        rank = q.flatten() * maximum(numbers - 1, 0)
    else:
        rank = where(less(final, numbers), mul(q.flatten(), final), final)
    ordered = sort(lines).values

    def at(rounding: str) -> Tensor:
        return picked_along(ordered, last, convert(getattr(rank, rounding)(), DType.int64).clamp_max(final))

    if interpolation in _ROUNDINGS:
        found = at(_ROUNDINGS[interpolation])
    else:
        found = at("floor").lerp(at("ceil"), sub(rank, rank.floor()) if interpolation == "linear" else 0.5)
    return found.movedim(-1, 0) if q.ndim else found.squeeze(-1)


_QUANTILE = '(Tensor x, Tensor q, int? dim=None, bool keepdim=False, *, str interpolation="linear") -> Tensor'
composite(f"anyshape::quantile{_QUANTILE}", numbers_as_tensors=True)(partial(_quantiles, skips_nan=False))
composite(f"anyshape::nanquantile{_QUANTILE}", numbers_as_tensors=True)(partial(_quantiles, skips_nan=True))
