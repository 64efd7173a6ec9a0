"""The iteration space of the gradient of a convolution's weight, on a CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from anyshape.graph import Node
from anyshape.kernel import Source, loop_nest, unflatten
from anyshape.kernel.loops import Matrix, Patches, Store, WeightGradientKernel
from anyshape.kernel.scalar import Load
from anyshape.ops.windows import Slide
from anyshape.shapes import Size, Symbol, ceil_div, floor_div, loop_index, product, stride_of, substitute
from anyshape.tensor import Sizes

_WINOGRAD_CHANNELS = 8  # With fewer in a group, the transforms cost more than they save.


def lies_channels_last(image: Source) -> bool:
    """Whether the image is in memory, with the channels of each position adjacent."""
    index = loop_nest("i", image.sizes)[1]
    element, channel = image.at(index), index[1]
    return isinstance(element, Load) and (not isinstance(channel, Symbol) or stride_of(element.offset, channel) == 1)


def weight_gradient_kernel(
    node: Node, images: Sequence[Source], epilogue: Callable[..., Store]
) -> WeightGradientKernel:
    """`images` are the operands, which lie channels-last."""
    (x, gradient), groups, kernel = images, node.arg("groups"), node.arg("kernel")
    (batch, _, *sides), (stride, dilation, before) = gradient.sizes, node.args_named("stride", "dilation", "before")
    inputs, outputs = floor_div(x.sizes[1], groups), floor_div(gradient.sizes[1], groups)
    assert isinstance(inputs, int) and isinstance(outputs, int)

    def patches(taps: Sizes, steps: Sizes, side: int) -> Patches:
        counts = [ceil_div(length, side) for length in sides]
        step = loop_index("step", batch * product(counts))
        place = unflatten(step, (batch, *counts))
        of_image = _runs(x, place, list(map(Slide, taps, steps, dilation, before, counts)))
        return Patches(step, of_image, _runs(gradient, place, [Slide(side, side, 1, 0, count) for count in counts]))

    has_squares = (*kernel, *stride, *dilation) == (3, 3, 1, 1, 1, 1) and min(inputs, outputs) >= _WINOGRAD_CHANNELS
    part, group, column, row = map(loop_index, ("part", "group", "column", "row"), node.result.sizes)
    return WeightGradientKernel(
        part, group, column, row, groups, inputs, outputs, math.prod(kernel),
        patches(kernel, stride, 1), patches((4, 4), (2, 2), 2) if has_squares else None, tuple(sides),
        epilogue((part, group, column, row), part, group, column, row),
    )  # fmt: skip


def _runs(image: Source, place: Sequence[Size], slides: Sequence[Slide]) -> Matrix:
    """Returns the runs of channels in the window at that place."""
    taps, tap = loop_nest("tap", [slide.size for slide in slides])
    read = [at * s.step + k * s.dilation - s.before for at, k, s in zip(place[1:], tap, slides, strict=True)]
    axes = zip(read, image.sizes[2:], slides, strict=True)
    limits = tuple((at, length) for at, length, slide in axes if not slide.is_inside(length))
    # A tap in the padding has no element, so the views are resolved before the taps are put in.
    index = loop_nest("i", image.sizes)[1]
    element = image.at(index)
    assert isinstance(element, Load)
    pairs = zip(index, (place[0], 0, *read), strict=True)
    offset = substitute(element.offset, {loop: at for loop, at in pairs if isinstance(loop, Symbol)})
    return Matrix(element.buffer, offset, 0, 1, taps, limits)
