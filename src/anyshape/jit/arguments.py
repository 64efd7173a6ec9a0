"""A call's arguments as a signature, which picks the traces that may serve it, and a flat list of tensors."""

from __future__ import annotations

import enum
import inspect
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape.call.library import Frontend, frontend_of, frontends
from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.jit.records import Records
from anyshape.runtime.adapter import MemoryExtent
from anyshape.shapes.floats import LARGEST_NUMBER, bits_of
from anyshape.support.pytree import is_container, map_leaves, parts_of, path_to

_VALUE, _SPELLING, _CONTAINER, _OBJECT, _NUMBER = range(1, 6)
_VALUE_TYPES = (int, str, bytes, type(None), range, frozenset, enum.Enum, np.dtype)
_roles: dict[type, Frontend | int] = {int: _NUMBER, float: _NUMBER}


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


class Names(NamedTuple):
    """Of each tensor and each number, by its position, in an order that does not depend on how the call was spelled."""

    tensors: dict[int, str]
    numbers: dict[int, str]
    roles: dict[str, Hashable]  # By name, for what is in records. Siblings, such as the keys of each layer, share one.


class _Number(int):
    """Its position. It is an int because some containers, such as `torch.Size`, hold nothing else."""


def is_value(value: object) -> bool:
    """Whether any equal one of its type may take its place."""
    return _role_of(type(value)) == _VALUE


def is_symbolic_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and abs(value) <= LARGEST_NUMBER)


class Arguments:
    __slots__ = (
        "_copied", "_positions", "args", "carried", "frontends", "is_float", "kwargs", "numbers", "objects",
        "record_kinds", "records", "seed", "signature", "tensors",
    )  # fmt: skip

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        carried: Sequence[Any] = (),
        record_kinds: Container[type] = (),
    ) -> None:
        """`carried` are values that the function finds in its own state, and that are handled like arguments."""
        self.args, self.kwargs, self.carried = args, kwargs, carried
        self.record_kinds, self.records = record_kinds, Records(record_kinds)
        self.tensors: list[Any] = []
        self.frontends: list[Frontend] = []  # One for each tensor.
        self.numbers: list[int] = []  # A float is its bits.
        self.is_float: list[bool] = []
        self.objects: list[object] = []
        self.seed: Any = None  # Drawn at most once, however many traces the call tries.
        self._positions: dict[int, int] = {}
        self._copied: set[int] = set()  # The ids of the containers.
        try:
            given = [*map(self._describe, (*args, *kwargs.values())), *map(self._describe, self.records.leaves)]
            self.signature = (*given, *map(self._describe, carried), tuple(kwargs))
        except RecursionError:
            raise ArgumentError("an argument contains itself, or is nested too deeply") from None
        if not self._copied.isdisjoint(self.records.positions):
            raise UnsupportedError(
                "a list or a dict is passed ahead of the object that holds it and that the code changes",
                fix="pass only the object",
            )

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
        if role == _NUMBER and is_symbolic_number(value):
            self.is_float.append(type(value) is float)
            self.numbers.append(bits_of(value) if type(value) is float else value)
            return type(value)
        if role in (_VALUE, _NUMBER):
            return type(value), value
        if role == _SPELLING:
            return type(value), value.tobytes() if isinstance(value, np.generic) else repr(value)
        if type(value) in self.record_kinds or id(value) in self.records.positions:
            return self.records.outline(value)
        if role == _CONTAINER:
            self._copied.add(id(value))
            parts = parts_of(value)
            return type(value), tuple(parts), *map(self._describe, parts.values())
        self.objects.append(value)
        return _Identity(value)

    def names(self, function: Callable[..., Any]) -> Names:
        names = Names({}, {}, {})
        numbers = {position: _Number(position) for position in range(len(self.numbers))}
        args, kwargs, leaves, carried = self.replaced({}, numbers)
        in_records, seen = dict(zip(self.records.spots(), leaves, strict=True)), set[int]()

        def visit(name: str, value: Any, role: Hashable) -> None:
            for path, leaf in _leaves_in(name, value, self.records.positions):
                if role:
                    names.roles[path] = role, path.removeprefix(name)
                if isinstance(leaf, _Number):
                    names.numbers[int(leaf)] = path
                elif id(leaf) in self._positions:
                    names.tensors.setdefault(self._positions[id(leaf)], path)
                elif id(leaf) in self.records.positions:
                    for inner, own_role, spot in self.records.walk(path, leaf, seen):
                        visit(inner, in_records[spot], own_role)

        for name, value in (*by_parameter(function, args, kwargs), ("state", carried)):
            visit(name, value, None)
        return names

    def let_go(self) -> None:
        """Of the tensors that the call has replaced in records and in the function's state."""
        self.tensors.clear()
        self.records.leaves.clear()
        self.carried = ()

    def with_carried(self, carried: Sequence[Any]) -> Arguments:
        return Arguments(self.args, self.kwargs, carried, self.record_kinds)

    def shapes(self, names: Names) -> dict[Hashable, list[tuple[int, ...]]]:
        """The call as a run for a partition. A number is like the size of a vector."""
        run: dict[Hashable, list[tuple[int, ...]]] = {}
        run.update((name, [tuple(self.tensors[position].shape)]) for position, name in names.tensors.items())
        run.update((name, [(self.numbers[position],)]) for position, name in names.numbers.items())
        return run

    def memory_extents(self) -> list[MemoryExtent]:
        return [frontend.memory_extent(tensor) for frontend, tensor in zip(self.frontends, self.tensors, strict=True)]

    def replaced(
        self, tensors: Mapping[int, Any], numbers: Mapping[int, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], Sequence[Any], Sequence[Any]]:
        """The arguments, the records' leaves and what is carried, with these tensors and all numbers replaced."""
        by_identity = {identity: tensors[at] for identity, at in self._positions.items() if at in tensors}
        positions = itertools.count()

        def replace(value: Any) -> Any:
            return numbers[next(positions)] if is_symbolic_number(value) else by_identity.get(id(value), value)

        return map_leaves((self.args, self.kwargs, self.records.leaves, self.carried), replace, self.records.positions)


def _leaves_in(path: str, value: Any, records: Container[int]) -> Iterator[tuple[str, Any]]:
    if _role_of(type(value)) == _CONTAINER and id(value) not in records:
        for part, item in parts_of(value).items():
            yield from _leaves_in(path_to(path, part), item, records)
    else:
        yield path, value


def by_parameter(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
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
