"""Finds the values of a growing graph that are certain to be equal, so that equal counts get one symbol."""

from __future__ import annotations

from collections.abc import Hashable

from anyshape.graph.ir import Graph, Value, argument_key


class Numbering:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._done = 0
        self._first: dict[Value, Value] = {}
        self._seen: dict[Hashable, tuple[Value, ...]] = {}

    def first_equal(self, value: Value) -> Value:
        for node in self._graph.nodes[self._done :]:
            if not node.has_effect:
                key = node.primitive, argument_key(node.args, lambda operand: self._first.get(operand, operand))
                self._first.update(zip(node.results, self._seen.setdefault(key, node.results), strict=True))
        self._done = len(self._graph.nodes)
        return self._first.get(value, value)
