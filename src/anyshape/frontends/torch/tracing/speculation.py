"""Value speculation: Python takes the branch that the real data takes, under a guard in the middle of the program."""

from __future__ import annotations

from anyshape.graph import Tracer
from anyshape.shapes import Symbol


def speculated_values(tracer: Tracer, unbacked: frozenset[Symbol]) -> dict[Symbol, int] | None:
    """Returns each symbol's value in the call being traced, or None if these symbols may not be speculated on."""
    read = frozenset(tracer.graph.inner_symbols)  # Not those that the user marked.
    if tracer.call is None or tracer.loops or not unbacked <= read:
        return None
    if not tracer.speculates and not unbacked.isdisjoint(tracer.graph.from_arguments()):
        return None
    return tracer.call.with_data(lambda interpreter: dict(interpreter.sizes))
