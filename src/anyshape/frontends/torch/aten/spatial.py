"""Convolution, pooling, resizing and padding."""

from __future__ import annotations

from functools import partial
from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, ours, same_as_ours, size_of, translates
from anyshape.ops.resizing import resized
from anyshape.shapes import require
from anyshape.tensor import DType, Tensor

same_as_ours("unfold im2col col2im pixel_shuffle pixel_unshuffle")


@translates("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Tensor:
    (is_transposed, extra, groups), rank = rest, weight.ndim - 2
    require(1 <= rank <= 3, "a convolution cannot have a weight of shape {}", weight.sizes)
    if is_transposed:
        return ours(f"conv_transpose{rank}d")(x, weight, bias, stride, padding, extra, groups, dilation)
    return ours(f"conv{rank}d.amounts")(x, weight, bias, stride, padding, dilation, groups)


def _decline_filtering_bytes(mode: str, x: Tensor) -> None:
    if x.dtype is DType.uint8 and not mode.startswith("nearest"):  # PyTorch does that in fixed point.
        raise NotTranslated


def _by_size_or_factors(mode: str, x: Tensor, size: Any, *options: Any) -> Tensor:
    *align_corners, factors = options
    _decline_filtering_bytes(mode, x)
    return ours("interpolate")(x, size, factors, mode, *align_corners)


def _by_size_and_factors(mode: str, x: Tensor, size: list[Any], *options: Any) -> Tensor:
    _decline_filtering_bytes(mode, x)
    align_corners, *given = (False, *options) if mode.startswith("nearest") else options
    factors = [factor if factor and factor > 0 else None for factor in (*given, *[None] * len(size))]
    sizes = tuple(map(size_of, size))
    return resized(x, sizes, tuple(factors), mode, align_corners)


def _translate_resizing(name: str, mode: str) -> None:
    TRANSLATIONS[f"{name}.vec"] = partial(_by_size_or_factors, mode)
    TRANSLATIONS[f"{name}.default"] = partial(_by_size_and_factors, mode)


_translate_resizing("upsample_bicubic2d", "bicubic")
for _rank, _linear in ("1d", "linear"), ("2d", "bilinear"), ("3d", "trilinear"):
    same_as_ours(f"conv_transpose{_rank} max_pool{_rank} max_pool{_rank}_with_indices avg_pool{_rank}")
    same_as_ours(f"adaptive_avg_pool{_rank} adaptive_max_pool{_rank}")
    TRANSLATIONS[f"conv{_rank}.default"] = ours(f"conv{_rank}.amounts")
    TRANSLATIONS[f"conv{_rank}.padding"] = ours(f"conv{_rank}.padding")
    TRANSLATIONS[f"reflection_pad{_rank}"] = ours("reflection_pad")
    TRANSLATIONS[f"replication_pad{_rank}"] = ours("replication_pad")
    _translate_resizing(f"upsample_nearest{_rank}", "nearest")
    _translate_resizing(f"_upsample_nearest_exact{_rank}", "nearest-exact")
    _translate_resizing(f"upsample_{_linear}{_rank}", _linear)
