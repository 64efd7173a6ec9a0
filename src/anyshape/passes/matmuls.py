"""Rewrites of matmuls whose right side is made of weights. The work that they add runs once, in the prepare step."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from anyshape.graph import Graph, Node, Value
from anyshape.ops.joining import Concatenate
from anyshape.ops.matmul import Matmul
from anyshape.ops.views import Slice
from anyshape.passes.rebuild import Rebuilder, nodes_fixed_by_weights, values_fixed_by_weights
from anyshape.shapes import total
from anyshape.tensor import TensorType


def merge_sibling_matmuls(graph: Graph) -> Graph:
    """`x @ a` and `x @ b` become slices of `x @ cat(a, b)`, which reads `x` and wakes the threads once."""
    graph = with_weights_first(graph)
    siblings: dict[tuple[Value, Node | None], list[Node]] = defaultdict(list)
    branches = graph.branches()
    for node in weight_matmuls(graph):
        siblings[node.args[0], branches[node]].append(node)
    families = {node: family for family in siblings.values() if len(family) > 1 for node in family}

    rebuilder = Rebuilder(graph)
    merged: dict[Node, Value] = {}
    for old, node in zip(graph.nodes, rebuilder, strict=True):
        if family := families.get(old):
            rights = tuple(sibling.args[1] for sibling in family)
            *rows, columns = node.result.sizes
            if family[0] not in merged:
                joined = rebuilder.emit(Concatenate, rights, 1)
                kind = TensorType((*rows, joined.sizes[1]), joined.dtype)
                merged[family[0]] = rebuilder.emit(Matmul, node.args[0], joined, kind=kind)
            start = total(right.sizes[1] for right in rights[: family.index(old)])
            rebuilder.replace(rebuilder.emit(Slice, merged[family[0]], len(rows), start, columns, 1))
    return rebuilder.graph


def with_weights_first(graph: Graph) -> Graph:
    """Every sibling's weight must exist by the first."""
    early = dict.fromkeys(nodes_fixed_by_weights(graph))
    return replace(graph, nodes=[*early, *(node for node in graph.nodes if node not in early)])


def weight_matmuls(graph: Graph) -> list[Node]:
    fixed = values_fixed_by_weights(graph)
    matmuls = (node for node in graph.nodes if isinstance(node.primitive, Matmul) and node.result not in fixed)
    return [node for node in matmuls if node.args[1] in fixed and len(node.args[1].sizes) == 2]
