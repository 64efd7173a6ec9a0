"""Implements `x[...]` as a chain of operators."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from anyshape.errors import OutOfRangeError
from anyshape.shapes import SymInt
from anyshape.tensor.conversion import tensor
from anyshape.tensor.core import Tensor
from anyshape.tensor.dtype import INTEGER, DType
from anyshape.tensor.lookup import named_operator


def get_item(x: Tensor, key: Any) -> Tensor:
    view, indices = _apply_basic_indices(x, key)
    if indices is not None:
        return named_operator("anyshape::index")(view, indices)
    return x.view(x.sizes) if view is x else view  # `x[...]` is another tensor, with a `requires_grad` of its own.


def set_item(x: Tensor, key: Any, value: Any) -> None:
    view, indices = _apply_basic_indices(x, key)
    if indices is not None:
        named_operator("anyshape::index_put_")(view, indices, value)
    elif isinstance(value, Tensor | np.ndarray):
        view.copy_(value)
    else:
        view.fill_(value)


def _apply_basic_indices(x: Tensor, key: Any) -> tuple[Tensor, list[Tensor | None] | None]:
    """Returns the view that ints, slices, None and `...` select, and any tensors that index its axes."""
    parts = [_as_tensor_if_sequence(part) for part in (key if _lists_axes(key) else (key,))]
    consumed = sum(map(_axes_consumed, parts))
    if consumed > x.ndim:
        raise OutOfRangeError(f"too many indices: {consumed}, for a tensor with {x.ndim} axes")
    if sum(part is Ellipsis for part in parts) > 1:
        raise OutOfRangeError("an index can have only one `...`")
    spanned = x.ndim - consumed
    axis = 0
    indices: list[Tensor | None] = []
    for part in parts:
        if isinstance(part, Tensor) and not part.ndim and part.dtype.category == INTEGER:
            x = named_operator("anyshape::select")(x, axis, part)
        elif isinstance(part, bool | np.bool_) or (isinstance(part, Tensor) and not _axes_consumed(part)):
            # One truth value is a mask over a new axis of size 1.
            x = named_operator("anyshape::unsqueeze")(x, axis)
            indices.append(part.view(1) if isinstance(part, Tensor) else named_operator("prim::iota")(int(part)))
            axis += 1
        elif isinstance(part, Tensor):
            indices.append(part)
            axis += _axes_consumed(part)
        elif isinstance(part, numbers.Integral | SymInt):
            x = named_operator("anyshape::select")(x, axis, part)
        else:
            if part is None:
                x = named_operator("anyshape::unsqueeze")(x, axis)
            elif isinstance(part, slice):
                bounds = (part.start, part.stop, 1 if part.step is None else part.step)
                bounds_as_sizes = (bound.item() if isinstance(bound, Tensor) else bound for bound in bounds)
                x = named_operator("anyshape::slice")(x, axis, *bounds_as_sizes)
            elif part is not Ellipsis:
                raise OutOfRangeError(f"cannot index a tensor with {type(part).__name__}")
            kept = spanned if part is Ellipsis else 1
            indices += [None] * kept
            axis += kept
    return x, indices if any(index is not None for index in indices) else None


def _lists_axes(key: Any) -> bool:
    """Returns whether the key has a part for each axis: a tuple, or as in PyTorch a short list not all numbers."""
    if isinstance(key, list) and len(key) < 32:
        return not all(isinstance(item, numbers.Number | np.bool_ | SymInt) for item in key)
    return isinstance(key, tuple)


def _as_tensor_if_sequence(part: Any) -> Any:
    if isinstance(part, list | tuple | range | np.ndarray):
        return tensor(part, None if np.size(part) else DType.int64)
    return part


def _axes_consumed(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype is DType.bool:
        return part.ndim
    return 0 if part is None or part is Ellipsis or isinstance(part, bool | np.bool_) else 1


Tensor.__getitem__, Tensor.__setitem__ = get_item, set_item
