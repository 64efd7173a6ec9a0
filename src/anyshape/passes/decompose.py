"""Replaces the operators that were recorded whole with what they are made of."""

from __future__ import annotations

from anyshape.graph import Graph, Tracer, map_values
from anyshape.ops import Pattern
from anyshape.passes.packing import is_packed_convolution
from anyshape.passes.rebuild import Rebuilder
from anyshape.shapes import Real, ShapeEnvironment, to_user_float


def decompose(graph: Graph) -> Graph:
    rebuilder = Rebuilder(graph)
    # With no examples, a decomposition that asked a new question about sizes cannot guess.
    tracer = Tracer(ShapeEnvironment.without_examples((*graph.symbols, *graph.inner_symbols)), rebuilder.graph)
    with tracer.active():
        for node in rebuilder:
            if node.primitive.pattern is Pattern.DECOMPOSED and not is_packed_convolution(node):
                tracer.line = node.at
                args = (to_user_float(x.bits) if isinstance(x, Real) else x for x in node.args)
                rebuilder.replace(tracer.value_of(node.primitive.decompose(*map_values(tuple(args), tracer.tensor_of))))
    return rebuilder.graph
