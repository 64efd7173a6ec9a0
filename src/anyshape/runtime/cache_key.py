"""A digest of all of a graph that its machine code depends on, which is the same in every process."""

from __future__ import annotations

import hashlib
from typing import Any

from anyshape.graph import Graph, Value
from anyshape.ops import BUILT_IN_PRIMITIVES
from anyshape.shapes import Expr, Real, Symbol
from anyshape.shapes.conditions import Comparison, Junction
from anyshape.shapes.expr import Atom
from anyshape.shapes.floats import bits_of
from anyshape.tensor import DType


def cache_key_text(graph: Graph) -> str | None:
    """Returns None if the graph has a user's primitive. Sizes are numbered, not printed, since names can clash."""
    if not all(node.primitive in BUILT_IN_PRIMITIVES for node in graph.nodes):
        return None
    values = graph.values()
    numbers: dict[Value | Expr, int] = {value: number for number, value in enumerate(values)}
    formulas: list[Any] = []

    def formula(size: Expr) -> Any:
        if isinstance(size, Symbol):
            return size.text, size.low, size.high, size.is_float
        return (type(size).__name__, size.text, encode(size.operands)) if isinstance(size, Atom) else encode(size.terms)

    def encode(item: Any) -> Any:
        if isinstance(item, tuple | list):
            return list(map(encode, item))
        if isinstance(item, Expr) and item not in numbers:
            formulas.append(formula(item))
            numbers[item] = len(numbers)
        if isinstance(item, Value | Expr):
            return (numbers[item],)
        if isinstance(item, Real):
            return "real", encode(item.bits)
        if isinstance(item, Comparison):
            return item.relation, encode(item.difference)
        if isinstance(item, Junction):
            return item.needs_all, encode(item.parts)
        if type(item) is float:
            return "float", bits_of(item)  # Every NaN prints alike.
        return ("dtype", item.name) if isinstance(item, DType) else item

    nodes = [(node.primitive.operator.full_name, node.args, len(node.results)) for node in graph.nodes]
    binding_points = [
        (number, point.symbols, [(one.condition, bool(one.error_template)) for one in point.checks])
        for number, node in enumerate(graph.nodes)
        if (point := node.binding_point)
    ]
    types = [(value.sizes, value.dtype, value in graph.unfoldable) for value in values]
    hints = [graph.hints.get(symbol) for symbol in (*graph.symbols, *graph.inner_symbols)]
    whole = encode([graph.symbols, graph.facts, len(graph.inputs), types, nodes, binding_points, hints, graph.outputs])
    return hashlib.blake2b(ascii((whole, graph.outputs_in_place, formulas)).encode()).hexdigest()
