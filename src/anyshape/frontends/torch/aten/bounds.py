"""Clamps, fmax and fmin. PyTorch 2.14 changed their slopes at a tie, and these follow the installed release."""

from __future__ import annotations

from typing import Any

import torch

from anyshape.frontends.torch.aten.table import TRANSLATIONS, Translation, same_as_ours
from anyshape.ops.arithmetic import clamp
from anyshape.ops.pointwise import maximum, minimum, where
from anyshape.system.versions import release_of
from anyshape.tensor import Tensor


def _fmax(x: Tensor, other: Tensor) -> Tensor:
    return where((x >= other) | other.isnan(), x, other)


def _fmin(x: Tensor, other: Tensor) -> Tensor:
    return where((x <= other) | other.isnan(), x, other)


def _flat_at_bounds(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    result = clamp(x, low, high)
    for bound in low, high:
        if bound is not None and x.dtype.is_floating_point:
            result = where(x == bound, result.detach(), result)
    return result


def _shared_with_bounds(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    result = clamp(x, low, high)
    if not result.dtype.is_floating_point:
        return result
    shared = x if low is None else maximum(x, low)
    shared = shared if high is None else minimum(shared, high)
    return shared if low is None or high is None else where(low < high, shared, result)


def _between_tensors(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    result = clamp(x, low, high)
    if low is None or high is None or not result.dtype.is_floating_point:
        return result
    return where((x < low) & (low == high), result.detach(), result)  # Neither of the equal bounds gets a gradient.


_BEFORE_2_14: dict[str, Translation] = {"clamp.Tensor": _between_tensors, "fmax": _fmax, "fmin": _fmin}
SINCE_2_14: dict[str, Translation] = {
    "clamp.default": _flat_at_bounds,
    "clamp_min.default": _flat_at_bounds,
    "clamp_max.default": lambda x, high: _flat_at_bounds(x, None, high),
    "clamp.Tensor": _shared_with_bounds,
    "clamp_min.Tensor": _shared_with_bounds,
    "clamp_max.Tensor": lambda x, high: _shared_with_bounds(x, None, high),
    "fmax": lambda x, other: where(x == other, maximum(x, other), _fmax(x, other)),
    "fmin": lambda x, other: where(x == other, minimum(x, other), _fmin(x, other)),
}

same_as_ours("clamp clamp_max clamp_min")
TRANSLATIONS.update(SINCE_2_14 if release_of(torch.__version__) >= (2, 14) else _BEFORE_2_14)
