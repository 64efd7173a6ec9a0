"""An array in a GPU's memory: views of it, copies to and from the host, and DLPack.

NumPy makes and owns the DLPack capsules, for an array that it is told is on the host.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.gpu import driver
from anyshape.gpu.devices import Device, device_at
from anyshape.gpu.memory import allocator
from anyshape.tensor import Array, DType
from anyshape.tensor.dlpack import device_field, export_array, import_array
from anyshape.tensor.dlpack_layout import DEVICE_CPU, DEVICE_CUDA
from anyshape.tensor.dtype import from_numpy_dtype

_DEFAULT_STREAM = 1  # DLPack's number for it.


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
        """Copies a host array over this one, which must be row-major."""
        source = np.asarray(array, self.dtype.numpy, order="C")
        self._transfer("cuMemcpyHtoDAsync_v2", self.address, source.ctypes.data, source.nbytes)

    def read(self) -> Array:
        """Returns a host copy of this array, which must be row-major."""
        target = np.empty(self.shape, self.dtype.numpy)
        self._transfer("cuMemcpyDtoHAsync_v2", target.ctypes.data, self.address, target.nbytes)
        return target

    def __dlpack__(self, stream: int | None = None, max_version: Any = None) -> object:
        if stream != -1 and (stream or _DEFAULT_STREAM) != (allocator().stream(self.device) or _DEFAULT_STREAM):
            self.device.synchronise()
        size = self.dtype.itemsize
        strides = tuple(step * size for step in self.strides)
        layout = {"version": 3, "data": (self.address or 1, False), "shape": self.shape, "strides": strides}
        facade = np.asarray(_Unreadable(self, layout | {"typestr": f"<u{size}"})).view(self.dtype.numpy)
        capsule = export_array(facade, max_version=max_version)
        device_field(capsule)[:] = DEVICE_CUDA, self.device.ordinal
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_CUDA, self.device.ordinal

    def _transfer(self, function: str, target: int, source: int, size: int) -> None:
        assert self.is_row_major and size == math.prod(self.shape) * self.dtype.itemsize
        if size:
            stream = allocator().stream(self.device)
            with self.device:
                driver.call(function, target, source, size, stream)
                driver.call("cuStreamSynchronize", stream)


class _Unreadable:
    """Holds an object that has a GPU's address, and keeps it from being printed, which would read that memory."""

    def __init__(self, owner: object, interface: dict[str, Any] | None = None) -> None:
        self._owner, self.__array_interface__ = owner, interface


class _AsIfOnHost:
    def __init__(self, source: Any, stream: int) -> None:
        self._source, self._stream = source, stream

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._source.__dlpack__(stream=self._stream, max_version=options.get("max_version"))
        device_field(capsule)[:] = DEVICE_CPU, 0
        return capsule


def share(source: Any, ordinal: int) -> DeviceArray:
    device = device_at(ordinal)
    facade = import_array(_AsIfOnHost(source, allocator().stream(device) or _DEFAULT_STREAM), type(source).__name__)
    strides, dtype = [step // facade.itemsize for step in facade.strides], from_numpy_dtype(facade.dtype)
    return DeviceArray(device, facade.ctypes.data, facade.shape, dtype, _Unreadable(facade), strides)
