"""Runs a graph node by node on the eager kernels: the oracle for passes and for generated code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from anyshape.errors import ShapeError
from anyshape.graph.ir import Graph, Node, Value
from anyshape.ops.opaque import tensors_returned
from anyshape.shapes import Expr, Symbol, evaluate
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
    def concrete(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(concrete, argument))
        if isinstance(argument, Expr):
            return evaluate(argument, sizes)
        return tensors[argument] if isinstance(argument, Value) else argument

    return tensors_returned(node.primitive.operator.call_bound(concrete(node.args)))
