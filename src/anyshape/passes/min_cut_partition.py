"""Splits training between a forward and a backward graph: each value that the backward reads is saved, or recomputed.

The choice is a min-cut through the forward graph. Saving costs a value's bytes, and recomputing costs the bytes
that could be stored and fetched in the same time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from anyshape.errors import UnsupportedError
from anyshape.graph import Graph, Node, Value, map_values
from anyshape.ops import PRIMITIVES, Pattern
from anyshape.ops.normalisation import LogSoftmax, Softmax, Standardise
from anyshape.ops.pointwise import Convert, Domain
from anyshape.ops.views import Clone, Contiguous, Detach, Permute
from anyshape.ops.windows import Pad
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


def choose_saved(
    graph: Graph, read: Iterable[Value], kept: Collection[Value], regions: Mapping[Node, Hashable]
) -> list[Value]:
    """Returns the values to save, from which all that is `read` can be recomputed. The `kept` ones cost nothing.

    In an activation checkpoint's region, only the values that leave it are saved.
    """
    leaving = {x for node in graph.nodes for x in node.operands if x.node and regions.get(x.node) != regions.get(node)}
    network, pending = Network(), list(read)
    for value in pending:
        network.connect((value, "read"), SINK, math.inf)
    seen: set[Value] = set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        count, node = math.prod(_likely(size, graph) for size in value.sizes), value.node
        to_save: float = 0 if value in kept else count * (value.dtype.itemsize * _BYTE + _cost_of_copy(value))
        to_recompute = math.inf if node is None or node.has_effect else count * _cost_of_element(node, graph)
        if node and node in regions and not node.has_effect:
            to_save, to_recompute = (to_save, math.inf) if value in leaving else (math.inf, 0)
        network.connect(SOURCE, (value, "made"), to_recompute)
        network.connect((value, "made"), (value, "read"), to_save)
        for operand in node.operands if node and to_recompute < math.inf else ():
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
        if not graph.is_on_gpu and (is_direct_convolution(node) or isinstance(node.primitive, Pad)):
            is_found = node.operands[0] in found
        else:
            is_kept = keeps_layout and any(x in found and x.sizes == node.result.sizes for x in node.operands)
            is_found = is_kept or is_packed_convolution(node)
        if is_found:
            found.add(node.result)
    return found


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
    backward: Graph, forward: Graph, given: Collection[Value], turned: Container[Value], respell: Callable[[Size], Size]
) -> tuple[Graph, list[Value]]:
    """Closes a traced backward: each forward node that it needs is recomputed just before its first reader.

    Also returns the `given` values that the graph reads. Their copies come first among its inputs.
    """
    backward, driver = remove_dead_code(backward), Driver()
    copies = {value: value for value in (*backward.inputs, *backward.weights)}
    nodes: list[Node] = []
    taken: dict[Value, Value] = {}

    def copy(node: Node) -> None:
        args = map_sizes(map_values(node.args, copies.__getitem__), respell)
        kinds = (TensorType(map_sizes(result.sizes, respell), result.dtype) for result in node.results)
        nodes.append(Node(node.primitive, args, *kinds, at=node.at, binding_point=node.binding_point))
        copies.update(zip(node.results, nodes[-1].results, strict=True))

    def take(value: Value) -> None:
        kind = TensorType(map_sizes(value.sizes, respell), value.dtype)
        copies[value] = taken[value] = Value(kind, name=value.name)
        if value in turned:
            to_last, back = _orders(len(value.sizes))
            taken[value] = Value(TensorType(tuple(kind.sizes[axis] for axis in to_last), value.dtype))
            nodes.append(Node(PRIMITIVES[Permute.operator], (taken[value], back), kind, at=None))
            copies[value] = nodes[-1].result

    def provide(values: Sequence[Value]) -> None:
        pending = list(reversed(values))
        while pending:
            value = pending[-1]
            if value in copies:
                pending.pop()
            elif value in given:
                take(value)
            elif value.node is None or value.node.has_effect:
                raise UnsupportedError(
                    "this backward reads a tensor that the compiled forward did not save",
                    fix="in a custom function, pass it to save_for_backward()",
                )
            elif missing := [operand for operand in value.node.operands if operand not in copies]:
                pending += reversed(missing)
            else:
                copy(value.node)

    for node in backward.nodes:
        provide(node.operands)
        copy(node)
    provide(backward.outputs)
    inputs, outputs = [*taken.values(), *backward.inputs], [copies[x] for x in backward.outputs]
    graph = replace(backward, inputs=inputs, nodes=nodes, outputs=outputs, inherited_facts=forward.conditions())
    return driver.run(driver.accept(graph, backward_graph), transpose_matmuls, remove_dead_code), list(taken)
