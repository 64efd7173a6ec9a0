"""Group norms of values whose channels lie last in memory."""

from __future__ import annotations

from anyshape.graph import Graph, Node, Value
from anyshape.ops import Pattern
from anyshape.ops.convolution import Convolution
from anyshape.ops.normalisation import Standardise
from anyshape.ops.pointwise import div
from anyshape.ops.reductions import sum_over
from anyshape.ops.views import Expand, Reshape, StrictReshape
from anyshape.shapes import Size, floor_div, product
from anyshape.tensor import Tensor

_KEEP_LAYOUT = (Pattern.POINTWISE, Pattern.CONCATENATE, Pattern.GATHER)


def images_of_group_norms(graph: Graph) -> dict[Node, Value]:
    """Finds the group norms of what is computed from a convolution, and so is stored with its channels last."""
    found: dict[Node, Value] = {}
    images: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.primitive, Standardise):
            if (image := _grouped_by(node)) and image in images:
                found[node] = image
                images.add(node.result)
        elif isinstance(node.primitive, Convolution):
            images.add(node.result)
        elif isinstance(node.primitive, Reshape | StrictReshape):
            if node.source in images and len(node.result.sizes) > 2 and _keeps_channels(node, found):
                images.add(node.result)
        elif node.primitive.pattern in _KEEP_LAYOUT and not images.isdisjoint(node.operands):
            images.add(node.result)
    return found


def _keeps_channels(reshape: Node, norms: dict[Node, Value]) -> bool:
    source = reshape.source
    return (norms.get(source.node, source) if source.node else source).sizes[:2] == reshape.result.sizes[:2]


def _grouped_by(norm: Node) -> Value | None:
    grouped = norm.arg("x")
    if not (grouped.node and isinstance(grouped.node.primitive, Reshape | StrictReshape)):
        return None
    image = grouped.node.source
    if len(grouped.sizes) != 3 or tuple(norm.arg("axes")) != (2,) or len(image.sizes) < 3:
        return None
    (batch, groups, length), channels = grouped.sizes, image.sizes[1]
    if not (isinstance(groups, int) and isinstance(channels, int) and groups and channels % groups == 0):
        return None
    is_by_channel = batch == image.sizes[0] and length == channels // groups * product(image.sizes[2:])
    return image if is_by_channel and image.dtype is image.dtype.arithmetic else None


def standardise_by_channel(image: Tensor, grouped: tuple[Size, ...], eps: float) -> Tensor:
    """Sums each channel over the image before each group, so that every pass runs along the channels."""
    (batch, groups, length), channels = grouped, image.sizes[1]
    split, each = (batch, groups, floor_div(channels, groups)), (batch, channels, *[1] * (image.ndim - 2))

    def mean_of_groups(x: Tensor) -> Tensor:
        totals = sum_over(Reshape.operator(sum_over(x, tuple(range(2, x.ndim))), split), (2,))
        return div(Reshape.operator(Expand.operator(totals, split), each), length)

    centred = image - mean_of_groups(image)
    return Reshape.operator(centred * (mean_of_groups(centred * centred) + eps).rsqrt(), grouped)
