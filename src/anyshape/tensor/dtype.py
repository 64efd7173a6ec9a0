"""Element types, and PyTorch's rules for combining them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from anyshape.errors import UnsupportedError
from anyshape.system.forking import cached_property

BOOLEAN, INTEGER, FLOATING = range(3)  # A higher category wins a promotion.


class DType(Enum):
    bool = (1, BOOLEAN, "bool")
    uint8 = (1, INTEGER, "u8")
    int8 = (1, INTEGER, "i8")
    int16 = (2, INTEGER, "i16")
    int32 = (4, INTEGER, "i32")
    int64 = (8, INTEGER, "i64")
    float16 = (2, FLOATING, "f16")
    bfloat16 = (2, FLOATING, "bf16")
    float32 = (4, FLOATING, "f32")
    float64 = (8, FLOATING, "f64")

    def __init__(self, itemsize: int, category: int, short: str) -> None:
        self.category = category
        self.short = short
        self.itemsize = itemsize
        self.is_floating_point = category == FLOATING
        self.is_signed = short[0] != "u" and category != BOOLEAN

    __hash__ = object.__hash__  # Enum's own hash is written in Python, and dtypes key every cache.

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return getattr, (DType, self.name)

    def __repr__(self) -> str:
        return f"anyshape.{self.name}"

    def __str__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(_ml_dtypes().bfloat16 if self is DType.bfloat16 else self.name)

    @property
    def finfo(self) -> Any:
        return (_ml_dtypes() if self is DType.bfloat16 else np).finfo(self.numpy)

    @property
    def arithmetic(self) -> DType:
        """Returns the type that arithmetic on this one is done in."""
        return DType.float32 if self.is_floating_point and self.itemsize == 2 else self

    @property
    def limits(self) -> tuple[float, float]:
        if self.category == INTEGER:
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        return (-math.inf, math.inf) if self.is_floating_point else (False, True)


DEFAULT_FLOAT = DType.float32
NUMPYS_OWN = {dtype.numpy: dtype for dtype in DType if dtype is not DType.bfloat16}


def _ml_dtypes() -> Any:
    """Imports ml_dtypes. That can take seconds, so only code that uses bfloat16 calls this."""
    import ml_dtypes

    return ml_dtypes


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16" and dtype.type is DType.bfloat16.numpy.type


def from_numpy_dtype(dtype: np.dtype[Any]) -> DType:
    found = NUMPYS_OWN.get(dtype) or NUMPYS_OWN.get(dtype.newbyteorder("="))
    if found is None and not is_bfloat16(dtype):
        raise unsupported_dtype(dtype)
    return found or DType.bfloat16


def unsupported_dtype(dtype: object) -> UnsupportedError:
    return UnsupportedError(
        f"the dtype {dtype} is not supported", fix=f"convert to one of {', '.join(map(str, DType))}"
    )


def dtype_of_number(number: object) -> DType:
    """Returns the dtype of a Python number. Anything but a bool or a float is a size."""
    return DType.bool if isinstance(number, bool) else DEFAULT_FLOAT if isinstance(number, float) else DType.int64


@cache
def promote_types(left: DType, right: DType) -> DType:
    if left.category != right.category:
        return left if left.category > right.category else right
    if left is not right and left.itemsize == right.itemsize:  # uint8 with int8, or float16 with bfloat16.
        return DType.float32 if left.is_floating_point else DType.int16
    return left if left.itemsize >= right.itemsize else right


def result_type(operands: Iterable[Any]) -> DType:
    """Promotes as PyTorch does: tensors with axes outrank 0-d ones, then numbers, but a higher category wins."""
    by_standing: list[DType | None] = [None, None, None]
    for operand in operands:
        sizes = getattr(operand, "sizes", None)
        standing, dtype = (2, dtype_of_number(operand)) if sizes is None else (0 if sizes else 1, operand.dtype)
        seen = by_standing[standing]
        by_standing[standing] = dtype if seen is None else promote_types(seen, dtype)
    return max((dtype for dtype in by_standing if dtype is not None), key=lambda dtype: dtype.category)


def convert_array(values: Any, dtype: DType) -> np.ndarray[Any, Any]:
    """Converts an array or a number to `dtype`. Integers wrap, as they do in PyTorch."""
    array = np.asarray(values)
    if array.dtype == dtype.numpy:
        return array
    with np.errstate(all="ignore"):
        if dtype.category == INTEGER and array.dtype.kind not in "iub":
            array = array.astype(np.int64)
        return array.astype(dtype.arithmetic.numpy, copy=False).astype(dtype.numpy, copy=False)
