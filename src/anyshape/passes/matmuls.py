"""Rewrites of matmuls: merging those of one input, finding those by a vector, and moving transposes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator
from dataclasses import replace

from anyshape.graph import Graph, Node, Value
from anyshape.ops.joining import Concatenate
from anyshape.ops.matmul import Matmul
from anyshape.ops.pointwise import Convert, add, mul
from anyshape.ops.quantization import Dequantize
from anyshape.ops.reductions import sum_over
from anyshape.ops.views import Permute, Slice
from anyshape.ops.windows import Regroup
from anyshape.passes.rebuild import Rebuilder, foldable_nodes, foldable_values
from anyshape.passes.redundancy import remove_dead_code
from anyshape.shapes import product, total
from anyshape.tensor import DType, TensorType

_LARGEST_GPU_WEIGHT = 8 << 20  # In bytes. A larger one hides its launch, and is not worth a second copy.


def merge_sibling_matmuls(graph: Graph) -> Graph:
    """`x @ a` and `x @ b` become slices of `x @ cat(a, b)`, which reads `x` and wakes the threads once.

    The weights are concatenated once, during prepacking.
    On a GPU, the bias additions and conversions that follow them are merged too, since each would cost a launch.
    """
    early = dict.fromkeys(foldable_nodes(graph))  # Every sibling's weight must exist before the first sibling.
    graph = replace(graph, nodes=[*early, *(node for node in graph.nodes if node not in early)])
    alike: dict[Hashable, list[list[Node]]] = defaultdict(list)
    branches = graph.branches()
    for layer in _gpu_layers(graph) if graph.is_on_gpu else ([node] for node in weight_matmuls(graph)):
        steps = ((step.primitive, step.result.dtype, step.operands[-1].dtype) for step in layer)
        alike[layer[0].arg("left"), _narrow_kind(layer[0].arg("right")), branches[layer[0]], *steps].append(layer)
    families = {layer[-1]: family for family in alike.values() if len(family) > 1 for layer in family}
    rebuilder = Rebuilder(graph)
    merged: dict[Node, Value] = {}
    for old, node in zip(graph.nodes, rebuilder, strict=True):
        if family := families.get(old):
            ends = [layer[-1] for layer in family]
            if ends[0] not in merged:
                merged[ends[0]] = _merged(family, rebuilder)
            *rows, columns = node.result.sizes
            start = total(end.result.sizes[-1] for end in ends[: ends.index(old)])
            rebuilder.replace(rebuilder.emit(Slice, merged[ends[0]], len(rows), start, columns, 1))
    return rebuilder.graph


def weight_matmuls(graph: Graph) -> list[Node]:
    """Returns the matmuls that run at each call and whose right side is a matrix made from weights alone."""
    fixed = foldable_values(graph)
    matmuls = (node for node in graph.nodes if isinstance(node.primitive, Matmul) and node.result not in fixed)
    return [node for node in matmuls if node.arg("right") in fixed and len(node.arg("right").sizes) == 2]


def _narrow_kind(matrix: Value) -> Hashable:
    """Returns what sibling matmuls must have in common for one integer kernel to serve them."""
    pieces = dequantized(matrix)
    return (pieces[0].arg("values").dtype, pieces[0].arg("equalizer")) if pieces else None


def dequantized(weight: Value) -> list[Node]:
    """Returns the nodes that give a product's weight, if it is read as `narrow` leaves it, or as a merge of those."""
    if weight.node and isinstance(weight.node.primitive, Concatenate) and weight.node.arg("axis") == 1:
        kinds = set(map(_narrow_kind, weight.node.operands))
        is_alike = len(kinds) == 1 and None not in kinds and len(weight.sizes) == 2
        return [node for piece in weight.node.operands for node in dequantized(piece)] if is_alike else []
    view, rank = weight.node, len(weight.sizes)
    axes = (1, 0) if rank == 2 else (0, rank - 1, *range(1, rank - 1))
    node = view.source.node if view and isinstance(view.primitive, Permute) and view.arg("axes") == axes else None
    return [node] if node and isinstance(node.primitive, Dequantize) else []


def _gpu_layers(graph: Graph) -> Iterator[list[Node]]:
    """Yields each matmul by a small weight, with the bias additions and conversions that alone read its result."""
    fixed, counts = foldable_values(graph), graph.read_counts()
    only_reader = {x: node for node in graph.nodes for x in node.operands if counts[x] == 1}
    for matmul in weight_matmuls(graph):
        size, layer = product(matmul.arg("right").sizes) * matmul.arg("right").dtype.itemsize, [matmul]
        while (step := only_reader.get(layer[-1].result)) and _extends(step, layer[-1].result, fixed):
            layer.append(step)
        if isinstance(size, int) and size <= _LARGEST_GPU_WEIGHT:
            yield layer


def _extends(step: Node, result: Value, fixed: Container[Value]) -> bool:
    if step.primitive.operator is add and step.arg("x") is result:
        return step.arg("other") in fixed and step.arg("other").sizes == result.sizes[-1:]
    return isinstance(step.primitive, Convert)


def _merged(family: list[list[Node]], rebuilder: Rebuilder) -> Value:
    result = rebuilder.new_value(family[0][0].arg("left"))
    sizes = (*family[0][0].result.sizes[:-1], total(layer[0].result.sizes[-1] for layer in family))
    for steps in zip(*family, strict=True):
        (option,) = steps[0].options  # It is a weight, a bias or a dtype.
        if isinstance(option, Value):
            pieces = tuple(rebuilder.new_value(step.operands[-1]) for step in steps)
            option = rebuilder.emit(Concatenate, pieces, len(option.sizes) - 1)
        result = rebuilder.emit(steps[0].primitive, result, option, kind=TensorType(sizes, steps[0].result.dtype))
    return result


def recognise_matrix_by_vector(graph: Graph) -> Graph:
    """`(x * vector).sum(-1)`, as `x @ vector` is traced, becomes a matmul, which takes several rows at a time.

    If `x` is computed, the sum is left to fuse with that.
    """
    if graph.is_on_gpu or not any(map(_matrix_and_vector, graph.nodes)):
        return graph
    readers, fixed, rebuilder = graph.read_counts(), foldable_values(graph), Rebuilder(graph)
    for old, _ in zip(graph.nodes, rebuilder, strict=True):
        if (factors := _matrix_and_vector(old)) and readers[old.source] == 1 and factors[1] not in fixed:
            column = rebuilder.emit(Regroup, rebuilder.new_value(factors[1]), (*factors[1].sizes, 1))
            rebuilder.replace(rebuilder.emit(Matmul, factors[0], column, kind=old.result.type))
    return remove_dead_code(rebuilder.graph)


def _matrix_and_vector(node: Node) -> list[Value] | None:
    terms = node.source.node if node.primitive.operator is sum_over else None
    if terms is None or terms.primitive.operator is not mul or len(terms.operands) != 2:
        return None
    x, vector = terms.operands
    fits = len(x.sizes) > 1 and node.arg("axes") == (len(x.sizes) - 1,) and vector.sizes == x.sizes[-1:]
    return (
        [x, vector] if fits and x.node is None and x.dtype is vector.dtype in (DType.float32, DType.float64) else None
    )


def transpose_matmuls(graph: Graph) -> Graph:
    """`(a @ b).mT`, as in a linear layer's weight gradient, becomes `b.mT @ a.mT`, which stores whole vectors."""
    readers = graph.read_counts()
    rebuilder = Rebuilder(graph)
    for old, node in zip(graph.nodes, rebuilder, strict=True):
        matmul = node.arg("x").node if isinstance(node.primitive, Permute) and readers[old.arg("x")] == 1 else None
        if matmul and isinstance(matmul.primitive, Matmul) and node.arg("axes") == last_two_swapped(node.result):
            left, right = (rebuilder.emit(Permute, x, last_two_swapped(x)) for x in matmul.operands)
            rebuilder.replace(rebuilder.emit(Matmul, right, left, kind=node.result.type))
    return rebuilder.graph


def last_two_swapped(value: Value) -> tuple[int, ...]:
    rank = len(value.sizes)
    return (*range(rank - 2), rank - 1, rank - 2)
