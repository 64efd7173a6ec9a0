"""Packs weights into the panels that a matmul reads. Weights in half precision or int8 stay so."""

from __future__ import annotations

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
from anyshape.shapes import Size, floor_div, product, specialise, symbols_of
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
            x, weight = node.operands
            panels, geometry = packed(_as_matrices(rebuilder, node, weight)), _geometry_of(node)
            outputs, inputs = floor_div(weight.sizes[0], node.arg("groups")), weight.sizes[1]
            uses_winograd = suits_winograd(specialise(inputs), specialise(outputs), *geometry[:3])
            if uses_winograd and old.arg("weight") in fixed and is_worth_keeping_transformed(panels):
                transformed = transformed_panels(rebuilder, panels, specialise(inputs))
                result = rebuilder.emit(ConvolveTransformed, x, panels, transformed, weight.sizes[0], *geometry)
            else:
                # AMX is quicker than Winograd's squares, which a convolution with joined taps no longer suits.
                on_amx = processor.multiplies_bfloat16 and all(map(holds_bfloat16, node.operands))
                result = _convolve_panels(rebuilder, node, x, panels, joins_taps=on_amx and uses_winograd)
            rebuilder.replace(result)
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
    for node in filter(is_packed_convolution, rebuilder):
        x, weight = (as_half(operand, rebuilder) for operand in node.operands)
        x, weight = (x, weight) if x.dtype is weight.dtype else node.operands
        matrices = _as_matrices(rebuilder, node, weight)
        panels = rebuilder.emit(PackPanels, matrices, matrices.sizes[-1])
        rebuilder.replace(_convolve_panels(rebuilder, node, x, panels))
    return share_common_subexpressions(remove_dead_code(rebuilder.graph))


def _geometry_of(node: Node) -> list[Any]:
    return [node.arg("weight").sizes[2:], *node.args_named("stride", "dilation", "before", "sizes")]


def _as_matrices(rebuilder: Rebuilder, node: Node, weight: Value) -> Value:
    """Returns a convolution's weight as `[group, tap and input channel, output channel]`."""
    (channels, inputs, *kernel), groups = weight.sizes, node.arg("groups")
    by_group = rebuilder.emit(Regroup, weight, (groups, channels // groups, inputs, product(kernel)))
    by_tap = rebuilder.emit(Permute, by_group, (0, 3, 2, 1))
    return rebuilder.emit(Regroup, by_tap, (groups, product(kernel) * inputs, channels // groups))


def _convolve_panels(rebuilder: Rebuilder, node: Node, x: Value, panels: Value, joins_taps: bool = False) -> Value:
    (channels, inputs, *_), (kernel, *geometry) = node.arg("weight").sizes, _geometry_of(node)
    can_join = node.arg("groups") == 1 and kernel[-1] != 1 and node.arg("dilation")[-1] == 1
    if can_join and (joins_taps or inputs < _SHORT_RUN):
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
