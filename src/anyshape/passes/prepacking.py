"""Constant folding and prepacking: work on weights alone moves to a graph that runs again only when they change."""

from __future__ import annotations

from dataclasses import replace

from anyshape.graph import Graph, Node, Value
from anyshape.ops import PRIMITIVES, Pattern
from anyshape.ops.joining import SliceScatter
from anyshape.ops.views import Expand
from anyshape.passes.half_precision import widens_half
from anyshape.passes.rebuild import foldable_nodes
from anyshape.passes.redundancy import remove_dead_code
from anyshape.tensor import TensorType


def split_off_prepacking(graph: Graph) -> tuple[Graph, Graph]:
    """Returns the prepacking graph and the main graph, whose weights are the original ones and then its outputs."""
    fixed = foldable_nodes(graph)
    moved = {node for node in fixed if _is_worth_storing(node) and not (graph.is_on_gpu and widens_half(node))}
    main = remove_dead_code(replace(graph, nodes=[node for node in graph.nodes if node not in moved]))
    read = [*(operand for node in main.nodes for operand in node.operands), *main.outputs]
    prepacked = list(dict.fromkeys(value for value in read if value.node in moved))
    prepack = Graph(weights=graph.weights, unfoldable=graph.unfoldable, nodes=fixed, outputs=prepacked)
    prepack.device = graph.device
    return remove_dead_code(prepack), replace(main, weights=[*graph.weights, *prepacked])


def _is_worth_storing(node: Node) -> bool:
    """Views and factories cost nothing where they are read."""
    return bool(node.operands) and node.primitive.pattern is not Pattern.VIEW


def into_given_memory(prepacking: Graph) -> Graph:
    """On a CPU, each result is written into an input of its own, so that all can lie in one block."""
    if prepacking.is_on_gpu:
        return prepacking
    graph = replace(prepacking, inputs=[], nodes=prepacking.nodes.copy(), outputs=[])
    for value in prepacking.outputs:
        kind = TensorType(value.sizes or (1,), value.dtype)
        graph.inputs.append(Value(kind))
        graph.nodes.append(Node(PRIMITIVES[Expand.operator], (value, kind.sizes), kind, at=None))
        arguments = graph.inputs[-1], graph.nodes[-1].result, 0, 0, 1
        graph.nodes.append(Node(PRIMITIVES[SliceScatter.operator], arguments, kind, at=None))
        graph.outputs.append(graph.nodes[-1].result)
    return replace(graph, outputs_in_place=len(graph.outputs))


def independent_parts(prepacking: Graph) -> list[Graph]:
    """Splits a prepacking graph into graphs that share no node, each with only the weights that it reads."""
    members: dict[Node, list[Node]] = {}
    for node in prepacking.nodes:
        members[node] = [node]
        for earlier in filter(None, (operand.node for operand in node.operands)):
            if members[earlier] is not members[node]:
                smaller, larger = sorted([members[earlier], members[node]], key=len)
                larger += smaller
                members.update(dict.fromkeys(smaller, larger))
    parts: dict[int, Graph] = {}
    for node in prepacking.nodes:
        part = parts.setdefault(id(members[node]), Graph(device=prepacking.device))
        part.nodes.append(node)
        part.weights += dict.fromkeys(x for x in node.operands if x.node is None and x not in part.weights)
    for value in prepacking.outputs:
        assert value.node is not None
        parts[id(members[value.node])].outputs.append(value)
    return list(parts.values())
