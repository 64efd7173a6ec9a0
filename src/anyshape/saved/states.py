"""Stateful arguments as a file holds them: their tensors and numbers by path, and a number for all the rest."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape.archive import Parameters
from anyshape.call.library import frontend_of
from anyshape.call.mutations import EVERYTHING
from anyshape.call.tree import Constant, Leaf, Made, Node, Shared, Stateful, Tagged, Tree, View, leaves_in, walk
from anyshape.capture.examples import Example
from anyshape.capture.outcomes import Captured
from anyshape.saved.refusals import cannot_save
from anyshape.saved.weights import StoredTensors
from anyshape.shapes.floats import LARGEST_NUMBER
from anyshape.shapes.numpy_scalars import SYMBOLIC_TYPES
from anyshape.support.pytree import is_container, parts_of


class Change(NamedTuple):
    position: int  # It is the argument's among the stateful nodes of the call.
    before: Node
    after: Node


def by_parameter(arguments: Sequence[Any], parameters: Parameters) -> dict[str, Any]:
    positional, keywords = arguments
    return parameters.bind(positional.children, dict(zip(keywords.keys or (), keywords.children, strict=True)))


def _positions_in(tree: Tree) -> set[int]:
    return {x.position for _, x in walk(tree) if isinstance(x, Node) and x.position is not None}


def stateful_parameters(traces: Sequence[Captured], parameters: Parameters) -> set[str]:
    """Returns the names of the arguments in which some trace keeps state."""
    names = set()
    for signature in (captured.signature for captured in traces):
        rebound = {x.target.which for x in signature.mutations if x.target.kind == "object"}
        written = {x.target[:2] for x in signature.of_kind("copy")}
        for name, tree in by_parameter(signature.arguments, parameters).items():
            tree = Node(tuple, tree) if type(tree) is tuple else tree
            is_rebound, is_whole = (
                not rebound.isdisjoint(_positions_in(tree)),
                getattr(tree, "position", None) is not None,
            )
            if is_rebound and not is_whole:
                raise cannot_save(f"it keeps state in a part of {name}", "pass that part as an argument of its own")
            is_written = is_whole and not written.isdisjoint(leaf[:2] for leaf in leaves_in(tree))
            if is_rebound or (is_written and not is_container(tree.kind)):
                names.add(name)
    return names


class Forms:
    """Numbers the forms of a file's states. Objects of one form differ only in their tensors and numbers."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def changes(self, captured: Captured, parameters: Parameters, names: Collection[str]) -> dict[str, Change]:
        signature, changes = captured.signature, {}
        nodes = {x.position: x for _, x in walk(Node(tuple, signature.arguments)) if isinstance(x, Node)}
        after = dict(nodes)
        for _, (kind, position, key), source, *_ in signature.mutations:
            if kind == "object":
                after[position] = _with_stored(after[position], key, source)
        for name, tree in by_parameter(signature.arguments, parameters).items():
            if name in names and isinstance(tree, Node) and tree.position is not None:
                changes[name] = Change(tree.position, self._flat(name, tree, nodes), self._flat(name, tree, after))
        return changes

    def first_states(
        self, example: Example | None, parameters: Parameters, names: Collection[str], tensors: StoredTensors
    ) -> dict[str, Node]:
        def stored(path: str, leaf: Any) -> Tree:
            assert example is not None
            if leaf.kind == "number":
                number = example.numbers[leaf.which]
                return Constant.of(number.item() if isinstance(number, np.generic) else number)
            if (data := example.data[leaf.which]) is None:
                fix = "reset() it, and make its first call with a new object, or one whose large tensors are zeros"
                raise cannot_save(f"a new state would begin with {path} as it first was, which is not kept", fix)
            arrays: Any = frontend_of(np.ndarray)
            return Leaf("tensor", tensors.add(path, arrays, data, False).name)

        states = {}
        for name, tree in by_parameter(example.spec.children, parameters).items() if example else ():
            if name in names and isinstance(tree, Node):
                flat = self._flat(name, tree, {})
                paths = [f"{name}.{path}" for path in flat.keys or ()]
                states[name] = flat._replace(children=tuple(map(stored, paths, flat.children)))
        return states

    def _flat(self, name: str, root: Node, nodes: dict[Any, Node]) -> Node:
        """`nodes` has the contents of the stateful nodes, by their positions."""
        parts = list(_parts(name, root, nodes, set()))
        items = {path[len(name) :].removeprefix("."): item for path, item, _ in parts if item is not None}
        first: dict[Any, int] = {}  # A tensor that is in two places is one input of the next call.
        tensors = ((at, x) for at, x in enumerate(items.values()) if x.kind in ("input", "output", View))
        sharing = tuple((at, first[x]) for at, x in tensors if first.setdefault(x, at) != at)
        form = tuple(trait for *_, trait in parts), sharing
        number = self._numbers.setdefault(form, len(self._numbers))
        return Node(Stateful, tuple(items.values()), tuple(items), option=number)


def _with_stored(node: Node, key: Any, source: Any) -> Node:
    """Returns a stateful node as it is once a value has been stored in it."""
    if key is EVERYTHING:
        is_object = node.kind not in (list, dict)
        keys, names = (None, source.keys) if is_object else (source.keys, ())
        return node._replace(children=source.children, keys=keys, names=names)
    at = key if node.kind is list else (node.keys or node.names).index(key)
    return node._replace(children=(*node.children[:at], source, *node.children[at + 1 :]))


def _parts(path: str, tree: Any, nodes: dict[Any, Node], met: set[Any]) -> Iterator[tuple[str, Any, Hashable]]:
    """Yields each part's path, its tree if it is a tensor or a number, and what it adds to the form."""
    tree = tree.children[0] if tree.kind is Shared and tree.children[0].kind is View else tree
    position = tree.which if tree.kind == "object" else tree.position if isinstance(tree, Node) else None
    if tree.kind is Shared or position in met or (tree.kind == "object" and (tree.detail or position not in nodes)):
        raise cannot_save(f"{path} is an object that is in several places, and a file's states are trees")
    if position is not None:
        met.add(position)
        tree = nodes.get(position, tree)
    value = tree.value if isinstance(tree, Constant) else tree.which if tree.kind == "copy" else None
    if tree.kind in (Made, Tagged, "bool"):
        raise cannot_save(f"{path} is a value that a file's state cannot hold", "keep tensors and numbers in it")
    if isinstance(tree, Node) and tree.kind is not View:
        yield path, None, (tree.kind, tree.keys, tree.names, len(tree.children))
        for step, child in tree.labelled():
            yield from _parts(path + step, child, nodes, met)
    elif value is not None and is_container(type(value)):
        parts = parts_of(value)
        yield from _parts(path, Node(type(value), tuple(map(Constant.of, parts.children)), *parts[1:]), nodes, met)
    elif type(value) in (float, *SYMBOLIC_TYPES) or (type(value) is int and abs(value) <= LARGEST_NUMBER):
        yield path, Constant.of(value.item() if isinstance(value, np.generic) else value), "number"
    elif isinstance(tree, Constant) and not frontend_of(type(value)):
        yield path, None, tree
    else:
        yield path, tree, "number" if tree.kind in ("number", "int", "real") else "tensor"
