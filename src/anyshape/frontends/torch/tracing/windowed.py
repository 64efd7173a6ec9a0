"""Functions whose bindings take plain ints and floats, and so would fix a window's size or a scale factor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from anyshape.frontends.torch.aten.table import Translation, ours
from anyshape.frontends.torch.tracing.autocast import Autocasts
from anyshape.shapes import Symbolic
from anyshape.support.pytree import instances_in
from anyshape.tensor import Tensor


def _max_pool(rank: int, x: Tensor, size: Any, stride: Any = None, return_indices: bool = False, **options: Any) -> Any:
    name = f"max_pool{rank}d_with_indices" if return_indices else f"max_pool{rank}d"
    return ours(name)(x, size, () if stride is None else stride, **options)


def _adaptive_max_pool(rank: int, x: Tensor, sizes: Any, return_indices: bool = False) -> Any:
    if isinstance(sizes, tuple | list):
        sizes = [own if size is None else size for size, own in zip(sizes, x.sizes[-rank:], strict=False)]
    pair = ours(f"adaptive_max_pool{rank}d")(x, sizes)
    return pair if return_indices else pair[0]


def _average_pool(rank: int, x: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **options: Any) -> Tensor:
    return ours(f"avg_pool{rank}d")(x, kernel_size, () if stride is None else stride, *rest, **options)


def _interpolate(x: Tensor, antialias: bool, **options: Any) -> Tensor:
    return ours("interpolate")(x, **options)


_TRANSLATIONS: dict[Callable[..., Any], Translation] = {
    torch.Tensor.unfold: ours("unfold"),
    functional.unfold: ours("im2col"),
    functional.adaptive_avg_pool1d: ours("adaptive_avg_pool1d"),
    functional.interpolate: _interpolate,
}
for _rank in (1, 2, 3):
    _TRANSLATIONS[getattr(functional, f"avg_pool{_rank}d")] = partial(_average_pool, _rank)
    for _suffix in ("", "_with_indices"):
        _TRANSLATIONS[getattr(functional, f"max_pool{_rank}d{_suffix}")] = partial(_max_pool, _rank)
        _TRANSLATIONS[getattr(functional, f"adaptive_max_pool{_rank}d{_suffix}")] = partial(_adaptive_max_pool, _rank)


def symbolic_translation(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Translation | None:
    """Returns a translation only for a call with symbolic numbers. Others keep PyTorch's own checks and casts."""
    translation = _TRANSLATIONS.get(function)
    if translation is None or not args or kwargs.get("antialias") or any(Autocasts.current()):
        return None
    return translation if instances_in((*args, *kwargs.values()), Symbolic) else None
