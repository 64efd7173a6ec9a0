"""Merges small linear layers that read one input, with their biases and roundings: on a GPU, each costs a launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable

from anyshape.graph import Graph, Node, Value
from anyshape.ops import PRIMITIVES
from anyshape.ops.joining import Concatenate
from anyshape.ops.pointwise import Convert, add
from anyshape.ops.views import Slice
from anyshape.passes.matmuls import weight_matmuls, with_weights_first
from anyshape.passes.rebuild import Rebuilder, values_fixed_by_weights
from anyshape.shapes import product, total
from anyshape.tensor import TensorType

_LARGEST_WEIGHT = 8 << 20  # In bytes. A larger one hides its launch, and is not worth a second copy.


def merge_sibling_layers(graph: Graph) -> Graph:
    graph = with_weights_first(graph)
    fixed, readers = values_fixed_by_weights(graph), defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            readers[operand].append(node)
    for output in graph.outputs:
        readers[output] = []
    alike: dict[Hashable, list[list[Node]]] = defaultdict(list)
    branches = graph.branches()
    for node in weight_matmuls(graph):
        size = product(node.args[1].sizes) * node.args[1].dtype.itemsize
        if isinstance(size, int) and size <= _LARGEST_WEIGHT:
            layer = _layer_from(node, readers, fixed)
            steps = ((step.primitive, step.result.dtype, step.operands[-1].dtype) for step in layer)
            alike[node.args[0], branches[node], *steps].append(layer)
    families = {layer[-1]: family for family in alike.values() if len(family) > 1 for layer in family}
    rebuilder = Rebuilder(graph)
    merged: dict[Node, Value] = {}
    for old, node in zip(graph.nodes, rebuilder, strict=True):
        if family := families.get(old):
            ends = [layer[-1] for layer in family]
            if ends[0] not in merged:
                merged[ends[0]] = _merged(family, rebuilder)
            *rows, columns = node.result.sizes
            start = total(end.result.sizes[-1] for end in ends[: ends.index(old)])
            rebuilder.replace(rebuilder.emit(Slice, merged[ends[0]], len(rows), start, columns, 1))
    return rebuilder.graph


def _layer_from(matmul: Node, readers: dict[Value, list[Node]], fixed: Container[Value]) -> list[Node]:
    layer = [matmul]
    while len(following := readers[layer[-1].result]) == 1:
        first, second = (*following[0].args, None)[:2]
        is_bias = isinstance(second, Value) and second in fixed and second.sizes == matmul.result.sizes[-1:]
        adds_bias = following[0].primitive is PRIMITIVES[add] and first is layer[-1].result and is_bias
        if not (adds_bias or isinstance(following[0].primitive, Convert)):
            break
        layer += following
    return layer


def _merged(family: list[list[Node]], rebuilder: Rebuilder) -> Value:
    result = rebuilder.new_value(family[0][0].args[0])
    sizes = (*family[0][0].result.sizes[:-1], total(layer[0].result.sizes[-1] for layer in family))
    for steps in zip(*family, strict=True):
        second = steps[0].args[1]
        if isinstance(second, Value):
            pieces = tuple(rebuilder.new_value(step.args[1]) for step in steps)
            second = rebuilder.emit(Concatenate, pieces, len(second.sizes) - 1)
        result = rebuilder.emit(steps[0].primitive, result, second, kind=TensorType(sizes, steps[0].result.dtype))
    return result
