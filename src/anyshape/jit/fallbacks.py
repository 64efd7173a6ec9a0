"""Tells the user which operators of a program are not native."""

from __future__ import annotations

import warnings
from collections.abc import Container

from anyshape.graph import Graph
from anyshape.introspect.frames import SourceLine
from anyshape.ops.opaque import Opaque


def fallbacks_in(graph: Graph) -> dict[str, SourceLine | None]:
    """Returns the name of each fallback, with the first line that uses it."""
    found: dict[str, SourceLine | None] = {}
    for node in graph.nodes:
        if isinstance(node.primitive, Opaque) and node.primitive.is_fallback:
            found.setdefault(str(node.primitive), node.at)
    return found


def warn_of_fallbacks(graph: Graph, function_name: str, known: Container[str]) -> None:
    if new := {name: line for name, line in fallbacks_in(graph).items() if name not in known}:
        message = f"anyshape lets PyTorch run {', '.join(new)} in {function_name}; the rest of it is native"
        warnings.warn_explicit(message, RuntimeWarning, *(next(iter(new.values())) or ("<unknown>", 0)))
