"""Arrays, NumPy scalars and Python numbers as tensors, by NumPy's rules of promotion."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from anyshape.errors import UnsupportedError
from anyshape.ops.creation import Full
from anyshape.ops.joining import stack
from anyshape.ops.pointwise import convert
from anyshape.shapes import Size, Symbolic, SymFloat, SymInt, all_of, ge, le, require
from anyshape.shapes.numpy_arrays import SymbolicArray
from anyshape.shapes.numpy_scalars import NumpyScalar, python_number
from anyshape.support.pytree import instances_in
from anyshape.tensor import Array, DType, Tensor
from anyshape.tensor.dtype import from_numpy_dtype

# The ordinary arrays that the running trace has read, by id, each with its checksum.
_arrays_read: ContextVar[dict[int, tuple[Array, int]] | None] = ContextVar("anyshape_arrays_read", default=None)


@contextmanager
def reading_arrays() -> Iterator[None]:
    arrays: dict[int, tuple[Array, int]] = {}
    token = _arrays_read.set(arrays)
    try:
        yield
        for array, _ in arrays.values():
            _note_contents(array)
    finally:
        _arrays_read.reset(token)


def is_tracing() -> bool:
    return _arrays_read.get() is not None


def _note_contents(array: Array) -> None:
    """Refuses an array that changed during the trace. A program reads it at run time, and would miss the old values."""
    arrays, checksum = _arrays_read.get(), zlib.crc32(array.tobytes())
    if arrays is not None and arrays.setdefault(id(array), (array, checksum))[1] != checksum:
        raise UnsupportedError(
            "writing to an ordinary NumPy array after it met a traced one is not supported", fix="write to a copy()"
        )


def is_weak(operand: Any) -> bool:
    """Returns whether this is a Python number, which takes the dtype of the arrays that it meets."""
    return type(operand) in (int, float) or isinstance(operand, SymInt | SymFloat)


def as_tensor(operand: Any) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, SymbolicArray):
        return as_tensor(operand.value())
    if isinstance(operand, Symbolic):
        return as_dtype(python_number(operand), operand.builtin)
    if instances_in(operand, Tensor, Symbolic):
        return stack(promoted(*map(as_tensor, operand)))
    if isinstance(operand, np.ndarray) and type(operand) not in (np.ndarray, np.memmap):
        raise UnsupportedError(f"arrays of the subclass {type(operand).__name__} are not supported")
    array = np.asarray(operand)
    if not isinstance(operand, np.ndarray):
        return Tensor(array) if array.ndim else Full.operator((), array.item(), from_numpy_dtype(array.dtype))
    _note_contents(operand)
    return Tensor(array)


def as_dtype(operand: Any, dtype: Any) -> Tensor:
    ours = from_numpy_dtype(np.dtype(dtype))
    if isinstance(operand, SymInt) and ours.numpy.kind in "iu" and ours.itemsize < 8:
        low, high = map(int, ours.limits)
        fits = all_of(ge(operand.size, low), le(operand.size, high))
        require(fits, "the size {} is out of bounds for {}", operand.size, ours)
    if isinstance(operand, Symbolic) and not isinstance(operand, NumpyScalar):
        return Full.operator((), +operand, ours)
    return convert(as_tensor(np.array(operand, dtype)[()] if is_weak(operand) else operand), ours)


def as_floats(operand: Any) -> Tensor:
    x = as_tensor(operand)
    return x if x.dtype.is_floating_point else as_dtype(x, np.float64)


def accumulated(name: str, x: Tensor, dtype: Any, accumulate: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a sum or a product, whole or running, in the dtype that the caller asked for."""
    if dtype is None and x.dtype is DType.uint8:
        raise UnsupportedError(f"numpy.{name} of uint8 gives uint64, which is not supported", fix="pass a dtype")
    return accumulate(x) if dtype is None else as_dtype(accumulate(as_dtype(x, dtype)), dtype)


def result_type(*operands: Any) -> np.dtype[Any]:
    def kind(x: Any) -> Any:
        return x.builtin() if isinstance(x, Symbolic) else x.dtype.numpy if isinstance(x, Tensor) else x

    return np.result_type(*map(kind, operands))


def promoted(*operands: Any) -> list[Tensor]:
    operands = tuple(x if is_weak(x) else as_tensor(x) for x in operands)
    dtype = result_type(*operands)
    return [as_dtype(x, dtype) for x in operands]


def listed(value: Any) -> list[Any]:
    """Returns a shape or axes as a sequence, since NumPy takes one number in place of a sequence."""
    return list(value) if isinstance(value, tuple | list | range | np.ndarray) else [value]


def size_of(number: Any) -> Size:
    if isinstance(number, Tensor | NumpyScalar) and not number.ndim:
        number = number.item()
    return number.size if isinstance(number, SymInt) else operator.index(number)
