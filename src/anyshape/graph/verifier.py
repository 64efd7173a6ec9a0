"""Checks that a pass left a well-formed graph."""

from __future__ import annotations

from anyshape.graph.ir import Graph


def verify(graph: Graph) -> None:
    defined = {*graph.inputs, *graph.weights}
    symbols = set(graph.symbols)

    def expect(condition: bool, fault: str, subject: object) -> None:
        if not condition:
            raise AssertionError(f"after {graph.made_by}, {subject} {fault}")

    for node in graph.nodes:
        expect(len(node.args) == len(node.primitive.operator.schema.arguments), "breaks its schema", node.primitive)
        expect(defined.issuperset(node.operands), "reads a value that is not yet defined", node.primitive)
        symbols.update(node.checkpoint.symbols if node.checkpoint else ())
        expect(node.symbols <= symbols, "has a size that is not yet bound", node.primitive)
        for result in node.results:
            expect(result not in defined, "defines a value again", node.primitive)
            defined.add(result)
    expect(defined.issuperset(graph.outputs), "is not defined", "an output")
