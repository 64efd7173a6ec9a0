"""Where device memory and the current stream come from: a library that is using the GPU, or else the driver.

Memory is ordered by the stream. It may be freed as soon as the work that uses it has been queued.
"""

from __future__ import annotations

import ctypes
import math
import re
import struct
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

from anyshape.errors import ArgumentError
from anyshape.gpu import driver
from anyshape.gpu.devices import Device, device_at
from anyshape.tensor import DType

_KEPT_BYTES = 4 << 30  # Freed memory stays in our pool up to this much, since asking the driver again is slow.
_RELEASE_THRESHOLD = 4  # The driver's number for that attribute.


class Allocator:
    """The default allocator, which takes memory from a pool of our own, on the default stream."""

    def is_active(self) -> bool:
        return True

    def current_ordinal(self) -> int:
        return 0

    def stream(self, device: Device) -> int:
        return 0

    def allocate(self, device: Device, shape: Sequence[int], dtype: DType) -> tuple[int, Any]:
        """Returns the address, aligned to 256 bytes, and an object that keeps the memory alive."""
        size = math.prod(shape) * dtype.itemsize
        if size >= 2**63:
            raise driver.out_of_memory()
        block = _Block(device, max(size, 1))
        return block.address, block


class _Block:
    def __init__(self, device: Device, size: int) -> None:
        with device:
            self.address = driver.query("cuMemAllocFromPoolAsync", size, _pool(device), 0)
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    with device:
        driver.call("cuMemFreeAsync", address, 0)


@cache
def _pool(device: Device) -> int:
    # CUmemPoolProps: pinned memory, with no handle to export, on this device.
    properties = ctypes.create_string_buffer(struct.pack("4i", 1, 0, 1, device.ordinal), 88)
    pool, kept = driver.query("cuMemPoolCreate", ctypes.addressof(properties)), ctypes.c_uint64(_KEPT_BYTES)
    driver.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.addressof(kept))
    return pool


_allocators = [Allocator()]


def lend_allocator(lent: Allocator) -> None:
    """Prefers a library's allocator to ours, since two pools on one GPU would each hold memory that the other lacks."""
    _allocators.insert(0, lent)


def allocator() -> Allocator:
    for candidate in _allocators:
        if candidate.is_active():
            break
    return candidate


def device_named(name: str) -> Device:
    found = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)
    if found is None:
        raise ArgumentError(f"{name!r} names no device", fix="write 'cpu', 'cuda', or a number as in 'cuda:0'")
    return device_at(int(found[1]) if found[1] else allocator().current_ordinal())
