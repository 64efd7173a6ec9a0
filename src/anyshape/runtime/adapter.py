"""Tensor adapters, through which programs read and return the tensors of each library."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from anyshape.gpu import DeviceArray, device_named
from anyshape.runtime.guard_table import GuardTable
from anyshape.system.cpython import new_capsule
from anyshape.tensor import Array, DType
from anyshape.tensor import dlpack_layout as dlpack
from anyshape.tensor.dtype import from_numpy_dtype
from anyshape.tensor.options import CPU


class MemoryExtent:
    """Where a tensor's elements lie. Strides are in bytes, and `start` and `stop` enclose every element."""

    __slots__ = ("address", "dtype", "is_read_only", "shape", "start", "stop", "strides")

    def __init__(
        self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: DType, is_read_only: bool
    ) -> None:
        self.address, self.shape, self.strides, self.dtype = address, shape, strides, dtype
        self.is_read_only = is_read_only
        self.start = self.stop = address
        if 0 not in shape:
            reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
            self.start += sum(reach for reach in reaches if reach < 0)
            self.stop += sum(reach for reach in reaches if reach > 0) + dtype.itemsize

    def meets(self, other: MemoryExtent) -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)

    @property
    def is_row_major(self) -> bool:
        axes = enumerate(zip(self.shape, self.strides, strict=True))
        item = self.dtype.itemsize
        return 0 in self.shape or all(n == 1 or step == math.prod(self.shape[i + 1 :]) * item for i, (n, step) in axes)

    @property
    def has_repeats(self) -> bool:
        """Returns whether two elements may share an address, as in an expanded tensor."""
        reach = 0
        for step, size in sorted((abs(step), n) for step, n in zip(self.strides, self.shape, strict=True) if n != 1):
            if step <= reach:
                return 0 not in self.shape
            reach += step * (size - 1)
        return False


class TensorAdapter:
    def device_of(self, tensor: Any) -> str:
        return CPU

    def can_read(self, tensor: Any) -> bool:
        return self.device_of(tensor) == CPU

    def from_array(self, array: Array) -> Any:
        raise NotImplementedError

    def from_device(self, array: DeviceArray) -> Any:
        """Wraps a newly allocated GPU array as a tensor, which then owns the memory."""
        raise NotImplementedError

    def placed(self, array: Array, device: str) -> Any:
        if device == CPU:
            return self.from_array(array)
        return self.from_device(DeviceArray.upload(device_named(device), array, from_numpy_dtype(array.dtype)))

    def flat_memory(self, address: int, length: int, dtype: DType) -> tuple[int, object]:
        """Returns the address at which a program reads this range of memory, and an object that keeps it alive."""
        return address, None

    def dtype_of(self, tensor: Any) -> DType:
        """Returns the tensor's dtype, or raises if no program can read the tensor."""
        raise NotImplementedError

    def shape_of(self, tensor: Any) -> tuple[int, ...]:
        """Returns the shape that a program sees."""
        return tuple(tensor.shape)

    def address(self, tensor: Any) -> int:
        raise NotImplementedError

    def addresses(self, tensors: Sequence[Any]) -> list[int]:
        return list(map(self.address, tensors))

    def is_dense(self, tensor: Any) -> bool:
        """Returns whether a program reads the tensor's own memory, and not a copy."""
        return self.dense(tensor) is tensor

    def dense(self, tensor: Any) -> Any:
        """Returns the tensor itself if it is contiguous, and otherwise a contiguous copy."""
        raise NotImplementedError

    def pinned(self, tensor: Any) -> object:
        """Returns an object that keeps the tensor's present memory alive, even if the tensor is given other memory."""
        raise NotImplementedError

    def wrap_output(self, block: Any, dtype: DType) -> Any:
        """Wraps an output that a program allocated as a tensor, which then owns the memory."""
        raise NotImplementedError

    def add_guards(self, guards: GuardTable, tensors: Sequence[Any], are_copied: bool) -> None:
        """Adds guards that fail once a weight is moved or reshaped, or with `are_copied`, once any element changes."""
        raise NotImplementedError

    def negates(self, tensor: Any) -> Hashable:
        """Tells apart the ways in which a tensor is lazily negated, so that its memory holds the opposite signs."""
        return False

    def memory_extent(self, tensor: Any) -> MemoryExtent:
        raise NotImplementedError

    def fingerprint(self, tensor: Any) -> Hashable:
        """Returns a value that differs once the tensor has been written to."""
        if self.device_of(tensor) != CPU:
            return None
        extent = self.memory_extent(tensor)
        return digest_of_memory(extent.address, extent.shape, extent.strides, extent.dtype.itemsize)

    def copy_as_array(self, tensor: Any) -> Array:
        dense = self.dense(tensor)
        return copy_of_memory(self.device_of(dense), self.address(dense), dense.shape, self.dtype_of(tensor))


def copy_of_memory(device: str, address: int, shape: Sequence[int], dtype: DType) -> Array:
    if device == CPU:
        return array_at(address, shape, dtype).copy()
    return DeviceArray(device_named(device), address, shape, dtype, None).read()


def digest_of_memory(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bytes:
    """Returns a 128-bit hash of every element of a tensor on the host. Strides are in bytes."""
    if 0 in shape:
        return b""
    axes = sorted(((step, size) for step, size in zip(strides, shape, strict=True) if step), reverse=True)
    steps, sizes = zip(*axes, (1, itemsize), strict=True)
    interface = {"data": (address, True), "shape": sizes, "strides": steps, "typestr": "|u1", "version": 3}
    # In the order of memory, a transposed or channels-last tensor needs no copy.
    return xxhash.xxh3_128_digest(np.ascontiguousarray(SimpleNamespace(__array_interface__=interface)).data)


def array_at(address: int, shape: Sequence[int], dtype: DType) -> Array:
    """Returns a NumPy view of host memory. The view does not keep the memory alive."""
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype.numpy).reshape(shape)


def memory_extent_of_array(array: Array, dtype: DType) -> MemoryExtent:
    is_read_only = not (array.flags.writeable and array.dtype.isnative)
    return MemoryExtent(array.ctypes.data, array.shape, array.strides, dtype, is_read_only)


def dlpack_capsule(block: int) -> object:
    """Returns a DLPack capsule for a program's output. Whoever consumes the capsule frees the block."""
    return new_capsule(block, dlpack.VERSIONED_CAPSULE, None)


class _Exported:
    def __init__(self, block: int) -> None:
        self._block = block

    def __dlpack__(self, **options: Any) -> object:
        return dlpack_capsule(self._block)


def output_as_array(block: int, dtype: DType) -> Array:
    exported: Any = _Exported(block)
    if dtype is not DType.bfloat16:
        return np.from_dlpack(exported)
    # NumPy's DLPack knows no bfloat16.
    ctypes.c_uint8.from_address(block + 8 * dlpack.TENSOR + dlpack.TYPE_CODE_BYTE).value = dlpack.UNSIGNED
    return np.from_dlpack(exported).view(dtype.numpy)


def dense_array(array: Array) -> Array:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")
