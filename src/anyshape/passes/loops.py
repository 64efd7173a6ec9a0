"""Moves the work that is the same in every step of a loop to before it, unless that is out of a branch."""

from __future__ import annotations

from dataclasses import replace

from anyshape.graph import Graph, Node
from anyshape.ops.loops import LoopEnd, LoopStart


def hoist_invariants(graph: Graph) -> Graph:
    bodies: list[list[Node]] = [[]]  # Of the graph, and of each open loop.
    depth_of: dict[object, int] = {}  # Of values, of symbols, and of the starts of branches.
    branches = graph.branches()
    for node in graph.nodes:
        if isinstance(node.primitive, LoopStart):
            bodies.append([])
        needs = (depth_of.get(need, 0) for need in (*node.operands, *node.symbols, branches[node]))
        depth = len(bodies) - 1 if node.has_effect else max(needs, default=0)
        bodies[depth].append(node)
        if isinstance(node.primitive, LoopEnd):
            body, depth = bodies.pop(), depth - 1
            bodies[-1] += body
        bound = node.binding_point.symbols if node.binding_point else ()
        depth_of |= dict.fromkeys((node, *node.results, *bound), depth)
    return replace(graph, nodes=bodies[0])
