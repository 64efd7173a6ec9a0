"""Max and average pooling, over sliding windows or over a given number of bins."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from anyshape import shapes
from anyshape.errors import ArgumentError
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.creation import Iota
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.pointwise import (
    add,
    convert,
    div,
    floored_quotient,
    maximum,
    minimum,
    mul,
    sub,
    truncated_quotient,
    where,
)
from anyshape.ops.reductions import NAMED_PAIR, Extreme, largest_over, mean_over, smallest_over, sum_over
from anyshape.ops.rules import replaced, require_floating, require_not_bool
from anyshape.ops.windows import (
    Slide,
    for_each_axis,
    picked,
    reach,
    require_image,
    require_windows,
    slide_over,
    windows_of,
)
from anyshape.shapes import Size, floor_div, ge, le, ne, product, require
from anyshape.tensor import Array, DType, Sizes, Tensor, TensorType, Typed

_LARGE_WINDOW = 32  # A smaller one gains more from a constant size.

Axes = tuple[int, ...]


@primitive("prim::peak(Tensor x, Tensor places, int[] axes) -> Tensor")
class Peak(Primitive):
    """`max`, whose gradient goes to one element of a tie. `places` orders the elements, and is negative in padding."""

    pattern = Pattern.DECOMPOSED

    def shape(self, x: Typed, places: Typed, axes: Axes) -> TensorType:
        return TensorType(tuple(1 if axis in axes else size for axis, size in enumerate(x.sizes)), x.dtype)

    def reference(self, result: TensorType, x: Array, places: Array, axes: Axes) -> Array:
        return np.max(x, axes, keepdims=True, initial=result.dtype.limits[0])

    def decompose(self, x: Tensor, places: Tensor, axes: Axes) -> Tensor:
        return largest_over(x, axes)

    def derivative(
        self, position: int, gradient: Tensor, peak: Tensor, x: Tensor, places: Tensor, axes: Axes
    ) -> Tensor:
        if isinstance(count := product(x.sizes[axis] for axis in axes), int) and count < DType.int32.limits[1]:
            # The taps are in the order of their places, and their numbers fit in lanes as narrow as the elements'.
            taps = Iota.operator(count).view([size if axis in axes else 1 for axis, size in enumerate(x.sizes)])
            taps = convert(taps, DType.int32)
            return where(taps == _place_of(peak, x, taps, axes, places >= 0), gradient, 0)
        return where(places == _place_of(peak, x, places, axes, places >= 0), gradient, 0)


def _place_of(peak: Tensor, x: Tensor, places: Tensor, axes: Axes, exists: Tensor) -> Tensor:
    """Returns the index of the maximum as PyTorch chooses it: the last NaN, or else the first largest element."""
    is_nan = x != x
    is_chosen = (is_nan | (x == peak)) & exists
    return abs(smallest_over(where(is_chosen, where(is_nan, -places, places), places.dtype.limits[1]), axes))


def _tap_axes(windows: Tensor, rank: int) -> Axes:
    return tuple(range(windows.ndim - 2 * rank + 1, windows.ndim, 2))


def _largest(windows: Tensor, positions: Sequence[Tensor], sizes: Sizes, with_indices: bool) -> Any:
    """Max-pools. `positions` locates each `[window, tap]` on each axis, and is negative for a tap that may not win."""
    places, *others = positions
    for position, size in zip(others, sizes[1:], strict=True):
        outer = places.view([*places.sizes, 1, 1])
        places = where((outer < 0) | (position < 0), -1, mul(outer, size) + position)
    axes = _tap_axes(windows, len(sizes))
    peak = Peak.operator(windows, places, axes)
    if not with_indices:
        return peak.squeeze(axes)
    return Extreme(peak.squeeze(axes), _place_of(peak, windows, places, axes, places >= 0).squeeze(axes))


def _slides(
    name: str, rank: int, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Axes, ceil_mode: bool
) -> list[Slide]:
    require_image(name, x, rank)
    kernel = for_each_axis(name, "a kernel size", kernel, rank, 1)
    stride = for_each_axis(name, "a stride", stride or kernel, rank, 1)
    padding = for_each_axis(name, "padding", padding, rank, 0)
    dilation = for_each_axis(name, "a dilation", dilation, rank, 1)
    slides = []
    for length, size, step, gap, pad in zip(x.sizes[-rank:], kernel, stride, dilation, padding, strict=True):
        require(le(pad * 2, size), f"{name} cannot pad by {{}}, over half of its kernel size {{}}", padding, kernel)
        # Rounding up may add a window, but not one that starts beyond the last element.
        after = shapes.minimum(pad + step, reach(size, gap)) - 1 if ceil_mode else pad
        slides.append(slide_over(length, size, step, gap, pad, after))
    require_windows(name, x, slides)
    return slides


def _starts(slide: Slide) -> Tensor:
    return sub(mul(Iota.operator(slide.windows), slide.step), slide.before)


def _max_pool(rank: int, with_indices: bool, x: Tensor, *options: Any) -> Any:
    name = f"max_pool{rank}d"
    require_not_bool(name, x.dtype)
    slides = _slides(name, rank, x, *options)
    positions = [_starts(slide).unsqueeze(1) + Iota.operator(slide.size) * slide.dilation for slide in slides]
    return _largest(windows_of(x, slides, x.dtype.limits[0]), positions, x.sizes[-rank:], with_indices)


def _average_pool(
    rank: int, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, counts_pad: bool, *given: Any
) -> Tensor:
    name = f"avg_pool{rank}d"
    if x.dtype is not DType.int64:
        require_floating(name, x)
    slides = _slides(name, rank, x, kernel, stride, padding, (1,), ceil_mode)
    for slide, length in zip(slides, x.sizes[-rank:], strict=True):
        require(rank < 3 or ge(length, slide.size), f"{name} cannot fit a window of {{}} in {{}}", kernel, x.sizes)
    divisor: Any = product(slide.size for slide in slides)
    if given and given[0] is not None:
        divisor = given[0]
        require(ne(divisor, 0), "divisor_override cannot be zero", error=ArgumentError)
    elif ceil_mode or not counts_pad:
        divisor = x.new_ones((), dtype=DType.int64)
        for slide, length in zip(slides, x.sizes[-rank:], strict=True):
            starts, margin = _starts(slide), slide.before if counts_pad else 0
            counts = minimum(add(starts, slide.size), length + margin) - maximum(starts, margin * -1)
            divisor = divisor.unsqueeze(-1) * counts
    slides = [_within(slide, length) for slide, length in zip(slides, x.sizes[-rank:], strict=True)]
    windows = windows_of(convert(x, x.dtype.arithmetic), slides)
    sums = sum_over(windows, _tap_axes(windows, rank)).squeeze(_tap_axes(windows, rank))
    return convert((div if x.dtype.is_floating_point else truncated_quotient)(sums, divisor), x.dtype)


def _within(slide: Slide, length: Size) -> Slide:
    """Leaves out the taps that no window can have inside the tensor, as when one huge window stands for a mean."""
    if not (isinstance(slide.size, int) and slide.size > _LARGE_WINDOW):
        return slide
    return slide._replace(size=shapes.maximum(shapes.minimum(slide.size, length + slide.before), 1))


def _bins(length: Size, count: Size) -> tuple[Tensor, Tensor]:
    """Returns the positions of `[bin, tap]`, with -1 after a bin's end, and the size of each bin."""
    divisor = shapes.maximum(count, 1)
    edges = mul(Iota.operator(count).unsqueeze(1), length)
    starts, ends = floored_quotient(edges, divisor), floored_quotient(add(edges, length + divisor - 1), divisor)
    positions = starts + Iota.operator(floor_div(length + divisor * 2 - 2, divisor))
    return where(positions < ends, positions, -1), ends - starts


def _adaptive_max_pool(rank: int, x: Tensor, counts: Sizes) -> Extreme:
    name = f"adaptive_max_pool{rank}d"
    require_floating(name, x)
    require_image(name, x, rank, may_lack_channels=x.ndim == rank + 1)
    counts = for_each_axis(name, "an output size", counts, rank, 0)
    positions = [_bins(length, count)[0] for length, count in zip(x.sizes[-rank:], counts, strict=True)]
    # A short bin repeats its first element, which changes no maximum.
    repeating = (where(position < 0, position[:, :1], position) for position in positions)
    return _largest(picked(x, x.ndim - rank, *repeating), positions, x.sizes[-rank:], True)


def adaptive_average_pool(rank: int, x: Tensor, counts: Sizes) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        for axis, count in enumerate(counts, x.ndim - rank):
            (positions, sizes), behind = _bins(x.sizes[axis], count), [1] * (x.ndim - axis - 1)
            exists = (positions >= 0).view([*positions.sizes, *behind])
            sums = sum_over(where(exists, picked(x, axis, maximum(positions, 0)), 0), [axis + 1])
            x = (sums / sizes.view([*sizes.sizes, *behind])).view(replaced(x.sizes, axis, count))
        return x

    name = f"adaptive_avg_pool{rank}d"
    require_floating(name, x)
    counts = for_each_axis(name, "an output size", counts, rank, 0)
    if all(count == 1 for count in counts) and x.ndim > rank:
        return in_floats(x, lambda x: mean_over(x, tuple(range(x.ndim - rank, x.ndim))))
    require_image(name, x, rank, may_lack_channels=rank < 3 or x.ndim == 4)
    return in_floats(x, formula)


for _rank in (1, 2, 3):
    _sizes = f"SymInt[{_rank}]"
    _window = f"Tensor x, {_sizes} kernel_size, {_sizes} stride=[], {_sizes} padding=0"
    _dilated = f"({_window}, int[{_rank}] dilation=1, bool ceil_mode=False)"
    _override = ", SymInt? divisor_override=None" * (_rank > 1)
    composite(f"anyshape::max_pool{_rank}d{_dilated} -> Tensor")(partial(_max_pool, _rank, False))
    composite(f"anyshape::max_pool{_rank}d_with_indices{_dilated} -> {NAMED_PAIR}")(partial(_max_pool, _rank, True))
    composite(
        f"anyshape::avg_pool{_rank}d({_window}, bool ceil_mode=False, bool count_include_pad=True{_override}) -> Tensor"
    )(partial(_average_pool, _rank))
    _binned = f"pool{_rank}d(Tensor x, {_sizes} output_size)"
    composite(f"anyshape::adaptive_max_{_binned} -> {NAMED_PAIR}")(partial(_adaptive_max_pool, _rank))
    composite(f"anyshape::adaptive_avg_{_binned} -> Tensor")(partial(adaptive_average_pool, _rank))
