"""The tensor. Its methods are operators, which it finds by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from anyshape.dispatch import Key
from anyshape.errors import ArgumentError, DataDependentError, DTypeError, GradientError, ShapeError
from anyshape.shapes import Size, SymInt, product, specialise, to_user
from anyshape.tensor.dlpack import export_array
from anyshape.tensor.dtype import DEFAULT_FLOAT, DType, convert_array, from_numpy_dtype
from anyshape.tensor.lookup import named_operator, public_operator
from anyshape.tensor.modes import AUTOGRAD_KEYS, is_grad_enabled, refuse_while_tracing
from anyshape.tensor.options import CPU, META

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


class Memory:
    """What a tensor and its views share. Writes that another library makes to foreign memory are not counted."""

    __slots__ = ("is_foreign", "views", "writes")

    def __init__(self, is_foreign: bool = False) -> None:
        self.writes = 0
        self.is_foreign = is_foreign
        self.views: WeakValueDictionary[int, Tensor] | None = None  # Oldest first.


class Origin(NamedTuple):
    """How a view was made: by `primitive(source, *options)`."""

    source: Tensor
    primitive: Any
    options: tuple[Any, ...]


def _binary(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if type(other) is not Tensor and not isinstance(other, Tensor | int | float | SymInt | np.ndarray | np.generic):
            return NotImplemented
        return named_operator(name)(other, self) if reflected else named_operator(name)(self, other)

    return method


def _arithmetic(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The plain, the reflected and the in-place method."""

    def in_place(self: Tensor, other: Any) -> Tensor:
        return self._apply_in_place(named_operator(name), other)

    return _binary(name), _binary(name, reflected=True), in_place


class Tensor:
    """An array with PyTorch's spelling and semantics. While code is traced, it has sizes and no data."""

    __slots__ = (
        "__weakref__",
        "_data",
        "_grad",
        "_history",
        "_keys",
        "_memory",
        "_origin",
        "_traced",
        "dtype",
        "sizes",
    )
    __array_priority__ = 1000  # `array + tensor` is ours to answer.

    def __init__(self, data: Array | None = None, memory: Memory | None = None) -> None:
        """Shares the memory of `data`; use `anyshape.tensor` or `anyshape.from_dlpack`. With none, it is undefined."""
        self._data = data
        self._memory = memory or Memory()
        self._traced: Any = None
        self._history: Any = None  # Autograd's record of what made this tensor.
        self._origin: Origin | None = None
        self._grad: Tensor | None = None
        self._keys = 0 if data is None else _CPU_KEYS
        self.dtype: DType = DEFAULT_FLOAT if data is None else from_numpy_dtype(data.dtype)
        self.sizes: Sizes = () if data is None else data.shape

    @staticmethod
    def _without_data(kind: TensorType, keys: int, traced: object = None) -> Tensor:
        self = Tensor()
        self._keys, self._traced = keys, traced
        self.sizes, self.dtype = kind
        return self

    def _twin(self) -> Tensor:
        """The same elements, unknown to autograd."""
        twin = Tensor._without_data(TensorType(self.sizes, self.dtype), self._keys & ~AUTOGRAD_KEYS, self._traced)
        twin._data, twin._memory = self._data, self._memory
        return twin

    def _become_view(self, origin: Origin | None, memory: Memory) -> None:
        """With an origin, a write that autograd records in either tensor reaches the other's history."""
        self._origin, self._memory = origin, memory
        if origin is not None:
            if memory.views is None:
                memory.views = WeakValueDictionary()
            memory.views[id(self)] = self

    def _set_history(self, history: object) -> None:
        self._history = history
        self._keys |= (Key.AutogradMeta if self._keys & Key.Meta.bit else Key.AutogradCPU).bit

    @property
    def requires_grad(self) -> bool:
        return self._keys & AUTOGRAD_KEYS != 0

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise GradientError("only a leaf can stop requiring grad", fix="use detach()")
        if wanted and not self.dtype.is_floating_point:
            raise DTypeError(f"only floating-point tensors can require grad, not {self.dtype}")
        self._keys, self._history, self._origin = self._keys & ~AUTOGRAD_KEYS, None, None
        if wanted:
            self._set_history(None)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        return self._history is None or self._history.is_leaf

    @property
    def grad(self) -> Tensor | None:
        refuse_while_tracing("reading `grad`", "use anyshape.grad(), or pass the gradient as an argument")
        return self._grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        refuse_while_tracing("setting `grad`", "use anyshape.grad()")
        if gradient is not None and (gradient.sizes, gradient.dtype) != (self.sizes, self.dtype):
            given, own = (TensorType(x.sizes, x.dtype) for x in (gradient, self))
            raise ShapeError(f"the gradient of a tensor of type {own} cannot be of type {given}")
        self._grad = gradient

    @property
    def data(self) -> Tensor:
        return named_operator("anyshape::detach")(self)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.sizes if self._data is not None else tuple(map(to_user, self.sizes))

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def device(self) -> str:
        return META if self._keys & Key.Meta.bit else CPU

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

    def stride(self, dim: int | None = None) -> Any:
        strides = tuple(step // self.dtype.itemsize for step in self._read("stride()").strides)
        return strides if dim is None else strides[dim]

    def is_contiguous(self) -> bool:
        return self._data is None or self._data.flags.c_contiguous

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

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
            if (operator := public_operator(name)) is not None:
                return partial(operator, self)
            if name.endswith("_") and (operator := public_operator(name[:-1])) and name[:-1] in _IN_PLACE:
                return partial(self._apply_in_place, operator)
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

    def __index__(self) -> int:
        if self.dtype.is_floating_point:
            raise DTypeError(f"a {self.dtype} tensor cannot be used as an index")
        return int(self)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self._data is not None and not self.sizes else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._read("conversion to a NumPy array"), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return export_array(self._read("export through DLPack"), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._read("export through DLPack").__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.device == META:
            return _unpickle_meta, (self.sizes, self.dtype.name, self.requires_grad)
        return _unpickle, (self._read("pickling or copying"), self.requires_grad, self._grad)

    def __repr__(self) -> str:
        if not self._keys:
            return "tensor(undefined)"
        details = [f"size={self.sizes}"] if self._data is None or not self._data.size else []
        details += [] if self.dtype in (DType.bool, DType.int64, DType.float32) else [f"dtype={self.dtype!r}"]
        details += [f"device={META!r}"] * (self.device == META) + ["requires_grad=True"] * self.requires_grad
        values = "..."
        if self._data is not None:
            readable = convert_array(self._data, self.dtype.arithmetic)
            values = np.array2string(readable, separator=", ", precision=4, prefix="tensor(")
        return f"tensor({', '.join([values, *details])})"

    def _apply_in_place(self, operator: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        operands = (self, *args, *kwargs.values())
        if is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands):
            before = self.clone()  # The derivative may need what is about to be overwritten.
            return self._update(operator(before, *(before if x is self else x for x in args), **kwargs))
        return self._update(operator(self, *args, **kwargs))

    def _update(self, result: Tensor) -> Tensor:
        return named_operator("prim::update_")(self, result)

    def _read(self, purpose: str) -> Array:
        if self._data is not None:
            return self._data
        if self._traced is not None:
            raise needs_data(purpose)
        raise ArgumentError(f"{purpose} needs data, which {'a meta' if self._keys else 'an undefined'} tensor lacks")

    def _only_element(self, purpose: str) -> Any:
        data = self._read(purpose)
        if data.size != 1:
            raise ShapeError(f"{purpose} needs a tensor of one element, not {data.size}")
        return data.item()


# Pickles name these two, so they must stay importable from here.
def _unpickle(data: Array, requires_grad: bool, gradient: Tensor | None) -> Tensor:
    tensor = Tensor(data).requires_grad_(requires_grad)
    tensor._grad = gradient
    return tensor


def _unpickle_meta(sizes: Sizes, dtype: str, requires_grad: bool) -> Tensor:
    return Tensor._without_data(TensorType(sizes, DType[dtype]), Key.Meta.bit).requires_grad_(requires_grad)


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
_IN_PLACE_NAMES = """
    abs add bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp cos div erf exp expm1 floor floor_divide fmod
    index_add log log1p log2 masked_fill mul neg pow reciprocal relu remainder round rsqrt scatter scatter_add sigmoid
    sign sin sqrt square sub tanh tril triu trunc
"""
_IN_PLACE = frozenset(_IN_PLACE_NAMES.split())
