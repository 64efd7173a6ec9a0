"""Replaces the operators that were recorded whole with what they are made of."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.graph import Graph, Node, Tracer, map_values
from anyshape.ops import Pattern
from anyshape.ops.attention_training import DroppedAttention
from anyshape.passes.packing import is_packed_convolution
from anyshape.passes.rebuild import Rebuilder
from anyshape.shapes import Real, ShapeEnvironment, to_user_float


def decompose(graph: Graph) -> Graph:
    if graph.is_on_gpu and any(isinstance(node.primitive, DroppedAttention) for node in graph.nodes):
        graph = _decomposed(
            graph, lambda node: isinstance(node.primitive, DroppedAttention)
        )  # Only a CPU has a kernel.
    return _decomposed(
        graph, lambda node: node.primitive.pattern is Pattern.DECOMPOSED and not is_packed_convolution(node)
    )


def _decomposed(graph: Graph, is_chosen: Callable[[Node], bool]) -> Graph:
    rebuilder = Rebuilder(graph)
    # With no examples, a decomposition that asked a new question about sizes cannot guess.
    tracer = Tracer(ShapeEnvironment.without_examples((*graph.symbols, *graph.inner_symbols)), rebuilder.graph)
    with tracer.active():
        for node in rebuilder:
            if is_chosen(node):
                tracer.line = node.at
                args = (to_user_float(x.bits) if isinstance(x, Real) else x for x in node.args)
                rebuilder.replace(tracer.value_of(node.primitive.decompose(*map_values(tuple(args), tracer.tensor_of))))
    return rebuilder.graph
