"""The calls that a file serves, in words."""

from __future__ import annotations

from anyshape.archive.contents import Contents, StoredTrace
from anyshape.archive.structures import Collection, Constant, Structure
from anyshape.graph import Graph
from anyshape.shapes import Size, all_of
from anyshape.shapes.conditions import Junction
from anyshape.shapes.wording import plain

_MOST_SIMPLIFIED = 40  # Conditions. Each is compared with every other.


def describe_calls(contents: Contents) -> list[str]:
    return [line for p in contents.programs for trace in p.traces for line in _describe(contents.name, p.graph, trace)]


def _describe(name: str, graph: Graph, trace: StoredTrace) -> list[str]:
    arguments = (f"{name}={_show(structure, graph)}" for name, structure in trace.arguments.items())
    results = _show(trace.result, graph)
    condition = all_of(*(check.condition for check in trace.checks))
    condition = plain(condition) if len(trace.checks) <= _MOST_SIMPLIFIED else condition
    parts = condition.parts if isinstance(condition, Junction) and condition.needs_all else [condition]
    lines = [f"{name}({', '.join(arguments)})", f"  -> {results}"]
    lines += [f"  where {part}" for part in parts if part is not True]
    return ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines]


def _show(structure: Structure, graph: Graph) -> str:
    if isinstance(structure, Constant):
        return repr(structure.value)
    if isinstance(structure, Collection):
        return _show_collection(structure, graph)
    kind, which = structure
    if kind == "input":
        value, first = graph.inputs[which], sum(len(x.sizes) for x in graph.inputs[:which])
        own: tuple[Size, ...] = graph.symbols[first:]
        sizes = ("?" if size is free else str(size) for size, free in zip(value.sizes, own, strict=False))
        return f"{value.dtype}[{', '.join(sizes)}]"
    if kind == "number":
        return "float" if graph.numbers[which].is_float else "int"
    if kind == "output":
        return f"{graph.outputs[which].dtype}[{', '.join(map(str, graph.outputs[which].sizes))}]"
    return "a fixed tensor" if kind == "tensor" else str(which)


def _show_collection(collection: Collection, graph: Graph) -> str:
    items = [_show(item, graph) for item in collection.items]
    if collection.kind in ("tuple", "list"):
        return f"({', '.join(items)})" if collection.kind == "tuple" else f"[{', '.join(items)}]"
    named = {key.value: item for key, item in zip(collection.keys, items, strict=True)}
    named = named or {name: _show(item, graph) for name, item in collection.attributes}
    return f"{{{', '.join(f'{name}: {item}' for name, item in named.items())}}}"
