"""A tensor's repr, in PyTorch's style."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.tensor.dtype import DType, convert_array
from anyshape.tensor.options import CPU
from anyshape.tensor.tensor_type import Array

if TYPE_CHECKING:
    from anyshape.tensor.core import Tensor

_MOST_SHOWN, _EDGE = 1000, 3  # A larger tensor shows only `_EDGE` elements at each end of an axis.


def tensor_repr(x: Tensor) -> str:
    if not x._keys:
        return "tensor(undefined)"
    data = x._values("repr()") if x._resident else x._data
    shows_values = data is not None and data.size > 0
    parts = ["..." if data is None else _values(convert_array(data, x.dtype.arithmetic)) if shows_values else "[]"]
    if x.device != CPU:
        parts.append(f"device={x.device!r}")
    if data is None or (not shows_values and x.ndim > 1):
        parts.append(f"size={x.sizes}")
    if x.dtype is not DType.float32 and not (shows_values and x.dtype in (DType.bool, DType.int64)):
        parts.append(f"dtype={x.dtype!r}")
    if x.requires_grad:
        parts.append("requires_grad=True" if x.is_leaf else f"grad_fn={x.grad_fn!r}")
    return f"tensor({', '.join(parts)})"


def _values(data: Array) -> str:
    shown = data
    if data.size > _MOST_SHOWN:
        for axis, size in enumerate(data.shape):
            if size > 2 * _EDGE:
                shown = shown.take(range(-_EDGE, _EDGE), axis)
    to_text = _float_notation(shown) if data.dtype.kind == "f" else str
    width = max(len(to_text(value)) for value in shown.ravel().tolist())
    formatter: Any = {"all": lambda value: to_text(value.item()).rjust(width)}
    return np.array2string(
        data, 80, separator=", ", prefix="tensor(", formatter=formatter, threshold=_MOST_SHOWN, edgeitems=_EDGE
    )


def _float_notation(shown: Array) -> Callable[[Any], str]:
    """Chooses one notation for all the elements, so that columns line up."""
    magnitudes = np.abs(shown[np.isfinite(shown) & (shown != 0)]).astype(np.float64)
    if magnitudes.size:
        low, high = magnitudes.min(), magnitudes.max()
        if high / 1000 > low or high > 1e8 or low < 1e-4:
            return "{:.4e}".format
    return "{:#.0f}".format if (magnitudes == np.ceil(magnitudes)).all() else "{:.4f}".format
