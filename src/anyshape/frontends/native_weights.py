"""Notices writes to those of anyshape's own tensors that were copied, also writes through their NumPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from anyshape.runtime.adapter import digest_of_memory
from anyshape.tensor import Tensor


class CopiedWeights:
    """Compares a tensor's elements if its array has been handed out since the last time, or someone still holds it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._memories = tensors, [tensor._memory for tensor in tensors]
        self._seen = list(map(_accesses, tensors))
        self._contents = list(map(_contents, tensors))

    def are_unchanged(self) -> bool:
        now = [memory.accesses for memory in self._memories]
        if now == self._seen:
            return True
        for position, tensor in enumerate(self._tensors):
            if now[position] != self._seen[position]:
                accesses = _accesses(tensor)
                if _contents(tensor) != self._contents[position]:
                    return False
                self._seen[position] = accesses
        return True


def _accesses(tensor: Tensor) -> int | None:
    """Returns None if others can write without being counted."""
    count = tensor._memory.accesses
    return None if tensor._memory.is_foreign or not (tensor._resident or _is_only_holder(tensor)) else count


def _is_only_holder(tensor: Tensor) -> bool:
    """A view or an export of an array refers to it or to its base. Asking for a count adds one to it."""
    if sys.getrefcount(tensor._data) != 2:
        return False
    array = tensor._data
    while isinstance(array, np.ndarray) and array.base is not None and sys.getrefcount(array.base) == 2:
        array = array.base
    return isinstance(array, np.ndarray) and array.flags.owndata


def _contents(tensor: Tensor) -> object:
    if (array := tensor._data) is not None:
        return digest_of_memory(array.ctypes.data, array.shape, array.strides, array.itemsize)
    # On a GPU, prepacking again costs less than a comparison on the host.
    return object() if tensor._memory.is_foreign else tensor._memory.writes
