"""The tensor. Its methods are operators, which it finds by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from anyshape.dispatch import Key, Operator, find_operator
from anyshape.errors import ArgumentError, DataDependentError, ShapeError
from anyshape.shapes import Size, SymInt, product, specialise, to_user
from anyshape.tensor.dtype import DType, convert_array, from_numpy_dtype
from anyshape.tensor.options import CPU

Array: TypeAlias = np.ndarray[Any, Any]
Sizes: TypeAlias = tuple[Size, ...]

_CPU_KEYS = Key.CPU.bit


class Typed(Protocol):
    """All that a shape rule may know of a tensor."""

    @property
    def sizes(self) -> Sizes: ...
    @property
    def dtype(self) -> DType: ...


class TensorType(NamedTuple):
    sizes: Sizes
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.short}[{', '.join(map(str, self.sizes))}]"


class Writes:
    """Counts the writes to memory that a tensor and its views share. Another library's own are not counted."""

    __slots__ = ("count", "foreign")

    def __init__(self, foreign: bool = False) -> None:
        self.count, self.foreign = 0, foreign


@cache
def named_operator(full_name: str) -> Operator:
    operator = find_operator(full_name)
    assert operator is not None, full_name
    return operator


def _binary(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, Tensor | int | float | SymInt | np.ndarray | np.generic):
            return NotImplemented
        return named_operator(name)(other, self) if reflected else named_operator(name)(self, other)

    return method


def _arithmetic(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The plain, the reflected and the in-place method."""

    def in_place(self: Tensor, other: Any) -> Tensor:
        return self._update(named_operator(name)(self, other))

    return _binary(name), _binary(name, reflected=True), in_place


class Tensor:
    """An array with PyTorch's spelling and semantics. While code is traced, it has sizes and no data."""

    __slots__ = ("__weakref__", "_data", "_keys", "_traced", "_writes", "dtype", "sizes")
    __array_priority__ = 1000  # `array + tensor` is ours to answer.

    def __init__(self, data: Array, writes: Writes | None = None) -> None:
        """Shares the memory of `data`. Use `anyshape.tensor` or `anyshape.from_dlpack`."""
        self._data: Array | None = data
        self._keys = _CPU_KEYS
        self._traced: Any = None
        self._writes = writes or Writes()
        self.dtype: DType = from_numpy_dtype(data.dtype)
        self.sizes: Sizes = data.shape

    @classmethod
    def _without_data(cls, kind: TensorType, keys: int, traced: object) -> Tensor:
        self = cls.__new__(cls)
        self._data, self._keys, self._traced, self._writes = None, keys, traced, Writes()
        self.sizes, self.dtype = kind
        return self

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.sizes if self._data is not None else tuple(map(to_user, self.sizes))

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def device(self) -> str:
        return CPU

    @property
    def T(self) -> Tensor:
        return named_operator("anyshape::permute")(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        return named_operator("anyshape::transpose")(self, -2, -1)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int | SymInt:
        return to_user(product(self.sizes))

    def numpy(self) -> Array:
        """An array that shares this tensor's memory."""
        return self._read("numpy()")

    def tolist(self) -> Any:
        return self._read("tolist()").tolist()

    def item(self) -> Any:
        return self._only_element("item()")

    def to(self, *args: Any, **options: Any) -> Tensor:
        for argument in args:
            if isinstance(argument, Tensor):
                options["dtype"] = argument.dtype
            else:
                options["device" if isinstance(argument, str) else "dtype"] = argument
        return named_operator("anyshape::to")(self, **options)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if name in _CONVERSIONS:
                return lambda: self.to(_CONVERSIONS[name])
            operator = find_operator(f"anyshape::{name}")
            if operator is not None and operator.schema.arguments[0].type.name == "Tensor":
                return lambda *args, **kwargs: operator(self, *args, **kwargs)
            if name.endswith("_") and name[:-1] in _IN_PLACE:
                return lambda *args, **kwargs: self._update(getattr(self, name[:-1])(*args, **kwargs))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    __add__, __radd__, __iadd__ = _arithmetic("prim::add")
    __sub__, __rsub__, __isub__ = _arithmetic("prim::sub")
    __mul__, __rmul__, __imul__ = _arithmetic("anyshape::mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("prim::div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("anyshape::floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("anyshape::remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("anyshape::pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("anyshape::matmul")
    __and__, __rand__, __iand__ = _arithmetic("anyshape::bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("anyshape::bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("anyshape::bitwise_xor")
    __eq__ = _binary("anyshape::eq")  # type: ignore[assignment]
    __ne__ = _binary("anyshape::ne")  # type: ignore[assignment]
    __lt__ = _binary("anyshape::lt")
    __le__ = _binary("anyshape::le")
    __gt__ = _binary("anyshape::gt")
    __ge__ = _binary("anyshape::ge")
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return named_operator("anyshape::neg")(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return named_operator("anyshape::abs")(self)

    def __invert__(self) -> Tensor:
        return named_operator("anyshape::bitwise_not")(self)

    def __getitem__(self, key: Any) -> Tensor:
        from anyshape.tensor.subscript import get_item

        return get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        from anyshape.tensor.subscript import set_item

        set_item(self, key, value)

    def __len__(self) -> int:
        if not self.sizes:
            raise ArgumentError("a tensor with no axes has no length")
        return specialise(self.sizes[0])

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[position] for position in range(len(self))])

    def __bool__(self) -> bool:
        return bool(self._only_element("a branch"))

    def __int__(self) -> int:
        return int(self._only_element("int()"))

    def __float__(self) -> float:
        return float(self._only_element("float()"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._read("conversion to a NumPy array"), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._read("export through DLPack").__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._read("export through DLPack").__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._read("pickling or copying"),)

    def __repr__(self) -> str:
        if self._data is None:
            return f"tensor({TensorType(self.sizes, self.dtype)})"
        details = "" if self._data.size else f", size={self.sizes}"
        details += "" if self.dtype in (DType.bool, DType.int64, DType.float32) else f", dtype={self.dtype!r}"
        values = convert_array(self._data, self.dtype.arithmetic)
        return f"tensor({np.array2string(values, separator=', ', precision=4, prefix='tensor(')}{details})"

    def _update(self, result: Tensor) -> Tensor:
        return named_operator("prim::update_")(self, result)

    def _read(self, purpose: str) -> Array:
        if self._data is None:
            raise needs_data(purpose)
        return self._data

    def _only_element(self, purpose: str) -> Any:
        data = self._read(purpose)
        if data.size != 1:
            raise ShapeError(f"{purpose} needs a tensor of one element, not {data.size}")
        return data.item()


def needs_data(purpose: str) -> DataDependentError:
    return DataDependentError(
        f"{purpose} needs the values of a tensor, which do not exist while the code is traced",
        fix="choose between values with where(), or move this step out of the compiled function",
    )


_CONVERSIONS = {
    "bool": DType.bool,
    "int": DType.int32,
    "long": DType.int64,
    "half": DType.float16,
    "bfloat16": DType.bfloat16,
    "float": DType.float32,
    "double": DType.float64,
}
_IN_PLACE = frozenset(
    {"abs", "add", "clamp", "div", "exp", "log", "masked_fill", "mul", "neg", "pow", "relu", "sigmoid", "sqrt", "sub"}
    | {"tanh", "tril", "triu"}
)
