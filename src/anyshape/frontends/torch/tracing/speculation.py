"""Two kinds of value that Python may branch on though they come from tensors, under a guard in mid-program.

One follows from weights and sizes alone, and so seldom changes. The other is asked for by transformers' own code, which
the user cannot rewrite.
"""

from __future__ import annotations

from anyshape.graph import Graph, Tracer
from anyshape.introspect.frames import user_frame
from anyshape.ops import Pattern
from anyshape.shapes import Symbol


def foreseen_values(tracer: Tracer, unbacked: frozenset[Symbol]) -> dict[Symbol, int] | None:
    """What the traced call makes of every symbol, if the code may follow these."""
    read = frozenset(tracer.graph.inner_symbols)  # Not those that the user marked.
    if tracer.call is None or tracer.loops or not unbacked <= read:
        return None
    if not is_in_transformers() and not unbacked.isdisjoint(_from_arguments(tracer.graph)):
        return None
    return tracer.call.with_data(lambda interpreter: dict(interpreter.sizes))


def is_in_transformers() -> bool:
    frame = user_frame()
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("transformers.")


def _from_arguments(graph: Graph) -> set[object]:
    """The values and the symbols that depend on the elements of an argument."""
    found: set[object] = set(graph.inputs)
    for node in graph.nodes:
        if node.primitive.pattern is Pattern.OPAQUE or not found.isdisjoint((*node.operands, *node.symbols)):
            found.update(node.results, node.binding_point.symbols if node.binding_point else ())
    return found
