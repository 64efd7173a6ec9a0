"""Convolutions that a CPU runs without a matmul, because their groups have few channels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anyshape.ops.convolution import Convolution, Steps, is_depthwise, is_narrow, spans_little, sums_positions
from anyshape.ops.definition import Pattern, Primitive, primitive
from anyshape.ops.matmul import PackPanels, unpacked
from anyshape.ops.pointwise import Convert
from anyshape.ops.reductions import sum_over
from anyshape.ops.windows import Pad, Regroup, Slide, Windows
from anyshape.shapes import Size, ceil_div, floor_div, is_nonnegative, maximum, minimum, product, symbols_of
from anyshape.tensor import Array, Sizes, Tensor, TensorType, Typed

PANEL = 16  # Output channels in a panel of the weight: whole vectors on every processor.
_TASKS, _WEIGHTS_IN_TASK, _POSITIONS_IN_PART = 16, 64 * 64 * 9, 1024  # For the gradient of a weight.
_SMALL_GROUP = 32, 12  # Inputs and outputs. A matmul would spend too long on finding such short runs.


@primitive(
    "prim::convolve_directly(Tensor x, Tensor panels, int channels, int groups, int[] kernel, int[] stride,"
    " int[] dilation, SymInt[] before, SymInt[] sizes) -> Tensor"
)
class ConvolveDirectly(Primitive):
    """A convolution whose weight was packed from `[input channel and tap, output channel]`."""

    pattern = Pattern.CONVOLUTION

    def shape(self, x: Typed, panels: Typed, channels: int, groups: int, *geometry: Sizes) -> TensorType:
        return TensorType((x.sizes[0], channels, *geometry[-1]), x.dtype)

    def reference(
        self, result: TensorType, x: Array, panels: Array, channels: int, groups: int, kernel: Steps, *geometry: Steps
    ) -> Array:
        weight = unpacked(panels, channels).T.reshape(channels, -1, *kernel)
        return Convolution().reference(result, x, weight, groups, *geometry)


@primitive(
    "prim::correlate(Tensor x, Tensor weight, int groups, int[] stride, int[] dilation, SymInt[] before, int[] sizes)"
    " -> Tensor"
)
class Correlate(Primitive):
    """A convolution with few results, before its sum over the input channels: `[input, image, position, output]`."""

    pattern = Pattern.CONVOLUTION

    def shape(self, x: Typed, weight: Typed, groups: int, *geometry: Sizes) -> TensorType:
        return TensorType((weight.sizes[1], x.sizes[0], product(geometry[-1]), weight.sizes[0]), x.dtype)

    def reference(self, result: TensorType, x: Array, weight: Array, groups: int, *geometry: Steps) -> Array:
        inputs = weight.shape[1]
        terms = np.empty((inputs, len(x), math.prod(geometry[-1]), len(weight)), x.dtype)
        for at, term in enumerate(terms):
            planes = Convolution().reference(result, x[:, at::inputs], weight[:, at : at + 1], groups, *geometry)
            term[...] = planes.reshape(term.mT.shape).mT
        return terms


@primitive(
    "prim::weight_gradient(Tensor x, Tensor gradient, SymInt parts, int groups, int[] kernel, int[] stride,"
    " int[] dilation, SymInt[] before) -> Tensor"
)
class WeightGradient(Primitive):
    """The gradient of a convolution's weight is the sum of these parts: `[part, group, output, input and tap]`."""

    pattern = Pattern.CONVOLUTION

    def shape(self, x: Typed, gradient: Typed, parts: Size, groups: int, kernel: Steps, *slides: Sizes) -> TensorType:
        inputs, outputs = (floor_div(each.sizes[1], groups) for each in (x, gradient))
        return TensorType((parts, groups, outputs, inputs * product(kernel)), x.dtype)

    def reference(
        self, result: TensorType, x: Array, gradient: Array, parts: int, groups: int, kernel: Steps, *slides: Steps
    ) -> Array:
        (stride, dilation, before), (batch, channels, *lengths) = slides, x.shape
        by_group = x.reshape(batch, groups, channels // groups, *lengths).swapaxes(0, 2)
        images = by_group.reshape(channels // groups, groups * batch, *lengths)
        whole = Convolution().reference(
            result, images, gradient.swapaxes(0, 1), groups, dilation, stride, before, kernel
        )
        first = whole.swapaxes(0, 1).reshape(1, groups, gradient.shape[1] // groups, -1)
        return np.pad(first, [(0, parts - 1), *[(0, 0)] * 3])


def has_few_results(x: Typed, weight: Typed, groups: Size, stride: Steps, dilation: Steps, *places: Sizes) -> bool:
    """Whether the kernel is larger than the result, as in the gradient of a narrow convolution's weight."""
    sizes, taps = places[-1], product(weight.sizes[2:])
    if symbols_of(groups, weight.sizes[0], x.sizes[0], *sizes) or not spans_little(1, sizes, dilation, stride):
        return False
    is_larger = bool(symbols_of(*weight.sizes)) or is_nonnegative(taps - product(sizes) - 1)
    return is_larger and is_narrow(x.sizes[0], floor_div(weight.sizes[0], groups))


def is_direct(x: Typed, weight: Typed, groups: Size, *geometry: Any) -> bool:
    """Whether `directly` takes the convolution with these arguments."""
    if not weight.dtype.is_floating_point or 0 in (*x.sizes, *weight.sizes):
        return False
    if has_few_results(x, weight, groups, *geometry) or sums_positions(x.sizes[0], weight, groups, geometry[-1]):
        return True
    outputs, inputs, *kernel = weight.sizes
    if symbols_of(groups, *weight.sizes) or product(kernel) == 1:
        return False
    outputs = floor_div(outputs, groups)
    is_small = is_nonnegative(_SMALL_GROUP[0] - inputs) and is_nonnegative(_SMALL_GROUP[1] - outputs)
    is_few = is_depthwise(weight, groups) or is_narrow(outputs) or is_small
    return is_few and spans_little(inputs, tuple(kernel), *geometry[:2])


def directly(x: Tensor, weight: Tensor, groups: Size, *geometry: Any) -> Tensor:
    channels, inputs, *kernel = weight.sizes
    if has_few_results(x, weight, groups, *geometry):
        sums = sum_over(Correlate.operator(x, weight, groups, *geometry), [0])
        return Regroup.operator(sums.mT, (x.sizes[0], channels, *geometry[-1]))
    if sums_positions(x.sizes[0], weight, groups, geometry[-1]):
        return _as_weight_gradient(x, weight.transpose(0, 1), groups, *geometry)
    panels = PackPanels.operator(Regroup.operator(weight, (channels, inputs * product(kernel))).mT, PANEL)
    return ConvolveDirectly.operator(x, panels, channels, groups, kernel, *geometry)


def _as_weight_gradient(x: Tensor, gradient: Tensor, groups: Size, *geometry: Any) -> Tensor:
    """Changes images and channels back. The parts ignore the number of threads, so the rounding does too."""
    (dilation, stride, before, kernel), (inputs, _, *lengths) = geometry, x.sizes
    batch, outputs, *sides = gradient.sizes
    by_group = Regroup.operator(x, (inputs, groups, batch, *lengths)).transpose(0, 2)
    images = Regroup.operator(by_group, (batch, groups * inputs, *lengths))
    blocks = ceil_div(outputs * inputs * product(kernel), _WEIGHTS_IN_TASK)
    pairs = maximum(ceil_div(batch * product(sides), 2 * _POSITIONS_IN_PART), 1)
    parts = maximum(2 * minimum(pairs, floor_div(_TASKS // 2, blocks)), 1)
    joined = kernel[-1] if groups == 1 and is_narrow(inputs) and dilation[-1] == 1 else 1
    if joined != 1:
        images = _with_last_taps_as_channels(images, Slide(joined, stride[-1], 1, before[-1], sides[-1]))
        stride, before = (*stride[:-1], 1), (*before[:-1], 0)
    taps = (*kernel[:-1], kernel[-1] // joined)
    sums = WeightGradient.operator(images, gradient, parts, groups, taps, stride, dilation, before)
    whole = sums if parts == 1 else sum_over(sums, [0])
    if joined != 1:
        whole = Regroup.operator(whole, (outputs, joined, inputs * product(taps))).mT
    return Regroup.operator(whole, (outputs, inputs, *kernel)).transpose(0, 1)


def _with_last_taps_as_channels(x: Tensor, slide: Slide) -> Tensor:
    """In a padded copy with its channels last, the taps along the last axis are adjacent: they make one run."""
    channels, padded = x.sizes[1], Pad.operator(x, [slide.before], [slide.span], 0)
    copy = Convert.operator(padded.movedim(1, -1), x.dtype)
    rows = Regroup.operator(copy, (*copy.sizes[:-2], slide.span * channels))
    runs = Windows.operator(rows, x.ndim - 2, slide.windows, slide.size * channels, slide.step * channels, 1)
    return runs.movedim(-1, 1)
