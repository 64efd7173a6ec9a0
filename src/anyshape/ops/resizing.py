"""Changing the resolution of an image: by interpolation, or by trading channels for pixels.

Which element lies nearest depends on how its position was rounded, so positions take PyTorch's steps in its dtypes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from anyshape import shapes
from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.creation import Full, Iota
from anyshape.ops.definition import composite
from anyshape.ops.pointwise import add, convert, div, equal, maximum, minimum, where
from anyshape.ops.pooling import adaptive_average_pool
from anyshape.ops.rules import require_floating
from anyshape.ops.windows import for_each_axis, picked, require_image
from anyshape.shapes import Size, SymInt, eq, floor_div, gt, mod, require, to_user
from anyshape.tensor import DType, Sizes, Tensor

_LARGEST_SMALL_IMAGE = 128  # Up to this height plus width, PyTorch finds the nearest element with another kernel.
_SHARPNESS = -0.75


class _Axis(NamedTuple):
    length: Size
    size: Size  # The result's size.
    factor: Any  # If given, it sets the sampling step in place of the ratio of the two sizes.

    def spacing(self, dtype: DType) -> Tensor:
        if self.factor is None:
            return div(Full.operator((), self.length, dtype), self.size)
        return convert(div(1, Full.operator((), self.factor, DType.float64)), dtype)

    def steps(self, dtype: DType) -> Tensor:
        return convert(Iota.operator(self.size), dtype)

    def centres(self, dtype: DType, align_corners: bool = False) -> Tensor:
        """Returns the position of each result element in the source's coordinates."""
        if align_corners:
            spacing = div(Full.operator((), self.length - 1, dtype), shapes.maximum(self.size - 1, 1))
            return self.steps(dtype) * spacing
        # Rounded once, as by a fused multiply-add.
        return convert((self.steps(DType.float64) + 0.5) * convert(self.spacing(dtype), DType.float64) - 0.5, dtype)

    def below(self, position: Tensor) -> Tensor:
        return minimum(convert(convert(position, DType.float32).floor(), DType.int64), self.length - 1)

    def has_size(self, size: Size) -> Tensor:
        return equal(Full.operator((), self.size, DType.int64), size)


def _nearest(x: Tensor, axes: list[_Axis], is_exact: bool) -> Tensor:
    def in_general(axis: _Axis) -> Tensor:
        dtype = DType.float64 if x.dtype is DType.float64 else DType.float32
        return axis.below(
            maximum(axis.centres(dtype), 0) + 0.5 if is_exact else axis.steps(dtype) * axis.spacing(dtype)
        )

    def in_small_image(axis: _Axis) -> Tensor:
        scaled = axis.below((axis.steps(DType.float32) + is_exact / 2) * axis.spacing(DType.float32))
        if is_exact:
            return scaled
        same, halved = Iota.operator(axis.size), axis.below(axis.steps(DType.float32) * 0.5)
        return where(axis.has_size(axis.length), same, where(axis.has_size(axis.length * 2), halved, scaled))

    sources = list(map(in_general, axes))
    if len(axes) == 2:
        is_small = Full.operator((), axes[0].size + axes[1].size, DType.int64) <= _LARGEST_SMALL_IMAGE
        sources = [where(is_small, in_small_image(axis), other) for axis, other in zip(axes, sources, strict=True)]
    return picked(x, 2, *sources)


Taps = list[tuple[Tensor, Tensor]]  # Positions in the source, and their weights.


def _split(axis: _Axis, centres: Tensor) -> tuple[Tensor, Tensor]:
    whole = axis.below(centres)
    return whole, minimum(maximum(centres - whole, 0), 1)


def _linear_taps(axis: _Axis, centres: Tensor) -> Taps:
    is_kept = axis.has_size(axis.length)  # Such an axis is copied, whatever the factor.
    left, share = _split(axis, where(is_kept, axis.steps(centres.dtype), maximum(centres, 0)))
    return [(left, 1 - share), (where(is_kept, left, minimum(left + 1, axis.length - 1)), share)]


def cubic_near(distance: Tensor, sharpness: float = _SHARPNESS) -> Tensor:
    """Evaluates Keys's cubic filter for distances up to 1."""
    return (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1


def cubic_far(distance: Tensor, sharpness: float = _SHARPNESS) -> Tensor:
    """Evaluates Keys's cubic filter for distances from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * sharpness


def cubic_weights(share: Tensor) -> tuple[Tensor, ...]:
    """Returns the weights of the four elements around a position, which lies `share` past the second."""
    return cubic_far(share + 1), cubic_near(share), cubic_near(1 - share), cubic_far(2 - share)


def _cubic_taps(axis: _Axis, centres: Tensor) -> Taps:
    left, share = _split(axis, centres)
    weights = cubic_weights(share)
    return [(minimum(maximum(left + tap, 0), axis.length - 1), weight) for tap, weight in enumerate(weights, -1)]


# The number of axes that each mode resizes, and its filter.
_FILTERS: dict[str, tuple[int, Callable[[_Axis, Tensor], Taps]]] = {
    "linear": (1, _linear_taps),
    "bilinear": (2, _linear_taps),
    "trilinear": (3, _linear_taps),
    "bicubic": (2, _cubic_taps),
}


def resized(x: Tensor, sizes: Sizes, factors: tuple[Any, ...], mode: str, align_corners: bool) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        # The last axis takes gathers, so it is resized while the image is smallest.
        grows = all(isinstance(factor, int | float) and factor > 1 for factor in factors)
        for position, axis in list(enumerate(axes, 2))[:: -1 if grows else 1]:
            taps, shape = taps_of(axis, axis.centres(x.dtype, align_corners)), [axis.size, *[1] * (rank + 1 - position)]
            x = reduce(add, [picked(x, position, sources) * weights.view(shape) for sources, weights in taps])
        return x

    rank, taps_of = _FILTERS.get(mode, (len(sizes), _linear_taps))
    message = f"interpolate cannot resize shape {{}} to {{}} in the mode {mode!r}"
    require(x.ndim == rank + 2 and len(sizes) == rank, message, x.sizes, sizes)
    require_image("interpolate", x, rank)
    for size in sizes:
        require(gt(size, 0), message, x.sizes, sizes)
    axes = list(map(_Axis, x.sizes[2:], sizes, factors))
    if x.dtype is not DType.uint8:
        require_floating("interpolate", x)
    elif mode in _FILTERS:
        raise UnsupportedError(f"the operator interpolate is not supported for uint8 in the mode {mode!r}")
    return in_floats(x, formula) if mode in _FILTERS else _nearest(x, axes, mode == "nearest-exact")


def _scaled(size: Size, factor: Any) -> Size:
    if type(factor) is float and 0 < factor < 1024 and (factor * 64).is_integer():
        return floor_div(size * int(factor * 64), 64)  # The product is exact, and the algebra can see through this.
    scaled = math.floor(to_user(size) * factor)
    return scaled.size if isinstance(scaled, SymInt) else scaled


@composite(
    'anyshape::interpolate(Tensor x, SymInt[1]? size=None, float[1]? scale_factor=None, str mode="nearest",'
    " bool? align_corners=None, bool? recompute_scale_factor=None) -> Tensor"
)
def interpolate(x: Tensor, size: Any, factors: Any, mode: str, align_corners: Any, recomputes: Any) -> Tensor:
    modes, rank = ("nearest", "nearest-exact", "area", *_FILTERS), x.ndim - 2
    require(mode in modes, "the mode must be one of {}, not {!r}", modes, mode, error=ArgumentError)
    require(1 <= rank <= 3, "interpolate needs a tensor with 3, 4 or 5 axes, not shape {}", x.sizes)
    require(align_corners is None or mode in _FILTERS, "the mode {!r} has no align_corners", mode, error=ArgumentError)
    require((size is None) != (factors is None), "give either size or scale_factor", error=ArgumentError)
    require(size is None or not recomputes, "recompute_scale_factor needs scale_factor", error=ArgumentError)
    if size is None:
        factors = for_each_axis("interpolate", "scale_factor", factors, rank)
        size = tuple(map(_scaled, x.sizes[2:], factors))
    size = for_each_axis("interpolate", "a size", size, rank)
    if mode == "area":
        return adaptive_average_pool(rank, x, size)
    return resized(x, size, (None,) * rank if factors is None or recomputes else factors, mode, bool(align_corners))


def _shuffled(x: Tensor, parts: Sizes, order: tuple[int, ...], sizes: Sizes) -> Tensor:
    first = x.ndim - 3
    split = x.reshape([*x.sizes[:first], *parts])
    return split.permute([*range(first), *(first + axis for axis in order)]).reshape([*x.sizes[:first], *sizes]).clone()


@composite("anyshape::pixel_shuffle(Tensor x, int upscale_factor) -> Tensor")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    fits = x.ndim >= 3 and factor > 0 and eq(mod(x.sizes[-3], factor * factor), 0)
    require(fits, "pixel_shuffle cannot enlarge shape {} by {}", x.sizes, factor)
    channels, (height, width) = floor_div(x.sizes[-3], factor * factor), x.sizes[-2:]
    parts = channels, factor, factor, height, width
    return _shuffled(x, parts, (0, 3, 1, 4, 2), (channels, height * factor, width * factor))


@composite("anyshape::pixel_unshuffle(Tensor x, int downscale_factor) -> Tensor")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    fits = x.ndim >= 3 and factor > 0 and shapes.all_of(*(eq(mod(size, factor), 0) for size in x.sizes[-2:]))
    require(fits, "pixel_unshuffle cannot shrink shape {} by {}", x.sizes, factor)
    channels, height, width = x.sizes[-3], floor_div(x.sizes[-2], factor), floor_div(x.sizes[-1], factor)
    parts = channels, height, factor, width, factor
    return _shuffled(x, parts, (0, 2, 4, 1, 3), (channels * factor * factor, height, width))
