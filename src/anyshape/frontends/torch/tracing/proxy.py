"""The torch tensors without data that the user's code is traced with, and the translation of values both ways."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch

from anyshape.capture.state.sources import ABSENT
from anyshape.errors import OutOfMemoryError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.aten.complex import Pairs
from anyshape.frontends.torch.storages import is_read_live
from anyshape.frontends.torch.tensors import CPU, PART_DTYPES, TORCH_DTYPES
from anyshape.frontends.torch.tracing.questions import attribute_of_argument
from anyshape.graph import Tracer
from anyshape.graph.tracer import escaped_tensor
from anyshape.introspect.observation import RunEagerly
from anyshape.shapes import product, to_user
from anyshape.shapes.numpy_arrays import SymbolicArray
from anyshape.shapes.numpy_scalars import NumpyScalar
from anyshape.tensor import DType, Sizes, Tensor, TensorType
from anyshape.tensor.dtype import unsupported_dtype

_OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


class Proxy(torch.Tensor):
    __torch_function__ = private.no_torch_function
    traced: Tensor
    _example: torch.Tensor | None = None  # An argument's proxy has the caller's tensor.
    # A view that was made under `no_grad` has this one's `requires_grad`. A weight is known by its id, since a proxy
    # may outlive its trace.
    _viewed: Proxy | int | None = None
    _needs_grad: bool
    # Shared with its views: whether something that needs gradients was written to their memory.
    _took_grad: list[bool]

    @staticmethod
    def __new__(cls: type[Proxy], traced: Tensor, needs_grad: bool, device: torch.device) -> Proxy:
        traced._traced.tracer.run_on(str(device))
        sizes, dtype = cls._appearance(traced)
        strides = [to_user(product(sizes[axis + 1 :])) for axis in range(len(sizes))]  # These are only nominal.
        shape = [to_user(size) for size in sizes]
        if math.prod(size or 1 for size in sizes if isinstance(size, int)) >= 2**63:
            raise OutOfMemoryError(f"the size of a tensor of shape {shape} overflows", fix="use smaller sizes")
        self = private.make_wrapper_subclass(cls, shape, strides, 0, dtype=dtype, device=device, storage_size=0)
        self.traced, self._needs_grad, self._took_grad = traced, needs_grad, [False]
        return self

    @staticmethod
    def _appearance(traced: Tensor) -> tuple[Sizes, torch.dtype]:
        return traced.sizes, TORCH_DTYPES[traced.dtype]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Tensor if self._example is None else type(self._example)

    def __getattr__(self, name: str) -> Any:
        example = None if name.startswith("__") or hasattr(torch.Tensor, name) else self._example
        if example is None or (value := attribute_of_argument(example, name)) is ABSENT:
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return value

    @property
    def is_argument(self) -> bool:
        return self._example is not None

    @property
    def viewed(self) -> torch.Tensor | None:
        if not isinstance(self._viewed, int):
            return self._viewed
        return next((x for x in self.traced._traced.tracer.weight_sources if id(x) == self._viewed), None)

    @property
    def attributes_given(self) -> set[str]:
        names = vars(self).keys() - {"traced", "_example", "_viewed", "_needs_grad", "_took_grad"}
        return {name for name in names if "_capsule" not in name}  # PyTorch keeps a subclass's sizes in those.

    def rebind(self, traced: Tensor) -> None:
        """Makes this proxy represent another tensor, as after `unsqueeze_`."""
        other = type(self)(traced, False, self.device)
        with private.without_function_modes(), private.without_dispatch_modes():
            self.data = other
        self.traced = traced

    @property
    def needs_grad(self) -> bool:
        return (self._needs_grad or self.took_grad) and self.traced.dtype.is_floating_point

    @needs_grad.setter
    def needs_grad(self, value: bool) -> None:
        self._needs_grad, self._took_grad = value, self._took_grad if value else [False]

    @property
    def took_grad(self) -> bool:
        return self._took_grad[0]

    def take_grad(self) -> None:
        self._took_grad[0] = True

    def link_if_view_of(self, source: Proxy) -> None:
        if self.traced._traced.alias.storage is source.traced._traced.alias.storage:
            self._took_grad = source._took_grad

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise escaped_tensor()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # PyTorch writes an error for each overload that it tries, and discards them once one fits.
        if sys._getframe(1).f_globals.get("__name__") == private.OpOverload.__module__:
            return "tensor(...)"
        return repr(self.traced)


class ComplexProxy(Proxy):
    """A complex proxy. Its `traced` is real, with a last axis for the real and the imaginary part."""

    @staticmethod
    def _appearance(traced: Tensor) -> tuple[Sizes, torch.dtype]:
        if traced.dtype not in (DType.float32, DType.float64):
            raise unsupported_dtype(f"of complex numbers made of {traced.dtype}")
        return traced.sizes[:-1], TORCH_DTYPES[traced.dtype].to_complex()


def our_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _OUR_DTYPES:
        raise unsupported_dtype(dtype)
    return _OUR_DTYPES[dtype]


def readable_dtype(tensor: torch.Tensor) -> DType:
    """Returns the tensor's dtype, or raises if its memory is not a plain strided array on a supported device."""
    _require_readable(tensor)
    return our_dtype(tensor.dtype)


def dtype_of_parts(tensor: torch.Tensor) -> DType:
    """As `readable_dtype`, for the real and the imaginary part of a complex tensor."""
    _require_readable(tensor)
    if tensor.dtype not in PART_DTYPES:
        raise unsupported_dtype(tensor.dtype)
    if not tensor.is_cpu:
        raise UnsupportedError("complex arguments and weights are not supported on a GPU")
    return PART_DTYPES[tensor.dtype]


def _require_readable(tensor: torch.Tensor) -> None:
    if isinstance(tensor, Proxy):
        raise escaped_tensor()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or (
        type(tensor) is not torch.Tensor
        and type(tensor).__torch_function__ is not torch.nn.Parameter.__torch_function__
    ):
        raise UnsupportedError(f"tensors of the subclass {type(tensor).__name__} are not supported")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise UnsupportedError(f"tensors on the device {tensor.device} are not supported", fix="move them to the cpu")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError("sparse and nested tensors are not supported", fix="convert them with to_dense()")


class Translator:
    """Translates the arguments of one operator, and then its results."""

    def __init__(self, tracer: Tracer, takes_pairs: bool = False) -> None:
        self._tracer, self._takes_pairs = tracer, takes_pairs
        self._originals: dict[int, torch.Tensor] = {}
        self.dtypes: set[DType] = set()
        self.reads_grad = False

    def to_ours(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if (is_complex := value.dtype.is_complex) and not self._takes_pairs:
                raise unsupported_dtype(value.dtype)
            traced = value.traced if isinstance(value, Proxy) else self._lift(value)
            self._originals[id(traced)] = value
            self.dtypes.add(traced.dtype)
            if isinstance(value, Proxy):
                self.reads_grad |= value.needs_grad or traced._traced.alias in self._tracer.untracked_views
            else:
                self.reads_grad |= value.requires_grad or self._tracer.alias_of(traced).storage.records_grad
            return Pairs(traced) if is_complex else traced
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.to_ours, value))
        if isinstance(value, NumpyScalar | SymbolicArray):
            return value.item() if isinstance(value, NumpyScalar) else value.value()
        if isinstance(value, slice):
            return slice(*self.to_ours((value.start, value.stop, value.step)))
        if isinstance(value, torch.dtype) and not (value.is_complex and self._takes_pairs):
            self.dtypes.add(our_dtype(value))
            return our_dtype(value)
        if isinstance(value, torch.device):  # Only the proxies know where their tensors live.
            return str(CPU if value.type == "cuda" else value)
        return str(value).removeprefix("torch.") if isinstance(value, torch.layout) else value

    def traced(self, tensor: torch.Tensor) -> Tensor:
        """Returns the traced tensor, which for a complex tensor is the real one that holds its parts."""
        ours = self.to_ours(tensor)
        return ours.parts if isinstance(ours, Pairs) else ours

    def to_torch(self, value: Any, needs_grad: bool, device: torch.device) -> Any:
        if isinstance(value, list | tuple):
            return [self.to_torch(item, needs_grad, device) for item in value]
        kind, value = (ComplexProxy, value.parts) if isinstance(value, Pairs) else (Proxy, value)
        if not isinstance(value, Tensor):
            return value
        original = self._originals.get(id(value))  # It was written in place, or handed back unchanged.
        if original is not None and original.device == device:
            return original
        return kind(value if original is None else value.clone(), needs_grad, device)

    def _lift(self, tensor: torch.Tensor) -> Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise RunEagerly("a lazy module has no weights yet", is_once=True)
        if tensor.dtype.is_complex:
            kind = TensorType((*tensor.shape, 2), dtype_of_parts(tensor))
        else:
            kind = TensorType(tuple(tensor.shape), readable_dtype(tensor))
        self._tracer.run_on(str(tensor.device))
        return self._tracer.add_weight(tensor, kind, id(tensor), is_read_live(tensor), tensor.is_contiguous())
