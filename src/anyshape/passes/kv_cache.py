"""An output that extends an input, as a decoder's cache does, is written behind that input in the same memory."""

from __future__ import annotations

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
from anyshape.shapes import Size, round_up, symbols_of
from anyshape.tensor import DType, Sizes, TensorType

# A room's length follows from that of its contents, so it costs no symbol. They move once in this many steps.
_SPARE = 64


class KVBuffer(NamedTuple):
    """Memory that begins with an input, and is longer along one axis. The rest are positions along that."""

    sizes: Sizes
    dtype: DType
    axis: int
    before: Size  # The input's length.
    filled: Size
    start: Size  # Of the output, which may be only a window.
    length: Size


class Append(NamedTuple):
    input: int
    output: int
    room: KVBuffer


def append_in_place(graph: Graph, candidates: Collection[int]) -> tuple[Graph, list[Append]]:
    """Each of these inputs that grows becomes its room. Its output is dropped, since the caller can find it there."""
    appends, joins = [], {}
    unused = {graph.inputs[position]: position for position in candidates}
    for position, output in enumerate(graph.outputs):
        if (found := _join_behind(output)) and found[0].args[0][0] in unused:
            join, room = found
            if symbols_of(*room.sizes, room.start, room.length).issubset(graph.symbols):
                appends.append(Append(unused.pop(join.args[0][0]), position, room))
                joins[join] = appends[-1]
    if not appends:
        return graph, []

    inputs, fronts = list(graph.inputs), []
    rebuilder = Rebuilder(graph)
    for growth in appends:
        old = graph.inputs[growth.input]
        inputs[growth.input] = whole = Value(TensorType(growth.room.sizes, old.dtype), name=old.name)
        window = whole, growth.room.axis, 0, old.sizes[growth.room.axis], 1
        fronts.append(Node(PRIMITIVES[Slice.operator], window, old.type, at=None))
        rebuilder.substitute(old, fronts[-1].result)
    written = []
    for old_node, node in zip(graph.nodes, rebuilder, strict=True):
        if own := joins.get(old_node):
            (front, *added), axis = node.args
            kind = TensorType(replaced(front.sizes, axis, own.room.filled - front.sizes[axis]), front.dtype)
            patch = rebuilder.emit(Concatenate, tuple(added), axis, kind=kind) if added[1:] else added[0]
            written.append(rebuilder.emit(SliceScatter, inputs[own.input], patch, axis, front.sizes[axis], 1))
            rebuilder.replace(rebuilder.emit(Slice, written[-1], axis, 0, own.room.filled, 1, kind=node.result.type))
    dropped = {growth.output for growth in appends}
    outputs = [value for position, value in enumerate(rebuilder.graph.outputs) if position not in dropped]
    nodes = [*fronts, *rebuilder.graph.nodes]
    grown = replace(graph, inputs=inputs, nodes=nodes, outputs=[*outputs, *written], outputs_in_place=len(written))
    return remove_dead_code(grown), appends


def _join_behind(output: Value) -> tuple[Node, KVBuffer] | None:
    node, window = output.node, None
    if node and type(node.primitive) is Slice and node.args[4] == 1:
        node, window = node.args[0].node, node.args[1:4]
    if not node or type(node.primitive) is not Concatenate or len(node.args[0]) < 2:
        return None
    axis, sizes = node.args[1], node.result.sizes
    window_axis, start, length = window or (axis, 0, sizes[axis])
    room = replaced(sizes, axis, round_up(sizes[axis], _SPARE) + _SPARE)
    return (
        (node, KVBuffer(room, output.dtype, axis, node.args[0][0].sizes[axis], sizes[axis], start, length))
        if window_axis == axis
        else None
    )
