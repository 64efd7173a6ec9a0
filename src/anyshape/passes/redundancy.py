"""Common subexpression elimination and dead code elimination."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from anyshape.graph import Graph, Node
from anyshape.graph.ir import argument_key
from anyshape.ops import Pattern
from anyshape.passes.rebuild import Rebuilder


def share_common_subexpressions(graph: Graph) -> Graph:
    rebuilder = Rebuilder(graph)
    seen: dict[Hashable, Node] = {}
    for node, branch in zip(rebuilder, graph.branches().values(), strict=True):
        key = node.primitive, argument_key(node.args, lambda value: value)
        first = seen.get((None, key)) or seen.setdefault((branch, key), node)
        if first is not node and (not node.has_effect or node.primitive.pattern is Pattern.CHECK):
            rebuilder.replace(*first.results)
    return rebuilder.graph


def remove_dead_code(graph: Graph) -> Graph:
    """Inputs and weights stay, used or not: their positions are the program's interface."""
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.has_effect or not needed.isdisjoint(node.results):
            kept.append(node)
            needed.update(node.operands)
    return replace(graph, nodes=kept[::-1])
