"""What passes share: copying a graph node by node."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anyshape.graph import Graph, Node, Value, map_values
from anyshape.introspect.frames import SourceLine
from anyshape.ops import PRIMITIVES, Pattern, Primitive
from anyshape.tensor import TensorType


class Rebuilder:
    """Copies a graph. Iterating yields each node with the new graph's operands, and keeps it unless it is replaced."""

    def __init__(self, graph: Graph) -> None:
        self.graph = replace(graph, nodes=[], outputs=[])
        self._old = graph
        self._new_values: dict[Value, Value] = {}
        self._replacement: tuple[Value, ...] | None = None
        self._at: SourceLine | None = None

    def __iter__(self) -> Iterator[Node]:
        for old in self._old.nodes:
            node = old
            if not self._new_values.keys().isdisjoint(old.operands):
                args, kinds = map_values(old.args, self.new_value), (result.type for result in old.results)
                node = Node(old.primitive, args, *kinds, at=old.at, binding_point=old.binding_point)
            self._replacement, self._at = None, old.at
            yield node
            if self._replacement is None:
                self.graph.nodes.append(node)
            if (results := self._replacement or node.results) != old.results:
                self._new_values.update(zip(old.results, results, strict=True))
        self.graph.outputs = [self.new_value(output) for output in self._old.outputs]

    def new_value(self, old: Value) -> Value:
        return self._new_values.get(old, old)

    def substitute(self, old: Value, new: Value) -> None:
        """Replaces a value that no node defines, such as an input."""
        self._new_values[old] = new

    def replace(self, *results: Value) -> None:
        self._replacement = results

    def emit(self, definition: Primitive | type[Primitive], *args: Any, kind: TensorType | None = None) -> Value:
        """Adds a node. Without `kind`, the shape rule gives its type, and must need no fact to do so."""
        primitive = PRIMITIVES[definition.operator]
        kind = kind or primitive.shape(*args)
        assert kind is not None
        self.graph.nodes.append(Node(primitive, args, kind, at=self._at))
        return self.graph.nodes[-1].result


def foldable_nodes(graph: Graph) -> list[Node]:
    """Returns the nodes that constant folding can take: their results are the same until a weight changes."""
    fixed = set(graph.weights) - graph.unfoldable
    nodes = []
    for node, branch in graph.branches().items():
        is_pure = not node.has_effect or (node.primitive.pattern is Pattern.CHECK and branch is None)
        if is_pure and fixed.issuperset(node.operands) and not node.symbols:
            nodes.append(node)
            fixed.update(node.results)
    return nodes


def foldable_values(graph: Graph) -> set[Value]:
    return (set(graph.weights) - graph.unfoldable).union(*(node.results for node in foldable_nodes(graph)))
