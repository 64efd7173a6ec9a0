"""Turns a captured call signature into one that a file can hold, or says what stands in the way."""

from __future__ import annotations

from collections import UserDict, UserList, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anyshape.archive import Parameters
from anyshape.archive.structures import CONSTANT_TYPES, ORDERED, StoredClass
from anyshape.call.library import frontend_of
from anyshape.call.signature import CallSignature, Mutation
from anyshape.call.tree import (
    Constant,
    Leaf,
    Made,
    Node,
    Shared,
    Stateful,
    Tagged,
    Tree,
    View,
    leaves_in,
    map_tree,
    walk,
)
from anyshape.capture.outcomes import Captured
from anyshape.errors import UnsupportedError
from anyshape.graph.dim_orders import inverse
from anyshape.saved.refusals import cannot_save
from anyshape.saved.states import Change, by_parameter
from anyshape.saved.weights import StoredTensors
from anyshape.shapes import Symbol, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.conditions import symbols_in
from anyshape.support.pytree import is_container, parts_of


def without_python_state(captured: Captured) -> Captured:
    """A function may keep its last result or count its calls, so long as nothing that it returns depends on them."""
    signature, graph, example = captured.signature, captured.signature.graph, captured.example
    numbers = zip(signature.number_order, graph.numbers, strict=False)
    lifted = {symbol for position, symbol in numbers if position >= len(example.numbers)}
    rebinds = zip(captured.written, signature.of_kind("rebind"), strict=False)  # Those of arguments come last.
    if (
        any(source not in captured.lifted for source in captured.written)
        or any(position >= len(example.shapes) for position in signature.input_order)
        or not all(_has_the_same_structure(source.contents, rebind.source) for source, rebind in rebinds)
        or lifted & _symbols_in_use(signature)
    ):
        fix = "pass the state in and return it, or keep it in a buffer that is updated in place"
        raise cannot_save("it keeps state in a Python attribute or variable between calls", fix)
    symbols = tuple(symbol for symbol in graph.symbols if symbol not in lifted)
    graph = replace(graph, symbols=symbols, hints={x: hint for x, hint in graph.hints.items() if x not in lifted})
    order = [position for position in signature.number_order if position < len(example.numbers)]
    return replace(captured, signature=replace(signature, graph=graph, number_order=order))


def _has_the_same_structure(value: Any, tree: Tree) -> bool:
    """Code can ask whether something is None without reading it."""
    if isinstance(tree, Node) and tree.kind not in (Shared, View):
        is_as_long = isinstance(value, tuple | list) and len(value) == len(tree.children)
        return is_as_long and all(map(_has_the_same_structure, value, tree.children))
    return not isinstance(value, tuple) and (value is None) == (tree == Constant.of(None))


def _symbols_in_use(signature: CallSignature) -> set[Symbol]:
    nodes = signature.graph.nodes
    checks = [*signature.checks, *(check for x in nodes if x.binding_point for check in x.binding_point.checks)]
    details = [check.error_template.details for check in checks if check.error_template]
    kept = Node(tuple, (signature.result, *(x.source for x in signature.mutations if x.target.kind == "object")))
    formulas = [leaf.which for leaf in leaves_in(kept) if leaf.kind in ("int", "bool", "real")]
    others = symbols_of(*sizes_in((*details, *(mutation.region for mutation in signature.mutations), *formulas)))
    return set().union(others, *(node.symbols for node in nodes), *(symbols_in(check.condition) for check in checks))


def stored_signature(
    signature: CallSignature, parameters: Parameters, tensors: StoredTensors, states: Mapping[str, Change]
) -> CallSignature:
    orders: Mapping[str, Any] = {"input": signature.input_order, "number": signature.number_order}

    def stored(path: str, tree: Tree) -> Tree:
        if tree.kind is Stateful:
            return tree
        if isinstance(tree, Leaf) and tree.kind == "object":
            if name := next((name for name, change in states.items() if change.position == tree.which), None):
                return Leaf("object", name)
            raise cannot_save(f"{path} is a part of another argument, which keeps state", "use the whole of that")
        if isinstance(tree, Node) and tree.position is not None and not is_container(tree.kind):
            cause = f"{path} is a {tree.kind.__name__}, which a file cannot hold, since no call keeps state in it"
            raise cannot_save(cause, "compile a function that takes its tensors and numbers")
        if isinstance(tree, Node) and tree.kind is Tagged:
            raise cannot_save(f"the code sets `{tree.names[0]}` on {path}, and a file's tensors have no attributes")
        if isinstance(tree, Node) and tree.kind is View:
            if tree.option == "complex":
                raise _complex_result(path)
            return tree
        if isinstance(tree, Node):
            return tree.children[0] if tree.kind is Shared else _stored_node(path, tree)
        if isinstance(tree, Constant) or tree.kind == "copy":
            return fixed(path, tree.value if isinstance(tree, Constant) else tree.which)
        if tree.kind == "output" and signature.orders and (order := signature.orders.stored.get(tree.which)):
            return Node(View, (tree, *map(Constant.of, inverse(order))), option="permute")
        if tree.kind in orders and tree.which not in orders[tree.kind]:
            raise cannot_save(f"{path} is state from an earlier call")
        return Leaf(tree.kind, orders[tree.kind].index(tree.which)) if tree.kind in orders else tree

    def fixed(path: str, value: Any) -> Tree:
        if frontend := frontend_of(type(value)):
            if frontend.reader_of(value).reads_pairs:
                raise _complex_result(path)
            return Leaf("tensor", tensors.add(None, frontend, value, not tensors.add(None, frontend, value).axes).name)
        if not is_container(type(value)):
            return Constant.of(_plain(path, value))
        parts = parts_of(value)
        return map_tree(Node(type(value), tuple(map(Constant.of, parts.children)), *parts[1:]), stored, path)

    for path in (path for path, tree in walk(signature.result, "the result") if tree.kind is Made):
        raise cannot_save(
            f"{path} is a function or another object that a file cannot hold", "leave it out of the result"
        )
    keywords = signature.arguments[1]
    bound = by_parameter(signature.arguments, parameters) | {name: x.before for name, x in states.items()}
    named = {name: map_tree(Node(tuple, x) if type(x) is tuple else x, stored, name) for name, x in bound.items()}
    named = {name: tree for name, tree in named.items() if parameters.defaults.get(name) != tree}
    copies = [x._replace(target=stored("", x.target)) for x in signature.of_kind("copy")]  # type: ignore[arg-type]
    held = {leaf for name in states for leaf in leaves_in(named[name])}
    if states and any(write.target not in held for write in copies):
        fix = "keep that tensor in the object too, or return its new value"
        raise cannot_save("it keeps state in an argument, and also writes to a tensor outside that", fix)
    updates = [Mutation("rebind", Leaf("object", name), map_tree(x.after, stored, name)) for name, x in states.items()]
    arguments, result = (
        Node(dict, tuple(named.values()), tuple(named), option=keywords.option),
        map_tree(signature.result, stored, "the result"),
    )
    return CallSignature.by_name(
        signature.graph, arguments, result, signature.checks, copies + updates, signature.layout
    )


def _complex_result(path: str) -> UnsupportedError:
    return cannot_save(f"{path} is complex, and a file has no such dtype", "return torch.view_as_real() of it")


def _plain(path: str, value: Any) -> Any:
    plain = value.item() if isinstance(value, np.generic) else value
    if type(plain) not in CONSTANT_TYPES:
        fix = "compile a function that supplies this argument itself, or leaves this out of its result"
        raise cannot_save(
            f"{path} is a {type(value).__name__}, which a file cannot hold",
            f"{fix}, as use_cache=False does with a decoder's cache" if path.startswith("result") else fix,
            "it holds tensors, numbers, text and None, and tuples, lists, dicts and records of those",
        )
    return plain


def _stored_node(path: str, node: Node) -> Tree:
    kind, count = node.kind, len(node.children) - len(node.names)
    if issubclass(kind, UserDict | UserList):
        return node.children[count + node.names.index("data")]
    base = (
        list if issubclass(kind, deque) else next(own for own in (dict, tuple, list, object) if issubclass(kind, own))
    )
    fields = getattr(kind, "__match_args__", ()) if base is tuple else ()
    origin = None if kind.__module__ == "builtins" else (kind.__module__, kind.__qualname__)
    keys = node.keys and tuple(_plain(f"a key of {path}", key) for key in node.keys)
    stored = StoredClass(base, origin, fields if len(fields) == count else ())
    return Node(stored, node.children, keys, node.names, ORDERED if node.option is ORDERED else None)
