"""Convolution over one, two or three axes, and its transpose."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.matmul import Matmul, unpacked
from anyshape.ops.pointwise import Convert, convert
from anyshape.ops.reductions import sum_over
from anyshape.ops.rules import require_equal, require_not_bool, require_same_dtype
from anyshape.ops.views import Slice
from anyshape.ops.windows import (
    Pad,
    Regroup,
    Slide,
    Windows,
    for_each_axis,
    overlapped,
    reach,
    require_windows,
    slide_over,
    taps_first,
    windows_of,
)
from anyshape.shapes import (
    Size,
    all_of,
    any_of,
    eq,
    floor_div,
    ge,
    gt,
    known,
    le,
    lt,
    mod,
    product,
    require,
    symbols_of,
    total,
)
from anyshape.tensor import Array, Sizes, Tensor, TensorType, Typed
from anyshape.tensor.options import CUDA

Steps = tuple[int, ...]
regroup = Regroup.operator
_NARROW, _SHALLOW = 6, 128  # Channels in a group.
_MOST_TAPS = 128  # In the kernel for a weight's gradient, each has a plane of scratch memory.
_LARGEST_WINDOW, _LARGEST_STRIDE = 1 << 14, 8


@primitive(
    "prim::convolution(Tensor x, Tensor weight, SymInt groups, int[] stride, int[] dilation, SymInt[] before,"
    " SymInt[] sizes) -> Tensor"
)
class Convolution(Primitive):
    """A batched convolution with no bias. `sizes` are the result's spatial sizes, and `x` is padded with zeros."""

    pattern = Pattern.DECOMPOSED

    def shape(self, x: Typed, weight: Typed, groups: Size, *geometry: Sizes) -> TensorType:
        return TensorType((x.sizes[0], weight.sizes[0], *geometry[-1]), x.dtype)

    def reference(self, result: TensorType, x: Array, weight: Array, groups: int, *geometry: Steps) -> Array:
        (batch, _, *lengths), (outputs, inputs, *kernel), sizes = x.shape, weight.shape, geometry[-1]
        axes = list(zip(lengths, kernel, *geometry, strict=True))
        margins = [(before, max((n - 1) * s + (k - 1) * d + 1 - before - had, 0)) for had, k, s, d, before, n in axes]
        padded = np.pad(x, [(0, 0), (0, 0), *margins])
        steps = [(d * apart, s * apart) for (_, _, s, d, _, _), apart in zip(axes, padded.strides[2:], strict=True)]
        strides = (*padded.strides[:2], *(tap for tap, _ in steps), *(window for _, window in steps))
        patches = np.lib.stride_tricks.as_strided(padded, (*x.shape[:2], *kernel, *sizes), strides, writeable=False)
        depth = inputs * math.prod(kernel)
        columns = patches.reshape(batch, groups, depth, math.prod(sizes))
        return np.matmul(weight.reshape(groups, outputs // groups, depth), columns).reshape(batch, outputs, *sizes)

    def decompose(self, x: Tensor, weight: Tensor, groups: Size, *geometry: Any) -> Tensor:
        slides = _slides(weight, *geometry)
        if is_depthwise(weight, groups):
            products = _depthwise(x, weight, slides)
        elif all(slide.size == 1 and slide.step == 1 for slide in slides):
            products = _grouped_product(_by_group(weight, groups), _columns(x, weight, groups, slides))
        else:
            products = _over_flat_planes(x, weight, groups, slides)
        return regroup(products, (x.sizes[0], weight.sizes[0], *geometry[-1]))

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, x: Tensor, weight: Tensor, groups: Size, *geometry: Any
    ) -> Tensor:
        slides = _slides(weight, *geometry)
        if position == 0:
            is_fixed = not symbols_of(*weight.sizes[2:])  # A kernel as large as an image would be mostly padding.
            if is_fixed and groups == 1 and all(slide.step == 1 for slide in slides) and _pads_little(slides):
                return _with_flipped_weight(gradient, weight, groups, slides, x.sizes[2:])
            return _transposed(gradient, weight, groups, slides, x.sizes[2:])
        is_plain, inputs = _is_plain_on_cpu(weight, groups), weight.sizes[1]
        is_few = (groups != 1 or inputs == 1) and is_narrow(inputs, _outputs(weight, groups))
        is_few = is_few and spans_little(1, weight.sizes[2:], *geometry[:2])
        is_long = sums_positions(inputs, gradient.transpose(0, 1), groups, weight.sizes[2:])
        if is_plain and (is_few or is_long):
            return _by_changing_places(gradient, x, weight, groups, *geometry)
        if is_plain or (groups == 1 and slides[-1].dilation == 1):
            return _of_wide_weight(gradient, x, groups, slides)
        products = Matmul.operator(_rows(gradient, weight, groups), _columns(x, weight, groups, slides).mT)
        return regroup(sum_over(products, [0]), weight.sizes)


@primitive(
    "prim::convolve_panels(Tensor x, Tensor panels, int channels, int[] kernel, int[] stride, int[] dilation,"
    " SymInt[] before, SymInt[] sizes) -> Tensor"
)
class ConvolvePanels(Primitive):
    """A convolution whose weight was packed from `[group, tap and input channel, output channel]`."""

    pattern = Pattern.MATMUL

    def shape(self, x: Typed, panels: Typed, channels: int, *geometry: Sizes) -> TensorType:
        return TensorType((x.sizes[0], channels, *geometry[-1]), x.dtype.arithmetic)

    def reference(
        self, result: TensorType, x: Array, panels: Array, channels: int, kernel: Steps, *geometry: Steps
    ) -> Array:
        groups = len(panels)
        by_tap = unpacked(panels, channels // groups).mT.reshape(channels, *kernel, x.shape[1] // groups)
        return Convolution().reference(result, x, np.moveaxis(by_tap, -1, 1).astype(x.dtype), groups, *geometry)


@primitive(
    "prim::convolve_transformed(Tensor x, Tensor panels, Tensor transformed, int channels, int[] kernel, int[] stride,"
    " int[] dilation, SymInt[] before, SymInt[] sizes) -> Tensor"
)
class ConvolveTransformed(ConvolvePanels):
    """The same, for a kernel that also reads the panels after Winograd's transform."""

    def shape(self, x: Typed, panels: Typed, *others: Any) -> TensorType:
        return super().shape(x, panels, *others[1:])

    def reference(self, result: TensorType, x: Array, panels: Array, *others: Any) -> Array:
        return super().reference(result, x, panels, *others[1:])


def is_depthwise(weight: Typed, groups: Size) -> bool:
    return weight.sizes[1] == 1 and groups != 1


def is_narrow(*channels: Size) -> bool:
    """Whether groups with these numbers of channels would leave much of a matmul's tile idle."""
    return all(isinstance(count, int) and count <= _NARROW for count in channels)


def spans_little(channels: Size, kernel: Sizes, stride: Steps, dilation: Steps) -> bool:
    """Whether the patch that a few neighbouring results read fits in the cache."""
    span = channels * product(map(reach, kernel, dilation))
    return isinstance(span, int) and 0 < span <= _LARGEST_WINDOW and max(stride) <= _LARGEST_STRIDE


def sums_positions(images: Size, weight: Typed, groups: Size, sizes: Sizes) -> bool:
    """Whether a convolution has the form of a weight's gradient: a few results, each a sum of varying length."""
    taps, is_fixed = product(sizes), not symbols_of(images, weight.sizes[0], groups)
    is_image = bool(symbols_of(*weight.sizes[1:])) and product(weight.sizes[2:]) != 1
    return is_fixed and is_image and isinstance(taps, int) and 0 < taps <= _MOST_TAPS


def _outputs(weight: Tensor, groups: Size) -> Size:
    return floor_div(weight.sizes[0], groups)


def _is_plain_on_cpu(weight: Tensor, groups: Size) -> bool:
    """Whether to choose the forms that suit a CPU. Any form is right on any device."""
    device = weight.device if weight._traced is None else weight._traced.tracer.graph.device
    return not symbols_of(groups, *weight.sizes) and weight.dtype.is_floating_point and not device.startswith(CUDA)


def _slides(weight: Tensor, *geometry: Any) -> list[Slide]:
    return list(map(Slide, weight.sizes[2:], *geometry))


def _by_group(weight: Tensor, groups: Size) -> Tensor:
    return regroup(weight, (groups, floor_div(weight.sizes[0], groups), product(weight.sizes[1:])))


def _rows(x: Tensor, weight: Tensor, groups: Size) -> Tensor:
    """Reshapes a tensor with a channel for each row of the weight to `[batch, group, channel, position]`."""
    return regroup(x, (x.sizes[0], groups, floor_div(weight.sizes[0], groups), product(x.sizes[2:])))


def _columns(x: Tensor, weight: Tensor, groups: Size, slides: Sequence[Slide]) -> Tensor:
    """Returns im2col as a view, `[batch, group, channel and tap, window]`, which the matmul reads by panels."""
    patches = taps_first(windows_of(x, slides), len(slides))
    return regroup(patches, (x.sizes[0], groups, product(weight.sizes[1:]), product(s.windows for s in slides)))


def _of_wide_weight(gradient: Tensor, x: Tensor, groups: Size, slides: Sequence[Slide]) -> Tensor:
    """Returns the weight's gradient, by a matmul for each group and tap over copies with their channels last.

    Unless the last axis is dilated, its taps are adjacent, and they join the channels as columns.
    """
    batch, rank, last, kernel = x.sizes[0], len(slides), slides[-1], [slide.size for slide in slides]
    inputs, outputs = floor_div(x.sizes[1], groups), floor_div(gradient.sizes[1], groups)

    def with_channels_last(image: Tensor, channels: Size) -> Tensor:
        by_group = regroup(image, (batch, groups, channels, *image.sizes[2:]))
        return Convert.operator(by_group.permute([1, 0, *range(3, 3 + rank), 2]), image.dtype)

    runs = with_channels_last(Pad.operator(x, [s.before for s in slides], [s.span for s in slides], 0), inputs)
    apart, joined = (slides[:-1], last.size) if last.dilation == 1 else (slides, 1)
    if last.dilation == 1:
        runs = regroup(runs, (*runs.sizes[:-2], last.span * inputs))
        runs = Windows.operator(runs, rank + 1, last.windows, last.size * inputs, last.step * inputs, 1)
    for axis, slide in reversed(list(enumerate(apart, 2))):
        runs = Windows.operator(runs, axis, slide.windows, slide.size, slide.step, slide.dilation)
    taps = range(3, 3 + 2 * len(apart), 2)
    by_tap = runs.permute([0, *taps, *(axis for axis in range(1, runs.ndim) if axis not in taps)])
    positions = batch * product(slide.windows for slide in slides)
    right = regroup(by_tap, (groups, product(kernel[: len(apart)]), positions, joined * inputs))
    left = regroup(with_channels_last(gradient, outputs), (groups, 1, positions, outputs)).mT
    products = regroup(Matmul.operator(left, right), (*right.sizes[:2], outputs, joined, inputs))
    return regroup(products.permute([0, 2, 4, 1, 3]), (groups * outputs, inputs, *kernel))


def _by_changing_places(gradient: Tensor, x: Tensor, weight: Tensor, groups: Size, *geometry: Any) -> Tensor:
    """Returns the weight's gradient as a convolution by the result's, in which images and channels change places."""
    (stride, dilation, before, _), batch, (_, inputs, *kernel) = geometry, x.sizes[0], weight.sizes
    by_group = regroup(x, (batch, groups, inputs, *x.sizes[2:])).transpose(0, 2)
    images = regroup(by_group, (inputs, groups * batch, *x.sizes[2:]))
    return Convolution.operator(images, gradient.transpose(0, 1), groups, dilation, stride, before, kernel).transpose(
        0, 1
    )


def _grouped_product(matrices: Tensor, columns: Tensor) -> Tensor:
    if matrices.dtype.is_floating_point:
        return Matmul.operator(matrices, columns)
    terms = regroup(matrices, (*matrices.sizes, 1)) * regroup(columns, (*columns.sizes[:2], 1, *columns.sizes[2:]))
    return regroup(sum_over(terms, [3]), (*terms.sizes[:3], terms.sizes[4]))


def _over_flat_planes(x: Tensor, weight: Tensor, groups: Size, slides: Sequence[Slide]) -> Tensor:
    """Convolves by a matmul whose columns are contiguous. Those of `_columns` would need divisions and gathers.

    The padded image is split into one plane for each remainder of the stride. In a flattened plane, a tap is a fixed
    shift. The windows that this adds, which run over the end of a row, are cut from the result.
    """
    (batch, channels), rank = x.sizes[:2], len(slides)
    steps = [slide.step for slide in slides]
    shifts = [floor_div((slide.size - 1) * slide.dilation, slide.step) + 1 for slide in slides]
    plane = [slide.windows + count - 1 for slide, count in zip(slides, shifts, strict=True)]
    pitches = [product(plane[axis + 1 :]) for axis in range(rank)]
    blocks = [Slide(slide.step, slide.step, 1, slide.before, n) for slide, n in zip(slides, plane, strict=True)]
    dealt = taps_first(windows_of(x, blocks), rank)
    # One more row, for the added windows to read.
    planes = Pad.operator(dealt, [0] * rank, [plane[0] + 1, *plane[1:]], 0)
    flat = regroup(planes, (batch, channels, *steps, product(planes.sizes[-rank:])))
    length = slides[0].windows * pitches[0]
    for axis, (count, pitch) in enumerate(zip(shifts, pitches, strict=True)):
        later = total((n - 1) * apart for n, apart in zip(shifts[axis + 1 :], pitches[axis + 1 :], strict=True))
        flat = Windows.operator(flat, flat.ndim - 1, count, length + later, pitch, 1)
    paired = flat.permute([0, 1, *(2 + axis + half for axis in range(rank) for half in (rank, 0)), flat.ndim - 1])
    taps = regroup(
        paired, (batch, channels, *(count * step for count, step in zip(shifts, steps, strict=True)), length)
    )
    for axis, slide in enumerate(slides, 2):
        taps = Slice.operator(taps, axis, 0, slide.size, slide.dilation)
    columns = regroup(taps, (batch, groups, product(weight.sizes[1:]), length))
    result = _grouped_product(_by_group(weight, groups), columns)
    result = regroup(result, (batch, weight.sizes[0], slides[0].windows, *plane[1:]))
    for axis, slide in enumerate(slides, 2):
        result = Slice.operator(result, axis, 0, slide.windows, 1)
    return result


def _depthwise(x: Tensor, weight: Tensor, slides: Sequence[Slide]) -> Tensor:
    """Convolves by multiplying and summing. With one channel a group, a matmul would use each panel for one row."""
    (batch, channels), rank = x.sizes[:2], len(slides)
    patches = taps_first(windows_of(x, slides), rank)
    filters = regroup(weight, (channels, floor_div(weight.sizes[0], channels), *weight.sizes[2:], *[1] * rank))
    # A copy with the channels last, as an image that came from another convolution has them.
    filters = Convert.operator(filters.movedim(0, -1), filters.dtype).movedim(-1, 0)
    return sum_over(regroup(patches, (batch, channels, 1, *patches.sizes[2:])) * filters, [*range(3, 3 + rank)])


def _pads_little(slides: Sequence[Slide]) -> bool:
    return all(known(lt(slide.before, reach(slide.size, slide.dilation))) for slide in slides)


def _with_flipped_weight(x: Tensor, weight: Tensor, groups: Size, slides: Sequence[Slide], sizes: Sizes) -> Tensor:
    """Convolves transposed by one plain convolution. For a stride, zeros go between the elements."""
    (_, outputs, *kernel), inputs = weight.sizes, _outputs(weight, groups)
    by_group = regroup(weight, (groups, inputs, outputs, *kernel)).transpose(1, 2)
    flipped = regroup(by_group, (groups * outputs, inputs, *kernel)).flip(list(range(2, weight.ndim)))
    if any(slide.step != 1 for slide in slides):
        apart = regroup(x, (*x.sizes[:2], *(size for slide in slides for size in (slide.windows, 1))))
        apart = Pad.operator(apart, [0] * 2 * len(slides), [n for s in slides for n in (s.windows, s.step)], 0)
        x = regroup(apart, (*x.sizes[:2], *(slide.windows * slide.step for slide in slides)))
    before = [reach(slide.size, slide.dilation) - 1 - slide.before for slide in slides]
    return Convolution.operator(x, flipped, groups, [1] * len(slides), [s.dilation for s in slides], before, sizes)


def _transposed(x: Tensor, weight: Tensor, groups: Size, slides: Sequence[Slide], sizes: Sizes) -> Tensor:
    if not _is_plain_on_cpu(weight, groups):
        return _by_overlapping(x, weight, groups, slides, sizes)
    inputs, phases = _outputs(weight, groups), product(slide.step for slide in slides)
    # The other forms also multiply a border of zeros, which is much of a small image. Those have many channels.
    is_shallow = known(le(inputs, _SHALLOW))
    has_no_border = all(known(le(reach(s.size, s.dilation), 2 * s.before + 1)) for s in slides)
    is_per_channel = inputs == weight.sizes[1] == 1
    if phases == 1 or (is_per_channel and phases in (2, 3, 4)):
        if _pads_little(slides) and (has_no_border or is_narrow(inputs)):
            return _with_flipped_weight(x, weight, groups, slides, sizes)
    elif all(s.dilation == 1 and mod(s.size, s.step) == 0 and (is_shallow or s.size == s.step) for s in slides):
        return _by_phases(x, weight, groups, slides, sizes)
    return _by_overlapping(x, weight, groups, slides, sizes)


def _by_phases(x: Tensor, weight: Tensor, groups: Size, slides: Sequence[Slide], sizes: Sizes) -> Tensor:
    """Convolves transposed: a plain convolution makes channels for each remainder of the stride, to be interleaved."""
    outputs, inputs, rank = weight.sizes[1], _outputs(weight, groups), len(slides)
    steps, kernel, ones = [s.step for s in slides], [floor_div(s.size, s.step) for s in slides], [1] * rank
    split = regroup(weight, (groups, inputs, outputs, *(n for pair in zip(kernel, steps, strict=True) for n in pair)))
    by_phase = split.permute([0, *range(4, split.ndim, 2), 2, 1, *range(3, split.ndim, 2)])
    filters = regroup(by_phase, (groups * product(steps) * outputs, inputs, *kernel)).flip(list(range(2, 2 + rank)))
    counts = [slide.windows + size - 1 for slide, size in zip(slides, kernel, strict=True)]
    planes = Convolution.operator(x, filters, groups, ones, ones, [size - 1 for size in kernel], counts)
    planes = regroup(planes, (x.sizes[0], groups, *steps, outputs, *counts))
    paired = planes.permute([0, 1, 2 + rank, *(axis + half for axis in range(2, 2 + rank) for half in (rank + 1, 0))])
    whole = regroup(paired, (x.sizes[0], groups * outputs, *(slide.span for slide in slides)))
    return Pad.operator(whole, [slide.before * -1 for slide in slides], sizes, 0)


def _by_overlapping(x: Tensor, weight: Tensor, groups: Size, slides: Sequence[Slide], sizes: Sizes) -> Tensor:
    """Convolves transposed: a 1x1 convolution makes a patch for each position, and overlapping patches are added."""
    (inputs, outputs, *kernel), rank = weight.sizes, len(slides)
    own_inputs, taps, ones = floor_div(inputs, groups), product(kernel), [1] * rank
    by_tap = regroup(weight, (groups, own_inputs, outputs, taps)).permute([0, 3, 2, 1])
    filters = regroup(by_tap, (groups * taps * outputs, own_inputs, *ones))
    patches = Convolution.operator(x, filters, groups, ones, ones, [0] * rank, x.sizes[2:])
    by_channel = regroup(patches, (x.sizes[0], groups, taps, outputs, *x.sizes[2:])).transpose(2, 3)
    return overlapped(regroup(by_channel, (x.sizes[0], groups * outputs, *kernel, *x.sizes[2:])), slides, sizes)


def _layer(
    name: str,
    rank: int,
    tensors: tuple[Tensor, Tensor, Tensor | None],
    groups: Size,
    channels: Callable[[Sizes], Size],
    formula: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Does what convolution and its transpose share: the checks, a missing batch axis, the bias, and rounding once."""
    x, weight, bias = tensors
    message = f"{name} with a weight of shape {{}} in {{}} groups cannot take a tensor of shape {{}}"
    details = weight.sizes, groups, x.sizes
    require(x.ndim - rank in (1, 2) and weight.ndim == rank + 2, message, *details)
    require_same_dtype(name, *tensors)
    require_not_bool(name, x.dtype)
    for size in (groups, *weight.sizes):
        require(gt(size, 0), message, *details)
    require(eq(mod(weight.sizes[0], groups), 0), message, *details)
    batch = convert(x if x.ndim == weight.ndim else x.unsqueeze(0), x.dtype.arithmetic)
    require(eq(batch.sizes[1], channels(weight.sizes)), message, *details)
    is_image = any_of(eq(batch.sizes[0], 0), all_of(*(gt(size, 0) for size in batch.sizes[2:])))
    require(is_image, f"{name} cannot take the empty shape {{}}", x.sizes)
    result = formula(batch, convert(weight, batch.dtype))
    if bias is not None:
        message = f"{name} with {{}} output channels cannot take a bias of shape {{}}"
        require_equal(bias.sizes, result.sizes[1:2], message, result.sizes[1], bias.sizes)
        result = result + bias.view([*bias.sizes, *[1] * rank])
    return convert(result if x.ndim == weight.ndim else result.squeeze(0), x.dtype)


def _margins(name: str, padding: Sizes | str, kernel: Sizes, stride: Steps, dilation: Steps) -> tuple[Sizes, Sizes]:
    if not isinstance(padding, str):
        padding = for_each_axis(name, "padding", padding, len(kernel), 0)
        return padding, padding
    require(padding in ("same", "valid"), "padding must be 'same' or 'valid', not {!r}", padding, error=ArgumentError)
    require(padding == "valid" or max(stride) == 1, "padding='same' needs a stride of 1", error=ArgumentError)
    spare = [reach(size, gap) - 1 if padding == "same" else 0 for size, gap in zip(kernel, dilation, strict=True)]
    return tuple(floor_div(both, 2) for both in spare), tuple(floor_div(both + 1, 2) for both in spare)


def _convolve(
    rank: int, x: Tensor, weight: Tensor, bias: Any, stride: Steps, padding: Sizes | str, dilation: Steps, groups: Size
) -> Tensor:
    name = f"conv{rank}d"
    stride = for_each_axis(name, "a stride", stride, rank, 1)
    dilation = for_each_axis(name, "a dilation", dilation, rank, 1)

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        before, after = _margins(name, padding, weight.sizes[2:], stride, dilation)
        slides = list(map(slide_over, x.sizes[2:], weight.sizes[2:], stride, dilation, before, after))
        require_windows(name, x, slides)
        return Convolution.operator(x, weight, groups, stride, dilation, before, [slide.windows for slide in slides])

    return _layer(name, rank, (x, weight, bias), groups, lambda sizes: sizes[1] * groups, formula)


def _convolve_transposed(
    rank: int, x: Tensor, weight: Tensor, bias: Any, stride: Steps, pad: Sizes, extra: Sizes, groups: Size, gaps: Steps
) -> Tensor:
    name = f"conv_transpose{rank}d"
    stride, gaps = for_each_axis(name, "a stride", stride, rank, 1), for_each_axis(name, "a dilation", gaps, rank, 1)
    pad, extra = for_each_axis(name, "padding", pad, rank, 0), for_each_axis(name, "output padding", extra, rank, 0)
    for added, limit in zip(extra, map(max, stride, gaps), strict=True):
        require(lt(added, limit), "the output padding {} must be below the stride or the dilation", extra)

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        slides = _slides(weight, stride, gaps, pad, x.sizes[2:])
        sizes = tuple(slide.span - slide.before * 2 + added for slide, added in zip(slides, extra, strict=True))
        for size in sizes:
            for fits in ge(size, 0), any_of(gt(size, 0), eq(x.sizes[0], 0)):
                require(fits, f"{name} of shape {{}} would give the sizes {{}}", x.sizes, sizes)
        return _transposed(x, weight, groups, slides, sizes)

    return _layer(name, rank, (x, weight, bias), groups, lambda sizes: sizes[0], formula)


for _rank in (1, 2, 3):
    _start = f"(Tensor x, Tensor weight, Tensor? bias=None, int[{_rank}] stride=1"
    _amounts, _dilation = f"SymInt[{_rank}] padding=0", f"int[{_rank}] dilation=1"
    for _overload, _padding in ("amounts", _amounts), ("padding", 'str padding="valid"'):
        composite(f"anyshape::conv{_rank}d.{_overload}{_start}, {_padding}, {_dilation}, SymInt groups=1) -> Tensor")(
            partial(_convolve, _rank)
        )
    composite(
        f"anyshape::conv_transpose{_rank}d{_start}, {_amounts}, SymInt[{_rank}] output_padding=0, SymInt groups=1,"
        f" {_dilation}) -> Tensor"
    )(partial(_convolve_transposed, _rank))
