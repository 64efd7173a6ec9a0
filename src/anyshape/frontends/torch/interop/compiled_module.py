"""The compiled module, which is used in place of the original and leaves that uncompiled.

It is an instance of a subclass with the same name, and shares the original's `__dict__`. So its methods run with the
compiled module as `self`, and reach the compiled `forward`. Any other module that they call is compiled as a part.
"""

from __future__ import annotations

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anyshape.call.library import COMPILED_ATTRIBUTE
from anyshape.frontends.torch import private
from anyshape.frontends.torch.interop.hooks import WholeCall, call_with_hooks, has_own_call
from anyshape.frontends.torch.interop.splitting import Call, Forward, current_parts
from anyshape.frontends.torch.mappings import note_slices
from anyshape.frontends.torch.tensors import array_of, tensor_of
from anyshape.graph import current_tracer
from anyshape.introspect.rewriting import names_in
from anyshape.jit.outer_calls import WHOLE_CALL
from anyshape.support.pytree import map_leaves
from anyshape.tensor import Tensor
from anyshape.tensor.dtype import is_bfloat16

_OUR_ATTRIBUTES = frozenset({"programs", "fallbacks", "eager_calls", "reset", "explain", "profiling"})
_ABOUT_ARRAYS = frozenset({"ndarray", "from_numpy", "astype", "is_tensor"})
_ORIGINAL = "_anyshape_original"


def compile_module(module: torch.nn.Module, compile_function: Callable[[Callable[..., Any]], Any]) -> torch.nn.Module:
    original: torch.nn.Module = getattr(type(module), _ORIGINAL, module)
    note_slices(original)
    return _module_around(original, compile_function(Forward(original)), compile_function)


def _module_around(original: torch.nn.Module, compiled: Any, compile_function: Callable[..., Any]) -> torch.nn.Module:
    base: Any = type(original)
    takes_arrays: bool | None = None
    added: dict[str, Any] = {}

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal takes_arrays
        if type(self) is not kind or added:
            _share_class(original, base, {} if type(self) is kind else dict(vars(type(self))), added)
        for value in (*args, *kwargs.values()):
            if isinstance(value, np.ndarray | Tensor) and _is_foreign(value):
                takes_arrays = _takes_arrays(original) if takes_arrays is None else takes_arrays
                if not (takes_arrays and isinstance(value, np.ndarray)):
                    return _call_with_foreign_tensors(compiled, args, kwargs)
        return compiled(*args, **kwargs)

    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not private.has_hooks(original):
            return self.forward(*args, **kwargs)
        run = functools.partial(call_with_hooks, original, self.forward, args, kwargs)
        return run() if has_own_call(base) else compiled.outer_calls.noting(run, args, kwargs)

    def own_call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return compiled.outer_calls.noting(lambda: base.__call__(self, *args, **kwargs), args, kwargs)

    def release(_: object) -> None:
        """Only the cycle collector frees a class, so this one lets go of the model when its instance dies."""
        nonlocal original, compiled
        original = compiled = own_forward.__wrapped__ = own_forward.assigned = None  # type: ignore[assignment]
        for name in _ORIGINAL, COMPILED_ATTRIBUTE:
            type.__delattr__(kind, name)

    def splitting(method: Callable[..., Any], instance: object = None) -> Callable[..., Any]:
        """Makes a method reach compiled submodules. One that only returns a submodule returns it compiled."""

        @functools.wraps(method)
        def split(*args: Any, **kwargs: Any) -> Any:
            _ = instance  # Another module's method keeps the compiled module alive through this.
            if current_tracer() or current_parts() is compiled.parts:
                return method(*args, **kwargs)
            with compiled.splitting():
                result = method(*args, **kwargs)
            is_getter = len(args) == 1 and not kwargs and isinstance(result, torch.nn.Module)
            if is_getter and any(result.children()) and any(result is x for x in list(original.modules())[1:]):
                return _module_around(result, compiled.parts.part_for(result, Call), compile_function)
            return result

        return split

    def attribute(self: torch.nn.Module, name: str) -> Any:
        try:
            found = base.__getattr__(self, name)
        except AttributeError:
            if name not in _OUR_ATTRIBUTES:
                raise
            return getattr(compiled, name)
        if isinstance(found, types.MethodType) and isinstance(found.__self__, torch.nn.Module) and name[0] != "_":
            return types.MethodType(splitting(found.__func__, self), found.__self__)
        return found

    if isinstance(theirs := inspect.getattr_static(base, "forward"), types.FunctionType):
        functools.update_wrapper(forward, theirs)
    namespace = {
        **{name: splitting(method) for name, method in _own_methods(base).items()},
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        # Code that makes another of its own class, as slicing a Sequential does, must get an ordinary module.
        "__new__": lambda kind, *args, **kwargs: base(*args, **kwargs),
        "__reduce_ex__": lambda self, protocol: (compile_module, (original, compile_function)),
        "__copy__": lambda self: compile_module(copy.copy(original), compile_function),
        "__getattr__": attribute,
        "forward": (own_forward := _OwnForward(forward, compiled)),
        _ORIGINAL: original,
        COMPILED_ATTRIBUTE: staticmethod(compiled),
        WHOLE_CALL: lambda self: WholeCall(self, original),
    }
    if has_own_call(base):
        namespace["__call__"] = functools.wraps(base.__call__)(own_call)
    if hasattr(base, "__del__"):  # What it would close is the original's too.
        namespace["__del__"] = lambda self: None
    if isinstance(compiled.__wrapped__, Call):  # It runs the hooks itself.
        namespace[private.CALL_WITH_HOOKS] = forward
    elif getattr(base, private.CALL_WITH_HOOKS) is getattr(torch.nn.Module, private.CALL_WITH_HOOKS):
        namespace[private.CALL_WITH_HOOKS] = call
    compiled_module = object.__new__(kind := type(base)(base.__name__, (base,), namespace))
    object.__setattr__(compiled_module, "__dict__", original.__dict__)
    own_forward.on_death = weakref.ref(compiled_module, release)
    return compiled_module


def _share_class(original: torch.nn.Module, base: type, members: dict[str, Any], known: dict[str, Any]) -> None:
    """A parametrization gives the compiled module a derived class. The original, whose `forward` runs, needs it too."""
    if members != known:
        original.__class__ = type(base)(base.__name__, (base,), members) if members else base
        known.clear()
        known.update(members)


def _own_methods(kind: type) -> dict[str, Callable[..., Any]]:
    """Returns the public methods that a class has beyond those of PyTorch's own modules."""
    members = {name: (base, member) for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return {
        name: member
        for name, (base, member) in members.items()
        if type(member) is types.FunctionType and name[0] != "_" and not hasattr(torch.nn.Module, name)
        if not base.__module__.startswith("torch.") and not _is_generator(member)
    }


def _is_generator(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)


def _takes_arrays(module: torch.nn.Module) -> bool:
    """Tells whether a module's own code names a way to convert or to recognise an array."""
    functions = (
        member
        for base in type(module).__mro__
        if not base.__module__.startswith("torch.")
        for member in vars(base).values()
    )
    codes = (
        inspect.unwrap(x).__code__ for x in functions if type(x) is types.FunctionType and x.__name__ != "__init__"
    )
    return any(not _ABOUT_ARRAYS.isdisjoint(names_in(code)) for code in codes)


def _is_foreign(value: object) -> bool:
    """An array of objects, text, dates or another dtype that PyTorch lacks is passed on as it is."""
    if isinstance(value, np.ndarray):
        is_number = value.dtype.kind in "biufc" and value.dtype.type not in (np.longdouble, np.clongdouble)
        return is_number or is_bfloat16(value.dtype)
    return isinstance(value, Tensor)


def _call_with_foreign_tensors(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Lets a compiled module take NumPy arrays or anyshape tensors, and give the same kind back."""
    kinds: list[type] = []

    def to_torch(value: Any) -> Any:
        if _is_foreign(value) or isinstance(value, torch.Tensor):
            kinds.append(type(value))
        return tensor_of(np.asarray(value)) if _is_foreign(value) else value

    def from_torch(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return Tensor(array_of(value)) if issubclass(kinds[0], Tensor) else array_of(value)

    args, kwargs = map_leaves((args, kwargs), to_torch)
    if any(issubclass(kind, torch.Tensor) for kind in kinds):
        return function(*args, **kwargs)
    with torch.no_grad():
        return map_leaves(function(*args, **kwargs), from_torch)


class _OwnForward:
    """Keeps the compiled module's `forward` out of the dict that it shares with the original, in both directions."""

    def __init__(self, function: Callable[..., Any], compiled: object) -> None:
        self._function, self.__wrapped__ = function, compiled
        self.assigned: Callable[..., Any] | None = None
        self.on_death: object = None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._function
        return self.assigned or types.MethodType(self._function, instance)

    def __set__(self, instance: object, value: Callable[..., Any]) -> None:
        self.assigned = value

    def __delete__(self, instance: object) -> None:
        self.assigned = None
