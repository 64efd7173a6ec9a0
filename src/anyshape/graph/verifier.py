"""Checks that a pass left a well-formed graph."""

from __future__ import annotations

from anyshape.graph.ir import Graph, Value
from anyshape.ops.branches import BranchStart
from anyshape.ops.loops import LoopEnd, LoopStart


def verify(graph: Graph) -> None:
    defined = {*graph.inputs, *graph.weights}
    symbols = set(graph.symbols)
    before_branch: list[set[Value] | None] = []  # One for each open loop.

    def expect(condition: bool, fault: str, subject: object) -> None:
        if not condition:
            raise AssertionError(f"after {graph.made_by}, {subject} {fault}")

    for node in graph.nodes:
        expect(len(node.args) == len(node.primitive.operator.schema.arguments), "breaks its schema", node.primitive)
        expect(defined.issuperset(node.operands), "reads a value that is not yet defined", node.primitive)
        symbols.update(node.binding_point.symbols if node.binding_point else ())
        expect(node.symbols <= symbols, "has a size that is not yet bound", node.primitive)
        if isinstance(node.primitive, LoopStart):
            before_branch.append(set(defined) if isinstance(node.primitive, BranchStart) else None)
        elif isinstance(node.primitive, LoopEnd) and (before := before_branch.pop()) is not None:
            defined = before
        for result in node.results:
            expect(result not in defined, "defines a value again", node.primitive)
            defined.add(result)
    expect(defined.issuperset(graph.outputs), "is not defined", "an output")
