"""A call's arguments as a signature, which picks the traces that may serve it, and a flat list of tensors."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from anyshape.containers import is_container, map_leaves, parts_of, path_to
from anyshape.errors import ArgumentError
from anyshape.jit.frontend import Frontend, frontend_of, frontends

_VALUE, _SPELLING, _CONTAINER, _OBJECT = range(1, 5)
_VALUE_TYPES = (int, str, bytes, type(None), range, frozenset, enum.Enum, np.dtype)
_roles: dict[type, Frontend | int] = {}


class _Identity:
    """An object that is known by being itself. The state snapshot watches what is in it."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _role_of(kind: type) -> Frontend | int:
    if kind not in _roles:
        if issubclass(kind, float | complex | np.generic | slice):  # 0.0 equals -0.0, and NaN nothing.
            _roles[kind] = _SPELLING
        elif issubclass(kind, (_VALUE_TYPES, *(frontend.value_types for frontend in frontends()))):
            _roles[kind] = _VALUE
        elif role := frontend_of(kind) or (is_container(kind) and _CONTAINER):
            _roles[kind] = role
    return _roles.get(kind, _OBJECT)  # Other classes are not kept: a compiled module's holds the whole model.


class Arguments:
    __slots__ = ("_positions", "args", "carried", "frontends", "kwargs", "objects", "signature", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], carried: Sequence[Any] = ()) -> None:
        """`carried` are values that the function finds in its own state, and that are handled like arguments."""
        self.args, self.kwargs, self.carried = args, kwargs, carried
        self.tensors: list[Any] = []
        self.frontends: list[Frontend] = []  # One for each tensor.
        self.objects: list[object] = []
        self._positions: dict[int, int] = {}
        try:
            self.signature = (*map(self._describe, (*args, *kwargs.values(), *carried)), tuple(kwargs))
        except RecursionError:
            raise ArgumentError("an argument contains itself, or is nested too deeply") from None

    def _describe(self, value: Any) -> object:
        role = _roles.get(type(value)) or _role_of(type(value))
        if not isinstance(role, int):
            # A tensor that is passed twice is one input, since the code may ask `x is y`.
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position < len(self.tensors):
                return position
            self.tensors.append(value)
            self.frontends.append(role)
            return role, role.describe(value)
        if role == _VALUE:
            return type(value), value
        if role == _SPELLING:
            return type(value), value.tobytes() if isinstance(value, np.generic) else repr(value)
        if role == _CONTAINER:
            parts = parts_of(value)
            return type(value), tuple(parts), *map(self._describe, parts.values())
        self.objects.append(value)
        return _Identity(value)

    def named_tensors(self, function: Callable[..., Any]) -> dict[int, str]:
        """Each tensor's position and name, in an order that does not depend on how the call was spelled."""
        names: dict[int, str] = {}
        for name, value in (*_by_parameter(function, self.args, self.kwargs), ("state", self.carried)):
            for path, tensor in self._tensors_in(name, value):
                names.setdefault(self._positions[id(tensor)], path)
        return names

    def _tensors_in(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if id(value) in self._positions:
            yield path, value
        elif _role_of(type(value)) == _CONTAINER:
            for part, item in parts_of(value).items():
                yield from self._tensors_in(path_to(path, part), item)

    def replaced(self, proxies: dict[int, Any]) -> tuple[tuple[Any, ...], dict[str, Any], Sequence[Any]]:
        """Copies of the arguments, with the tensor at each position replaced."""
        by_identity = {identity: proxies[position] for identity, position in self._positions.items()}
        return map_leaves((self.args, self.kwargs, self.carried), lambda value: by_identity.get(id(value), value))


def _by_parameter(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # No signature, or a call that the function itself will refuse.
        return [("args", args), *sorted(kwargs.items())]
    named: list[tuple[str, Any]] = []
    for name, value in bound.items():
        collects_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named += sorted(value.items()) if collects_keywords else [(name, value)]
    return named
