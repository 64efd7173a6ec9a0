"""Packs weights into the panels that a matmul reads. Weights in half precision or int8 stay so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from anyshape.graph import Graph, Node, Value
from anyshape.ops.convolution import Convolution, ConvolvePanels, ConvolveTransformed, is_depthwise
from anyshape.ops.direct_convolution import is_direct
from anyshape.ops.matmul import MatmulPanels, PackPanels
from anyshape.ops.pointwise import Convert
from anyshape.ops.quantization import IntegerLayout
from anyshape.ops.views import Permute
from anyshape.ops.windows import Pad, Regroup, Slide, Windows
from anyshape.passes.half_precision import as_half, as_stored, holds_bfloat16
from anyshape.passes.matmuls import weight_matmuls
from anyshape.passes.rebuild import Rebuilder, foldable_values
from anyshape.passes.redundancy import remove_dead_code, share_common_subexpressions
from anyshape.passes.winograd import is_worth_keeping_transformed, suits_winograd, transformed_panels
from anyshape.shapes import Size, product, symbols_of
from anyshape.tensor import DType

_FEW_COLUMNS = 8
_SHORT_RUN = 16  # Fewer channels cost more to find than to multiply.


class Processor(Protocol):
    """What packing needs to know of the target."""

    @property
    def integer_layout(self) -> IntegerLayout: ...

    @property
    def multiplies_bfloat16(self) -> bool: ...

    def panel_width(self, dtype: DType, columns: Size) -> int: ...


def is_packed_convolution(node: Node) -> bool:
    """Whether the node is a convolution that is not decomposed. Its weight is packed, at every call if need be."""
    if not isinstance(node.primitive, Convolution):
        return False
    x, weight, groups = node.args_named("x", "weight", "groups")
    is_plain = not symbols_of(groups, *weight.sizes) and 0 not in x.sizes
    return is_plain and weight.dtype.is_floating_point and not is_depthwise(weight, groups)


def is_direct_convolution(node: Node) -> bool:
    """Whether the node is a convolution that a CPU runs without a matmul."""
    return isinstance(node.primitive, Convolution) and is_direct(*node.args)


def pack_weights(graph: Graph, processor: Processor) -> Graph:
    eligible, fixed = set(filter(_fills_a_tile, weight_matmuls(graph))), foldable_values(graph)
    rebuilder = Rebuilder(graph)

    def packed(matrix: Value, keeps_int8: bool = False) -> Value:
        stored = (as_stored if keeps_int8 else as_half)(matrix, rebuilder)
        return rebuilder.emit(PackPanels, stored, processor.panel_width(matrix.dtype, matrix.sizes[-1]))

    for old, node in zip(graph.nodes, rebuilder, strict=True):
        if old in eligible:
            left, right = node.args_named("left", "right")
            rebuilder.replace(
                rebuilder.emit(MatmulPanels, left, packed(right, right.dtype is DType.float32), right.sizes[1])
            )
        elif is_packed_convolution(node):
            on_amx = processor.multiplies_bfloat16 and all(map(holds_bfloat16, node.operands))
            is_fixed = old.arg("weight") in fixed
            rebuilder.replace(_convolve_panels(rebuilder, packed, node, *node.operands, is_fixed, on_amx))
    return share_common_subexpressions(remove_dead_code(rebuilder.graph))


def _fills_a_tile(matmul: Node) -> bool:
    """A few long columns are better multiplied with the depth in the lanes, which needs no panels."""
    depth, columns = matmul.arg("right").sizes
    return not (isinstance(depth, int) and isinstance(columns, int) and 0 < columns <= min(_FEW_COLUMNS, depth // 16))


def pack_convolutions(graph: Graph) -> Graph:
    """Packs convolutions for a GPU, which takes one panel of all the channels, and a half-precision image too."""
    if not any(map(is_packed_convolution, graph.nodes)):
        return graph
    rebuilder = Rebuilder(graph)

    def packed(matrix: Value) -> Value:
        return rebuilder.emit(PackPanels, matrix, matrix.sizes[-1])

    for node in filter(is_packed_convolution, rebuilder):
        x, weight = (as_half(operand, rebuilder) for operand in node.operands)
        factors = (x, weight) if x.dtype is weight.dtype else node.operands
        rebuilder.replace(_convolve_panels(rebuilder, packed, node, *factors))
    return share_common_subexpressions(remove_dead_code(rebuilder.graph))


def _convolve_panels(
    rebuilder: Rebuilder,
    packed: Callable[[Value], Value],
    node: Node,
    x: Value,
    weight: Value,
    is_fixed: bool = False,
    on_amx: bool = False,
) -> Value:
    channels, inputs, *kernel = weight.sizes
    groups, *geometry = node.args_named("groups", "stride", "dilation", "before", "sizes")
    by_group = rebuilder.emit(Regroup, weight, (groups, channels // groups, inputs, product(kernel)))
    by_tap = rebuilder.emit(Permute, by_group, (0, 3, 2, 1))
    panels = packed(rebuilder.emit(Regroup, by_tap, (groups, product(kernel) * inputs, channels // groups)))
    uses_winograd = suits_winograd(inputs, channels // groups, tuple(kernel), *geometry[:2])
    if uses_winograd and is_fixed and is_worth_keeping_transformed(panels):
        transformed = transformed_panels(rebuilder, panels, inputs)
        return rebuilder.emit(ConvolveTransformed, x, panels, transformed, channels, tuple(kernel), *geometry)
    has_few_channels = groups == 1 and isinstance(inputs, int) and inputs < _SHORT_RUN
    # AMX is quicker than Winograd's squares, and a convolution with joined taps no longer suits those.
    if (
        (has_few_channels or (on_amx and uses_winograd and groups == 1))
        and kernel[-1] != 1
        and node.arg("dilation")[-1] == 1
    ):
        x, kernel, geometry = _with_last_taps_as_channels(x, kernel, geometry, rebuilder)
    return rebuilder.emit(ConvolvePanels, x, panels, channels, tuple(kernel), *geometry)


def _with_last_taps_as_channels(
    x: Value, kernel: list[Any], geometry: list[Any], rebuilder: Rebuilder
) -> tuple[Value, list[Any], list[Any]]:
    """In a padded copy with its channels last, the taps along the last axis are adjacent: they make one run."""
    emit, rank, channels = rebuilder.emit, len(x.sizes), x.sizes[1]
    slide = Slide(kernel[-1], *(each[-1] for each in geometry))
    padded = emit(Pad, x, (slide.before,), (slide.span,), 0)
    copy = emit(Convert, emit(Permute, padded, (0, *range(2, rank), 1)), x.dtype)
    rows = emit(Regroup, copy, (*copy.sizes[:-2], slide.span * channels))
    runs = emit(Windows, rows, rank - 2, slide.windows, slide.size * channels, slide.step * channels, 1)
    stride, dilation, before, sizes = geometry
    geometry = [(*stride[:-1], 1), dilation, (*before[:-1], 0), sizes]
    return emit(Permute, runs, (0, rank - 1, *range(1, rank - 1))), [*kernel[:-1], 1], geometry
