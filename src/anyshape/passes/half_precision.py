"""Products read float16 and bfloat16 as they are, and sum in float32. On a GPU, converting first would cost tenfold."""

from __future__ import annotations

from anyshape.graph import Graph, Node, Value, map_values
from anyshape.ops import Pattern
from anyshape.ops.attention import Attention
from anyshape.ops.joining import Concatenate
from anyshape.ops.matmul import Matmul
from anyshape.ops.pointwise import Convert
from anyshape.ops.windows import Pad
from anyshape.passes.rebuild import Rebuilder
from anyshape.tensor import DType, TensorType


def widens_half(node: Node) -> bool:
    return isinstance(node.primitive, Convert) and node.args[0].dtype.arithmetic is node.args[1] != node.args[0].dtype


def multiply_halves(graph: Graph) -> Graph:
    rebuilder = Rebuilder(graph)
    halves: dict[Value, Value] = {}  # For each float32 that only widens and moves the elements of one.
    for node in rebuilder:
        factors = node.operands[: 3 if isinstance(node.primitive, Attention) else None]
        dtypes = {halves[x].dtype if x in halves else DType.float32 for x in factors}
        if widens_half(node):
            halves[node.result] = node.args[0]
        elif len(dtypes) != 1 or DType.float32 in dtypes:
            continue
        elif isinstance(node.primitive, Matmul | Attention):
            args = (*map(halves.__getitem__, factors), *node.args[len(factors) :])
            rebuilder.replace(rebuilder.emit(node.primitive, *args, kind=node.result.type))
        elif _only_moves(node):
            kind = TensorType(node.result.sizes, *dtypes)
            halves[node.result] = rebuilder.emit(node.primitive, *map_values(node.args, halves.__getitem__), kind=kind)
    return rebuilder.graph


def as_half(value: Value, rebuilder: Rebuilder) -> Value:
    """The same elements as the halves that they were widened from, if they were."""
    node = value.node
    if node is None or not (widens_half(node) or _only_moves(node)):
        return value
    if widens_half(node):
        return node.args[0]
    halves = {operand: as_half(operand, rebuilder) for operand in node.operands}
    dtypes = {half.dtype for half in halves.values()}
    if len(dtypes) != 1 or value.dtype in dtypes:
        return value
    kind = TensorType(value.sizes, *dtypes)
    return rebuilder.emit(node.primitive, *map_values(node.args, halves.__getitem__), kind=kind)


def _only_moves(node: Node) -> bool:
    pads_with_zeros = isinstance(node.primitive, Pad) and node.args[-1] == 0
    return node.primitive.pattern is Pattern.VIEW or isinstance(node.primitive, Concatenate) or pads_with_zeros
