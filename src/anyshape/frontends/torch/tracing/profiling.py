"""Profiles an eager call, to learn the data-dependent sizes that PyTorch finds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anyshape.shapes.profiling import observe_numbers

_GIVE_NUMBERS = frozenset({"item", "tolist", "__int__", "__index__"})
_GIVE_SIZES = frozenset(
    {"argwhere", "bincount", "masked_select", "nonzero", "repeat_interleave", "unique", "unique_consecutive"}
)


class Observer(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name in _GIVE_NUMBERS:
            observe_numbers(result if isinstance(result, list) else [result])
        elif name in _GIVE_SIZES or (name == "where" and isinstance(result, tuple)):
            observe_numbers((result[0] if isinstance(result, tuple) else result).shape[:1])
        elif name in ("__getitem__", "__setitem__"):
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            observe_numbers([int(x.sum()) for x in parts if isinstance(x, torch.Tensor) and x.dtype is torch.bool])
        return result
