"""The CUDA driver's library. Generated code calls the same addresses, so every argument is one 64-bit word."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

from anyshape.errors import DeviceError, Error, OutOfMemoryError

_OUT_OF_MEMORY, _NOT_INITIALISED, _NO_DEVICE = 2, 3, 100


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError(
            "this machine has no NVIDIA driver, so nothing can run on a GPU",
            because=[str(error)],
            fix="install the driver, give a container access to the GPU, or use the cpu",
        ) from None


def address_of(name: str) -> int:
    try:
        return ctypes.cast(getattr(_library(), name), ctypes.c_void_p).value or 0
    except AttributeError:
        raise DeviceError(f"the NVIDIA driver is too old: it lacks {name}", fix="install one for CUDA 12") from None


@cache
def function(name: str, arity: int) -> Callable[..., int]:
    """Returns a driver function, which runs without the GIL and returns the driver's status."""
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * arity)(address_of(name))


def call(name: str, *words: int) -> None:
    if status := function(name, len(words))(*words):
        raise failure(status, name)


def query(name: str, *words: int) -> int:
    """Calls a driver function whose first argument is an out-parameter, and returns that value."""
    answer = ctypes.c_uint64()
    call(name, ctypes.addressof(answer), *words)
    return answer.value


def failure(status: int, action: str) -> Error:
    if status == _OUT_OF_MEMORY:
        return out_of_memory()
    if status == _NO_DEVICE:
        return DeviceError("the NVIDIA driver finds no GPU", fix="check CUDA_VISIBLE_DEVICES, or use the cpu")
    text = ctypes.c_char_p()
    function("cuGetErrorString", 2)(status, ctypes.addressof(text))
    fix = "a forked process cannot use its parent's GPU: start it with spawn" if status == _NOT_INITIALISED else None
    return DeviceError(f"the GPU failed in {action}: {(text.value or b'error').decode()} ({status})", fix=fix)


def out_of_memory() -> OutOfMemoryError:
    return OutOfMemoryError("the GPU has too little free memory", fix="pass smaller inputs, or split the batch")
