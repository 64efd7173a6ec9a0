"""What a function of NumPy arrays is traced with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from anyshape.errors import UnsupportedError
from anyshape.shapes import SymInt
from anyshape.tensor import Tensor
from anyshape.tensor.conversion import Wrapper
from anyshape.tensor.core import needs_data

# These take and give tensors.
UFUNCS: dict[np.ufunc, Callable[..., Any]] = {}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}


def _unwrap(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value.traced if isinstance(value, ArrayProxy) else value


def _wrap(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_wrap, value))
    return ArrayProxy(value) if isinstance(value, Tensor) else value


def _call(name: str, function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    if function is None:
        raise UnsupportedError(
            f"the operator numpy.{name} is not supported",
            fix="move this step out of the compiled function, or write it with other operators",
        )
    if inspect.isfunction(function):
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise UnsupportedError(f"the operator numpy.{name} is not supported in this form: {error}") from None
    return _wrap(function(*_unwrap(args), **{key: _unwrap(value) for key, value in kwargs.items()}))


class ArrayProxy(Wrapper, NDArrayOperatorsMixin):
    """Follows NumPy wherever an array has the method. It also has those of an anyshape tensor that arrays lack."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.traced.shape

    @property
    def ndim(self) -> int:
        return self.traced.ndim

    @property
    def size(self) -> int | SymInt:
        return self.traced.numel()

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.traced.dtype.numpy

    @property
    def T(self) -> ArrayProxy:
        return ArrayProxy(self.traced.T)

    @property
    def mT(self) -> ArrayProxy:
        return ArrayProxy(self.traced.mT)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        (target,) = kwargs.pop("out", (None,))
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        result = _call(name, UFUNCS.get(ufunc) if method == "__call__" else None, *inputs, **kwargs)
        if target is None:
            return result
        if not isinstance(target, ArrayProxy):
            raise UnsupportedError(
                "a traced array cannot be written into one that NumPy made",
                fix="write `a = a + b` for `a += b`, or make the array with zeros_like()",
            )
        target.traced._update(result.traced)
        return target

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return _call(name, FUNCTIONS.get(function), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "traced":
            raise AttributeError(name)
        if name in ("item", "tolist"):
            raise needs_data(f"{name}()")
        if hasattr(np.ndarray, name):
            name_in_full = f"ndarray.{name}"
            return partial(_call, name_in_full, METHODS[name], self) if name in METHODS else _call(name_in_full, None)
        return partial(_call, name, getattr(self.traced, name))

    def __getitem__(self, key: Any) -> Any:
        return _call("getitem", METHODS["__getitem__"], self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _call("setitem", METHODS["__setitem__"], self, key, value)

    def __len__(self) -> int:
        return len(self.traced)

    def __iter__(self) -> Iterator[ArrayProxy]:
        return map(ArrayProxy, self.traced)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise needs_data("making an ordinary NumPy array, as np.asarray() and `array[traced]` do,")

    def __bool__(self) -> bool:
        return bool(self.traced)

    def __int__(self) -> int:
        return int(self.traced)

    def __float__(self) -> float:
        return float(self.traced)

    def __repr__(self) -> str:
        return repr(self.traced)
