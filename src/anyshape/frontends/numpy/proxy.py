"""The proxy arrays that a NumPy function is traced with."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from anyshape.capture.state.native import refuse_numpy_errors
from anyshape.errors import DataDependentError, DTypeError, UnsupportedError
from anyshape.frontends.numpy.table import FUNCTIONS, METHODS, UFUNC_METHODS, UFUNCS, Function
from anyshape.shapes import SymInt
from anyshape.support.pytree import instances_in
from anyshape.tensor import Tensor
from anyshape.tensor.conversion import Wrapper

# Where their result has no axes, these give an array all the same. Other functions give a scalar.
_NEVER_SCALAR = frozenset(
    {"array", "asanyarray", "asarray", "broadcast_to", "copy", "reshape", "squeeze", "tensordot", "where"}
    | {f"{name}{like}" for name in ("zeros", "ones", "empty", "full") for like in ("", "_like")}
)
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def _unwrap(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_unwrap, value))
    return value.traced if isinstance(value, ArrayProxy) else value


def _wrap(value: Any, may_be_scalar: bool) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_wrap(item, may_be_scalar) for item in value)
    if not isinstance(value, Tensor):
        return value
    return ScalarProxy(value.clone()) if may_be_scalar and not value.ndim else ArrayProxy(value)


def call(name: str, function: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    if function is None:
        raise UnsupportedError(
            f"the operator numpy.{name} is not supported",
            fix="move this step out of the compiled function, or write it with other operators",
        )
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"the operator numpy.{name} is not supported in this form: {error}") from None
    refuse_numpy_errors()
    result = function(*_unwrap(args), **{key: _unwrap(value) for key, value in kwargs.items()})
    if args and isinstance(args[0], ArrayProxy) and result is args[0].traced:
        return args[0]
    return _wrap(result, name.removeprefix("ndarray.") not in _NEVER_SCALAR)


def call_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, out: tuple[Any, ...] = (None,), **kwargs: Any) -> Any:
    if method == "reduce" and ufunc.__name__ in _REDUCTIONS:
        function, kwargs = METHODS[_REDUCTIONS[ufunc.__name__]], {"axis": 0, **kwargs}
        result = call(f"{ufunc.__name__}.reduce", function, *inputs, **kwargs)
    elif method == "__call__":
        result = call(ufunc.__name__, UFUNCS.get(ufunc), *inputs, **kwargs)
    else:
        result = call(name := f"{ufunc.__name__}.{method}", UFUNC_METHODS.get(name), *inputs, **kwargs)
    (target,) = out
    if target is None:
        return result
    if not isinstance(target, ArrayProxy):
        raise UnsupportedError(
            "a traced array cannot be written into one that NumPy made",
            fix="write `a = a + b` for `a += b`, or make the array with zeros_like()",
        )
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DTypeError(f"the {result.dtype} result of {ufunc.__name__} cannot be written to a {target.dtype} array")
    target.traced.copy_(result.traced.expand(target.traced.sizes))
    return target


class ArrayProxy(Wrapper, NDArrayOperatorsMixin):
    """Follows NumPy wherever an array has the method. It also has those of an anyshape tensor that arrays lack."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` take the proxy for an array."""
        return np.ndarray

    @property
    def size(self) -> int | SymInt:
        return self.traced.numel()

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.traced.dtype.numpy

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def T(self) -> ArrayProxy:
        return ArrayProxy(self.traced.T) if self.ndim else self

    @property
    def mT(self) -> ArrayProxy:
        return ArrayProxy(self.traced.mT)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call_ufunc(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return call(name, FUNCTIONS.get(function), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "traced":
            raise AttributeError(name)
        if name in ("shape", "ndim", "item", "tolist") or not hasattr(np.ndarray, name):
            return getattr(self.traced, name)
        return partial(self._call_method, name) if name in METHODS else call(f"ndarray.{name}", None)

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() & {"dim", "keepdim"}:  # No array takes these, so the code means a tensor's method.
            return getattr(self.traced, name)(*args, **kwargs)
        return call(f"ndarray.{name}", METHODS[name], self, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _wrap(METHODS["__getitem__"](self.traced, _unwrap(key)), not instances_in(key, type(...)))

    def __setitem__(self, key: Any, value: Any) -> None:
        METHODS["__setitem__"](self.traced, _unwrap(key), _unwrap(value))

    def __len__(self) -> int:
        return len(self.traced)

    def __iter__(self) -> Iterator[ArrayProxy]:
        return (self[position] for position in range(len(self)))

    def __copy__(self, *memo: object) -> ArrayProxy:
        return self.copy()

    __deepcopy__ = __copy__

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise DataDependentError(
            "a traced array has no values, so it cannot become, index or be stored in an ordinary NumPy array",
            fix="write np.take(table, indices, axis=0) for table[indices], and make arrays to fill with zeros_like()",
        )

    def _value(self) -> Any:
        return self.traced.item()

    def __bool__(self) -> bool:
        return bool(self._value())

    def __index__(self) -> int:
        return operator.index(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __float__(self) -> float:
        return float(self._value())

    def __repr__(self) -> str:
        return repr(self.traced)


class ScalarProxy(ArrayProxy):
    """Stands for a NumPy scalar, which never changes: `total += 1` makes another."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type


def _yielding_to_tensors(method: Function, apply: Callable[[Any, Any], Any], reflected: bool = False) -> Function:
    """As outside a trace, an operation on an array and an anyshape tensor follows the tensor's rules."""

    def answer(self: ArrayProxy, other: Any) -> Any:
        if not isinstance(other, Tensor):
            return method(self, other)
        return apply(other, self.traced) if reflected else apply(self.traced, other)

    return answer


def _define_operators() -> None:
    for name in ["lt", "le", "gt", "ge", "eq", "ne"]:
        method = getattr(ArrayProxy, f"__{name}__")
        setattr(ArrayProxy, f"__{name}__", _yielding_to_tensors(method, getattr(operator, name)))
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]:
        for prefix in "", "r", "i":
            method, apply = getattr(ArrayProxy, f"__{prefix}{name}__"), getattr(operator, f"__{name}__")
            setattr(ArrayProxy, f"__{prefix}{name}__", _yielding_to_tensors(method, apply, prefix == "r"))
        setattr(ScalarProxy, f"__i{name}__", getattr(ArrayProxy, f"__{name}__"))


_define_operators()
