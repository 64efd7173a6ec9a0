"""Symbolic sizes as operands of NumPy, as in `x / np.sqrt(x.shape[-1])`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from anyshape.frontends.numpy.operands import is_tracing
from anyshape.frontends.numpy.proxy import ArrayProxy, ScalarProxy, call_ufunc
from anyshape.frontends.numpy.table import UFUNCS
from anyshape.shapes import Size, Symbolic, SymInt, can_guard, floats, guard
from anyshape.shapes.numbers import bits_of_number, compare_floats, to_user_float, value_of
from anyshape.tensor import Array, Tensor

_ON_SIZES: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.floor_divide: operator.floordiv,
    np.remainder: operator.mod, np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt,
    np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
}  # fmt: skip
_ON_FLOATS: dict[np.ufunc, str] = {
    np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div", np.negative: "neg", np.sqrt: "sqrt",
}  # fmt: skip
_ROUNDINGS: dict[np.ufunc, str] = {np.floor: "floor", np.ceil: "ceil", np.trunc: "trunc", np.rint: "round"}


class _FromSizes(ScalarProxy):
    """A float that was computed from sizes alone. Python may have its value, at the price of fixing those sizes."""

    __slots__ = ("_compute", "bits")

    def __init__(self, traced: Tensor, compute: Callable[[], Any], bits: Callable[[], Size | None]) -> None:
        super().__init__(traced)
        self._compute, self.bits = compute, bits

    def item(self) -> Any:
        return self._compute().item() if (bits := self.bits()) is None else to_user_float(bits)

    def _value(self) -> Any:
        return self._compute()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._compute(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _apply_ufunc(self, ufunc, method, *inputs, **kwargs)


def _fixed(operand: Any) -> Any:
    return operand._value() if isinstance(operand, _FromSizes) else value_of(operand)


def _bits_of(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Size | None:
    """Returns the result as a symbolic float, so that `int(np.ceil(n / 4))` is a size."""
    found = (x.bits() if isinstance(x, _FromSizes) else bits_of_number(x) for x in inputs)
    operands = [bits for bits in found if bits is not None]
    if len(operands) < len(inputs):
        return None
    if ufunc in _ROUNDINGS:
        is_small = compare_floats("lt", floats.call("abs", *operands), floats.bits_of(2.0**62))
        is_exact = can_guard(is_small) and guard(is_small)
        return floats.call("float", floats.call(_ROUNDINGS[ufunc], *operands)) if is_exact else None
    return floats.call(_ON_FLOATS[ufunc], *operands) if ufunc in _ON_FLOATS else None


def _is_integer(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind == "i"
    return isinstance(value, SymInt | int)


def _apply_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    def compute() -> Any:
        return getattr(ufunc, method)(*map(_fixed, inputs), **kwargs)

    def bits() -> Size | None:
        return _bits_of(ufunc, inputs) if result.dtype == np.float64 and not kwargs else None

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
    return _FromSizes(result.traced, compute, bits) if result.dtype.kind == "f" else without_tracing()


def _as_array(self: Symbolic, dtype: Any = None, copy: bool | None = None) -> Array:
    """Without this NumPy would make arrays of objects, whose results have other dtypes."""
    return np.array(self.value(), dtype)


Symbolic.__array_ufunc__ = _apply_ufunc  # type: ignore[attr-defined]
Symbolic.__array__ = _as_array  # type: ignore[attr-defined]
