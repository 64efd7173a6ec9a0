"""How one call's results and sources are joined in the library's autograd graph, so that its edges are eager's.

A *point* is a result that needs gradients: an output of the program, or a view that the call makes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from anyshape.graph import Graph, Node, Value
from anyshape.graph.flow import Flow


class Output(NamedTuple):
    """The node of one output. It has an edge only to what it does not reach through another output."""

    point: int
    upstream: frozenset[int]  # It depends on these points.
    points: list[int]
    groups: list[int]


class Component(NamedTuple):
    """Outputs that cannot be differentiated apart. Other components have their own backwards."""

    outputs: list[Output]  # Each comes after those that it depends on.
    groups: list[list[int]]  # The sources of a group are reached from the same outputs. The first has the most.
    may_read: Collection[Value] | None  # Its backwards read no other value of the forward.
    saves: bool = True  # If not, eager allows any number of backwards through it.

    @property
    def is_one_node(self) -> bool:
        return len(self.outputs) == 1 and not self.outputs[0].points


def components_of(
    graph: Graph, flow: Flow, sources: Sequence[Value], points: Sequence[Value], outputs: int, visible: Collection[int]
) -> list[Component]:
    """The first points are the `outputs`. The caller gets the `visible` ones, and so may watch their gradients."""
    reach = [flow.reached_from([value]) for value in points[:outputs]]
    upstream = [
        frozenset(at for at in visible if points[at] in reached and points[at] is not points[own])
        for own, reached in enumerate(reach)
    ]
    members = _connected(reach, {*points, *(x for node in graph.nodes if _saves(node, flow) for x in node.results)})
    found = []
    for own in members:
        by_readers: dict[frozenset[int], list[int]] = defaultdict(list)
        for at, source in enumerate(sources):
            by_readers[frozenset(output for output in own if source in reach[output])].append(at)
        readers = sorted(filter(None, by_readers), key=len, reverse=True) or [frozenset(own)]
        nodes = []
        for at in sorted(own, key=lambda at: len(reach[at])):
            through = [other for other in upstream[at] if other < outputs]
            nearest = sorted(upstream[at].difference(*(upstream[other] for other in through)))
            groups = [number for number, each in enumerate(readers) if at in each and each.isdisjoint(through)]
            nodes.append(Output(at, upstream[at], nearest, groups))
        may_read = _readable_from([points[at] for at in own], flow) if members[1:] else None
        saves = any(_is_differentiated_by_values(value, flow) for at in own for value in reach[at])
        found.append(Component(nodes, [by_readers[each] for each in readers], may_read, saves))
    return found


def _saves(node: Node, flow: Flow) -> bool:
    return node.primitive.derivative_reads_values or any(x in flow.derivatives for x in node.results)


def _is_differentiated_by_values(value: Value, flow: Flow) -> bool:
    if own := flow.derivatives.get(value):
        return bool(own.inputs)
    return value.node is not None and value.node.primitive.derivative_reads_values


def _connected(reach: Sequence[set[Value]], joining: set[Value]) -> list[list[int]]:
    """Eager allows a backward from each of two results, unless they share a step that frees what it saved."""
    parts: list[tuple[list[int], set[Value]]] = []
    for at, reached in enumerate(reach):
        members, values = [at], reached & joining
        for part in [part for part in parts if not values.isdisjoint(part[1])]:
            parts.remove(part)
            members, values = [*part[0], *members], values | part[1]
        parts.append((members, values))
    return [members for members, _ in parts]


def _readable_from(outputs: Iterable[Value], flow: Flow) -> set[Value]:
    found, pending = set[Value](), list(outputs)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += (*value.node.operands, *value.node.results) if value.node else ()
            pending += (*own.inputs, *own.reads) if (own := flow.derivatives.get(value)) else ()
    return found
