"""Checks that a pass left a well-formed graph, in which each node has the type that its shape rule gives.

Two sizes can be equal only under the graph's facts, and no prover finds every such equality. So shape rules run on
plain integers, at sample sizes that satisfy the facts. That records no guard, and each fault has a counterexample.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import compress
from operator import attrgetter

from anyshape.errors import Error
from anyshape.graph.ir import Graph, Node, Value, argument_key, map_values
from anyshape.ops import Pattern
from anyshape.ops.branches import BranchStart
from anyshape.ops.loops import LoopEnd, LoopStart
from anyshape.shapes import Condition, ShapeEnvironment, Size, Symbol, evaluate
from anyshape.shapes.arguments import map_sizes
from anyshape.shapes.conditions import holds, symbols_in
from anyshape.shapes.expr import Atom
from anyshape.tensor import TensorType

_WITHOUT_SHAPE_RULE = (Pattern.LOOP, Pattern.OPAQUE, Pattern.READ)
_SCALES = (1, 64, 6720) * 8  # Each attempt takes multiples of one of these, since facts often ask for divisibility.
_SAMPLES = 3
_type_of = attrgetter("sizes", "dtype")


class Verifier:
    """Verifies the graphs of one pipeline. It derives a type once for all nodes that are alike, in all of them."""

    def __init__(self) -> None:
        self._seen: dict[Node, frozenset[Symbol]] = {}  # The symbols of each node.
        self._alike: dict[Hashable, frozenset[Symbol]] = {}
        self._last: list[tuple[object, ...]] = []

    def verify(self, graph: Graph) -> None:
        contents = list(map(tuple, (graph.symbols, graph.inputs, graph.weights, graph.nodes, graph.outputs)))
        if contents != self._last:  # Most passes leave most graphs as they are.
            self._verify(graph)
            self._last = contents

    def _verify(self, graph: Graph) -> None:
        defined, bound = {*graph.inputs, *graph.weights}, set(graph.symbols)
        before_branch: list[set[Value] | None] = []  # There is one for each open loop.
        new: list[Node] = []

        def fault(subject: object, text: str) -> AssertionError:
            return AssertionError(f"after {graph.made_by}, {subject} {text}")

        for node in graph.nodes:
            if (symbols := self._seen.get(node)) is None:
                key = node.primitive, argument_key(node.args, _type_of), *map(_type_of, node.results)
                if (symbols := self._alike.get(key)) is None:
                    symbols = self._alike[key] = node.symbols
                    new.append(node)
                self._seen[node] = symbols
            if not defined.issuperset(node.operands):
                raise fault(node.primitive, "reads a value that is not yet defined")
            if node.binding_point:
                bound.update(node.binding_point.symbols)
            if not symbols <= bound:
                raise fault(node.primitive, "has a size that is not yet bound")
            if isinstance(node.primitive, LoopStart):
                before_branch.append(set(defined) if isinstance(node.primitive, BranchStart) else None)
            elif isinstance(node.primitive, LoopEnd) and (before := before_branch.pop()) is not None:
                defined = before
            if not defined.isdisjoint(node.results):
                raise fault(node.primitive, "defines a value again")
            defined.update(node.results)
        if not defined.issuperset(graph.outputs):
            raise fault("an output", "is not defined")
        samples = _sample_sizes((*graph.symbols, *graph.inner_symbols), graph.conditions()) if new else []
        points = [(sizes, cache(partial(evaluate, values=sizes, found={})), is_valid) for sizes, is_valid in samples]
        for node in new:  # A type is wrong only if it is wrong at every sample, so a right one is derived once.
            if len(node.args) != len(node.primitive.operator.schema.arguments):
                raise fault(node.primitive, "breaks its schema")
            if node.primitive.pattern not in _WITHOUT_SHAPE_RULE and all(_type_fault(node, *at) for at in points):
                raise fault(node.primitive, _type_fault(node, *points[0]))


def verify(graph: Graph) -> None:
    Verifier().verify(graph)


def _type_fault(node: Node, sizes: Mapping[Symbol, int], value_of: Callable[[Size], int], satisfies_facts: bool) -> str:
    """Says how the node's type is wrong at these sizes. Unless they satisfy the facts, only rank and dtype count."""
    concrete = partial(map_sizes, replace=value_of)

    def typed(value: Value) -> TensorType:
        return TensorType(concrete(value.sizes), value.dtype)

    try:
        declared = list(map(typed, node.results))
        kind = node.primitive.shape(*map_values(concrete(node.args), lambda x: Value(typed(x))))
    except (Error, IndexError) as error:
        return f"breaks its shape rule: {getattr(error, 'cause', error)}" if satisfies_facts else ""
    except (ArithmeticError, ValueError):  # One of its sizes has no value here.
        return ""
    if kind and node.primitive.pattern is Pattern.ATTENTION and node.result.dtype is kind.dtype.arithmetic:
        kind = kind._replace(dtype=node.result.dtype)  # On a GPU it reads half precision, and gives float32.
    compared = tuple if satisfies_facts else len
    if [(compared(x.sizes), x.dtype) for x in declared] == ([(compared(kind.sizes), kind.dtype)] if kind else []):
        return ""
    where = "".join(f", where {size} is {value}" for size, value in sizes.items() if size in node.symbols)
    return f"has the type {', '.join(map(str, declared))}, but its shape rule gives {kind}{where}"


@lru_cache(maxsize=4)
def _sample_sizes(symbols: tuple[Symbol, ...], facts: tuple[Condition, ...]) -> list[tuple[dict[Symbol, int], bool]]:
    """Returns random values of the symbols, and whether they satisfy the facts: a few that do, or one that does not."""
    environment, generator = ShapeEnvironment.without_examples(symbols), random.Random(0)
    facts = tuple(compress(facts, map(frozenset(symbols).issuperset, map(symbols_in, facts))))
    for fact in facts:
        environment.take_as_given(fact)
    ranges, found = {size: environment.range_of(size) for size in symbols}, []
    for scale in _SCALES:
        free = {x: int(min(max(generator.randrange(2, 99) * scale, low), high)) for x, (low, high) in ranges.items()}
        with suppress(ArithmeticError, ValueError):
            sizes = {size: evaluate(environment.simplify(size), free) for size in symbols}
            values: dict[Atom, int] = {}
            is_in_range = all(size.low <= n <= size.high for size, n in sizes.items())
            if is_in_range and all(holds(fact, sizes, values) for fact in facts):
                found.append((sizes, True))
        if len(found) == _SAMPLES:
            break
    return found or [(free, False)]
