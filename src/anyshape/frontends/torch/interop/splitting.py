"""While a call is split, each module that its thread calls goes to a compiled function of that module's own."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from anyshape.call.library import COMPILED_ATTRIBUTE, Parts
from anyshape.frontends.torch import private
from anyshape.frontends.torch.patches.replacing import SwapCode
from anyshape.frontends.torch.patches.seeding import noting_seeds
from anyshape.graph import current_tracer
from anyshape.system.patching import Patches

_parts: ContextVar[Parts | None] = ContextVar("anyshape_parts", default=None)
current_parts = _parts.get


class Forward:
    """A module's `forward` as a function. It looks the method up at each trace, as a call of the module would."""

    attributes_read: tuple[str, ...] = ("forward",)

    def __init__(self, module: torch.nn.Module) -> None:
        self.__wrapped__ = module
        self.__qualname__ = f"{type(module).__name__}.forward"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__.forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.forward(*args, **kwargs)

    def submodules(self) -> set[int]:
        return set(map(id, self.__wrapped__.modules()))


class Call(Forward):
    """A module's `forward` with its hooks."""

    attributes_read = "forward", private.CALL_WITH_HOOKS

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.__wrapped__, private.CALL_WITH_HOOKS)(*args, **kwargs)


def is_worth_compiling(module: torch.nn.Module) -> bool:
    """One of PyTorch's own layers with no weights is a single operator, and gains nothing by itself."""
    if hasattr(type(module), COMPILED_ATTRIBUTE) or private.is_compiled_by_dynamo(module):
        return False
    return not type(module).__module__.startswith("torch.nn.") or private.has_parts(module)


def _call_module(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    parts = _parts.get()
    if parts is None or not is_worth_compiling(module):
        return original(module, *args, **kwargs)
    return parts.call(module, Call, args, kwargs)


class _WhileSplit(SwapCode):
    when = "while a call is split"

    def applies(self) -> object:
        return _parts.get() is not None and current_tracer() is None


_patches = Patches(
    _WhileSplit(
        "torch.nn:Module._wrapped_call_impl", _call_module, "a call that cannot be whole runs wholly in PyTorch"
    )
)


@contextmanager
def splitting(parts: Parts | None) -> Iterator[None]:
    is_on = parts is None or _parts.get() is not None
    token = _parts.set(parts)
    try:
        with nullcontext() if is_on else _patches, nullcontext() if is_on else noting_seeds():
            yield
    finally:
        _parts.reset(token)
