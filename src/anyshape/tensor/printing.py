"""Formats the values in a tensor's repr, in PyTorch's style."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from anyshape.tensor.dtype import DType, convert_array
from anyshape.tensor.tensor_type import Array

_MOST_SHOWN, _EDGE = 1000, 3  # A larger tensor shows only `_EDGE` elements at each end of an axis.


def format_values(data: Array, dtype: DType) -> str:
    shown = data = convert_array(data, dtype.arithmetic)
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
