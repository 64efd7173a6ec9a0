"""Runs a graph node by node on the eager kernels: the oracle for passes and for generated code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from anyshape.errors import ShapeError
from anyshape.graph.ir import Graph, Node, Value, map_values
from anyshape.ops.opaque import tensors_returned
from anyshape.shapes import Symbol, evaluate
from anyshape.shapes.arguments import map_sizes
from anyshape.shapes.conditions import holds
from anyshape.tensor import Tensor


def interpret(graph: Graph, inputs: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> list[Tensor]:
    sizes = dict(zip(graph.symbols, (size for x in inputs for size in x.shape), strict=True))
    for fact in graph.facts:
        if not holds(fact, sizes):
            raise ShapeError(f"this graph serves only shapes where {fact}")
    tensors = dict(zip([*graph.inputs, *graph.weights], [*inputs, *weights], strict=True))
    for node in graph.nodes:
        # A graph value has no strides that could forbid a view.
        tensors.update(zip(node.results, (x.contiguous() for x in call_node(node, tensors, sizes)), strict=True))
    return [tensors[output] for output in graph.outputs]


def call_node(node: Node, tensors: Mapping[Value, Tensor], sizes: Mapping[Symbol, int]) -> list[Tensor]:
    args = map_values(map_sizes(node.args, lambda size: evaluate(size, sizes)), tensors.__getitem__)
    return tensors_returned(node.primitive.operator.call_bound(args))
