"""The one walk over a call's arguments, which flattens them into a tree spec, tensors and numbers.

An object is known by its identity, unless the code keeps state in it, as in a decoder's KV cache. Such a stateful
argument is known by its structure, so a new one needs no new trace: the tensors and numbers in it are inputs.
"""

from __future__ import annotations

import enum
import inspect
import sys
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from anyshape.call.library import Frontend, frontend_of
from anyshape.call.tree import TEXT_TYPES, Constant, Leaf, Node, Tree, holder_of, is_value_type, leaves_in
from anyshape.call.unreadable import UNREADABLE, is_unreadable
from anyshape.errors import ArgumentError
from anyshape.runtime.adapter import MemoryExtent
from anyshape.shapes.floats import LARGEST_NUMBER, bits_of, float_of
from anyshape.shapes.numpy_scalars import FLOAT_TYPES, SYMBOLIC_TYPES
from anyshape.support.pytree import is_container, parts_of

_VALUE, _TEXT, _CONTAINER, _OBJECT, _NUMBER, _NUMPY_NUMBER, _UNREADABLE = range(1, 8)
_roles: dict[type, Frontend | int] = {int: _NUMBER, float: _NUMBER, **dict.fromkeys(SYMBOLIC_TYPES, _NUMPY_NUMBER)}
_IS_WRITTEN_IN_PYTHON = 1 << 9  # This is a bit of `type.__flags__`.
_new: Any = tuple.__new__  # A named tuple's own constructor takes twice as long, and most calls of some kinds run this.


def _role_of(kind: type) -> Frontend | int:
    if issubclass(kind, TEXT_TYPES):
        _roles[kind] = _TEXT
    elif role := (is_value_type(kind) and _VALUE) or frontend_of(kind) or (is_container(kind) and _CONTAINER):
        _roles[kind] = role
    elif is_unreadable(kind):
        _roles[kind] = _UNREADABLE
    return _roles.get(kind, _OBJECT)  # Other classes are not kept: a compiled module's holds the whole model.


def _holds_unreadable(items: list[Any]) -> bool:
    """Such a list has an item for each row of a batch, so its length must not be part of the call's structure."""
    return bool(items) and (_roles.get(kind := type(items[0])) or _role_of(kind)) == _UNREADABLE


def _is_plain(kind: Any) -> bool:
    return (
        not issubclass(kind, enum.Enum)
        and not is_container(kind)
        and kind.__new__ is object.__new__
        and bool(kind.__dictoffset__)
        and all(
            base.__flags__ & _IS_WRITTEN_IN_PYTHON and not vars(base).get("__slots__") for base in kind.__mro__[:-1]
        )
        and str(kind.__module__).partition(".")[0] not in ("anyshape", *sys.stdlib_module_names)
    )


_is_plain_cached = lru_cache(maxsize=1 << 8)(_is_plain)


def is_plain_object(value: object, may_be_callable: bool = False) -> bool:
    """Tells whether a value is no more than its `__dict__`. Most callables are models, whose tensors are weights."""
    kind: type = type(value)
    if callable(value):  # Its class is not cached, since a compiled module's holds the whole model.
        return may_be_callable and _is_plain(kind)
    return _is_plain_cached(kind)


class Inputs:
    """The flat values of one call, to which the leaves of its signature refer."""

    __slots__ = ("before_commit", "frontends", "is_committed", "numbers", "objects", "seed", "tensors")

    def __init__(self, tensors: list[Any], numbers: list[int], frontends: list[Any], objects: list[Any]) -> None:
        self.tensors, self.frontends = tensors, frontends  # Each tensor has its library's front end.
        self.numbers = numbers  # A float is its bits.
        self.objects = objects  # These are the objects, lists and dicts that make up the stateful arguments.
        self.seed: Any = None  # It is drawn at most once, however many variants the call tries.
        self.is_committed = False  # Once the call has begun to make its mutations, it cannot be run again.
        self.before_commit: Callable[[], None] | None = None  # It raises if the mutations must not be made.

    def memory_extents(self) -> list[MemoryExtent]:
        return [own.reader_of(x).memory_extent(x) for own, x in zip(self.frontends, self.tensors, strict=True)]


class Names(NamedTuple):
    """The key path of each tensor and number by its position, in an order that is the same however it is passed."""

    tensors: dict[int, str]
    numbers: dict[int, str]
    roles: dict[str, Hashable]  # Siblings in a stateful argument, such as the keys of each layer, share a role.


class Arguments(Inputs):
    __slots__ = (
        "_kinds", "_own", "_tensor_positions", "args", "copied", "kwargs", "lifted", "positions", "spec",
    )  # fmt: skip

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], stateful_kinds: Container[type] = ()) -> None:
        self.args, self.kwargs, self._kinds = args, kwargs, stateful_kinds
        self.seed, self.lifted, self.is_committed, self.before_commit = None, NOTHING_LIFTED, False, None
        self.spec: tuple[Node, Node] = self._read(())
        if self.objects and not self.copied.isdisjoint(self.positions):
            self.spec = self._read(self.positions)  # A part of a stateful argument was also met outside it, earlier.
        self._own = len(self.tensors), len(self.numbers), len(self.objects)

    def _read(self, stateful: Iterable[int]) -> tuple[Node, Node]:
        self.tensors, self.frontends, self.numbers, self.objects = [], [], [], []
        self._tensor_positions: dict[int, int] = {}
        self.copied: set[int] = set()
        self.positions: dict[int, Any] = dict.fromkeys(stateful)  # It gives those of `objects`, by their ids.
        return self._node(tuple, self.args, None), self._node(dict, self.kwargs.values(), tuple(self.kwargs))

    def read_again(self) -> bool:
        """Takes what the stateful arguments hold now, and returns False if their structure no longer fits the spec."""
        spec, seed = self.spec, self.seed
        Arguments.__init__(self, self.args, self.kwargs, self._kinds)
        is_same = self.spec == spec
        self.spec, self.seed = spec, seed
        return is_same

    def lift(self, state: Sequence[Any]) -> None:
        """Takes values from the function's own state as more arguments, in place of any that were lifted before."""
        tensors, numbers, objects = self._own
        for tensor in self.tensors[tensors:]:
            del self._tensor_positions[id(tensor)]
        for node in self.objects[objects:]:
            del self.positions[id(node)]
        del self.tensors[tensors:], self.frontends[tensors:], self.numbers[numbers:], self.objects[objects:]
        self.lifted = Node(tuple, tuple(map(self._flatten_held, state))) if state else NOTHING_LIFTED

    def _node(self, kind: type, children: Iterable[Any], keys: tuple[Any, ...] | None) -> Node:
        try:
            return _new(Node, (kind, tuple(map(self._flatten, children)), keys, (), None, None))
        except RecursionError:
            raise ArgumentError("an argument contains itself, or is nested too deeply") from None

    def _flatten(self, value: Any) -> Tree:
        role = _roles.get(kind := type(value)) or _role_of(kind)
        if not isinstance(role, int):
            # A tensor that is passed twice is one input, since the code may ask `x is y`.
            position = self._tensor_positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
                self.frontends.append(role)
            return _new(Leaf, ("input", position, role.describe(value)))
        if role == _NUMBER and (kind is float or abs(value) <= LARGEST_NUMBER):
            self.numbers.append(bits_of(value) if kind is float else value)
            return _new(Leaf, ("number", len(self.numbers) - 1, kind))
        if role == _NUMPY_NUMBER and (kind in FLOAT_TYPES or abs(int(value)) <= LARGEST_NUMBER):
            self.numbers.append(bits_of(value) if kind in FLOAT_TYPES else int(value))
            return _new(Leaf, ("number", len(self.numbers) - 1, kind))
        if role in (_VALUE, _NUMBER, _NUMPY_NUMBER):
            return _new(Constant, (kind, value))
        if role == _UNREADABLE or (kind is list and _holds_unreadable(value)):
            return Constant.of(UNREADABLE)
        if role != _TEXT and (kind in self._kinds or id(value) in self.positions):
            return self._flatten_stateful(value)
        self.copied.add(id(value))
        if role != _CONTAINER:
            return Constant.of(value)
        children, keys, names, option = parts_of(value)
        return _new(Node, (kind, tuple(map(self._flatten, children)), keys, names, option, None))

    def _flatten_held(self, value: Any) -> Tree:
        if (kind := type(value)) is dict or (kind is list and not _holds_unreadable(value)) or is_plain_object(value):
            return self._flatten_stateful(value)
        if type(value) is weakref.ref and (position := self.positions.get(id(value()))) is not None:
            return Leaf("object", position, weakref.ref)
        return self._flatten(value)

    def _flatten_stateful(self, node: Any) -> Tree:
        if (position := self.positions.get(id(node))) is not None:
            return Leaf("object", position)
        position = self.positions[id(node)] = len(self.objects)
        self.objects.append(node)
        kind, holder = type(node), holder_of(node)
        children = list(map(self._flatten_held, holder if kind is list else holder.values()))
        keys, names = tuple(node) if kind is dict else None, () if node is holder else tuple(holder)
        return _new(Node, (kind, tuple(children), keys, names, None, position))

    def python_numbers(self) -> list[int | float]:
        """Returns the numbers as they were passed, so some may be NumPy's."""
        kinds = {x.which: x.detail for root in (*self.spec, self.lifted) for x in leaves_in(root) if x.kind == "number"}
        return [kinds[at](float_of(n) if kinds[at] in FLOAT_TYPES else n) for at, n in enumerate(self.numbers)]

    def type_of(self, tree: Tree) -> type:
        """Returns the type of the argument that a part of the spec stands for."""
        if not isinstance(tree, Leaf):
            return tree.kind
        return (
            tree.detail
            if tree.kind == "number"
            else type((self.tensors if tree.kind == "input" else self.objects)[tree.which])
        )

    def by_parameter(self, function: Callable[..., Any]) -> list[tuple[str, Tree]]:
        """Returns the spec of each argument, in the order of the function's parameters."""
        positional, keywords = self.spec[0], dict(zip(self.kwargs, self.spec[1].children, strict=True))
        try:
            signature = inspect.signature(function)
            bound = signature.bind(*positional.children, **keywords).arguments
        except (TypeError, ValueError):  # There is no signature, or the function itself will refuse the call.
            return [("args", positional), *sorted(keywords.items())]
        named: list[tuple[str, Tree]] = []
        for name, tree in bound.items():
            rest = Node(tuple, tree) if type(tree) is tuple else tree
            named += sorted(tree.items()) if type(tree) is dict else [(name, rest)]
        return named

    def names(self, function: Callable[..., Any]) -> Names:
        names = Names({}, {}, {})

        def visit(tree: Tree, path: str, role: Hashable) -> None:
            if isinstance(tree, Node):
                role = role or (tree.position is not None and path)
                for step, child in tree.labelled():
                    is_sibling = tree.position is not None and step[1:-1].lstrip("-").isdecimal()
                    visit(child, path + step, role and (role if is_sibling else (role, tree.kind, step)))
            elif isinstance(tree, Leaf) and tree.kind != "object":
                (names.tensors if tree.kind == "input" else names.numbers).setdefault(tree.which, path)
                names.roles.update({path: role} if role else {})

        for name, tree in (*self.by_parameter(function), ("state", self.lifted)):
            visit(tree, name, None)
        return names

    def shapes(self, names: Names) -> dict[Hashable, list[tuple[int, ...]]]:
        """Returns the call's shapes by name, for the shape policies. A number is like the size of a vector."""
        run: dict[Hashable, list[tuple[int, ...]]] = {}
        run.update((name, [self.frontends[at].shape_of(self.tensors[at])]) for at, name in names.tensors.items())
        run.update((name, [(self.numbers[position],)]) for position, name in names.numbers.items())
        return run


NOTHING_LIFTED = Node(tuple, ())
