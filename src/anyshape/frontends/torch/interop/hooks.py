"""A compiled module's hooks. They run around another `forward` than their module's own, and a file holds them."""

from __future__ import annotations

import inspect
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


def has_own_call(kind: type) -> bool:
    names = "__call__", private.CALL_WITH_HOOKS
    return any(getattr(kind, name) is not getattr(torch.nn.Module, name) for name in names)


class WholeCall:
    """All that a call of a compiled module runs, as one function, which is what a file must hold."""

    attributes_read = "forward", "__call__", private.CALL_WITH_HOOKS

    def __init__(self, compiled: torch.nn.Module, original: torch.nn.Module) -> None:
        before, after = private.forward_hooks(original)
        others = ["its own `__call__`"] * has_own_call(type(original))
        if getattr(compiled.forward, "__self__", None) is not compiled:
            others.append("the `forward` that was assigned to it")
        self.__wrapped__, self._kind = compiled, type(original)
        self.changes_arguments = bool(before or others)
        self.extras = [*(f"the hook {getattr(x, '__qualname__', type(x).__name__)}" for x in before + after), *others]

    @property
    def __signature__(self) -> inspect.Signature:
        """Code that runs before `forward` may take other arguments, and may fill in other defaults."""
        signature = inspect.signature(self._kind.forward.__get__(self.__wrapped__))
        if not self.changes_arguments:
            return signature
        own = inspect.signature(self._kind.__call__.__get__(self.__wrapped__))
        if any(x.kind <= x.POSITIONAL_OR_KEYWORD for x in own.parameters.values()):
            return own
        named = [x.replace(default=x.empty) for x in signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
        return own.replace(parameters=[*(x for x in named if x.name not in own.parameters), *own.parameters.values()])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)
