"""Value speculation: Python takes the branch that the real data takes, under a guard in the middle of the program."""

from __future__ import annotations

from anyshape.graph import Graph, Tracer
from anyshape.ops import Pattern
from anyshape.shapes import Symbol


def speculated_values(tracer: Tracer, unbacked: frozenset[Symbol]) -> dict[Symbol, int] | None:
    """Returns each symbol's value in the call being traced, or None if these symbols may not be speculated on."""
    read = frozenset(tracer.graph.inner_symbols)  # Not those that the user marked.
    if tracer.call is None or tracer.loops or not unbacked <= read:
        return None
    if not tracer.speculates and not unbacked.isdisjoint(_from_arguments(tracer.graph)):
        return None
    return tracer.call.with_data(lambda interpreter: dict(interpreter.sizes))


def _from_arguments(graph: Graph) -> set[object]:
    """Returns the values and the symbols that depend on the elements of an argument."""
    found: set[object] = set(graph.inputs)
    for node in graph.nodes:
        if node.primitive.pattern is Pattern.OPAQUE or not found.isdisjoint((*node.operands, *node.symbols)):
            found.update(node.results, node.binding_point.symbols if node.binding_point else ())
    return found
