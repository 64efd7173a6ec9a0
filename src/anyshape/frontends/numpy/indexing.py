"""NumPy's indexing, in terms of a tensor's, which is PyTorch's."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from anyshape.errors import OutOfRangeError, UnsupportedError
from anyshape.frontends.numpy.functions import flip
from anyshape.frontends.numpy.operands import as_dtype, as_tensor
from anyshape.frontends.numpy.table import offers
from anyshape.ops.creation import positions
from anyshape.ops.rules import axis_of
from anyshape.shapes import SymInt, eq, require
from anyshape.shapes.numpy_scalars import python_number
from anyshape.support.pytree import instances_in
from anyshape.tensor import DType, Tensor


def _as_index(part: Any) -> Any:
    if isinstance(part, slice):
        return slice(*map(python_number, (part.start, part.stop, part.step)))
    if not isinstance(part, Tensor | np.ndarray | list | tuple | range):
        return python_number(part)
    index = as_tensor(part)
    is_empty_list = isinstance(part, list | tuple | range) and 0 in index.sizes
    if index.dtype.is_floating_point and not is_empty_list:
        raise OutOfRangeError(f"an array of indices must hold integers or bools, not {index.dtype}")
    return index if index.dtype is DType.bool else index.long()  # A tensor would take uint8 for a mask.


def _axes_used(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype is DType.bool:
        return part.ndim
    return int(part is not None and part is not ...)


def _with_forward_steps(x: Tensor, key: Any) -> tuple[Tensor, list[Any]]:
    """Replaces each slice that runs backwards with a forward one, and returns the reversed view with the new key."""
    parts = [_as_index(part) for part in (key if isinstance(key, tuple) else (key,))]
    axis, spanned = 0, x.ndim - sum(map(_axes_used, parts))
    for position, part in enumerate(parts):
        if isinstance(part, slice) and part.step is not None and part.step < 0 and 0 <= axis < x.ndim:
            x = flip(x, axis)
            start, stop = (None if bound is None else -1 - bound for bound in (part.start, part.stop))
            parts[position] = slice(start, stop, -part.step)
        axis += spanned if part is ... else _axes_used(part)
    return x, parts


def _is_known_mask(part: Any) -> bool:
    is_known = isinstance(part, np.ndarray | list) and not instances_in(part, Tensor, SymInt)
    return is_known and np.asarray(part).dtype == bool and np.ndim(part) == 1


def _is_integer(part: Any) -> bool:
    if isinstance(part, Tensor):
        return not part.ndim and part.dtype is not DType.bool
    return isinstance(part, numbers.Integral | SymInt) and not isinstance(part, bool)


def _for_tensor(x: Tensor, key: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """Returns a view of `x`, and the key that selects from it what NumPy would."""
    x, parts = _with_forward_steps(x, key)
    if not any(isinstance(part, Tensor) and part.ndim for part in parts):
        return x, tuple(parts)
    spanned = x.ndim - sum(map(_axes_used, parts))
    axis = 0
    for position, given in enumerate(key if isinstance(key, tuple) else (key,)):
        if _is_known_mask(given) and 0 <= axis < x.ndim:
            message = "a mask of {} elements does not fit axis {} of shape {}"
            require(eq(x.sizes[axis], len(given)), message, len(given), axis, x.sizes, error=OutOfRangeError)
            parts[position] = as_tensor(np.flatnonzero(given))
        elif _is_integer(parts[position]):  # Beside an array it acts as an array, which decides the axes' order.
            parts[position] = as_dtype(parts[position], np.int64).view(1)
        axis += spanned if given is ... else _axes_used(parts[position])
    arrays = [position for position, part in enumerate(parts) if isinstance(part, Tensor)]
    if not spanned and any(part is ... for part in parts[arrays[0] : arrays[-1]]) and arrays[0]:
        raise UnsupportedError("indexing with an empty `...` between two arrays is not supported", fix="leave it out")
    return x, tuple(parts)


@offers("__getitem__")
def _get_item(x: Tensor, key: Any) -> Tensor:
    x, key = _for_tensor(x, key)
    return x[key]


@offers("__setitem__")
def _set_item(x: Tensor, key: Any, value: Any) -> None:
    source = as_dtype(value, x.dtype.numpy)
    parts = key if isinstance(key, tuple) else (key,)
    # One value under a traced mask has no axes to order, and the mask must stay the only array.
    is_masked_fill = not source.ndim and any(isinstance(part, Tensor) and part.dtype is DType.bool for part in parts)
    x, key = (_with_forward_steps if is_masked_fill else _for_tensor)(x, key)
    x[tuple(key)] = source


@offers("fill")
def _fill(x: Tensor, value: Any) -> None:
    x.fill_(as_dtype(value, x.dtype.numpy))


@offers("take")
def take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    x = as_tensor(a)
    x, axis = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    return x.index([*[None] * axis, _as_index(as_tensor(indices)).long()])


@offers("take_along_axis")
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    x, index = as_tensor(arr), _as_index(indices)
    x, axis = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    require(x.ndim == index.ndim, "take_along_axis cannot index shape {} with shape {}", x.sizes, index.sizes)
    return x.index([index if other == axis else positions(x.sizes, other) for other in range(x.ndim)])
