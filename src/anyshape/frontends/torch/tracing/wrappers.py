"""Traces through wrapper subclasses, which hold other tensors and have no data of their own.

A class says that it is one by PyTorch's `__tensor_flatten__` protocol. Its `__torch_function__` and
`__torch_dispatch__` are then traced like the user's code, so its inner tensors are weights and the rest is guarded.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from anyshape.call.library import Reading
from anyshape.capture.observer import Observer, current_observer
from anyshape.errors import UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.tensors import is_wrapper
from anyshape.frontends.torch.tracing.flow import needs_grad
from anyshape.frontends.torch.tracing.inner_gradients import guard_inference_mode
from anyshape.graph import current_tracer
from anyshape.system.cpython import without_events

# With any other option, such as a policy for sizes, PyTorch would run code of the class's that no mode sees.
_OPTIONS = frozenset({"size", "strides", "storage_offset", "memory_format", "dtype", "device", "pin_memory"})
_DEFAULTS = {"layout": torch.strided, "requires_grad": False}


class _Outside(NamedTuple):
    """What PyTorch itself reads of a wrapper, on the way to its `__torch_dispatch__`."""

    requires_grad: bool
    is_inference: bool
    layout: tuple[object, ...]


def _outside_of(tensor: torch.Tensor) -> _Outside:
    with private.without_function_modes():
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        return _Outside(tensor.requires_grad, tensor.is_inference(), layout)


class Wrappers:
    """Knows the wrappers that one trace has made, such as a quantised activation, from those that it must guard."""

    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def add(self, wrapper: torch.Tensor) -> None:
        self._made[id(wrapper)] = wrapper

    def is_new(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._made

    def require_followed(self, operands: Sequence[torch.Tensor]) -> None:
        """One that came out of C code, as from a TorchScript module, has attributes that no guard covers."""
        for tensor in operands:
            if is_wrapper(type(tensor)) and not (self.is_new(tensor) or _observer().state.has_reached(tensor)):
                raise UnsupportedError(f"a tensor of the subclass {type(tensor).__name__} is not supported here")

    def before_dispatch(self, operator: Any, operands: Sequence[torch.Tensor]) -> None:
        """Refuses gradients, since autograd would differentiate the operator and not what the subclass makes of it."""
        if torch.Tag.inplace_view in operator.tags:
            raise UnsupportedError(f"the operator {operator.name()} is not supported on a tensor subclass")
        if any(list(map(self._needs_grad, operands))) and torch.is_grad_enabled():
            cause = f"gradients through {operator.name()} on a tensor subclass are not supported in compiled code"
            raise UnsupportedError(cause, fix="call it under torch.no_grad()")

    def _needs_grad(self, tensor: Any) -> bool:
        if not is_wrapper(type(tensor)):
            return needs_grad(tensor)
        self.require_followed([tensor])
        if not self.is_new(tensor):
            _observer().state.add_readings([Reading("the type of a tensor subclass", _outside_of, (tensor,))])
        names = tensor.__tensor_flatten__()[0]
        for name in names:
            _observer().note_attribute(tensor, name, stores=False)
        return any([_outside_of(tensor).requires_grad, *(self._needs_grad(getattr(tensor, name)) for name in names)])


def _observer() -> Observer:
    if (observer := current_observer()) is None:
        raise UnsupportedError("tensor subclasses are supported only in the code of a compiled function")
    return observer


def sees_composites(operands: Sequence[torch.Tensor]) -> bool:
    """Eager decomposes a composite operator in autograd, which inference mode skips, as inference tensors may."""
    guard_inference_mode()
    is_on = torch.is_inference_mode_enabled()
    if not is_on and any(_outside_of(x).is_inference for x in operands if is_wrapper(type(x))):
        raise UnsupportedError("a tensor subclass that was made in inference mode is supported only in that mode")
    return is_on


current_wrappers: ContextVar[Wrappers | None] = ContextVar("anyshape_torch_wrappers", default=None)


def noting_wrappers(original: Callable[..., torch.Tensor]) -> Any:
    """Replaces `Tensor._make_wrapper_subclass`."""

    @without_events
    def make(cls: type, *args: Any, **options: Any) -> torch.Tensor:
        if (wrappers := current_wrappers.get()) is None or current_tracer() is None:
            return original(cls, *args, **options)
        unusual = (x for x in options.keys() - _OPTIONS if x not in _DEFAULTS or options[x] is not _DEFAULTS[x])
        if not is_wrapper(cls) or len(args) > 3 or any(unusual):
            raise UnsupportedError(f"making a tensor of the subclass {cls.__name__} is not supported in compiled code")
        wrappers.add(wrapper := original(cls, *args, **options))
        return wrapper

    return staticmethod(make)
