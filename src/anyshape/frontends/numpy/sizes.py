"""Symbolic sizes as operands of NumPy, as in `x / np.sqrt(x.shape[-1])`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from anyshape.frontends.numpy.operands import is_tracing
from anyshape.frontends.numpy.proxy import ArrayProxy, ScalarProxy, call_ufunc
from anyshape.frontends.numpy.table import UFUNCS
from anyshape.shapes import Symbolic
from anyshape.shapes.numpy_arrays import SymbolicArray, fixed, symbolic_ufunc
from anyshape.shapes.numpy_scalars import NotSymbolic
from anyshape.tensor import Array, Tensor


class _FromSizes(ScalarProxy):
    """A float that a kernel computes from sizes alone. Python may have its value, at the price of fixing those."""

    __slots__ = ("_compute",)

    def __init__(self, traced: Tensor, compute: Callable[[], Any]) -> None:
        super().__init__(traced)
        self._compute = compute

    def item(self) -> Any:
        return self._compute().item()

    def _value(self) -> Any:
        return self._compute()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._compute(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _apply_ufunc(self, ufunc, method, *inputs, **kwargs)


def _apply_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    def compute() -> Any:
        values = (x._value() if isinstance(x, _FromSizes) else fixed(x) for x in inputs)
        return getattr(ufunc, method)(*values, **fixed(kwargs))

    others = [x for x in (*inputs, *kwargs.get("out", ())) if not isinstance(x, Symbolic | _FromSizes)]
    if any(isinstance(x, ArrayProxy) for x in others):
        return call_ufunc(ufunc, method, *inputs, **kwargs)
    if any(isinstance(x, SymbolicArray) for x in others):
        return NotImplemented
    # In a function of arrays, an array is better traced as a tensor, which can have any length.
    if not (is_tracing() and any(map(np.ndim, others))):
        with suppress(NotSymbolic):
            return symbolic_ufunc(ufunc, method, *inputs, **kwargs)
    if not is_tracing() or ufunc not in UFUNCS or method != "__call__" or "out" in kwargs:
        return compute()
    result = call_ufunc(ufunc, method, *inputs, **kwargs)
    if result.ndim:
        return result
    # A lone integer is likely to become a size, and a lone bool a branch.
    return _FromSizes(result.traced, compute) if result.dtype.kind == "f" else compute()


def _as_array(self: Symbolic, dtype: Any = None, copy: bool | None = None) -> Array:
    """Without this NumPy would make arrays of objects, whose results have other dtypes."""
    return np.array(self.value(), dtype)


Symbolic.__array_ufunc__ = _apply_ufunc  # type: ignore[attr-defined]
Symbolic.__array__ = _as_array  # type: ignore[attr-defined]
