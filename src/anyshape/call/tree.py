"""Tree specs: the structure of a call's arguments or of its result, with leaves that say where each value is found."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from anyshape.call.library import frontend_of, frontends
from anyshape.shapes import Symbol, evaluate
from anyshape.shapes.floats import as_int64, float_of
from anyshape.support.pytree import assembler

Tree: TypeAlias = "Constant | Leaf | Node"
LeafKind: TypeAlias = Literal[
    "input", "number", "object", "state", "weight", "output", "copy", "tensor", "int", "bool", "real"
]  # fmt: skip

_VALUE_TYPES = (int, str, bytes, type(None), range, frozenset, enum.Enum, np.dtype)
TEXT_TYPES = (float, complex, np.generic, slice)  # These are compared as text, since 0.0 equals -0.0 and NaN nothing.


def is_value_type(kind: type) -> bool:
    """Tells whether any equal instance may take the place of another."""
    return issubclass(kind, (_VALUE_TYPES, *(frontend.value_types for frontend in frontends())))


class _Weak(weakref.ref[Any]):
    __slots__ = ()


class _Boxed:
    """A value that is compared by its identity or its text, and not by its own `==`."""

    __slots__ = ("token", "value")

    def __init__(self, value: object, token: Hashable) -> None:
        self.value, self.token = value, token

    def __hash__(self) -> int:
        return hash(self.token)

    def __eq__(self, other: object) -> bool:
        is_same = type(other) is _Boxed and other.token == self.token
        return is_same and (type(self.token) is not int or self.unboxed() is other.unboxed())  # type: ignore[attr-defined]

    def unboxed(self) -> Any:
        return self.value() if type(self.value) is _Weak else self.value


class Constant(NamedTuple):
    """A Python value. Two are equal if either may take the other's place."""

    kind: type
    key: Any

    @staticmethod
    def of(value: object) -> Constant:
        if issubclass(kind := type(value), TEXT_TYPES):
            return Constant(kind, _Boxed(value, value.tobytes() if isinstance(value, np.generic) else repr(value)))
        return Constant(kind, value if is_value_type(kind) else _Boxed(value, id(value)))

    @property
    def value(self) -> Any:
        return self.key.unboxed() if type(self.key) is _Boxed else self.key

    def weaken(self) -> None:
        """Stops keeping its object alive. Once that has died, the value is None and no other constant is equal."""
        self.key.value = _Weak(self.value)

    @property
    def is_object(self) -> bool:
        """Whether only the very same object will do. State guards then cover what is in it."""
        return type(self.key) is _Boxed and type(self.key.token) is int


class Leaf(NamedTuple):
    """A value that differs from call to call.

    input, number    A position among the call's tensors or numbers. The detail is what a trace assumes of it.
    object           A position among the nodes of its stateful arguments. A mutation's detail is the key in that node.
                     An argument's detail, if any, makes a weak reference to the node.
    state, weight    A position among the Python state that the code writes, or among its weights.
    output           A position among the program's outputs.
    copy, tensor     A value that the detail copies for each call, or the name of a tensor in a file.
    int, bool, real  The formula of a number. The detail, if any, is its NumPy type.
    """

    kind: LeafKind
    which: Any
    detail: Any = None


class Node(NamedTuple):
    """A container, in the parts that `pytree.parts_of` gives. In a file, its kind only names a class."""

    kind: Any
    children: tuple[Tree, ...]
    keys: tuple[Any, ...] | None = None
    names: tuple[str, ...] = ()
    option: Any = None
    position: int | None = None  # Only the nodes of stateful arguments have one, and they are never copied.

    def labelled(self) -> Iterator[tuple[str, Tree]]:
        """Yields each child with its step in a key path, such as `[0]` or `.keys`."""
        if self.kind is Shared or self.kind is View:
            return (("", child) for child in self.children)
        keys = range(len(self.children) - len(self.names)) if self.keys is None else self.keys
        steps = [*(f"[{key!r}]" for key in keys), *(f".{name}" for name in self.names)]
        return zip(steps, self.children, strict=True)


def walk(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """Yields every subtree with its key path, parents first."""
    yield path, tree
    if isinstance(tree, Node):
        for step, child in tree.labelled():
            yield from walk(child, path + step)


def leaves_in(tree: Tree) -> list[Leaf]:
    if isinstance(tree, Node):
        return [leaf for child in tree.children for leaf in leaves_in(child)]
    return [tree] if isinstance(tree, Leaf) else []


def map_tree(tree: Tree, replace: Callable[[str, Tree], Tree], path: str = "") -> Tree:
    """Replaces every subtree, children first. `replace` gets its key path too."""
    if isinstance(tree, Node):
        tree = tree._replace(children=tuple(map_tree(child, replace, path + step) for step, child in tree.labelled()))
    return replace(path, tree)


class Values(NamedTuple):
    """What the leaves of a tree refer to in one call."""

    inputs: Sequence[Any] | Mapping[int, Any]
    outputs: Sequence[Any] = ()
    sizes: Callable[[], Mapping[Symbol, int]] = dict
    objects: Sequence[Any] = ()
    numbers: Sequence[Any] | Mapping[int, Any] = ()
    built: Any = None  # This dict gathers the shared values, by their numbers.


class Shared:
    """The kind of a node whose one child is a new object that a call leaves in several places. `option` numbers it."""


class View:
    """The kind of a node that is a view of its first child. `option` names the view, and the rest are its numbers."""


class Tagged:
    """The kind of a node whose first child is a new tensor, and whose others are the attributes that it is given."""


class Made:
    """The kind of a node whose value is what its `option` returns for its children, such as a new function."""


class Stateful:
    """The kind of a file's stateful argument. Its keys are the paths of its leaves, and `option` numbers its form."""


def holder_of(node: Any) -> Any:
    """Returns the list or the dict that has the contents of a stateful node."""
    return node if type(node) is list or type(node) is dict else vars(node)


def builder(tree: Tree) -> Callable[[Values], Any]:
    """Returns a function that makes the tree's value for a call. It fills stateful nodes in place."""
    if isinstance(tree, Constant):
        constant = tree.value
        return lambda values: constant
    if isinstance(tree, Leaf):
        return _leaf_builder(*tree)
    kind, _, keys, names, option, position = tree
    children = list(map(builder, tree.children))
    if kind is Shared:
        return lambda values: (
            values.built[option] if option in values.built else values.built.setdefault(option, children[0](values))
        )
    if kind is Tagged:
        return lambda values: _tagged(names, *[build(values) for build in children])
    if kind is Made:
        return lambda values: option(*[build(values) for build in children])
    if kind is View:
        return lambda values: _view(option, *[build(values) for build in children])
    if position is None:
        assemble = assembler(kind, keys, names, option)
        return lambda values: assemble([build(values) for build in children])

    def fill(values: Values) -> Any:
        holder = holder_of(values.objects[position])
        for key, build in zip(keys or names or range(len(children)), children, strict=True):
            holder[key] = build(values)
        return values.objects[position]

    return fill


def _tagged(names: Sequence[str], tensor: Any, *attributes: Any) -> Any:
    vars(tensor).update(zip(names, attributes, strict=True))
    return tensor


def _view(name: str, tensor: Any, *numbers: int) -> Any:
    frontend: Any = frontend_of(type(tensor))
    return frontend.views[name](tensor, *numbers)


def _leaf_builder(kind: LeafKind, which: Any, detail: Any) -> Callable[[Values], Any]:
    builders: dict[LeafKind, Callable[[Values], Any]] = {
        "input": lambda values: values.inputs[which],
        "number": lambda values: values.numbers[which],
        "object": lambda values: detail(values.objects[which]) if detail else values.objects[which],
        "output": lambda values: values.outputs[which],
        "copy": lambda values: detail(which),
        "int": lambda values: (detail or int)(evaluate(which, values.sizes())),
        "bool": lambda values: bool(evaluate(which, values.sizes())),
        "real": lambda values: (detail or float)(float_of(as_int64(evaluate(which, values.sizes())))),
    }
    return builders[kind]
