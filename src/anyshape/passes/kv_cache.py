"""In-place KV-cache appends: an output that extends an input is written behind that input, in the same memory."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from anyshape.graph import Graph, Node, Value
from anyshape.ops import PRIMITIVES
from anyshape.ops.joining import Concatenate, SliceScatter
from anyshape.ops.rules import replaced
from anyshape.ops.views import Slice
from anyshape.passes.rebuild import Rebuilder
from anyshape.passes.redundancy import remove_dead_code
from anyshape.shapes import Size, Symbol, ge, round_up, symbol, symbols_of
from anyshape.tensor import DType, Sizes, TensorType

# A buffer's capacity follows from its contents' length, so it costs no symbol. They move once in this many steps.
_SPARE = 64


class KVBuffer(NamedTuple):
    """A KV-cache buffer begins with an input, and has spare capacity along `axis`. Later fields are along that axis."""

    sizes: Sizes
    dtype: DType
    axis: int
    before: Size  # The input's length.
    filled: Size
    start: Size  # Where the output starts, since it may be a sliding window.
    length: Size


class Append(NamedTuple):
    input: int
    output: int
    buffer: KVBuffer


class WithCapacities(frozenset[int]):
    """Candidates whose caller chooses the capacities. Each kind of buffer adds its own to the graph's numbers."""


def append_in_place(graph: Graph, candidates: Collection[int]) -> tuple[Graph, list[Append]]:
    """Replaces each candidate input that grows with its KV-cache buffer, and drops the output, which lies there."""
    appends, joins = [], {}
    capacities: dict[KVBuffer, Symbol] = {}
    taken = {size.text for size in (*graph.symbols, *graph.inner_symbols)}
    names = (name for number in itertools.count() if (name := f"capacity{number}") not in taken)
    unused = {graph.inputs[position]: position for position in candidates}
    for position, output in enumerate(graph.outputs):
        if (found := _join_behind(output)) and found[0].arg("pieces")[0] in unused:
            join, buffer = found
            if symbols_of(*buffer.sizes, buffer.start, buffer.length).issubset(graph.symbols):
                if isinstance(candidates, WithCapacities):
                    capacity = capacities[buffer] = capacities[buffer] if buffer in capacities else symbol(next(names))
                    buffer = buffer._replace(sizes=replaced(buffer.sizes, buffer.axis, capacity))
                appends.append(Append(unused.pop(join.arg("pieces")[0]), position, buffer))
                joins[join] = appends[-1]
    if not appends:
        return graph, []

    fits = (ge(capacity, buffer.filled) for buffer, capacity in capacities.items())
    graph = replace(
        graph, symbols=(*graph.symbols, *capacities.values()), inherited_facts=(*graph.inherited_facts, *fits)
    )
    inputs, fronts = list(graph.inputs), []
    rebuilder = Rebuilder(graph)
    for append in appends:
        old = graph.inputs[append.input]
        inputs[append.input] = whole = Value(TensorType(append.buffer.sizes, old.dtype), name=old.name)
        window = whole, append.buffer.axis, 0, old.sizes[append.buffer.axis], 1
        fronts.append(Node(PRIMITIVES[Slice.operator], window, old.type, at=None))
        rebuilder.substitute(old, fronts[-1].result)
    written = []
    for old_node, node in zip(graph.nodes, rebuilder, strict=True):
        if own := joins.get(old_node):
            (front, *added), axis = node.args_named("pieces", "axis")
            kind = TensorType(replaced(front.sizes, axis, own.buffer.filled - front.sizes[axis]), front.dtype)
            patch = rebuilder.emit(Concatenate, tuple(added), axis, kind=kind) if added[1:] else added[0]
            written.append(rebuilder.emit(SliceScatter, inputs[own.input], patch, axis, front.sizes[axis], 1))
            rebuilder.replace(rebuilder.emit(Slice, written[-1], axis, 0, own.buffer.filled, 1, kind=node.result.type))
    dropped = {append.output for append in appends}
    outputs = [value for position, value in enumerate(rebuilder.graph.outputs) if position not in dropped]
    nodes = [*fronts, *rebuilder.graph.nodes]
    grown = replace(graph, inputs=inputs, nodes=nodes, outputs=[*outputs, *written], outputs_in_place=len(written))
    return remove_dead_code(grown), appends


def _join_behind(output: Value) -> tuple[Node, KVBuffer] | None:
    node, window = output.node, None
    if node and type(node.primitive) is Slice and node.arg("step") == 1:
        node, window = node.arg("x").node, node.args_named("axis", "start", "length")
    if not node or type(node.primitive) is not Concatenate or len(node.arg("pieces")) < 2:
        return None
    axis, sizes = node.arg("axis"), node.result.sizes
    window_axis, start, length = window or (axis, 0, sizes[axis])
    capacity = replaced(sizes, axis, round_up(sizes[axis], _SPARE) + _SPARE)
    buffer = KVBuffer(capacity, output.dtype, axis, node.arg("pieces")[0].sizes[axis], sizes[axis], start, length)
    return (node, buffer) if window_axis == axis else None
