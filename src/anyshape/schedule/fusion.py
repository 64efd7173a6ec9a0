"""Decides which values are stored. Every other value is computed where it is read.

The graph is walked backwards, collecting for each value the ways that it is read. One that is read in a single way,
each element at most once, joins its reader. A reduction, matmul or attention joins a reader that takes each of its
elements exactly once, and that reader becomes its epilogue.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from anyshape.graph import Graph, Node, Value
from anyshape.ops import PRIMITIVES, Pattern
from anyshape.ops.joining import Concatenate, SliceScatter
from anyshape.ops.pointwise import Elementwise, add, mul, sub
from anyshape.ops.views import Expand, Permute, Rearrangement, Reshape, Slice, StrictReshape
from anyshape.ops.windows import Windows
from anyshape.passes.half_precision import widens_half
from anyshape.schedule.convolutions import buffers_read_whole
from anyshape.schedule.matrices import MatmulSpace, stored_source_of_left
from anyshape.shapes import product
from anyshape.tensor import DType

_MAX_DEPTH = 40  # Lowering recurses along a chain.
_MAX_RECOMPUTED = 12  # Operations on indices alone that are cheaper than a trip through memory.
_MOST_RESCALINGS = 4
_MOST_FUSED_PIECES = 32  # A fused `cat` has a branch for each piece.
_ANCHORS = (Pattern.MATMUL, Pattern.CONVOLUTION, Pattern.ATTENTION)


class Access(NamedTuple):
    root: Node  # The stored value, or the check, that is being computed.
    path: tuple[tuple[Node, int], ...] = ()  # Each node on the way that changes the index, and its operand.
    is_repeated: bool = False
    is_one_to_one: bool = True


class Anchor(NamedTuple):
    node: Node
    views: tuple[Node, ...]  # From its result to the stored value.


@dataclass
class Fusion:
    roots: list[Node] = field(default_factory=list)  # In the graph's order.
    anchors: dict[Node, Anchor] = field(default_factory=dict)
    dense: set[Value] = field(default_factory=set)  # Must be stored whole, in row-major order.
    left_sources: dict[Node, Value] = field(default_factory=dict)  # Where each matmul reads its left side.
    joined: dict[Node, list[Value]] = field(default_factory=dict)  # The stored pieces that each long `cat` copies.


def fuse(graph: Graph) -> Fusion:
    fusion = Fusion(dense=set(graph.outputs))
    recomputed = _cheap_to_recompute(graph)
    of_one_input = _functions_of_one_input(graph)
    rescaled = _rescaled_by_channel(graph)
    centred = set() if graph.is_on_gpu else _centred_values(graph)
    parts_of_written = _slices_of_written(graph)
    depth_in_loops = _depths_in_loops(graph)
    accesses: dict[Value, set[Access]] = defaultdict(set)
    read_in_place: set[Value] = set()
    depths: dict[Value, int] = defaultdict(int)
    hosts_reduction: set[Node] = set()

    def reads_once(node: Node, access: Access) -> bool:
        return depth_in_loops[access.root] == depth_in_loops[node] and not access.is_repeated

    def reads_in_passing(node: Node, access: Access) -> bool:
        is_free = node.result in rescaled or (node.result in of_one_input and access.root not in hosts_reduction)
        return is_free and reads_once(node, access)

    def can_join(node: Node) -> bool:
        if node.has_effect or node.result in fusion.dense or depths[node.result] > _MAX_DEPTH:
            return False
        if node.result in read_in_place:
            return False
        pattern = node.primitive.pattern
        is_view = pattern is Pattern.VIEW and node.result not in parts_of_written
        if is_view or node.result in recomputed or (graph.is_on_gpu and widens_half(node)):
            return True
        if all(reads_in_passing(node, access) for access in accesses[node.result]):
            return True
        if node.result in centred and all(reads_once(node, access) for access in accesses[node.result]):
            return True
        access, *others = accesses[node.result]
        if others or access.is_repeated or depth_in_loops[access.root] > depth_in_loops[node]:
            return False
        if pattern is Pattern.REDUCE or pattern in _ANCHORS:
            is_taken = access.root in fusion.anchors or (pattern in _ANCHORS and access.root in hosts_reduction)
            return access.is_one_to_one and not is_taken
        return pattern not in (Pattern.SCATTER, Pattern.SEQUENTIAL)

    for node in reversed(graph.nodes):
        if isinstance(node.primitive, Concatenate) and len(node.operands) > _MOST_FUSED_PIECES and not graph.is_on_gpu:
            fusion.joined[node] = [_beneath_reshapes(piece) for piece in node.operands]
            fusion.dense.update([node.result, *fusion.joined[node]])
        if can_join(node):
            own, depth = accesses[node.result], depths[node.result] + 1
        else:
            own, depth = {Access(node)}, 0
            fusion.roots.append(node)
        if node.primitive.pattern is Pattern.REDUCE:
            hosts_reduction.update(access.root for access in own)
        elif node.primitive.pattern in _ANCHORS:
            (access,) = own
            fusion.anchors[access.root] = Anchor(node, tuple(view for view, _ in reversed(access.path)))
        if node.primitive.pattern is Pattern.MATMUL:
            source, must_be_dense = stored_source_of_left(node, parts_of_written, graph.is_on_gpu)
            fusion.left_sources[node] = source
            (fusion.dense if must_be_dense else read_in_place).add(source)
            if MatmulSpace.of(node, graph.is_on_gpu).right_index is None:
                fusion.dense.update(node.operands[1:])
        elif node.primitive.pattern is Pattern.CONVOLUTION:
            fusion.dense.update(buffers_read_whole(node))
        elif node.primitive.pattern is Pattern.SCATTER:
            fusion.dense.add(node.result)
        elif node.primitive.pattern in (Pattern.OPAQUE, Pattern.READ):
            fusion.dense.update(node.operands)
        elif node.primitive.pattern is Pattern.ATTENTION and graph.is_on_gpu:
            # Each block of queries reads the keys and values again, and only plain loads are fetched ahead.
            fusion.dense.update(_viewed(operand) for operand in node.args_named("key", "value"))
        for position, operand in enumerate(node.operands):
            accesses[operand].update(_through(access, node, position, graph.is_on_gpu) for access in own)
            depths[operand] = max(depths[operand], depth)
    fusion.roots.reverse()
    return fusion


def _beneath_reshapes(value: Value) -> Value:
    while value.node and isinstance(value.node.primitive, Reshape | StrictReshape):
        value = value.node.source
    return value


def _viewed(value: Value) -> Value:
    while value.node and value.node.primitive.pattern is Pattern.VIEW:
        value = value.node.source
    return value


def _slices_of_written(graph: Graph) -> set[Value]:
    """Finds the slices of a written cache. If anything must be stored, it is such a slice and not the whole cache."""
    readers = graph.read_counts()
    found: set[Value] = set()
    for node in graph.nodes:
        source = node.arg("x") if isinstance(node.primitive, Slice) and readers[node.arg("x")] == 1 else None
        if source in found or (source and source.node and isinstance(source.node.primitive, SliceScatter)):
            found.add(node.result)
    return found


def _depths_in_loops(graph: Graph) -> dict[Node, int]:
    """A loop's start reads its operands once, before the loop; its end reads them in every step."""
    depths, depth = {}, 0
    for node in graph.nodes:
        depths[node] = depth
        depth += node.change_of_depth
    return depths


def _through(access: Access, node: Node, position: int, is_on_gpu: bool) -> Access:
    """Returns how an operand is read, when the node's result is read by `access`."""
    operand = node.operands[position]
    if node.primitive.pattern is Pattern.POINTWISE and operand.sizes == node.result.sizes:
        return access
    return Access(
        access.root,
        (*access.path, (node, position)),
        access.is_repeated or (_repeats(node, position, operand) and (is_on_gpu or not _picks_few(node, position))),
        access.is_one_to_one and isinstance(node.primitive, Rearrangement),
    )


def _repeats(node: Node, position: int, operand: Value) -> bool:
    pattern = node.primitive.pattern
    if pattern is Pattern.ATTENTION:
        return product(operand.sizes[:-2]) != product(node.result.sizes[:-2]) or position >= 3
    if pattern is Pattern.POINTWISE or isinstance(node.primitive, Expand | Windows):
        return product(operand.sizes) != product(node.result.sizes)
    if pattern is Pattern.SCATTER:
        return 0 < position < len(node.operands) - 1  # The indices.
    return pattern in (Pattern.GATHER, Pattern.MATMUL, Pattern.CONVOLUTION)


def _picks_few(node: Node, position: int) -> bool:
    """Whether a gather takes one element of each row, as a loss does. Then the others need not be computed."""
    if node.primitive.pattern is not Pattern.GATHER or position != 0:
        return False
    taken, given = product(node.result.sizes), product(node.operands[0].sizes)
    return any(size != 1 and taken * size == given for size in node.operands[0].sizes)


def _centred_values(graph: Graph) -> set[Value]:
    """Finds values less their own mean or maximum. To subtract again is cheaper than to store them."""
    reduced = {node.source for node in graph.nodes if node.primitive.pattern is Pattern.REDUCE}
    differences = (node for node in graph.nodes if node.primitive is PRIMITIVES[sub] and len(node.operands) == 2)
    return {
        node.result
        for node in differences
        if node.operands[0] in reduced and node.operands[0].sizes == node.result.sizes != node.operands[1].sizes
    }


def _functions_of_one_input(graph: Graph) -> set[Value]:
    """Finds short pointwise chains on one input. Reading that input costs no more, so each kernel recomputes them."""
    chains: dict[Value, set[Value]] = {value: {value} for value in graph.inputs}
    for node in graph.nodes:
        operands = [x for x in node.operands if x.sizes or x in chains or (x.node and x.node.operands)]
        if node.primitive.pattern is Pattern.POINTWISE and operands and all(x in chains for x in operands):
            chain = {node.result}.union(*map(chains.__getitem__, operands))
            if len(chain) <= _MAX_RECOMPUTED and sum(value.node is None for value in chain) == 1:
                chains[node.result] = chain
    return set(chains)


def _rescaled_by_channel(graph: Graph) -> set[Value]:
    """Finds the images that are a few steps from an input or an output, each with a number for each channel.

    Training saves a batch norm's input. Reading that again costs less than storing a step, or an activation's mask.
    """
    steps = dict.fromkeys((*graph.inputs, *graph.outputs), 0)
    for node in graph.nodes:
        if not node.operands or (x := node.operands[0]) not in steps or len(x.sizes) < 3:
            continue
        others, by_channel = node.operands[1:], (x.sizes[1], *[1] * (len(x.sizes) - 2))
        is_scaled = node.primitive.operator in (add, sub, mul) and len(others) == 1
        is_scaled = is_scaled and others[0].sizes in (by_channel, (1, *by_channel)) and steps[x] < _MOST_RESCALINGS
        is_tested = isinstance(node.primitive, Elementwise) and node.result.dtype is DType.bool and not others
        if isinstance(node.primitive, Permute):
            steps.setdefault(node.result, steps[x])
        elif is_scaled or (is_tested and steps[x]):
            steps.setdefault(node.result, steps[x] + 1)
    return {value for value, count in steps.items() if count}


def _cheap_to_recompute(graph: Graph) -> dict[Value, int]:
    """Returns the masks and positions that are made from indices and constants alone, with what each costs."""
    costs: dict[Value, int] = {}
    for node in graph.nodes:
        if node.primitive.pattern in (Pattern.POINTWISE, Pattern.VIEW) and all(x in costs for x in node.operands):
            cost = sum(costs[x] for x in node.operands) + (node.primitive.pattern is Pattern.POINTWISE)
            is_real_arithmetic = isinstance(node.primitive, Elementwise) and node.result.dtype.is_floating_point
            if cost <= _MAX_RECOMPUTED and not is_real_arithmetic:
                costs[node.result] = cost
    return costs
