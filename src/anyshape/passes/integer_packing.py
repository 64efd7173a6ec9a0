"""Gives a CPU's integer kernels the products whose weights are integers, and packs those weights for them."""

from __future__ import annotations

from anyshape.graph import Graph, Node, Tracer, Value
from anyshape.ops.convolution import Convolution
from anyshape.ops.indexing import Take
from anyshape.ops.joining import Concatenate
from anyshape.ops.matmul import Matmul
from anyshape.ops.pointwise import Convert, convert
from anyshape.ops.quantization import (
    LONGEST_SUM,
    UNSIGNED_OFFSET,
    Dequantize,
    IntegerConvolution,
    IntegerLayout,
    IntegerMatmul,
    PackIntegers,
    decoded,
)
from anyshape.ops.rules import replaced
from anyshape.ops.windows import Pad, Regroup
from anyshape.passes.decompose import decompose_weights
from anyshape.passes.half_precision import as_stored, widened_from
from anyshape.passes.matmuls import dequantized, weight_matmuls
from anyshape.passes.rebuild import Rebuilder, foldable_values
from anyshape.passes.redundancy import remove_dead_code
from anyshape.shapes import ShapeEnvironment, Size, product, round_up, symbols_of
from anyshape.tensor import DType, Tensor


def pack_integers(graph: Graph, layout: IntegerLayout) -> Graph:
    if not any(isinstance(node.primitive, Dequantize) or _may_be_exact(node) for node in graph.nodes):
        return graph
    fixed, rebuilder = foldable_values(graph), Rebuilder(graph)
    tracer = Tracer(ShapeEnvironment.without_examples((*graph.symbols, *graph.inner_symbols)), rebuilder.graph)
    exact: dict[Value, Tensor] = {}  # The int32 sums that each float64 product is converted from.
    matmuls = [dequantized(node.arg("right")) for node in weight_matmuls(graph)]
    heads = {pieces[0].arg("values") for pieces in matmuls if len(pieces) == 1}
    with tracer.active():
        for old, node in zip(graph.nodes, rebuilder, strict=True):
            tracer.line = node.at
            if isinstance(node.primitive, Take) and old.source in heads and node.source.dtype is not DType.uint8:
                if len(indices := node.arg("indices")) == 1 and 0 not in node.source.sizes:
                    rows = _looked_up(tracer.tensor_of(node.source), tracer.tensor_of(indices[0]), layout)
                    rebuilder.replace(tracer.value_of(rows))
                continue
            if isinstance(node.primitive, Convert) and (sums := exact.get(node.source)) is not None:
                if node.result.dtype in (DType.int32, DType.float32):  # These need not go through float64.
                    rebuilder.replace(tracer.value_of(convert(sums, node.result.dtype)))
                continue
            is_product = isinstance(node.primitive, Matmul | Convolution) and old.operands[1] in fixed
            if not is_product or 0 in node.result.sizes or not 0 < _depth_of(node) <= LONGEST_SUM:
                continue
            if _may_be_exact(node):
                sums = _exact(node, layout, rebuilder, tracer)
                rebuilder.replace(widened := tracer.value_of(convert(sums, DType.float64)))
                exact[widened] = sums
            elif (result := _rounding(node, layout, tracer)) is not None:
                rebuilder.replace(tracer.value_of(result))
    return decompose_weights(remove_dead_code(rebuilder.graph))


def _depth_of(node: Node) -> int:
    sizes = node.operands[1].sizes
    depth = sizes[-2] if isinstance(node.primitive, Matmul) else product(sizes[1:])
    return depth if isinstance(depth, int) and not symbols_of(*sizes) else 0


def _may_be_exact(node: Node) -> bool:
    """Whether it is a matmul of int8 tensors in float64, which is how a front end asks for exact sums."""
    if not isinstance(node.primitive, Matmul) or node.result.dtype is not DType.float64:
        return False
    return len(node.arg("right").sizes) == 2 and all(widened_from(x) is DType.int8 for x in node.operands)


def _exact(node: Node, layout: IntegerLayout, rebuilder: Rebuilder, tracer: Tracer) -> Tensor:
    left, right = (tracer.tensor_of(as_stored(x, rebuilder)) for x in node.operands)
    left = _with_size(left, -1, right.sizes[0])
    panels = _panels(convert(right.T, DType.int16) if layout.limits_pairs else right.T, layout)
    return IntegerMatmul.operator(left, panels, None, right.sizes[1], False)


def _rounding(node: Node, layout: IntegerLayout, tracer: Tracer) -> Tensor | None:
    pieces, x = dequantized(node.operands[1]), tracer.tensor_of(node.source)
    is_matmul = isinstance(node.primitive, Matmul)
    if not pieces or (len(node.operands[1].sizes) != 2 if is_matmul else node.arg("groups") != 1):
        return None
    values, scales = (
        Concatenate.operator(own, 0) if len(own) > 1 else own[0]
        for own in ([tracer.tensor_of(piece.arg(name)) for piece in pieces] for name in ("values", "scales"))
    )
    if values.dtype is DType.uint8 and not layout.multiplies_bytes:
        values = decoded(values)
    outputs, has_codes, equalizer = values.sizes[0], values.dtype is DType.uint8, pieces[0].arg("equalizer")
    panels = _panels(values if is_matmul else Regroup.operator(values, (outputs, product(values.sizes[1:]))), layout)
    x = _with_size(x, -1, node.operands[1].sizes[0]) if is_matmul else _with_size(x, 1, values.sizes[-1])
    if is_matmul:
        return IntegerMatmul.operator(x, panels, equalizer and tracer.tensor_of(equalizer), outputs, has_codes) * scales
    geometry = node.args_named("stride", "dilation", "before", "sizes")
    sums = IntegerConvolution.operator(x, panels, outputs, values.sizes[1:-1], *geometry)
    return sums * Regroup.operator(scales, (outputs, *[1] * (x.ndim - 2)))


def _looked_up(table: Tensor, index: Tensor, layout: IntegerLayout) -> Tensor:
    """Reads rows from the panels of the head that is tied to a table, so that memory holds the table once."""
    panels, index = _panels(table, layout), convert(index, DType.int64) % table.sizes[0]
    words = Take.operator(panels.transpose(1, 2), [index // layout.width, index % layout.width])
    rows = Regroup.operator(words, (*index.sizes, product(words.sizes[-2:]))).narrow(-1, 0, table.sizes[1])
    return convert(rows ^ UNSIGNED_OFFSET if rows.dtype is DType.uint8 else rows, table.dtype)


def _with_size(x: Tensor, axis: int, size: Size) -> Tensor:
    """The kernel needs a constant depth, where `x` may have a formula that a fact makes equal to it."""
    return x if x.sizes[axis] == size else Regroup.operator(x, replaced(x.sizes, axis % x.ndim, size))


def _panels(matrix: Tensor, layout: IntegerLayout) -> Tensor:
    rows, length = matrix.sizes
    if matrix.dtype is not DType.uint8:
        length = round_up(length, layout.depth_multiple)
    if matrix.dtype is DType.int8 and not layout.multiplies_bytes:
        matrix = convert(matrix, DType.int16)
    elif matrix.dtype is DType.int8 and layout.is_unsigned:
        matrix = convert(matrix, DType.uint8) ^ UNSIGNED_OFFSET
    if (sizes := (round_up(rows, layout.width), length)) != matrix.sizes:
        matrix = Pad.operator(matrix, (0, 0), sizes, 0)
    return PackIntegers.operator(matrix, layout.width)
