"""Small NumPy arrays of symbolic numbers, such as `np.array(x.shape)`.

What has no symbolic form fixes the elements under guards, and runs on a real array. So every result is NumPy's.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from anyshape.shapes.environment import can_guard
from anyshape.shapes.numbers import Symbolic, SymBool, value_of
from anyshape.shapes.numpy_scalars import SYMBOLIC_TYPES, NotSymbolic, converted, numpy_scalar, python_number
from anyshape.shapes.numpy_ufuncs import element_rule
from anyshape.support.pytree import map_leaves, unnested

_MOST_ELEMENTS = 64  # Each is an expression of its own, and may add a guard.


@dataclass
class _Memory:
    """What an array shares with its views. Its contents are `numbers` until it is fixed, and `data` from then on."""

    numbers: list[Any]
    data: Any
    is_fixed: bool = False


class SymbolicArray(NDArrayOperatorsMixin):
    __slots__ = ("_data", "_memory", "_positions")

    def __init__(self, memory: _Memory, positions: Any, data: Any) -> None:
        """`positions` has each element's place in the memory, and `data` is the same view of the real array."""
        self._memory, self._positions, self._data = memory, positions, data

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def value(self) -> Any:
        """Returns the real array. It may be written to, so this array and its views follow it from then on."""
        if not (memory := self._memory).is_fixed:
            memory.data[:], memory.is_fixed = list(map(value_of, memory.numbers)), True
        return self._data

    def _numbers(self) -> list[Any]:
        if self._memory.is_fixed:
            return self._data.ravel().tolist()
        return [self._memory.numbers[position] for position in self._positions.flat]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes"):
            return getattr(self._data, name)
        if name in _FUNCTIONS:
            return partial(_symbolically, name, lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs), self)
        return getattr(self.value(), name)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        key = fixed(key)
        positions, data = self._positions[key], self._data[key]
        if self._memory.is_fixed:
            return data
        if not isinstance(data, np.ndarray):
            return numpy_scalar(self._memory.numbers[positions], self.dtype.type)
        part = SymbolicArray(self._memory, positions, data)
        return part if data.base is self._memory.data else part.copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        positions = self._positions[key := fixed(key)]
        with suppress(NotSymbolic):
            numbers, sources, _ = _elements(value)
            # The same write to a copy tells which element goes where, by NumPy's own rules.
            (chosen := np.full(self.shape, -1))[key] = sources
            numbers = [converted(number, self.dtype) for number in numbers]
            if not self._memory.is_fixed:
                for position, source in zip(np.ravel(positions), np.ravel(chosen[key]), strict=True):
                    self._memory.numbers[position] = numbers[source]
                return
        self.value()[key] = fixed(value)

    def __bool__(self) -> bool:
        return bool(self._numbers()[0] if self.size == 1 else self._data)

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.value(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        with suppress(NotSymbolic):
            return symbolic_ufunc(ufunc, method, *inputs, **kwargs)
        result = getattr(ufunc, method)(*fixed(inputs), **fixed(kwargs))
        return kwargs["out"][0] if len(kwargs.get("out", ())) == 1 else result

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return call_function(function, *args, **kwargs)


def _on_value(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.value(), name)(*args)


for _name in ["repr", "str", "format", "int", "float", "index", "copy", "deepcopy", "reduce_ex"]:
    setattr(SymbolicArray, f"__{_name}__", _on_value(f"__{_name}__"))


def fixed(value: Any) -> Any:
    """Replaces the symbolic numbers and arrays among the arguments of a call with their values."""
    return map_leaves(value, lambda leaf: leaf.value() if isinstance(leaf, Symbolic | SymbolicArray) else leaf)


def is_symbolic(value: Any) -> bool:
    return any(isinstance(leaf, Symbolic | SymbolicArray) for leaf in unnested(value))


def _elements(value: Any) -> tuple[list[Any], Any, np.dtype[Any]]:
    """Returns the Python numbers in an array-like, an array of its shape with their positions, and its dtype."""

    def blank(part: Any) -> Any:
        if isinstance(part, tuple | list):
            return list(map(blank, part))
        if isinstance(part, SymbolicArray):
            return part._data
        if not (type(part) is np.ndarray or issubclass(type(part), Symbolic | np.generic | int | float)):
            raise NotSymbolic
        return part.builtin() if isinstance(part, Symbolic) else part

    def numbers_in(leaf: Any) -> list[Any]:
        if isinstance(leaf, Symbolic):
            return [python_number(leaf)]
        return leaf._numbers() if isinstance(leaf, SymbolicArray) else np.ravel(leaf).tolist()

    example = np.asarray(blank(value))
    if example.size > _MOST_ELEMENTS or example.dtype.kind not in "biuf" or example.dtype.itemsize > 8:
        raise NotSymbolic
    numbers = [number for leaf in unnested(value) for number in numbers_in(leaf)]
    if example.dtype.type in SYMBOLIC_TYPES and isinstance(value, tuple | list):
        numbers = [converted(number, example.dtype) for number in numbers]
    return numbers, np.arange(example.size).reshape(example.shape), example.dtype


def _array_of(numbers: list[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if not any(isinstance(number, Symbolic) for number in numbers):
        return np.array(numbers, dtype).reshape(shape)
    memory = _Memory(numbers, np.zeros(len(numbers), dtype))
    return SymbolicArray(memory, np.arange(len(numbers)).reshape(shape), memory.data.reshape(shape))


def _result_of(numbers: list[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return _array_of(numbers, shape, dtype) if shape else numpy_scalar(numbers[0], dtype.type)


def symbolic_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, out: tuple[Any, ...] = (), **options: Any) -> Any:
    if method != "__call__" or options or not all(isinstance(target, SymbolicArray) for target in out):
        raise NotSymbolic
    numbers, positions, dtypes = zip(*map(_elements, inputs), strict=True)
    # A Python number takes the dtype of what it meets.
    kinds = [x.__class__ if x.__class__ in (int, float) else dtype for x, dtype in zip(inputs, dtypes, strict=True)]
    rule, dtype = element_rule(ufunc, kinds)
    grid = np.broadcast(*positions)
    if grid.size > _MOST_ELEMENTS or any(x.shape != grid.shape or x.dtype != dtype for x in out):
        raise NotSymbolic
    result = _result_of([rule(*map(operator.getitem, numbers, at)) for at in grid], grid.shape, dtype)
    for target in out:
        target[...] = result
    return out[0] if out else result


def _array(x: Any, dtype: Any = None) -> Any:
    numbers, positions, own = _elements(x)
    dtype = own if dtype is None else np.dtype(dtype)
    return _array_of([converted(number, dtype) for number in numbers], positions.shape, dtype)


def _as_array(x: Any, dtype: Any = None) -> Any:
    return x if isinstance(x, SymbolicArray) and (dtype is None or x.dtype == dtype) else _array(x, dtype)


def _folded(ufunc: np.ufunc, is_running: bool, x: Any, axis: Any = None) -> Any:
    numbers, positions, own = _elements(x)
    if not numbers or not (axis is None or (positions.ndim == 1 and axis in (0, -1))):
        raise NotSymbolic
    dtype = ufunc.reduce(np.zeros(1, own)).dtype
    rule, numbers = element_rule(ufunc, [dtype, dtype])[0], [converted(number, dtype) for number in numbers]
    if is_running:
        return _array_of(list(accumulate(numbers, rule)), (len(numbers),), dtype)
    return numpy_scalar(reduce(rule, numbers), dtype.type)


def _to_list(x: Any) -> Any:
    def nested(part: Any) -> Any:
        return list(map(nested, part)) if isinstance(part, list) else _plain(numbers[part])

    numbers, positions, _ = _elements(x)
    return nested(positions.tolist())


def _item(x: Any) -> Any:
    numbers, positions, _ = _elements(x)
    return _plain(numbers[positions.item()])


def _plain(number: Any) -> Any:
    """Prefers a real bool, since only that passes `is True`."""
    return bool(number) if isinstance(number, SymBool) and can_guard(number.condition) else number


def _round(x: Any) -> Any:
    if _elements(x)[2].kind != "f":
        raise NotSymbolic
    return symbolic_ufunc(np.rint, "__call__", x)


_FOLDS = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "amax": np.maximum, "min": np.minimum, "amin": np.minimum,
    "any": np.logical_or, "all": np.logical_and, "cumsum": np.add, "cumprod": np.multiply,
}  # fmt: skip
# Each is a function of NumPy's, a method of an array, or both.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_folded, ufunc, name.startswith("cum")) for name, ufunc in _FOLDS.items()},
    "array": _array, "asarray": _as_array, "asanyarray": _as_array, "astype": lambda x, dtype: _array(x, dtype),
    "copy": lambda x: _array(x), "tolist": _to_list, "item": _item, "round": _round,
}  # fmt: skip
ON_SHAPES = ("array", "asarray", "asanyarray", "round", *_FOLDS)  # Code passes these a shape or a size as it is.


def _symbolically(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with suppress(NotSymbolic):
        if name in _FUNCTIONS and _accepts(_FUNCTIONS[name], args, kwargs):
            return _FUNCTIONS[name](*args, **kwargs)
    return original(*fixed(args), **fixed(kwargs))


def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of NumPy's whose arguments hold symbolic numbers or arrays."""
    return _symbolically(function.__name__ if function.__module__ == "numpy" else "", function, *args, **kwargs)


def _accepts(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
