"""An array in a GPU's memory: views of it, and copies to and from the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.gpu import driver
from anyshape.gpu.devices import Device
from anyshape.gpu.memory import allocator
from anyshape.tensor import Array, DType
from anyshape.tensor.dlpack_layout import DEVICE_CUDA


class DeviceArray:
    """Strides count elements. `owner` keeps the memory alive."""

    __slots__ = ("_strides", "address", "device", "dtype", "owner", "shape")

    def __init__(
        self,
        device: Device,
        address: int,
        shape: Sequence[int],
        dtype: DType,
        owner: Any,
        strides: Sequence[int] | None = None,
    ) -> None:
        self.device, self.address, self.shape, self.dtype, self.owner = device, address, tuple(shape), dtype, owner
        self._strides = strides

    @staticmethod
    def empty(device: Device, shape: Sequence[int], dtype: DType) -> DeviceArray:
        address, owner = allocator().allocate(device, shape, dtype)
        return DeviceArray(device, address, shape, dtype, owner)

    @staticmethod
    def upload(device: Device, array: Array, dtype: DType) -> DeviceArray:
        uploaded = DeviceArray.empty(device, array.shape, dtype)
        uploaded.write(array)
        return uploaded

    @property
    def strides(self) -> tuple[int, ...]:
        if self._strides is None:
            return tuple(math.prod(max(n, 1) for n in self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return tuple(self._strides)

    @property
    def is_row_major(self) -> bool:
        if self._strides is None or 0 in self.shape:
            return True
        axes = enumerate(zip(self.shape, self._strides, strict=True))
        return all(size == 1 or step == math.prod(self.shape[axis + 1 :]) for axis, (size, step) in axes)

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> DeviceArray:
        address = self.address + offset * self.dtype.itemsize
        return DeviceArray(self.device, address, shape, self.dtype, self.owner, strides)

    def write(self, array: Array) -> None:
        """Over an array that is row-major."""
        source = np.asarray(array, self.dtype.numpy, order="C")
        self._transfer("cuMemcpyHtoDAsync_v2", self.address, source.ctypes.data, source.nbytes)

    def read(self) -> Array:
        """A copy on the host, of an array that is row-major."""
        target = np.empty(self.shape, self.dtype.numpy)
        self._transfer("cuMemcpyDtoHAsync_v2", target.ctypes.data, self.address, target.nbytes)
        return target

    def __dlpack__(self, **options: Any) -> object:
        from anyshape.gpu.dlpack import export

        return export(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_CUDA, self.device.ordinal

    def _transfer(self, function: str, target: int, source: int, size: int) -> None:
        assert self.is_row_major and size == math.prod(self.shape) * self.dtype.itemsize
        if size:
            stream = allocator().stream(self.device)
            with self.device:
                driver.call(function, target, source, size, stream)
                driver.call("cuStreamSynchronize", stream)
