"""Pickling and copying of tensors. A copy is a leaf: it keeps `requires_grad` and `grad`, but no history."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from anyshape.dispatch import Key
from anyshape.tensor.core import Memory, Tensor
from anyshape.tensor.dtype import DType
from anyshape.tensor.options import META
from anyshape.tensor.tensor_type import Array, Sizes, TensorType


def reduce_tensor(x: Tensor) -> tuple[Any, ...]:
    if x._resident:
        return rebuild_on_device, (x._values("pickling"), x.device, x.requires_grad, x._grad)
    data = None if x.device == META else x._read("pickling")
    return rebuild_tensor, (data, x.sizes, x.dtype, x.requires_grad, x._grad)


# Pickles name these two functions, so they must stay importable from here.
def rebuild_tensor(data: Array | None, sizes: Sizes, dtype: DType, requires_grad: bool, grad: Tensor | None) -> Tensor:
    if data is None:
        return _as_leaf(Tensor._without_data(TensorType(sizes, dtype), Key.Meta.bit), requires_grad, grad)
    return _as_leaf(Tensor(data if data.flags.writeable else data.copy()), requires_grad, grad)


def rebuild_on_device(data: Array, device: str, requires_grad: bool, grad: Tensor | None) -> Tensor:
    return _as_leaf(Tensor(data).to(device), requires_grad, grad)


def shallow_copy(x: Tensor) -> Tensor:
    return _as_leaf(x.detach(), x.requires_grad, x._grad)


def deep_copy(x: Tensor, memo: dict[Any, Any]) -> Tensor:
    duplicate = x.detach().clone() if x._data is None else _view_of_copied_memory(x._data, memo)
    return _as_leaf(duplicate, x.requires_grad, copy.deepcopy(x._grad, memo))


def _view_of_copied_memory(data: Array, memo: dict[Any, Any]) -> Tensor:
    """Deep-copies a view, so that tensors which share memory and are copied together share the copy."""
    whole = data
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (data.size and (whole.flags.owndata or whole.flags.forc)):
        return Tensor(data.copy())
    key = (Tensor, id(whole))
    if key not in memo:
        memo[key] = whole, whole.flatten("K").view(np.uint8), Memory()  # Holding `whole` keeps its id unique.
    _, block, memory = memo[key]
    view = np.ndarray(data.shape, data.dtype, block, data.ctypes.data - whole.ctypes.data, data.strides)
    view.flags.writeable = all(step or size == 1 for step, size in zip(data.strides, data.shape, strict=True))
    return Tensor(view, memory)


def _as_leaf(x: Tensor, requires_grad: bool, grad: Tensor | None) -> Tensor:
    x._grad = grad
    return x.requires_grad_(requires_grad)


Tensor.__reduce__, Tensor.__copy__, Tensor.__deepcopy__ = reduce_tensor, shallow_copy, deep_copy
