"""Operators that count equal elements, or repeat elements by a count."""

from __future__ import annotations

import math
from typing import Any

from anyshape import shapes
from anyshape.errors import DTypeError
from anyshape.ops.assertions import CheckAll
from anyshape.ops.creation import Iota, filled
from anyshape.ops.definition import composite
from anyshape.ops.indexing import Take, require_indices, true_positions
from anyshape.ops.loops import Tensors, scan
from anyshape.ops.ordering import argsort
from anyshape.ops.pointwise import convert, equal, maximum, minimum, mul, where
from anyshape.ops.reading import read_size
from anyshape.ops.rules import existing_axis, replaced, require_equal, require_floating, require_tensors
from anyshape.ops.scatters import Scatter
from anyshape.shapes import Size, any_of, can_guard, eq, ge, gt, guard, product, require
from anyshape.shapes.environment import offer_guess
from anyshape.tensor import DType, Tensor


def _sorted_rows(rows: Tensor) -> Tensor:
    """Returns the rows' lexicographic order, by a stable sort of each column from the last to the first."""

    def sort_by(carried: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        return [Take.operator(carried[0], [argsort(Take.operator(items[0], carried))])], []

    return scan(sort_by, [Iota.operator(rows.sizes[0])], [rows.T], reverse=True)[0][0]


def distinct(x: Tensor, dim: int | None, sorts: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the unique values, the inverse, the counts and each value's first position. NaNs are all distinct."""
    if dim is None:
        items = x.detach().flatten()
        rows = items.unsqueeze(1)
    else:
        items = x.detach().movedim(existing_axis(x, dim), 0)
        rows = items.reshape(items.sizes[0], product(items.sizes[1:]))
        message = "cannot compare the slices along dimension {} of shape {}: they are empty"
        require(gt(rows.sizes[1], 0), message, dim, x.sizes)
    length = rows.sizes[0]
    order = steps = Iota.operator(length)
    if sorts:
        order = argsort(items) if items.ndim == 1 else _sorted_rows(rows)
        rows = Take.operator(rows, [order])
    is_first = (steps == 0) | (rows != Take.operator(rows, [maximum(steps - 1, 0)])).any(1)
    starts, inverse = true_positions(is_first), is_first.cumsum(0) - 1
    counts = starts.pad([0, 1], value=length).narrow(0, 1, starts.sizes[0]) - starts
    if sorts:
        starts, inverse = Take.operator(order, [starts]), Scatter.operator(steps, [order], inverse, None)
    values = Take.operator(items, [starts])
    if dim is None:
        return values, inverse.view(x.sizes), counts, starts
    return values.movedim(0, dim), inverse, counts, starts


def _asked_for(found: tuple[Tensor, ...], return_inverse: bool, return_counts: bool) -> Any:
    """Selects the requested results. As in PyTorch, the values alone are not wrapped in a tuple."""
    extras = [found[1]] * return_inverse + [found[2]] * return_counts
    return (found[0], *extras) if extras else found[0]


_WANTED = "bool return_inverse=False, bool return_counts=False, int? dim=None"


@composite(f"anyshape::unique(Tensor x, bool sorted=True, {_WANTED}) -> Tensor[]")
def unique(x: Tensor, is_sorted: bool, return_inverse: bool, return_counts: bool, dim: int | None) -> Any:
    return _asked_for(distinct(x, dim, sorts=True), return_inverse, return_counts)


@composite(f"anyshape::unique_consecutive(Tensor x, {_WANTED}) -> Tensor[]")
def unique_consecutive(x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None) -> Any:
    return _asked_for(distinct(x, dim, sorts=False), return_inverse, return_counts)


def _totals(bins: Size, index: Tensor, amounts: Tensor) -> Tensor:
    return Scatter.operator(amounts.new_zeros([bins]), [index], amounts, "add")


def repeated_positions(repeats: Tensor, output_size: Size | None = None) -> Tensor:
    """Returns each position `i` of the vector, repeated `repeats[i]` times."""
    require_indices("repeat_interleave", repeats)
    require(repeats.ndim == 1, "the repeats must be a vector, not shape {}", repeats.sizes)
    CheckAll.operator(repeats >= 0, "the repeats cannot be negative")
    if output_size is None:
        output_size = read_size(repeats.sum(), "repeats")
    else:
        CheckAll.operator(equal(repeats.sum(), output_size), "output_size must be the sum of the repeats")
    require(ge(output_size, 0), "the repeats cannot add up to {}", output_size)
    ends = repeats.cumsum(0)
    return _totals(output_size + 1, ends, ends.ones_like()).narrow(0, 0, output_size).cumsum(0)


@composite(
    "anyshape::repeat_interleave(Tensor x, Tensor repeats, int? dim=None, *, SymInt? output_size=None) -> Tensor",
    numbers_as_tensors=True,
)
def repeat_interleave(x: Tensor, repeats: Any, dim: int | None, output_size: Size | None) -> Tensor:
    require_tensors("repeat_interleave", x)
    x, axis = (x.flatten(), 0) if dim is None else (x, existing_axis(x, dim))
    length = x.sizes[axis]
    if isinstance(repeats, Tensor):
        fits = repeats.ndim <= 1 and any_of(*(eq(product(repeats.sizes), size) for size in (length, 1)))
        require(fits, "cannot repeat {} elements by repeats of shape {}", length, repeats.sizes)
        sources = repeated_positions(repeats.expand([length]), output_size)
        return Take.operator(x.movedim(axis, 0), [sources]).movedim(0, axis)
    spaced = x.unsqueeze(axis + 1)
    repeated = spaced.repeat(replaced([1] * spaced.ndim, axis + 1, repeats)).flatten(axis, axis + 1)
    if output_size is not None:
        size = repeated.sizes[axis]
        require(eq(output_size, size), "output_size is {}, but must be {}", output_size, size)
    return repeated


@composite("anyshape::bincount(Tensor x, Tensor? weights=None, SymInt minlength=0) -> Tensor")
def bincount(x: Tensor, weights: Tensor | None, minlength: Size) -> Tensor:
    is_integer = not x.dtype.is_floating_point and x.dtype is not DType.bool
    require(is_integer, "bincount needs integers, not {}", x.dtype, error=DTypeError)
    require(x.ndim == 1, "bincount needs a vector, not shape {}", x.sizes)
    require(ge(minlength, 0), "minlength cannot be negative, but is {}", minlength)
    index, is_empty = convert(x, DType.int64), eq(x.sizes[0], 0)
    amounts = index.ones_like()
    if weights is not None:
        require_equal(x.sizes, weights.sizes, "shape {} has weights of shape {}", x.sizes, weights.sizes)
        if not (can_guard(is_empty) and guard(is_empty)):  # For an empty input, PyTorch gives int64.
            amounts = convert(weights.detach(), DType.float32 if weights.dtype is DType.float32 else DType.float64)
    CheckAll.operator(index >= 0, "bincount cannot count negative numbers")
    largest = read_size(index.pad([0, 1], value=-1).amax(), "largest")
    length = shapes.maximum(largest + 1, minlength)
    if minlength != 0:  # Code that passes minlength nearly always means the number of classes.
        offer_guess(length, minlength)
    return _totals(length, index, amounts)


@composite("anyshape::histc(Tensor x, SymInt bins=100, Scalar min=0, Scalar max=0) -> Tensor")
def histc(x: Tensor, bins: Size, least: Any, most: Any) -> Tensor:
    """Computes a histogram. If `min` equals `max`, the range of the data is used."""
    require_floating("histc", x)
    require(gt(bins, 0), "histc needs at least one bin, not {}", bins)
    flat, (low, high) = x.detach().flatten(), (filled((), bound, DType.float64) for bound in (least, most))
    follows_data = (low == high) & (filled((), flat.sizes[0], DType.int64) > 0)
    low = where(follows_data, flat.pad([0, 1], value=math.inf).amin(), low)
    high = where(follows_data, flat.pad([0, 1], value=-math.inf).amax(), high)
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    CheckAll.operator(low.isfinite() & high.isfinite() & (low < high), "histc needs a finite range, from min up to max")
    low, high = convert(low, x.dtype), convert(high, x.dtype)
    is_inside = (flat >= low) & (flat <= high)
    place = mul(flat - low, filled((), bins, x.dtype)) / (high - low)
    index = minimum(convert(where(is_inside & (place >= 0), minimum(place, bins), 0), DType.int64), bins - 1)
    return convert(_totals(bins, index, convert(is_inside, DType.int64)), x.dtype)
