"""Antialiased resizing, unpooling, and the grid of an affine map."""

from __future__ import annotations

import math
from functools import partial, reduce
from operator import add
from typing import Any

from anyshape.errors import ArgumentError, DTypeError
from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, size_of, translates
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.creation import Iota, positions
from anyshape.ops.pointwise import convert, div, equal, greater, maximum, minimum, where
from anyshape.ops.resizing import cubic_far, cubic_near
from anyshape.ops.rules import require_equal, require_floating
from anyshape.ops.windows import picked, require_image
from anyshape.shapes import Size, ceil_div, gt, product, require, to_user
from anyshape.shapes import maximum as larger_size
from anyshape.shapes import minimum as smaller_size
from anyshape.tensor import DType, Tensor

_SHARPNESS = -0.5  # As in Pillow, which antialiasing follows.


def _cubic(distance: Tensor) -> Tensor:
    return where(distance < 1, cubic_near(distance, _SHARPNESS), cubic_far(distance, _SHARPNESS))


@translates("affine_grid_generator")
def _affine_grid(theta: Tensor, size: Any, align_corners: bool) -> Tensor:
    def centres(axis: int) -> Tensor:
        count = theta.new_full((), sizes[axis], dtype=theta.dtype.arithmetic)
        return (positions(sizes, axis) * 2 + 1 - count) / ((count - 1).clamp_min(1) if align_corners else count)

    sizes, rank = tuple(map(size_of, size[2:])), len(size) - 2
    message = "affine_grid cannot make shape {} from matrices of shape {}"
    require_equal(theta.sizes, (size_of(size[0]), rank, rank + 1), message, size, theta.sizes)
    columns = convert(theta, theta.dtype.arithmetic).view([theta.sizes[0], *[1] * rank, rank, rank + 1]).unbind(-1)
    terms = (columns[rank - 1 - axis] * centres(axis).unsqueeze(-1) for axis in range(rank))
    return convert(reduce(add, terms, columns[rank]), theta.dtype)


def _filtered(x: Tensor, axis: int, size: Size, factor: Any, reach: int, align_corners: bool) -> Tensor:
    """Resizes one axis. The filter spans `reach` pixels to either side, in the coarser of the source and the result."""
    length = x.sizes[axis]
    if align_corners:
        spacing = where(greater(size, 1), div(x.new_full((), length - 1), larger_size(size - 1, 1)), 0)
        most = ceil_div(2 * reach * length, larger_size(size - 1, 1))
    elif factor:
        spacing, most = convert(1 / x.new_full((), factor, dtype=DType.float64), x.dtype), math.ceil(2 * reach / factor)
    else:
        spacing, most = div(x.new_full((), length), size), ceil_div(2 * reach * length, size)
    count = smaller_size(larger_size(size_of(most), 2 * reach) + 1, length)  # One more allows for rounding.
    stretch, centres = spacing.clamp_min(1), (convert(positions((size, count), 0), x.dtype) + 0.5) * spacing
    first, end = (convert(centres + stretch * side + 0.5, DType.int64) for side in (-reach, reach))
    sources = maximum(first, 0) + Iota.operator(count)
    distance, is_read = abs(sources - centres + 0.5) / stretch, sources < minimum(end, length)
    weights = where(is_read & (distance < reach), 1 - distance if reach == 1 else _cubic(distance), 0)
    sums = weights.sum(1, True)
    # An axis that keeps its size is left as it is, whatever the factor.
    is_kept = equal(x.new_full((), size, dtype=DType.int64), length)
    is_first = Iota.operator(count) == 0
    sources = where(is_kept, positions((size, count), 0), minimum(sources, length - 1))
    weights, is_read = where(is_kept, is_first, weights / where(sums == 0, 1, sums)), where(is_kept, is_first, is_read)
    spread = [size, count, *[1] * (x.ndim - axis - 1)]
    return where(is_read.view(spread), picked(x, axis, sources) * weights.view(spread), 0).sum(axis + 1)


def _antialiased(reach: int, x: Tensor, size: Any, align_corners: bool, *factors: Any) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        for axis in 0, 1:  # The last axis costs most for each element, so it waits until the image has shrunk.
            x = _filtered(x, 2 + axis, sizes[axis], (*factors, None, None)[axis], reach, align_corners)
        return x

    if x.dtype is DType.uint8:  # PyTorch filters these in fixed point.
        raise NotTranslated
    sizes, message = tuple(map(size_of, size)), "interpolate cannot resize shape {} to {}"
    require(x.ndim == 4 and len(sizes) == 2, message, x.sizes, sizes)
    for one in sizes:
        require(gt(one, 0), message, x.sizes, sizes)
    require_image("interpolate", x, 2)
    require_floating("interpolate", x)
    return in_floats(x, formula)


def _antialiased_by_size_or_factors(reach: int, x: Tensor, size: Any, align_corners: bool, factors: Any) -> Tensor:
    require((size is None) != (factors is None), "give either size or scale_factor", error=ArgumentError)
    size = size or [math.floor(to_user(length) * factor) for length, factor in zip(x.sizes[2:], factors, strict=False)]
    return _antialiased(reach, x, size, align_corners, *factors or ())


for _mode, _reach in ("bilinear", 1), ("bicubic", 2):
    TRANSLATIONS[f"_upsample_{_mode}2d_aa.default"] = partial(_antialiased, _reach)
    TRANSLATIONS[f"_upsample_{_mode}2d_aa.vec"] = partial(_antialiased_by_size_or_factors, _reach)


@translates("max_unpool2d", "max_unpool3d")
def _unpool(x: Tensor, indices: Tensor, size: Any, *_: Any) -> Tensor:
    sizes, rank = tuple(map(size_of, size)), len(size)
    require_image("max_unpool", x, rank)
    require(indices.dtype is DType.int64, "max_unpool needs int64 indices, not {}", indices.dtype, error=DTypeError)
    require_equal(x.sizes, indices.sizes, "max_unpool got shape {} and indices of shape {}", x.sizes, indices.sizes)
    blank = x.new_zeros([*x.sizes[:-rank], product(sizes)])
    return blank.scatter(-1, indices.flatten(-rank), x.flatten(-rank)).view([*x.sizes[:-rank], *sizes])
