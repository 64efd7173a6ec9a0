"""DLPack for arrays on a GPU. NumPy makes and owns the capsules, for an array that it is told is on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.gpu.arrays import DeviceArray
from anyshape.gpu.devices import device_at
from anyshape.gpu.memory import allocator
from anyshape.tensor.dlpack import device_field, export_array, import_array
from anyshape.tensor.dlpack_layout import DEVICE_CPU, DEVICE_CUDA
from anyshape.tensor.dtype import from_numpy_dtype

_DEFAULT_STREAM = 1  # As DLPack spells it.


class _Unreadable:
    """Holds what has a GPU's address, and keeps it from being printed."""

    def __init__(self, owner: object, interface: dict[str, Any] | None = None) -> None:
        self._owner, self.__array_interface__ = owner, interface


class _AsIfOnHost:
    def __init__(self, source: Any, stream: int) -> None:
        self._source, self._stream = source, stream

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._source.__dlpack__(stream=self._stream, max_version=options.get("max_version"))
        device_field(capsule)[:] = DEVICE_CPU, 0
        return capsule


def export(array: DeviceArray, stream: int | None = None, max_version: Any = None, **options: Any) -> object:
    if options.get("copy") or options.get("dl_device") not in (None, (DEVICE_CUDA, array.device.ordinal)):
        raise BufferError("a tensor on a GPU is exported only where it lies: use cpu() or clone() first")
    if stream != -1 and (stream or _DEFAULT_STREAM) != (allocator().stream(array.device) or _DEFAULT_STREAM):
        array.device.synchronise()
    size = array.dtype.itemsize
    strides = tuple(step * size for step in array.strides)
    layout = {"version": 3, "data": (array.address or 1, False), "shape": array.shape, "strides": strides}
    outline = np.asarray(_Unreadable(array, layout | {"typestr": f"<u{size}"})).view(array.dtype.numpy)
    capsule = export_array(outline, max_version=max_version)
    device_field(capsule)[:] = DEVICE_CUDA, array.device.ordinal
    return capsule


def share(source: Any, ordinal: int) -> DeviceArray:
    device = device_at(ordinal)
    outline = import_array(_AsIfOnHost(source, allocator().stream(device) or _DEFAULT_STREAM), type(source).__name__)
    strides, dtype = [step // outline.itemsize for step in outline.strides], from_numpy_dtype(outline.dtype)
    return DeviceArray(device, outline.ctypes.data, outline.shape, dtype, _Unreadable(outline), strides)
