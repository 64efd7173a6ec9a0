"""Runs a module's hooks around another `forward` than its own, so that they are given the module that they are on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch

from anyshape.frontends.torch import private
from anyshape.system.patching import Patch, Patches

_HIDDEN = "<compiled forward>"
_next = threading.local()


def _next_forward(module: torch.nn.Module) -> Callable[..., Any]:
    return vars(_next).pop("forward", module.forward)


class _Getter:
    """It is not a `property`, since TorchScript compiles each property of a module's class."""

    def __init__(self, get: Callable[[Any], Any]) -> None:
        self._get = get

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else self._get(instance)


class _AddBeside(Patch):
    """Gives the target's class a descriptor under a name that is no identifier."""

    def install(self, owner: Any, name: str, original: Any) -> None:
        setattr(owner, _HIDDEN, _Getter(self.replacement))


_patches = Patches(
    _AddBeside("torch.nn:Module.forward", _next_forward, "a hook is given the compiled module, and not its own"),
    waits_for_import=True,
)


@cache
def _call() -> Callable[..., Any]:
    """Returns a copy of PyTorch's function that runs the hooks, which first of all looks up the hidden name."""
    _patches.install()
    theirs = getattr(torch.nn.Module, private.CALL_WITH_HOOKS)
    names = tuple(_HIDDEN if name == "forward" else name for name in theirs.__code__.co_names)
    return FunctionType(theirs.__code__.replace(co_names=names), theirs.__globals__, closure=theirs.__closure__)


def call_with_hooks(
    module: torch.nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    call, _next.forward = _call(), forward
    try:
        return call(module, *args, **kwargs)
    finally:
        vars(_next).pop("forward", None)  # Under `torch.jit.trace`, PyTorch does not ask for it.
