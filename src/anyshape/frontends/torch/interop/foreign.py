"""Lets a compiled module take NumPy arrays or anyshape tensors, and give the same kind back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anyshape.runtime.adapter import dense_array
from anyshape.support.pytree import map_leaves
from anyshape.tensor import Array, DType, Tensor
from anyshape.tensor.dtype import is_bfloat16


def call_with_foreign_tensors(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kinds: list[type] = []

    def to_torch(value: Any) -> Any:
        if isinstance(value, np.ndarray | Tensor | torch.Tensor):
            kinds.append(type(value))
        return tensor_of(np.asarray(value)) if isinstance(value, np.ndarray | Tensor) else value

    def from_torch(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return Tensor(array_of(value)) if issubclass(kinds[0], Tensor) else array_of(value)

    args, kwargs = map_leaves((args, kwargs), to_torch)
    if any(issubclass(kind, torch.Tensor) for kind in kinds):
        return function(*args, **kwargs)
    with torch.no_grad():
        return map_leaves(function(*args, **kwargs), from_torch)


def tensor_of(array: Array) -> torch.Tensor:
    array = dense_array(array if array.flags.writeable else array.copy())
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def array_of(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(DType.bfloat16.numpy)
    return tensor.detach().numpy()
