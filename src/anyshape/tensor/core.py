"""The tensor: what it holds, and how Python reads it. Its arithmetic is in `methods`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from anyshape.dispatch import Key
from anyshape.errors import (
    OR_BY_DYNAMO,
    ArgumentError,
    DataDependentError,
    DeviceError,
    DTypeError,
    GradientError,
    OutOfRangeError,
    ShapeError,
    UnsupportedError,
)
from anyshape.introspect.observation import require_logged_text
from anyshape.shapes import SymInt, product, specialise, to_user
from anyshape.shapes.profiling import current_observations
from anyshape.tensor.dlpack import export_array
from anyshape.tensor.dlpack_layout import DEVICE_CPU
from anyshape.tensor.dtype import DEFAULT_FLOAT, NUMPYS_OWN, DType, from_numpy_dtype
from anyshape.tensor.lookup import named_operator
from anyshape.tensor.methods import Methods
from anyshape.tensor.modes import AUTOGRAD_KEYS, is_tracing, refuse_while_tracing
from anyshape.tensor.options import CPU, META
from anyshape.tensor.printing import format_values
from anyshape.tensor.tensor_type import Array, Sizes, TensorType

_CPU_KEYS, _META_KEY = Key.CPU.bit, Key.Meta.bit
GPU_KEYS = Key.CUDA.bit | Key.Placement.bit


class Memory:
    """The state that a tensor and its views share. Every result makes one, so it has defaults and no `__init__`."""

    writes = 0
    accesses = 0  # Counts each time that it is written or handed out, after which it may have changed.
    is_foreign = False
    views: WeakValueDictionary[int, Tensor] | None = None  # Oldest first.


class ForeignMemory(Memory):
    """Memory that another library may write to. Such writes are not counted."""

    is_foreign = True


class Origin(NamedTuple):
    """How a view was made: by `primitive(source, *options)`."""

    source: Tensor
    primitive: Any
    options: tuple[Any, ...]


class Tensor(Methods):
    """An array with PyTorch's API and semantics. While code is traced, it has sizes and no data."""

    __slots__ = (
        "__weakref__",
        "_data",
        "_grad",
        "_history",
        "_keys",
        "_memory",
        "_origin",
        "_resident",
        "_traced",
        "dtype",
        "sizes",
    )
    __array_priority__ = 1000  # Makes NumPy defer `array + tensor` to the tensor.

    # `conversion`, `subscript` and `copying` import this class, and assign these methods.
    new_tensor: ClassVar[Callable[..., Tensor]]
    __getitem__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __setitem__: ClassVar[Callable[[Tensor, Any, Any], None]]
    __reduce__: ClassVar[Callable[[Tensor], tuple[Any, ...]]]
    __copy__: ClassVar[Callable[[Tensor], Tensor]]
    __deepcopy__: ClassVar[Callable[[Tensor, dict[Any, Any]], Tensor]]

    def __init__(self, data: Array | None = None, memory: Memory | None = None) -> None:
        """Wraps `data` without a copy, or is undefined. Use `anyshape.tensor` or `anyshape.from_dlpack`."""
        self._data = data
        self._memory = memory or Memory()
        self._traced: Any = None
        self._resident: Any = None  # Its array on a GPU.
        self._history: Any = None  # Autograd's record of what made this tensor.
        self._origin: Origin | None = None
        self._grad: Tensor | None = None
        if data is None:
            self._keys = 0
            self.dtype: DType = DEFAULT_FLOAT
            self.sizes: Sizes = ()
        elif isinstance(data, np.ndarray):
            self._keys = _CPU_KEYS
            self.dtype = NUMPYS_OWN.get(data.dtype) or from_numpy_dtype(data.dtype)
            self.sizes = data.shape
        else:
            raise ArgumentError(f"Tensor() wraps an array, not {type(data).__name__}", fix="use anyshape.tensor()")

    @staticmethod
    def _without_data(kind: TensorType, keys: int, traced: object = None) -> Tensor:
        self = Tensor()
        self._keys, self._traced = keys, traced
        self.sizes, self.dtype = kind
        return self

    @staticmethod
    def _on_gpu(array: Any, memory: Memory | None = None) -> Tensor:
        self = Tensor._without_data(TensorType(array.shape, array.dtype), GPU_KEYS)
        self._resident, self._memory = array, memory or self._memory
        return self

    def _untracked_alias(self) -> Tensor:
        """Returns an alias of this tensor that autograd does not track."""
        twin = Tensor._without_data(TensorType(self.sizes, self.dtype), self._keys & ~AUTOGRAD_KEYS, self._traced)
        twin._data, twin._resident, twin._memory = self._data, self._resident, self._memory
        return twin

    def _become_view(self, origin: Origin | None, memory: Memory) -> None:
        """Shares `memory`. With an origin, autograd passes a write to either tensor on to the other's history."""
        self._origin, self._memory = origin, memory
        if origin is not None:
            if memory.views is None:
                memory.views = WeakValueDictionary()
            memory.views[id(self)] = self

    def _set_history(self, history: object) -> None:
        self._history = history
        on_a_device = Key.AutogradCUDA if self._keys & GPU_KEYS else Key.AutogradCPU
        self._keys |= (Key.AutogradMeta if self._keys & _META_KEY else on_a_device).bit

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
    def grad_fn(self) -> Any:
        return None if self.is_leaf else self._history.step

    @property
    def grad(self) -> Tensor | None:
        refuse_while_tracing("reading `grad`", "use anyshape.grad(), or pass the gradient as an argument")
        return self._grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        refuse_while_tracing("setting `grad`", "use anyshape.grad()")
        if not isinstance(gradient, Tensor | None):
            raise ArgumentError(f"`grad` must be a tensor or None, not {type(gradient).__name__}")
        if gradient is not None and (gradient.sizes, gradient.dtype) != (self.sizes, self.dtype):
            given, own = (TensorType(x.sizes, x.dtype) for x in (gradient, self))
            raise ShapeError(f"the gradient of a tensor of type {own} cannot be of type {given}")
        self._grad = gradient

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Accepts only the tensor's own memory, which `x.data -= step` assigns after writing to it."""
        own = self._resident if self._data is None else self._data
        if not (isinstance(value, Tensor) and own is not None and (value._data is own or value._resident is own)):
            raise UnsupportedError("a tensor cannot be given other memory", fix="use x.data.copy_(value)")

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.sizes if self._data is not None else tuple(map(to_user, self.sizes))

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def device(self) -> str:
        if self._keys & GPU_KEYS:
            return self._resident.device.name if self._resident else self._traced.tracer.graph.device
        return META if self._keys & _META_KEY else CPU

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else _along(self.shape, dim)

    def numel(self) -> int | SymInt:
        return to_user(product(self.sizes))

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        return self._resident.address if self._resident else self._read("data_ptr()").ctypes.data

    def stride(self, dim: int | None = None) -> Any:
        if self._resident:
            strides = self._resident.strides
        else:
            strides = tuple(step // self.dtype.itemsize for step in self._read("stride()").strides)
        return strides if dim is None else _along(strides, dim)

    def is_contiguous(self) -> bool:
        return self._resident.is_row_major if self._resident else self._data is None or self._data.flags.c_contiguous

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def numpy(self) -> Array:
        """Returns an array that shares this tensor's memory."""
        return self._read("numpy()")

    def tolist(self) -> Any:
        return self._values("tolist()").tolist() if self._is_plain() else named_operator("prim::tolist")(self)

    def item(self) -> Any:
        return self._only_element("item()") if self._is_plain() else named_operator("prim::item")(self)

    def __len__(self) -> int:
        if not self.sizes:
            raise ArgumentError("a tensor with no axes has no length")
        return specialise(self.sizes[0])

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[position] for position in range(len(self))])

    def __bool__(self) -> bool:
        return bool(self._only_element("a branch") if self._is_plain() else self.item())

    def __int__(self) -> int:
        return int(self._only_element("int()"))

    def __float__(self) -> float:
        return float(self._only_element("float()"))

    def __index__(self) -> int:
        if self.dtype.is_floating_point:
            raise DTypeError(f"a {self.dtype} tensor cannot be used as an index")
        return int(self)

    def __format__(self, specification: str) -> str:
        if (self._data is not None or self._resident) and not self.sizes:
            return format(self.item(), specification)
        return super().__format__(specification)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._read("conversion to a NumPy array"), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if not self._resident:
            return export_array(self._read("export through DLPack"), **options)
        stream, version, copy = (options.get(name) for name in ("stream", "max_version", "copy"))
        wanted = tuple(options.get("dl_device") or self.__dlpack_device__())
        if wanted == (DEVICE_CPU, 0) and copy is not False:
            return export_array(self._values("export through DLPack"), max_version=version, copy=True)
        if wanted != self.__dlpack_device__():
            raise BufferError(f"a tensor on {self.device} is exported only there, or as a copy on the cpu")
        if copy:
            return Context().run(self._untracked_alias().clone).__dlpack__(stream=stream, max_version=version)
        self._memory.accesses, self._memory.is_foreign = self._memory.accesses + 1, True
        return self._resident.__dlpack__(stream, version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (self._resident or self._read("export through DLPack")).__dlpack_device__()

    def __repr__(self) -> str:
        if not self._keys:
            return "tensor(undefined)"
        if self._traced is not None:
            require_logged_text()
        data = self._values("repr()") if self._resident else self._data
        shows_values = data is not None and data.size > 0
        parts = ["..." if data is None else format_values(data, self.dtype) if shows_values else "[]"]
        if self.device != CPU:
            parts.append(f"device={self.device!r}")
        if data is None or (not shows_values and self.ndim > 1):
            parts.append(f"size={self.sizes}")
        if self.dtype is not DType.float32 and not (shows_values and self.dtype in (DType.bool, DType.int64)):
            parts.append(f"dtype={self.dtype!r}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn!r}")
        return f"tensor({', '.join(parts)})"

    def _is_plain(self) -> bool:
        """Returns False if reading the values must go through the dispatcher, to be traced or profiled."""
        has_data = self._data is not None or self._resident is not None
        return self._traced is None and not (has_data and (is_tracing() or current_observations()))

    def _values(self, purpose: str) -> Array:
        """Returns the values on the host, for reading only."""
        return Context().run(self._untracked_alias().cpu).numpy() if self._resident else self._read(purpose)

    def _read(self, purpose: str) -> Array:
        if self._data is not None:
            self._memory.accesses += 1
            return self._data
        if self._traced is not None:
            raise needs_data(purpose)
        if self._resident is not None:
            raise DeviceError(f"{purpose} needs a tensor on the cpu, not on {self.device}", fix="call .cpu() first")
        raise ArgumentError(f"{purpose} needs data, which {'a meta' if self._keys else 'an undefined'} tensor lacks")

    def _only_element(self, purpose: str) -> Any:
        data = self._values(purpose)
        if data.size != 1:
            raise ShapeError(f"{purpose} needs a tensor of one element, not {data.size}")
        return data.item()


def _along(values: tuple[Any, ...], dim: int) -> Any:
    if not -len(values) <= dim < len(values):
        raise OutOfRangeError(f"dimension {dim} is out of range for a tensor with {len(values)} axes")
    return values[dim]


def needs_data(purpose: str) -> DataDependentError:
    return DataDependentError(
        f"{purpose} needs the values of a tensor, which do not exist while the code is traced",
        fix=f"choose with where() or torch.cond, move this step out of the compiled function, {OR_BY_DYNAMO}",
    )
