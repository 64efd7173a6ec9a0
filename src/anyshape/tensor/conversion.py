"""Making tensors from other things, and teaching schemas this layer's types."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.dispatch.binding import CONVERTERS, Mismatch, instance_of, scalar
from anyshape.tensor.core import Tensor, Writes
from anyshape.tensor.dtype import DEFAULT_FLOAT, DType, convert_array, from_numpy_dtype


class Wrapper:
    """A traced tensor in another library's dress. Operators accept it wherever they accept an array."""

    __slots__ = ("traced",)

    def __init__(self, traced: Tensor) -> None:
        self.traced = traced


def tensor(data: Any, dtype: DType | None = None) -> Tensor:
    """A copy of an array, a tensor, a number or nested lists. Python floats become float32, as in PyTorch."""
    if isinstance(data, Tensor):
        return data.to(dtype=dtype, copy=True)
    array = np.array(data)
    if dtype is None:
        python_floats = array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic)
        dtype = DEFAULT_FLOAT if python_floats else from_numpy_dtype(array.dtype)
    return Tensor(convert_array(array, _dtype(dtype)))


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of a NumPy array, a torch tensor or any other DLPack exporter."""
    if isinstance(source, Tensor):
        return Tensor(source.numpy(), source._writes)
    return Tensor(
        np.asarray(source) if isinstance(source, np.ndarray) else np.from_dlpack(source), Writes(foreign=True)
    )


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
    raise Mismatch


CONVERTERS.update(
    {
        "Tensor": _tensor,
        "Tensor or number": _tensor_or_number,
        "ScalarType": _dtype,
        "Device": instance_of(str),
        "Layout": instance_of(str),
        "MemoryFormat": instance_of(str),
    }
)
