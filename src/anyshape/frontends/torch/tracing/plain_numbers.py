"""Keeps a symbol that is passed for a plain `float` or `int`, such as `eps`, which PyTorch's bindings would fix."""

from __future__ import annotations

import dis
from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import torch

from anyshape.frontends.torch import private
from anyshape.frontends.torch.tracing.sizes import TorchNumpyFloat
from anyshape.shapes import SymFloat, SymInt
from anyshape.shapes.numpy_scalars import python_number
from anyshape.support.pytree import instances_in, map_leaves

_MODE_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_COUNTS = frozenset({"steps", "row", "col", "offset", "bins", "num_classes", "window_length", "total_length", "length"})


def holds_float(value: object) -> bool:
    return bool(instances_in(value, SymFloat, TorchNumpyFloat))


def may_fix_count(function: Callable[..., Any], values: Sequence[Any]) -> bool:
    return any(isinstance(python_number(value), SymInt) for value in values) and _takes_count(
        getattr(function, "__name__", "__")
    )


@cache
def _takes_count(name: str) -> bool:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = _overloads_behind(packet) if isinstance(packet, private.OpOverloadPacket) else []
    return any(_is_count(parameter) for overload in overloads for parameter in private.schema_of(overload).arguments)


def _is_count(parameter: Any) -> bool:
    kind = parameter.real_type
    kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
    return parameter.name in _COUNTS and isinstance(kind, torch.IntType)


def _would_fix(parameter: Any, value: object) -> bool:
    if _is_count(parameter):
        return isinstance(python_number(value), SymInt)
    return "float" in str(parameter.real_type) and holds_float(value)


@cache
def without_mode_test(function: FunctionType) -> Callable[..., Any] | None:
    """Returns a copy of a Python wrapper of PyTorch's that skips its `has_torch_function` test, if it has one."""
    # A test that it reaches through a module cannot be replaced, and would send the call back to the mode.
    if not any(x.opname == "LOAD_GLOBAL" and x.argval in _MODE_TESTS for x in dis.get_instructions(function)):
        return None
    scope = function.__globals__ | dict.fromkeys(_MODE_TESTS, lambda *args: False)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _overloads_behind(function: Callable[..., Any]) -> list[Any]:
    if isinstance(function, private.OpOverload):
        return [function]
    name = getattr(function, "__name__", "__")
    packet: Any = function
    if not isinstance(packet, private.OpOverloadPacket):
        packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    return [overload for overload in overloads if private.has_kernel(overload.name())]


def as_operator_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[Any], dict[str, Any]] | None:
    """Returns the overload that a binding would call and its arguments, or None if no symbol would be fixed."""
    for operator in _overloads_behind(function):
        parameters = private.schema_of(operator).arguments
        given = dict(zip((parameter.name for parameter in parameters if not parameter.kwarg_only), args, strict=False))
        names = {parameter.name for parameter in parameters}
        if len(given) < len(args) or not names.issuperset(kwargs) or not given.keys().isdisjoint(kwargs):
            continue
        given |= kwargs
        if not all(_fits(p, given[p.name]) if p.name in given else p.has_default_value() for p in parameters):
            continue
        if any(_would_fix(p, given.get(p.name)) for p in parameters):
            given = {p.name: _as_bound(p, given[p.name]) for p in parameters if p.name in given}
            positional = [given.get(p.name, p.default_value) for p in parameters if not p.kwarg_only]
            return operator, positional, {p.name: given[p.name] for p in parameters if p.kwarg_only and p.name in given}
    return None


def _as_bound(parameter: Any, value: Any) -> Any:
    """A translation expects any other plain `int`, such as an axis, to be fixed, as the binding would have done."""
    kind, value = parameter.real_type, map_leaves(value, python_number)
    while isinstance(kind, torch.OptionalType | torch.ListType):
        kind = kind.getElementType()
    if _is_count(parameter) or not isinstance(kind, torch.IntType):
        return value
    return map_leaves(value, lambda number: number.value() if isinstance(number, SymInt) else number)


def _fits(parameter: Any, value: Any) -> bool:
    kind = str(parameter.real_type)
    if value is None:
        return kind.startswith("Optional")
    if "List" in kind:
        return isinstance(python_number(value), tuple | list | SymInt | int)
    return isinstance(value, torch.Tensor) == ("Tensor" in kind) and not isinstance(value, tuple | list)
