"""One GPU. We use its primary context, as PyTorch does, so that memory and streams pass between us."""

from __future__ import annotations

import ctypes
from functools import cache

from anyshape.errors import DeviceError
from anyshape.gpu import driver

_PROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97  # The driver's numbers for these attributes.
_OLDEST_ARCHITECTURE = 80


class Device:
    """Calls of the driver go inside `with device:`, which leaves the thread's own context as it was."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.name = ordinal, f"cuda:{ordinal}"
        handle = driver.query("cuDeviceGet", ordinal)
        self.processors, major, minor, self.shared_bytes = (
            driver.query("cuDeviceGetAttribute", number, handle)
            for number in (_PROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES)
        )
        self.architecture = 10 * major + minor
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise DeviceError(f"{self.name} has compute capability {major}.{minor}, and anyshape needs 8.0 or later")
        self._context = driver.query("cuDevicePrimaryCtxRetain", handle)
        self._popped = ctypes.c_uint64()

    def __enter__(self) -> None:
        driver.call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *exception: object) -> None:
        driver.function("cuCtxPopCurrent_v2", 1)(ctypes.addressof(self._popped))

    def synchronise(self) -> None:
        """Waits for every stream."""
        with self:
            driver.call("cuCtxSynchronize")

    def __repr__(self) -> str:
        return self.name


@cache
def device_at(ordinal: int) -> Device:
    driver.call("cuInit", 0)
    count = driver.query("cuDeviceGetCount")
    if ordinal >= count:
        raise DeviceError(f"there is no cuda:{ordinal}: this process sees {count} GPU{'s' * (count != 1)}")
    return Device(ordinal)
