"""`(a @ b).mT`, as in the gradient of a linear layer's weight, becomes `b.mT @ a.mT`, which stores whole vectors."""

from __future__ import annotations

from anyshape.graph import Graph, Value
from anyshape.ops.matmul import Matmul
from anyshape.ops.views import Permute
from anyshape.passes.rebuild import Rebuilder


def transpose_matmuls(graph: Graph) -> Graph:
    readers = graph.read_counts()
    rebuilder = Rebuilder(graph)
    for old, node in zip(graph.nodes, rebuilder, strict=True):
        product = node.arg("x").node if isinstance(node.primitive, Permute) and readers[old.arg("x")] == 1 else None
        if product and isinstance(product.primitive, Matmul) and node.arg("axes") == _last_two_swapped(node.result):
            left, right = (rebuilder.emit(Permute, x, _last_two_swapped(x)) for x in product.operands)
            rebuilder.replace(rebuilder.emit(Matmul, right, left, kind=node.result.type))
    return rebuilder.graph


def _last_two_swapped(value: Value) -> tuple[int, ...]:
    rank = len(value.sizes)
    return (*range(rank - 2), rank - 1, rank - 2)
