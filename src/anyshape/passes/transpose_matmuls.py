"""`(a @ b).mT` becomes `b.mT @ a.mT`, which stores whole vectors. The gradient of a linear layer's weight is such."""

from __future__ import annotations

from anyshape.graph import Graph
from anyshape.ops.matmul import Matmul
from anyshape.ops.views import Permute
from anyshape.passes.rebuild import Rebuilder


def transpose_matmuls(graph: Graph) -> Graph:
    readers = graph.read_counts()
    rebuilder = Rebuilder(graph)
    for old, node in zip(graph.nodes, rebuilder, strict=True):
        product = node.args[0].node if isinstance(node.primitive, Permute) and readers[old.args[0]] == 1 else None
        if product and isinstance(product.primitive, Matmul) and node.args[1] == _last_two_swapped(len(node.args[1])):
            left, right = (rebuilder.emit(Permute, x, _last_two_swapped(len(x.sizes))) for x in product.args)
            rebuilder.replace(rebuilder.emit(Matmul, right, left, kind=node.result.type))
    return rebuilder.graph


def _last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)
