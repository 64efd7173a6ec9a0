"""The iteration spaces of the convolutions that a CPU does not run as a plain matmul."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.graph import Node, Value
from anyshape.kernel import Buffer, Index, Scalar, Source, build, unflatten
from anyshape.kernel.loops import (
    CorrelationKernel,
    DirectConvolutionKernel,
    Kernel,
    Store,
    TransposeKernel,
    Window,
    loads_of,
)
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Load, Reduce, walk
from anyshape.ops.direct_convolution import Correlate, WeightGradient
from anyshape.schedule.layouts import Placement, reads_channels_last
from anyshape.shapes import Size, Symbol, floor_div, loop_index, product, stride_of, symbols_of
from anyshape.tensor import DType, Sizes

_FEW_CHANNELS = 8  # Fewer leave too many lanes idle.

Sources = Callable[[Value], Source]


def convolution_kernel(node: Node, source: Sources, epilogue: Callable[..., Store]) -> Kernel:
    """`epilogue(index, *loops)` stores the element at that index, with its channels last if the last loop is theirs."""
    return (_correlation if isinstance(node.primitive, Correlate) else _direct)(node, source, epilogue)


def buffers_read_whole(node: Node) -> list[Value]:
    return [] if isinstance(node.primitive, Correlate | WeightGradient) else list(node.operands[1:])


def _windows(lengths: Sizes, counts: Sizes, *geometry: tuple[Size, ...]) -> tuple[Window, ...]:
    return tuple(
        Window(loop_index(f"place{axis}", length), loop_index(f"position{axis}", count), *slide)
        for axis, (length, count, *slide) in enumerate(zip(lengths, counts, *geometry, strict=True))
    )


def _buffer_of(dense: Source) -> Buffer:
    first = dense.at((0,) * len(dense.sizes))
    assert isinstance(first, Load)
    return first.buffer


def _direct(node: Node, source: Sources, epilogue: Callable[..., Store]) -> Kernel:
    x, panels, channels, groups, sizes = node.args_named("x", "panels", "channels", "groups", "sizes")
    windows = _windows(x.sizes[2:], sizes, *node.args_named("kernel", "stride", "dilation", "before"))
    inputs, outputs = panels.sizes[1] // product(node.arg("kernel")), channels // groups
    image, channel = loop_index("image", x.sizes[0]), loop_index("channel", groups * inputs)
    read, output = (image, channel, *(window.place for window in windows)), loop_index("output", channels)
    element, positions = source(x).at(read), [window.position for window in windows]
    is_wide = channels >= _FEW_CHANNELS
    is_channels_last = is_wide and reads_channels_last(element, read)
    in_lanes = is_wide and inputs == outputs == 1 and (is_channels_last or windows[-1].stride > 1)
    loops = (*positions, output) if is_channels_last or in_lanes else (output, *positions)
    store = epilogue((image, output, *positions), image, *loops)
    return DirectConvolutionKernel(
        image, channel, output, windows, groups, inputs, outputs, element, _buffer_of(source(panels)), store, in_lanes
    )


def _correlation(node: Node, source: Sources, epilogue: Callable[..., Store]) -> Kernel:
    """The weight's taps are the positions that are summed over, so the stride and the dilation change places."""
    x, weight, groups = node.args_named("x", "weight", "groups")
    windows = _windows(x.sizes[2:], weight.sizes[2:], *node.args_named("sizes", "dilation", "stride", "before"))
    inputs, images, taps, channels = node.result.sizes
    image, tap, channel = loop_index("image", inputs * images), loop_index("tap", taps), loop_index("channel", channels)
    own, batch = unflatten(image, (inputs, images))
    read = floor_div(channel, channels // groups) * inputs + own
    element = source(x).at((batch, read, *(window.place for window in windows)))
    factor = source(weight).at((channel, own, *(window.position for window in windows)))
    store = epilogue((own, batch, tap, channel), image, tap, channel)
    return CorrelationKernel(image, tap, channel, windows, element, factor, store)


def reindexed(element: Scalar, index: Index, sizes: Sizes) -> Source:
    """Returns the tensor that has this element at that index of loops."""

    def at(other: Index) -> Scalar:
        return Rewriter({old: new for old, new in zip(index, other, strict=True) if isinstance(old, Symbol)})(element)

    return Source(sizes, element.dtype, at)


def transposition(x: Source, target: Placement) -> TransposeKernel | None:
    """Returns a kernel that stores an image in the other layout than it is read in, if there is one that gains."""
    channels = x.sizes[1] if len(x.sizes) > 2 else 0
    if not isinstance(channels, int) or channels < _FEW_CHANNELS or x.dtype not in (DType.float32, DType.float64):
        return None
    batch, row = loop_index("batch", x.sizes[0]), loop_index("row", product(x.sizes[2:]))
    index = (batch, column := loop_index("column", channels), *unflatten(row, x.sizes[2:]))
    element, store = x.at(index), target.store(index, build.accumulated(x.dtype, batch, row, column))
    read, written = (row, column) if target.is_channels_last else (column, row)
    offsets = [load.offset for load in loads_of(element) if read in load.symbols]
    is_turned = any(written in symbols_of(at) for at in offsets) and all(stride_of(at, read) == 1 for at in offsets)
    if not is_turned or stride_of(store.offset, written) != 1 or any(isinstance(x, Reduce) for x in walk(element)):
        return None
    return TransposeKernel(batch, row, column, element, store)
