"""How programs read and return the tensors of each library."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from anyshape.backends.cpu import abi
from anyshape.tensor import Array, DType

_CAPSULE_NAME = b"dltensor_versioned"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Exchange:
    def dtype_of(self, tensor: Any) -> DType:
        """Raises for a tensor that no program can read."""
        raise NotImplementedError

    def address(self, tensor: Any) -> int:
        raise NotImplementedError

    def dense(self, tensor: Any) -> Any:
        """The tensor itself if its elements lie in row-major order, and otherwise a copy whose do."""
        raise NotImplementedError

    def pinned(self, tensor: Any) -> object:
        """Something that keeps the tensor's present memory alive, even if the tensor is given other memory."""
        raise NotImplementedError

    def adopt(self, block: int, dtype: DType) -> Any:
        """Takes over an output that a program allocated."""
        raise NotImplementedError

    def stamps(self, tensors: Sequence[Any]) -> Hashable | list[Any]:
        """Something that differs once any of the tensors has been written, moved or reshaped."""
        raise NotImplementedError


def dlpack_capsule(block: int) -> object:
    """Whoever consumes it frees the block."""
    return _new_capsule(block, _CAPSULE_NAME, None)


class _Exported:
    def __init__(self, block: int) -> None:
        self._block = block

    def __dlpack__(self, **options: Any) -> object:
        return dlpack_capsule(self._block)


def adopt_array(block: int, dtype: DType) -> Array:
    exported: Any = _Exported(block)
    if dtype is not DType.bfloat16:
        return np.from_dlpack(exported)
    # NumPy's DLPack knows no bfloat16.
    ctypes.c_uint8.from_address(block + 8 * abi.OUTPUT_RANK_AND_DTYPE + 4).value = abi.DLPACK_UNSIGNED
    return np.from_dlpack(exported).view(dtype.numpy)


def dense_array(array: Array) -> Array:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")
