"""NVIDIA GPUs, through their driver alone: devices, their memory, and arrays in it."""

from anyshape.gpu.arrays import DeviceArray, share
from anyshape.gpu.devices import Device, device_at
from anyshape.gpu.memory import Allocator, allocator, device_named, lend_allocator
from anyshape.tensor.conversion import DEVICE_IMPORTERS
from anyshape.tensor.dlpack_layout import DEVICE_CUDA

__all__ = ["Allocator", "Device", "DeviceArray", "allocator", "device_at", "device_named", "lend_allocator"]

DEVICE_IMPORTERS[DEVICE_CUDA] = share
