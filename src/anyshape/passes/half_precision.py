"""Lets matmuls read float16 and bfloat16 and sum in float32. On a GPU, converting first would cost tenfold."""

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
    source = node.arg("x").dtype if isinstance(node.primitive, Convert) else None
    return source is not None and source.arithmetic is node.arg("dtype") != source


def multiply_in_half_precision(graph: Graph) -> Graph:
    rebuilder = Rebuilder(graph)
    halves: dict[Value, Value] = {}  # The half-precision twin of each float32 that only widens and moves one.
    for node in rebuilder:
        factors = node.operands[: 3 if isinstance(node.primitive, Attention) else None]
        dtypes = {halves[x].dtype if x in halves else DType.float32 for x in factors}
        if widens_half(node):
            halves[node.result] = node.arg("x")
        elif len(dtypes) != 1 or DType.float32 in dtypes:
            continue
        elif isinstance(node.primitive, Matmul | Attention):
            rest = ("bias", "scale", "is_causal") if isinstance(node.primitive, Attention) else ()
            args = (*map(halves.__getitem__, factors), *node.args_named(*rest))
            rebuilder.replace(rebuilder.emit(node.primitive, *args, kind=node.result.type))
        elif _only_moves(node):
            kind = TensorType(node.result.sizes, *dtypes)
            halves[node.result] = rebuilder.emit(node.primitive, *map_values(node.args, halves.__getitem__), kind=kind)
    return rebuilder.graph


def widened_from(value: Value) -> DType:
    """Returns the dtype that holds a float tensor's elements, if it was converted from half precision or int8."""
    node = value.node
    if node and isinstance(node.primitive, Convert) and value.dtype is value.dtype.arithmetic:
        is_exact = widens_half(node) or (node.source.dtype is DType.int8 and value.dtype.is_floating_point)
        return node.source.dtype if is_exact else value.dtype
    dtypes = set(map(widened_from, node.operands)) if node and _only_moves(node) else set()
    return dtypes.pop() if len(dtypes) == 1 else value.dtype


def holds_bfloat16(value: Value) -> bool:
    """Whether bfloat16 holds every element of a tensor, since it was only widened, copied and moved."""
    if value.dtype is not DType.float32 or (node := value.node) is None:
        return value.dtype is DType.bfloat16
    is_copy = isinstance(node.primitive, Convert) or _only_moves(node)
    return is_copy and bool(node.operands) and all(map(holds_bfloat16, node.operands))


def as_stored(value: Value, rebuilder: Rebuilder) -> Value:
    """Returns the value in the dtype that it was widened from."""
    node, dtype = value.node, widened_from(value)
    if node is None or dtype is value.dtype:
        return value
    if isinstance(node.primitive, Convert):
        return node.arg("x")
    arguments = map_values(node.args, lambda operand: as_stored(operand, rebuilder))
    return rebuilder.emit(node.primitive, *arguments, kind=TensorType(value.sizes, dtype))


def as_half(value: Value, rebuilder: Rebuilder) -> Value:
    return as_stored(value, rebuilder) if widened_from(value).is_floating_point else value


def _only_moves(node: Node) -> bool:
    pads_with_zeros = isinstance(node.primitive, Pad) and node.arg("fill") == 0
    return node.primitive.pattern is Pattern.VIEW or isinstance(node.primitive, Concatenate) or pads_with_zeros
