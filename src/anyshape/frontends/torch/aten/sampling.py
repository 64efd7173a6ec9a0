"""`grid_sample`: reads an image or a volume at the places that a grid gives."""

from __future__ import annotations

import itertools
import math
from typing import Any

from anyshape.errors import ArgumentError
from anyshape.frontends.torch.aten.table import NotTranslated, translates
from anyshape.ops.ordering import picked_along
from anyshape.ops.pointwise import where
from anyshape.ops.resizing import cubic_weights
from anyshape.ops.rules import require_floating, require_same_dtype
from anyshape.shapes import eq, gt, require
from anyshape.tensor import Tensor

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@translates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool) -> Tensor:
    rank, message = x.ndim - 2, "grid_sample cannot read shape {} with a grid of shape {}"
    require(rank in (2, 3) and grid.ndim == x.ndim, message, x.sizes, grid.sizes)
    for fits in eq(grid.sizes[-1], rank), eq(grid.sizes[0], x.sizes[0]), *(gt(size, 0) for size in x.sizes[2:]):
        require(fits, message, x.sizes, grid.sizes)
    require(mode != _CUBIC or rank == 2, "bicubic sampling needs images", error=ArgumentError)
    require_floating("grid_sample", x)
    require_same_dtype("grid_sample", x, grid)
    if x.dtype.arithmetic is not x.dtype:
        raise NotTranslated  # PyTorch rounds the places to half precision as it goes.
    places, flat = grid.flatten(1, -2).unsqueeze(1), x.flatten(2)
    # The grid's last axis starts with the innermost of the image's.
    axes = [_taps(places.select(-1, rank - 1 - n), x.shape[2 + n], mode, padding, aligns_corners) for n in range(rank)]
    terms = []
    for corner in itertools.product(*axes):
        position: Any = 0
        is_inside: Any = True
        for (place, _), size in zip(corner, x.shape[2:], strict=True):
            is_inside = (place >= 0) & (place <= size - 1) & is_inside
            position = position * size + place.nan_to_num().clamp(0, size - 1).long()
        values = picked_along(flat, 2, position)
        terms.append(where(is_inside, values, 0) * math.prod(weight for _, weight in corner))
    return sum(terms[1:], terms[0]).reshape([*x.sizes[:2], *grid.sizes[1:-1]])


def _taps(place: Tensor, size: Any, mode: int, padding: int, aligns_corners: bool) -> list[tuple[Tensor, Any]]:
    """Returns the integer positions that are read along one axis, each with its weight."""
    place = (place + 1) * ((size - 1) / 2) if aligns_corners else (place + 1) * (size / 2) - 0.5
    if mode != _CUBIC:
        place = _padded(place, size, padding, aligns_corners)
    before = place.floor()
    part = place - before
    if mode != _CUBIC:
        return [(place.round(), 1)] if mode == _NEAREST else [(before, 1 - part), (before + 1, part)]
    weights = cubic_weights(part)
    return [(_padded(before + step, size, padding, aligns_corners), weight) for step, weight in enumerate(weights, -1)]


def _padded(place: Tensor, size: Any, padding: int, aligns_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        edge, period = (0, 2 * size - 2) if aligns_corners else (-0.5, 2 * size)
        within = abs(place - edge).fmod(period)
        place = within.minimum(period - within) + edge
    # NaN goes to 0, and so does every position on an axis too short to have a period.
    inside = where(place >= size - 1, size - 1, place)  # Not clamp, which has a slope at its bounds.
    return place if padding == _ZEROS else where(place > 0, inside, 0)
