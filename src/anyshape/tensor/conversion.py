"""Makes tensors from arrays and Python data, and registers this layer's types with the schema binder."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from anyshape.dispatch.binding import CONVERTERS, PYTHON_TYPES, Mismatch, instance_of, scalar
from anyshape.errors import ArgumentError
from anyshape.tensor.core import ForeignMemory, Tensor
from anyshape.tensor.dlpack import import_array, require_exporter
from anyshape.tensor.dtype import DEFAULT_FLOAT, INTEGER, DType, convert_array, from_numpy_dtype, promote_types
from anyshape.tensor.tensor_type import Array

_PYTHON_DTYPES = {bool: DType.bool, int: DType.int64, float: DType.float64}
# Maps a DLPack device type to a function that shares an exporter's memory, given the device's ordinal.
DEVICE_IMPORTERS: dict[int, Callable[[Any, int], Any]] = {}


class Wrapper:
    """A traced tensor that imitates another library's array. Operators accept it wherever they accept an array."""

    __slots__ = ("traced",)

    def __init__(self, traced: Tensor) -> None:
        self.traced = traced


def tensor(data: Any, dtype: DType | None = None, *, device: str | None = None, requires_grad: bool = False) -> Tensor:
    """Copies an array, a tensor, a number or nested lists to a new tensor. Floats become float32, as in PyTorch."""
    data = data if isinstance(data, Tensor) or not _is_on_a_device(data) else from_dlpack(data)
    if isinstance(data, Tensor | Wrapper):
        copy = _tensor(data).detach().to(dtype=dtype, copy=True)
    else:
        array = _array_of(data)
        is_python = not hasattr(data, "dtype")
        if dtype is None:
            dtype = _dtype_of_items(data) if is_python else from_numpy_dtype(array.dtype)
        dtype = _checked_dtype(dtype)
        if is_python:
            _require_fit(array, dtype)
        copy = Tensor(convert_array(array, dtype))
    return (copy if device is None else copy.to(device=device)).requires_grad_(requires_grad)


def new_tensor(self: Tensor, data: Any, dtype: DType | None = None, *, requires_grad: bool = False) -> Tensor:
    return tensor(data, dtype or self.dtype, device=self.device, requires_grad=requires_grad)


def _dtype_of_items(data: Any) -> DType:
    """Infers the dtype of Python data. NumPy would make every Python float a float64."""
    if isinstance(data, list | tuple):
        one_of_each_type = {type(item): item for item in data}
        items = one_of_each_type.values() if one_of_each_type.keys() <= _PYTHON_DTYPES.keys() else data
        return reduce(promote_types, map(_dtype_of_items, items)) if data else DEFAULT_FLOAT
    dtype = from_numpy_dtype(np.asarray(data).dtype)
    return DEFAULT_FLOAT if dtype is DType.float64 and not hasattr(data, "dtype") else dtype


def _require_fit(numbers: Array, dtype: DType) -> None:
    """Raises if a Python number overflows an integer dtype. The elements of an array wrap instead."""
    if dtype.category == INTEGER and numbers.size:
        low, high = dtype.limits
        for value in (numbers.min().item(), numbers.max().item()):
            if not (low if dtype.is_signed else -high) - 1 < value < high + 1:
                raise ArgumentError(f"the value {value} cannot be converted to {dtype} without overflow")


def _checked_dtype(dtype: object) -> DType:
    try:
        return _dtype(dtype)
    except Mismatch:
        raise ArgumentError(f"dtype must be one of anyshape's, such as anyshape.float32, not {dtype!r}") from None


def _array_of(data: Any) -> Array:
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        return import_array(data.resolve_neg() if hasattr(data, "resolve_neg") else data).copy()
    try:
        array = np.array(data)
    except ValueError:
        raise ArgumentError("cannot make a tensor from nested sequences of unequal lengths") from None
    if array.dtype.kind in "OSU":
        raise ArgumentError(f"cannot make a tensor from this {type(data).__name__}: it must hold only 64-bit numbers")
    return array


def from_dlpack(source: Any) -> Tensor:
    """Returns a tensor that shares the memory of a NumPy array, a torch tensor or any other DLPack exporter."""
    if isinstance(source, Tensor):
        return source.detach()
    if _is_on_a_device(source):
        require_exporter(source)
        kind, ordinal = source.__dlpack_device__()
        return Tensor._on_gpu(DEVICE_IMPORTERS[kind](source, ordinal), ForeignMemory())
    array = np.asarray(source) if isinstance(source, np.ndarray) else import_array(source)
    if not array.dtype.isnative:
        raise ArgumentError("cannot share an array whose bytes are in the other order", fix="use anyshape.tensor()")
    return Tensor(array, ForeignMemory())


def _is_on_a_device(source: Any) -> bool:
    try:
        return source.__dlpack_device__()[0] in DEVICE_IMPORTERS
    except (AttributeError, ValueError):  # Exporting it will raise a clearer error.
        return False


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if type(value) is np.ndarray or isinstance(value, np.memmap):
        return Tensor(value)
    if isinstance(value, Wrapper):
        return value.traced
    raise Mismatch


def _tensor_or_number(value: Any) -> Any:
    return _tensor(value) if isinstance(value, Tensor | np.ndarray | Wrapper) else scalar(value)


def _dtype(value: Any) -> DType:
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return from_numpy_dtype(np.dtype(value))
    if isinstance(value, type) and value in _PYTHON_DTYPES:
        return _PYTHON_DTYPES[value]
    raise Mismatch


Tensor.new_tensor = new_tensor
CONVERTERS.update({"Tensor": _tensor, "Tensor or number": _tensor_or_number, "ScalarType": _dtype})
PYTHON_TYPES.update(Tensor=(Tensor,), ScalarType=(DType,))
for _name in ("Device", "Layout", "MemoryFormat"):
    CONVERTERS[_name], PYTHON_TYPES[_name] = instance_of(str), (str,)
