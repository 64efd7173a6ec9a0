"""A graph as text that reads like Python."""

from __future__ import annotations

from typing import Any

from anyshape.graph.ir import Graph, Value
from anyshape.tensor import DType

_COMMENT_COLUMN = 88


def format_graph(graph: Graph) -> str:
    names = {value: value.name or f"input{i}" for i, value in enumerate(graph.inputs)}
    names |= {value: value.name or f"weight{i}" for i, value in enumerate(graph.weights)}

    def show(argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"[{', '.join(map(show, argument))}]"
        if isinstance(argument, DType):
            return argument.short
        return names[argument] if isinstance(argument, Value) else repr(argument)

    def declare(value: Value) -> str:
        return f"{names[value]}: {value.type}"

    lines = [f"require({fact})" for fact in graph.facts] + [declare(weight) for weight in graph.weights]
    for position, node in enumerate(graph.nodes):
        names |= {result: f"v{position}" + (f"_{i}" if i else "") for i, result in enumerate(node.results)}
        line = f"{node.primitive}({', '.join(map(show, node.args))})"
        line = f"{', '.join(map(declare, node.results))} = {line}" if node.results else line
        lines.append(f"{line:<{_COMMENT_COLUMN}}  # {node.at.short}" if node.at else line)
    lines.append(f"return {', '.join(map(show, graph.outputs))}".rstrip())
    header = [f"# after {graph.made_by}", f"def program({', '.join(map(declare, graph.inputs))}):"]
    return "\n".join(header + [f"    {line}" for line in lines])
