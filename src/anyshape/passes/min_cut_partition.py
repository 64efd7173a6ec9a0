"""Splits training between a forward and a backward graph: each value that the backward reads is saved, or recomputed.

The choice is a min-cut through the forward graph. Saving costs a value's bytes, and recomputing costs the bytes
that could be stored and fetched in the same time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from anyshape.errors import UnsupportedError
from anyshape.graph import Graph, Node, Value, map_values
from anyshape.ops import PRIMITIVES, Pattern
from anyshape.ops.normalisation import LogSoftmax, Softmax, Standardise
from anyshape.ops.pointwise import Convert, Domain
from anyshape.ops.pooling import Peak
from anyshape.ops.views import Clone, Contiguous, Detach, Permute, Reshape, StrictReshape
from anyshape.ops.windows import Pad, Windows
from anyshape.passes.driver import Driver
from anyshape.passes.matmuls import transpose_matmuls
from anyshape.passes.min_cut import SINK, SOURCE, Network
from anyshape.passes.packing import is_direct_convolution, is_packed_convolution
from anyshape.passes.rebuild import Rebuilder
from anyshape.passes.redundancy import remove_dead_code
from anyshape.shapes import Size, symbols_of
from anyshape.shapes.arguments import map_sizes
from anyshape.shapes.hints import hinted
from anyshape.tensor import TensorType

_USUAL_SIZE = 128  # It is assumed for an axis that has no hint.
# These costs are per element. They are whole numbers, so that the cut is exact.
_BYTE, _ARITHMETIC, _FUNCTION, _ROW, _MULTIPLY_ADD = 100, 5, 30, 60, 3


class CopyOf(NamedTuple):
    """Names the saved copy of an argument, where the argument itself is kept too."""

    value: Value


SavedKey: TypeAlias = Value | CopyOf


def following_arguments(graph: Graph, arguments: Iterable[Value], unsaved: Container[Value]) -> set[Value]:
    """Returns the arguments, their views, and the `unsaved` values that a derivative computes from those again."""
    found = set(arguments)
    for node in graph.nodes:
        if len(node.results) != 1 or node.has_effect or found.isdisjoint(node.operands):
            continue
        if _computes_nothing(node) or (node.result in unsaved and _cost_of_element(node, graph) < math.inf):
            found.add(node.result)
    return found


def with_operands(graph: Graph, read: Iterable[Value], following: Container[Value]) -> list[Value]:
    """Returns what is `read`, and all that it takes to compute those among it that are `following` the arguments."""
    found = dict.fromkeys(read)
    for node in reversed(graph.nodes):
        if node.results and node.results[0] in following and node.results[0] in found:
            found.update(dict.fromkeys(map(beneath_views, node.operands)))
    return list(found)


def choose_saved(
    graph: Graph,
    read: Iterable[Value],
    following: Container[Value],
    weights: Collection[Value],
    regions: Mapping[Node, Hashable],
) -> list[Value]:
    """Returns the values to save, from which all that is `read` can be recomputed.

    In an activation checkpoint's region, only the values that leave it are saved. As in eager, derivatives and those
    regions read the weights, and what is `following` the arguments, as they are by then. Anything else is recomputed
    from a saved copy, since they may change.
    """
    leaving = {x for node in graph.nodes for x in node.operands if x.node and regions.get(x.node) != regions.get(node)}
    network, pending = Network(), [x for x in read if x not in following and beneath_views(x) not in weights]
    for value in pending:
        network.connect((value, "read"), SINK, math.inf)
    seen: set[Value] = set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        count, node = math.prod(_likely(size, graph) for size in value.sizes), value.node
        to_save: float = count * (value.dtype.itemsize * _BYTE + _cost_of_copy(value))
        to_recompute = math.inf if node is None or node.has_effect else count * _cost_of_element(node, graph)
        if node and node in regions and not node.has_effect:
            to_save, to_recompute = (to_save, math.inf) if value in leaving else (math.inf, 0)
        network.connect(SOURCE, (value, "made"), to_recompute)
        network.connect((value, "made"), (value, "read"), to_save)
        for operand in node.operands if node and to_recompute < math.inf else ():
            if not (node in regions and (operand in following or beneath_views(operand) in weights)):
                network.connect((operand, "read"), (value, "made"), math.inf)
                pending.append(operand)
    in_backward = network.sink_side()
    return [value for value in graph.values() if (value, "read") in in_backward and (value, "made") not in in_backward]


def beneath_views(value: Value) -> Value:
    while value.node and _computes_nothing(value.node):
        value = value.node.source
    return value


def _computes_nothing(node: Node) -> bool:
    return node.primitive.pattern is Pattern.VIEW or isinstance(node.primitive, Contiguous | Detach)


def _likely(size: Size, graph: Graph) -> int:
    return max(hinted(size, dict.fromkeys(symbols_of(size), _USUAL_SIZE) | graph.hints) or 0, 1)


def _cost_of_copy(value: Value) -> int:
    """A view is stored apart from its source, except that attention stores its result in any order of rows."""
    node, source = value.node, beneath_views(value).node
    if node is source or node is None:
        return 0
    turns = isinstance(node.primitive, Permute) and node.arg("axes")[-1:] != (len(value.sizes) - 1,)
    return 0 if source and source.primitive.pattern is Pattern.ATTENTION and not turns else _ROW


def _cost_of_element(node: Node, graph: Graph) -> float:
    primitive = node.primitive
    if _computes_nothing(node):
        return 0
    if primitive.pattern is Pattern.POINTWISE or isinstance(primitive, Clone):
        return _FUNCTION if getattr(primitive, "domain", None) is Domain.REALS else _ARITHMETIC
    if primitive.pattern in (Pattern.GATHER, Pattern.CONCATENATE):
        return _FUNCTION
    if primitive.pattern is Pattern.MATMUL:  # A shallow one pays, as in attention that is written out.
        return _MULTIPLY_ADD * _likely(node.source.sizes[-1], graph) + _ARITHMETIC
    return _ROW if isinstance(primitive, Softmax | LogSoftmax | Standardise) else math.inf


def lying_channels_last(graph: Graph) -> set[Value]:
    """Returns the values that convolutions leave channels-last. They are saved, and read back, in that layout."""
    found: set[Value] = set()
    for node in graph.nodes:
        keeps_layout = node.primitive.pattern is Pattern.POINTWISE or isinstance(node.primitive, Standardise | Clone)
        if not graph.is_on_gpu and (is_direct_convolution(node) or _is_spatial(node)):
            is_found = node.operands[0] in found
        else:
            is_kept = keeps_layout and any(x in found and x.sizes == node.result.sizes for x in node.operands)
            is_found = is_kept or is_packed_convolution(node)
        if is_found:
            found.add(node.result)
    return found


def _is_spatial(node: Node) -> bool:
    """Whether the node pads an image, or is a step of a max pool."""
    if isinstance(node.primitive, Reshape | StrictReshape):
        return node.source.node is not None and isinstance(node.source.node.primitive, Peak)
    return isinstance(node.primitive, Pad | Peak) or (isinstance(node.primitive, Windows) and node.arg("axis") > 1)


def forward_graph(graph: Graph, saved: Sequence[Value], turned: Container[Value]) -> Graph:
    """Adds the saved values to the outputs. Those that are `turned` are stored with their channels last."""
    rebuilder, wanted, stored = Rebuilder(graph), set(saved), {}
    for old, node in zip(graph.nodes, rebuilder, strict=True):
        if old.results and old.results[0] in wanted and old.results[0] in turned:
            rebuilder.graph.nodes.append(node)
            to_last, back = _orders(len(node.result.sizes))
            # Its other readers read what is saved, so that it is stored once.
            permuted = rebuilder.emit(Permute, node.result, to_last)
            stored[old.result] = rebuilder.emit(Convert, permuted, permuted.dtype)
            rebuilder.replace(rebuilder.emit(Permute, stored[old.result], back))
    rebuilder.graph.outputs += [stored.get(value) or rebuilder.new_value(value) for value in saved]
    return Driver().accept(rebuilder.graph, forward_graph)


def _orders(rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the permutation that puts the channels last, and its inverse."""
    return (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))


def backward_graph(
    backward: Graph,
    forward: Graph,
    saved: Collection[SavedKey],
    following: Container[Value],
    weights: Collection[Value],
    turned: Container[Value],
    respell: Callable[[Size], Size],
    repeatable: Mapping[Value, Sequence[Node]],
) -> tuple[Graph, list[tuple[SavedKey, bool]]]:
    """Closes a traced backward: each forward node that it needs is recomputed just before its first reader.

    A node with an effect is repeated only if its result is `repeatable`, by those nodes, which may be a whole loop.
    Also returns what the graph's first inputs are: each a saved value, or else a weight as it is by then.
    """
    backward, driver = remove_dead_code(backward), Driver()
    saved, weights = set(saved), set(weights)  # The functions below form a cycle, which must hold no tensor.
    copies = {value: value for value in (*backward.inputs, *backward.weights)}
    live: dict[Value, Value] = {}  # These are the copies of the weights, and of their views.
    nodes: list[Node] = []
    current: dict[Value, Value] = {}  # These are the copies of what follows the arguments.
    taken: dict[tuple[SavedKey, bool], Value] = {}

    def copy(node: Node, found: Callable[[Value], Value]) -> Iterable[tuple[Value, Value]]:
        args = map_sizes(map_values(node.args, found), respell)
        kinds = (TensorType(map_sizes(result.sizes, respell), result.dtype) for result in node.results)
        nodes.append(Node(node.primitive, args, *kinds, at=node.at, binding_point=node.binding_point))
        return zip(node.results, nodes[-1].results, strict=True)

    def take(value: Value, key: SavedKey) -> Value:
        kind = TensorType(map_sizes(value.sizes, respell), value.dtype)
        if value in turned:
            to_last, back = _orders(len(value.sizes))
            taken[key, False] = Value(TensorType(tuple(kind.sizes[axis] for axis in to_last), value.dtype))
            nodes.append(Node(PRIMITIVES[Permute.operator], (taken[key, False], back), kind, at=None))
            return nodes[-1].result
        return taken.setdefault((key, False), Value(kind, name=value.name))

    def as_it_is(value: Value) -> Value:
        if value not in live and value.node:
            live.update(copy(value.node, as_it_is))
        elif value not in live:
            live[value] = taken[value, True] = Value(value.type, name=value.name)
        return live[value]

    def read(value: Value) -> Value:
        if value in following and value not in current:
            current.update(copy(value.node, read) if value.node else [(value, take(value, value))])
        return current[value] if value in following else as_it_was(value)

    def as_it_was(value: Value) -> Value:
        pending = [] if beneath_views(value) in weights else [value]
        while pending:
            if (last := pending[-1]) in copies:
                pending.pop()
            elif CopyOf(last) in saved or last in saved:
                copies[last] = take(last, CopyOf(last) if CopyOf(last) in saved else last)
            elif last in weights:
                copies[last] = as_it_is(last)
            elif last.node is None or (last.node.has_effect and last not in repeatable):
                raise UnsupportedError(
                    "this backward reads a tensor that the compiled forward did not save",
                    fix="in a custom function, pass it to save_for_backward()",
                )
            else:
                steps = repeatable.get(last, [last.node])
                own = {result for node in steps for result in node.results}
                missing = [x for node in steps for x in node.operands if x not in copies and x not in own]
                pending += reversed(missing)
                for node in () if missing else steps:
                    copies.update(copy(node, copies.__getitem__))
        return as_it_is(value) if beneath_views(value) in weights else copies[value]

    for node in backward.nodes:
        if node.results and beneath_views(node.results[0]) in weights:
            as_it_is(node.results[0])  # It stays on this side of the edge of any loop that reads it.
        else:
            copies.update(copy(node, read))
    outputs = list(map(read, backward.outputs))
    inputs = [*taken.values(), *backward.inputs]
    graph = replace(backward, inputs=inputs, nodes=nodes, outputs=outputs, inherited_facts=forward.conditions())
    return driver.run(driver.accept(graph, backward_graph), transpose_matmuls, remove_dead_code), list(taken)
