"""The compiled module, which is used in place of the original and leaves that uncompiled.

It is an instance of a subclass with the same name, and shares the original's `__dict__`. So its methods run with the
compiled module as `self`, and reach the compiled `forward`.
"""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anyshape.call.library import COMPILED_ATTRIBUTE
from anyshape.frontends.torch.tensors import array_of, tensor_of
from anyshape.graph import current_tracer
from anyshape.support.pytree import map_leaves
from anyshape.tensor import Tensor

_OUR_ATTRIBUTES = frozenset({"programs", "fallbacks", "eager_calls", "reset", "explain", "profiling"})
_ORIGINAL = "_anyshape_original"


class _Forward:
    """Looks `forward` up at each trace, as a call of the module would."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.__wrapped__ = module
        self.__qualname__ = f"{type(module).__name__}.forward"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__.forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.forward(*args, **kwargs)


def compile_module(module: torch.nn.Module, compile_function: Callable[[Callable[..., Any]], Any]) -> torch.nn.Module:
    original: torch.nn.Module = getattr(type(module), _ORIGINAL, module)
    base: Any = type(original)
    compiled = compile_function(_Forward(original))

    @functools.wraps(base.forward)
    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, np.ndarray | Tensor):
                return _call_with_foreign_tensors(compiled, args, kwargs)
        return compiled(*args, **kwargs)

    encoder: Any = None

    def get_encoder(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        """An encoder-decoder's `generate` calls the module that this returns, and not `forward`."""
        nonlocal encoder
        found = base.get_encoder(self, *args, **kwargs)
        if args or kwargs or found is self or not isinstance(found, torch.nn.Module) or current_tracer():
            return found
        if encoder is None or vars(encoder) is not vars(found):
            encoder = compile_module(found, compile_function)
        return encoder

    def attribute(self: torch.nn.Module, name: str) -> Any:
        try:
            return base.__getattr__(self, name)
        except AttributeError:
            if name not in _OUR_ATTRIBUTES:
                raise
        own = getattr(compiled, name)
        return own if encoder is None else _joined(name, own, getattr(getattr(encoder, COMPILED_ATTRIBUTE), name))

    namespace = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        # Code that makes another of its own class, as slicing a Sequential does, must get an ordinary module.
        "__new__": lambda kind, *args, **kwargs: base(*args, **kwargs),
        "__reduce_ex__": lambda self, protocol: (compile_module, (original, compile_function)),
        "__copy__": lambda self: compile_module(copy.copy(original), compile_function),
        "__getattr__": attribute,
        "forward": _OwnForward(forward),
        _ORIGINAL: original,
        COMPILED_ATTRIBUTE: staticmethod(compiled),
    }
    if hasattr(base, "get_encoder"):
        namespace["get_encoder"] = get_encoder
    compiled_module = object.__new__(type(base)(base.__name__, (base,), namespace))
    object.__setattr__(compiled_module, "__dict__", original.__dict__)
    return compiled_module


def _call_with_foreign_tensors(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Lets a compiled module take NumPy arrays or anyshape tensors, and give the same kind back."""
    kinds: list[type] = []

    def to_torch(value: Any) -> Any:
        if isinstance(value, np.ndarray | Tensor | torch.Tensor):
            kinds.append(type(value))
        return tensor_of(np.asarray(value)) if isinstance(value, np.ndarray | Tensor) else value

    def from_torch(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return Tensor(array_of(value)) if issubclass(kinds[0], Tensor) else array_of(value)

    args, kwargs = map_leaves((args, kwargs), to_torch)
    if any(issubclass(kind, torch.Tensor) for kind in kinds):
        return function(*args, **kwargs)
    with torch.no_grad():
        return map_leaves(function(*args, **kwargs), from_torch)


def _joined(name: str, own: Any, of_encoder: Any) -> Any:
    if name == "reset":
        return lambda: own() or of_encoder()
    if name == "fallbacks":
        return list(dict.fromkeys(own + of_encoder))
    return own + of_encoder if name in ("programs", "eager_calls") else own


class _OwnForward:
    """Keeps the compiled module's `forward` out of the dict that it shares with the original, in both directions."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._assigned: Callable[..., Any] | None = None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._function
        return self._assigned or types.MethodType(self._function, instance)

    def __set__(self, instance: object, value: Callable[..., Any]) -> None:
        self._assigned = value

    def __delete__(self, instance: object) -> None:
        self._assigned = None
