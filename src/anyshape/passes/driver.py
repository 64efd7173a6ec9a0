"""Runs passes. A pass only transforms; the driver names, verifies and logs each graph that one gives."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from anyshape.graph import Graph
from anyshape.graph.verifier import Verifier

logger = logging.getLogger("anyshape.passes")


class Driver(Verifier):
    def run(self, graph: Graph, *passes: Callable[[Graph], Graph], last_level: int = logging.DEBUG) -> Graph:
        for number, transform in enumerate(passes, 1):
            graph = self.accept(transform(graph), transform, last_level if number == len(passes) else logging.DEBUG)
        return graph

    def accept(self, graph: Graph, made_by: Callable[..., object], level: int = logging.DEBUG) -> Graph:
        """Takes the result of a pass that has more arguments or results than one graph."""
        graph = replace(graph, made_by=made_by.__name__)
        self.verify(graph)
        logger.log(level, "\n%s", graph)
        return graph
