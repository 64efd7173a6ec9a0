"""Moves work on weights alone into a graph of its own, which runs again only when they change."""

from __future__ import annotations

from dataclasses import replace

from anyshape.graph import Graph, Node
from anyshape.ops import Pattern
from anyshape.passes.rebuild import nodes_fixed_by_weights
from anyshape.passes.redundancy import remove_dead_code


def split_off_preparation(graph: Graph) -> tuple[Graph, Graph]:
    """`(prepare, main)`. The outputs of the first follow the original weights as weights of the second."""
    fixed = nodes_fixed_by_weights(graph)
    moved = {node for node in fixed if _is_worth_storing(node)}
    main = remove_dead_code(replace(graph, nodes=[node for node in graph.nodes if node not in moved]))
    read = [*(operand for node in main.nodes for operand in node.operands), *main.outputs]
    prepared = list(dict.fromkeys(value for value in read if value.node in moved))
    prepare = Graph(
        weights=graph.weights, volatile=graph.volatile, nodes=fixed, outputs=prepared, made_by="preparation"
    )
    return remove_dead_code(prepare), replace(main, weights=[*graph.weights, *prepared], made_by="preparation")


def _is_worth_storing(node: Node) -> bool:
    """Views and factories cost nothing where they are read."""
    return bool(node.operands) and node.primitive.pattern is not Pattern.VIEW
