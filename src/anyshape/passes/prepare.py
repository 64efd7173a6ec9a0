"""Moves work on weights alone into a graph of its own, which runs again only when they change."""

from __future__ import annotations

from dataclasses import replace

from anyshape.graph import Graph, Node, Value
from anyshape.ops import PRIMITIVES, Pattern
from anyshape.ops.joining import Overlay
from anyshape.ops.views import Expand
from anyshape.passes.halves import widens_half
from anyshape.passes.rebuild import nodes_fixed_by_weights
from anyshape.passes.redundancy import remove_dead_code
from anyshape.tensor import TensorType


def split_off_preparation(graph: Graph) -> tuple[Graph, Graph]:
    """`(prepare, main)`. The outputs of the first follow the original weights as weights of the second."""
    fixed = nodes_fixed_by_weights(graph)
    moved = {node for node in fixed if _is_worth_storing(node) and not (graph.is_on_gpu and widens_half(node))}
    main = remove_dead_code(replace(graph, nodes=[node for node in graph.nodes if node not in moved]))
    read = [*(operand for node in main.nodes for operand in node.operands), *main.outputs]
    prepared = list(dict.fromkeys(value for value in read if value.node in moved))
    prepare = Graph(weights=graph.weights, volatile=graph.volatile, nodes=fixed, outputs=prepared)
    prepare.made_by, prepare.device = "preparation", graph.device
    return remove_dead_code(prepare), replace(main, weights=[*graph.weights, *prepared], made_by="preparation")


def _is_worth_storing(node: Node) -> bool:
    """Views and factories cost nothing where they are read."""
    return bool(node.operands) and node.primitive.pattern is not Pattern.VIEW


def into_given_memory(preparation: Graph) -> Graph:
    """On a CPU, each result is written into an input of its own, so that all can lie in one block."""
    if preparation.is_on_gpu:
        return preparation
    graph = replace(preparation, inputs=[], nodes=preparation.nodes.copy(), outputs=[])
    for value in preparation.outputs:
        kind = TensorType(value.sizes or (1,), value.dtype)
        graph.inputs.append(Value(kind))
        graph.nodes.append(Node(PRIMITIVES[Expand.operator], (value, kind.sizes), kind, at=None))
        arguments = graph.inputs[-1], graph.nodes[-1].result, 0, 0, 1
        graph.nodes.append(Node(PRIMITIVES[Overlay.operator], arguments, kind, at=None))
        graph.outputs.append(graph.nodes[-1].result)
    return replace(graph, outputs_in_place=len(graph.outputs))


def independent_parts(preparation: Graph) -> list[Graph]:
    """Graphs that share no node, each with only the weights that it reads."""
    members: dict[Node, list[Node]] = {}
    for node in preparation.nodes:
        members[node] = [node]
        for earlier in filter(None, (operand.node for operand in node.operands)):
            if members[earlier] is not members[node]:
                smaller, larger = sorted([members[earlier], members[node]], key=len)
                larger += smaller
                members.update(dict.fromkeys(smaller, larger))
    parts: dict[int, Graph] = {}
    for node in preparation.nodes:
        part = parts.setdefault(id(members[node]), Graph(made_by=preparation.made_by, device=preparation.device))
        part.nodes.append(node)
        part.weights += dict.fromkeys(x for x in node.operands if x.node is None and x not in part.weights)
    for value in preparation.outputs:
        assert value.node is not None
        parts[id(members[value.node])].outputs.append(value)
    return list(parts.values())
