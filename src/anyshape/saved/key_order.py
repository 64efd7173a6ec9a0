"""Finds the dicts and the keywords whose order a trace depends on, by tracing again with them in other orders.

A loaded function matches all others by name.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from anyshape.archive.structures import ORDERED
from anyshape.call.library import frontend_of
from anyshape.call.tree import Leaf, Node, Tree, map_tree, walk
from anyshape.capture.outcomes import Captured
from anyshape.capture.recorder import Recorder
from anyshape.graph.ir import argument_key

_KEYWORDS = "[1]"  # This is their key path in the spec of a call.
# One swaps every pair of keys, and the other moves every key.
_SHUFFLES: tuple[Callable[[list[int]], list[int]], ...] = (lambda x: x[::-1], lambda x: [*x[1:], x[0]])


def with_order_marked(captured: Captured, recorder: Recorder, record: Callable[..., Captured]) -> Captured:
    """Gives the option `ORDERED` to each such dict. That of the keywords names those whose order counts."""
    spec, named = Node(tuple, captured.signature.arguments), _named_parameters(recorder.function)
    trees = ((path, tree) for path, tree in walk(spec) if isinstance(tree, Node) and tree.keys)
    if any(mutation.target.kind == "object" for mutation in captured.signature.mutations):
        trees = ((path, tree) for path, tree in trees if tree.position is None)  # A state's form fixes its order.
    free = {
        path: [at for at, key in enumerate(tree.keys or ()) if path != _KEYWORDS or key not in named]
        for path, tree in trees
    }
    if not (free := {path: positions for path, positions in free.items() if len(positions) > 1}):
        return captured
    numbers: dict[Hashable, int] = {}

    def meaning(orders: dict[str, dict[int, int]]) -> object:
        try:
            return _meaning(record(captured.example, replace(recorder, reorder=partial(_reordered, orders))), numbers)
        except Exception:  # The code does not run in this order, or cannot be saved.
            return object()

    def matters(paths: Collection[str]) -> bool:
        shuffles = _SHUFFLES if any(len(free[path]) > 2 for path in paths) else _SHUFFLES[:1]
        orders = ({x: dict(zip(free[x], shuffle(free[x]), strict=True)) for x in paths} for shuffle in shuffles)
        return any(meaning(order) != usual for order in orders)

    usual, ordered = _meaning(captured, numbers), list(free)
    if not matters(free):
        # Two dicts that are zipped stay in step when both are shuffled.
        ordered = [path for path in free if len(free) > 1 and matters([path])]
    elif (again := meaning({})) == usual or not captured.is_speculated:  # Or else it has taken another branch.
        is_known, usual = again == usual and len(free) == 1, again
        ordered = [path for path in free if is_known or matters([path])] or (ordered if matters(free) else [])

    def marked(path: str, tree: Any) -> Tree:
        if path not in ordered:
            return tree
        return tree._replace(option=tuple(tree.keys[at] for at in free[path]) if path == _KEYWORDS else ORDERED)

    arguments: Any = map_tree(spec, marked)
    return replace(captured, signature=replace(captured.signature, arguments=arguments.children))


def _named_parameters(function: Callable[..., Any]) -> set[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return set()
    return {x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}


def _reordered(orders: dict[str, dict[int, int]], spec: Tree) -> Tree:
    def moved(path: str, tree: Any) -> Tree:
        if path not in orders:
            return tree
        order = [orders[path].get(at, at) for at in range(len(tree.children))]
        keys = tuple(tree.keys[at] for at in order[: len(tree.keys)])
        return tree._replace(keys=keys, children=tuple(tree.children[at] for at in order))

    return map_tree(spec, moved)


def _contents(adapter: Any, tensor: Any) -> Hashable:
    array = adapter.copy_as_array(tensor)
    return array.dtype, array.shape, array.tobytes()


def _meaning(captured: Captured, numbers: dict[Hashable, int]) -> object:
    """Returns a value that is equal for traces which compute the same, in whatever order. It adds to `numbers`."""
    signature, graph = captured.signature, captured.signature.graph
    known: dict[Any, Hashable] = {value: at for at, value in zip(signature.input_order, graph.inputs, strict=False)}
    for value, (adapter, tensor) in zip(graph.weights, captured.weights, strict=True):
        known[value] = "weight", id(tensor) if id(tensor) in captured.state else _contents(adapter, tensor)
    steps = set()
    for node in graph.nodes:
        point = node.binding_point
        bound = point and (tuple(point.symbols), frozenset(check.condition for check in point.checks))
        step = numbers.setdefault((node.primitive, argument_key(node.args, known.get), bound), len(numbers))
        known.update((value, ("result", step, at)) for at, value in enumerate(node.results))
        steps.add(step)

    def resolved(path: str, tree: Tree) -> Tree:
        if isinstance(tree, Leaf) and tree.kind == "output":
            order = signature.orders and signature.orders.stored.get(tree.which)
            return Leaf("output", known[graph.outputs[tree.which]], order)
        if isinstance(tree, Leaf) and tree.kind == "copy":  # Each trace has made its own.
            own = frontend_of(type(tree.which))
            return Leaf("copy", _contents(own, tree.which) if own else repr(tree.which))
        return tree

    writes = {(x.target, map_tree(x.source, resolved), x.region) for x in signature.of_kind("copy")}
    return map_tree(signature.result, resolved), writes, steps, {check.condition for check in signature.checks}
