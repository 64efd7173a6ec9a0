"""Copies between arrays on one GPU, whatever their strides and alignment."""

from __future__ import annotations

import ctypes
import math
from functools import cache

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.functions import Function, load_functions
from anyshape.backends.cuda.routines import Source
from anyshape.gpu import Device, DeviceArray, allocator, driver
from anyshape.tensor import DType

_WIDTH = 1024
_BY_SIZE = {dtype.itemsize: dtype for dtype in (DType.int8, DType.int16, DType.int32, DType.int64)}
_TEXT = """\
import triton
import triton.language as tl


@triton.jit
def copy(target, source, count{parameters}):
    rest = tl.program_id(0).to(tl.int64) * {width} + tl.arange(0, {width})
    exists, written, read = rest < count, rest * 0, rest * 0
{steps}
    element = tl.load(source.to(tl.pointer_type({type})) + read, mask=exists)
    tl.store(target.to(tl.pointer_type({type})) + written, element, mask=exists)
"""
_STEP = """\
    written += rest % size{0} * target_step{0}
    read += rest % size{0} * source_step{0}
    rest = rest // size{0}
"""


@cache
def _copier(device: Device, rank: int, itemsize: int) -> Function:
    text = _TEXT.format(
        parameters="".join(f", size{axis}, target_step{axis}, source_step{axis}" for axis in range(rank)),
        steps="".join(map(_STEP.format, reversed(range(rank)))),
        width=_WIDTH,
        type=elements.register_type(_BY_SIZE[itemsize]),
    )
    return load_functions(device, [Source("copy", text, ("i64",) * (3 + 3 * rank), 4, 1)])[0]


def copy_array(target: DeviceArray, source: DeviceArray) -> None:
    """Copies `source` to `target`. They must have the same shape and dtype, and must not overlap."""
    device, count = target.device, math.prod(target.shape)
    if not count:
        return
    stream = allocator().stream(device)
    if target.is_row_major and source.is_row_major:
        with device:
            driver.call("cuMemcpyDtoDAsync_v2", target.address, source.address, count * target.dtype.itemsize, stream)
        return
    axes = [axis for axis in zip(target.shape, target.strides, source.strides, strict=True) if axis[0] != 1]
    function = _copier(device, len(axes), target.dtype.itemsize)
    numbers = [target.address, source.address, count, *(number for axis in axes for number in axis), 0, 0]
    words = (ctypes.c_int64 * len(numbers))(*numbers)
    addresses = (ctypes.c_uint64 * len(words))(*(ctypes.addressof(words) + 8 * at for at in range(len(words))))
    config = (ctypes.c_uint32 * 14)(-(-count // _WIDTH), 1, 1, function.threads, 1, 1, function.shared_bytes)
    ctypes.c_uint64.from_buffer(config, 32).value = stream
    with device:
        driver.call("cuLaunchKernelEx", ctypes.addressof(config), function.handle, ctypes.addressof(addresses), 0)


def dense_copy(array: DeviceArray) -> DeviceArray:
    copy = DeviceArray.empty(array.device, array.shape, array.dtype)
    copy_array(copy, array)
    return copy
