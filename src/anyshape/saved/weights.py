"""Collects the tensors of a file, without copying them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from anyshape.runtime import TensorAdapter
from anyshape.runtime.adapter import MemoryExtent, array_at
from anyshape.runtime.fixed_weights import NamedWeight
from anyshape.tensor import Array
from anyshape.tensor.options import CPU


class StoredTensors:
    """Holds each piece of memory once, however many weights show it."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._known: dict[Hashable, tuple[str, list[int]]] = {}
        self._extents: dict[str, MemoryExtent] = {}

    def add_all(self, weights: Sequence[tuple[str | None, TensorAdapter, Any]]) -> list[NamedWeight]:
        # A weight gives its name and its order of axes to its transposes, and not the other way round.
        for weight in sorted(weights, key=lambda weight: not weight[1].memory_extent(weight[2]).is_row_major):
            self.add(*weight)
        return [self.add(*weight) for weight in weights]

    def add(self, name: str | None, adapter: TensorAdapter, tensor: Any, may_transpose: bool = True) -> NamedWeight:
        extent = adapter.memory_extent(tensor)
        order = sorted(range(len(extent.shape)), key=lambda axis: (extent.strides[axis], extent.shape[axis]))
        order = order if may_transpose else list(range(len(order)))
        axes = tuple((extent.shape[axis], extent.strides[axis]) for axis in order)
        key = extent.address, axes, extent.dtype, adapter.negates(tensor), may_transpose
        if key not in self._known:
            stem = name if name and name != "__metadata__" else "constant"
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            unique = next(name for name in names if name not in self.arrays)
            self._known[key], self._extents[unique] = (unique, order), extent
            self.arrays[unique] = _shared_array(adapter, tensor)
        stored, stored_order = self._known[key]
        transposition = tuple(stored_order[order.index(axis)] for axis in range(len(order)))
        return NamedWeight(stored, None if order == stored_order else transposition)

    def shares_memory(self, name: str) -> bool:
        extent = self._extents[name]
        return extent.has_repeats or any(extent.meets(own) for other, own in self._extents.items() if other != name)


class _Owner:
    """Keeps a tensor's memory alive for as long as an array shows it."""

    def __init__(self, pinned: object, view: Array) -> None:
        self._pinned, self.__array_interface__ = pinned, view.reshape(-1).view(np.uint8).__array_interface__


def _shared_array(adapter: TensorAdapter, tensor: Any) -> Array:
    dense, dtype = adapter.dense(tensor), adapter.dtype_of(tensor)
    if adapter.device_of(tensor) != CPU:
        return adapter.copy_as_array(dense)
    if 0 in dense.shape:
        return np.empty(dense.shape, dtype.numpy)
    view = array_at(adapter.address(dense), dense.shape, dtype)
    return np.asarray(_Owner(adapter.pinned(dense), view)).view(dtype.numpy).reshape(view.shape)
