"""Symbolic sizes as operands of NumPy, as in `x / np.sqrt(x.shape[-1])`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from anyshape.frontends.numpy.operands import is_tracing
from anyshape.frontends.numpy.proxy import ArrayProxy, ScalarProxy, call_ufunc
from anyshape.frontends.numpy.table import UFUNCS
from anyshape.shapes import Symbolic, SymInt
from anyshape.shapes.numbers import value_of
from anyshape.tensor import Array, Tensor

_ON_SIZES: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.floor_divide: operator.floordiv,
    np.remainder: operator.mod, np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt,
    np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
}  # fmt: skip


class _FromSizes(ScalarProxy):
    """A float that was computed from sizes alone. Python may have its value, at the price of fixing those sizes."""

    __slots__ = ("_compute",)

    def __init__(self, traced: Tensor, compute: Callable[[], Any]) -> None:
        super().__init__(traced)
        self._compute = compute

    def _value(self, purpose: str = "") -> Any:
        return self._compute()

    def item(self) -> Any:
        return self._compute().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._compute(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _apply_ufunc(self, ufunc, method, *inputs, **kwargs)


def _fixed(operand: Any) -> Any:
    return operand._value() if isinstance(operand, _FromSizes) else value_of(operand)


def _is_integer(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind == "i"
    return isinstance(value, SymInt | int)


def _apply_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    def compute() -> Any:
        return getattr(ufunc, method)(*map(_fixed, inputs), **kwargs)

    def without_tracing() -> Any:
        if ufunc in _ON_SIZES and method == "__call__" and not kwargs and all(map(_is_integer, inputs)):
            return _ON_SIZES[ufunc](*(x if isinstance(x, SymInt) else int(x) for x in inputs))
        return compute()

    others = [x for x in (*inputs, *kwargs.get("out", ())) if not isinstance(x, Symbolic | _FromSizes)]
    if any(isinstance(x, ArrayProxy) for x in others):
        return call_ufunc(ufunc, method, *inputs, **kwargs)
    if not is_tracing() or ufunc not in UFUNCS or method != "__call__" or "out" in kwargs:
        return without_tracing()
    result = call_ufunc(ufunc, method, *inputs, **kwargs)
    if result.ndim:
        return result
    # A lone integer is likely to become a size, and a lone bool a branch.
    return _FromSizes(result.traced, compute) if result.dtype.kind == "f" else without_tracing()


def _as_array(self: Symbolic, dtype: Any = None, copy: bool | None = None) -> Array:
    """Without this NumPy would make arrays of objects, whose results have other dtypes."""
    return np.array(self.value(), dtype)


Symbolic.__array_ufunc__ = _apply_ufunc  # type: ignore[attr-defined]
Symbolic.__array__ = _as_array  # type: ignore[attr-defined]
