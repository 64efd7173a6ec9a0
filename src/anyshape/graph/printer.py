"""A graph as text that reads like Python."""

from __future__ import annotations

from typing import Any

from anyshape.graph.ir import Graph, Value
from anyshape.introspect.frames import SourceLine
from anyshape.ops.loops import LoopStart
from anyshape.shapes import BindingPoint
from anyshape.shapes.wording import plain
from anyshape.tensor import DType

_COMMENT_COLUMN = 88


def format_graph(graph: Graph) -> str:
    return "\n".join(f"{text:<{_COMMENT_COLUMN}}  # {at.short}" if at else text for text, at in graph_lines(graph))


def graph_lines(graph: Graph) -> list[tuple[str, SourceLine | None]]:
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

    lines: list[tuple[str, SourceLine | None]] = [(f"require({plain(fact)})", None) for fact in graph.facts]
    lines += [(declare(weight), None) for weight in graph.weights]
    depth = 0
    for position, node in enumerate(graph.nodes):
        names |= {result: f"v{position}" + (f"_{i}" if i else "") for i, result in enumerate(node.results)}
        line = f"{node.primitive}({', '.join(map(show, node.args))})"
        binding_point = node.binding_point or BindingPoint()
        if bound := ", ".join([*map(str, binding_point.symbols), *map(declare, node.results)]):
            line = f"for {bound} in {line}:" if isinstance(node.primitive, LoopStart) else f"{bound} = {line}"
        lines.append(("    " * depth + line, node.at))
        depth += node.change_of_depth
        for check in binding_point.checks:
            line = f"{'require' if check.error_template else 'guard'}({plain(check.condition)})"
            lines.append(("    " * depth + line, check.at))
    lines.append((f"return {', '.join(map(show, graph.outputs))}".rstrip(), None))
    numbers = graph.numbers
    parameters = [*map(declare, graph.inputs), *(f"{n}: {'float' if n.is_float else 'int'}" for n in numbers)]
    header = [f"# after {graph.made_by}", f"def program({', '.join(parameters)}):"]
    return [*((line, None) for line in header), *((f"    {line}", at) for line, at in lines)]
