"""Sliding windows: the pieces that convolution and pooling are made of. The primitives trust their callers' sizes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce as fold_left
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.kernel import Index, Scalar, Source, apply, branch, cast, constant, index_value, loop_nest, reduce
from anyshape.ops.creation import positions
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.indexing import Take
from anyshape.ops.rules import axis_of, replaced
from anyshape.ops.views import Reshape, Slice, View, strided_key
from anyshape.shapes import (
    Size,
    all_of,
    ceil_div,
    eq,
    floor_div,
    ge,
    gt,
    is_nonnegative,
    known,
    le,
    mod,
    product,
    require,
)
from anyshape.tensor import Array, DType, Sizes, Tensor, TensorType, Typed, convert_array

T = TypeVar("T")


def _lies_within(*places: tuple[Size, Size]) -> Scalar:
    """Returns whether each position is at least zero and below its size."""
    tests = (
        apply("lt", index_value(low), index_value(high)) for at, size in places for low, high in ((-1, at), (at, size))
    )
    return fold_left(lambda one, other: apply("and", one, other), tests, constant(True, DType.bool))


@primitive("prim::frame(Tensor x, SymInt[] before, SymInt[] sizes, Scalar fill) -> Tensor")
class Pad(Primitive):
    """Pads or crops the last axes to `sizes`, with `x` at offset `before`. Saved files call it `prim::frame`."""

    pattern = Pattern.CONCATENATE
    derivative_reads_values = False

    def shape(self, x: Typed, before: Sizes, sizes: Sizes, fill: Any) -> TensorType:
        return TensorType((*x.sizes[: -len(sizes)], *sizes), x.dtype)

    def reference(self, result: TensorType, x: Array, before: Sequence[int], sizes: Sequence[int], fill: Any) -> Array:
        padded = np.full((*x.shape[: -len(sizes)], *sizes), convert_array(fill, result.dtype))
        places = zip(before, x.shape[-len(sizes) :], sizes, strict=True)
        bounds = [(max(shift, 0), max(min(shift + length, size), shift, 0), shift) for shift, length, size in places]
        source: Any = (..., *(slice(start - shift, stop - shift) for start, stop, shift in bounds))
        target: Any = (..., *(slice(start, stop) for start, stop, _ in bounds))
        padded[target] = x[source]
        return padded

    def lower(self, result: TensorType, index: Index, x: Source, before: Sizes, sizes: Sizes, fill: Any) -> Scalar:
        rank = len(sizes)
        inner = [position - shift for position, shift in zip(index[-rank:], before, strict=True)]
        exists = _lies_within(*zip(inner, x.sizes[-rank:], strict=True))
        return branch(exists, x.at((*index[:-rank], *inner)), constant(fill, x.dtype))

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor, before: Sizes, *_: Any) -> Tensor:
        return Pad.operator(gradient, [shift * -1 for shift in before], x.sizes[-len(before) :], 0)


@primitive("prim::windows(Tensor(a) x, int axis, SymInt count, SymInt size, SymInt step, int dilation) -> Tensor(a)")
class Windows(View):
    """Splits the axis into two, of `count` and `size`. Element `[i, k]` is `x[i * step + k * dilation]`."""

    def shape(self, x: Typed, axis: int, count: Size, size: Size, step: Size, dilation: int) -> TensorType:
        return TensorType(replaced(x.sizes, axis, count, size), x.dtype)

    def reference(self, result: TensorType, x: Array, axis: int, count: int, size: int, step: int, gap: int) -> Array:
        strides = replaced(x.strides, axis, x.strides[axis] * step, x.strides[axis] * gap)
        is_disjoint = count <= 1 or step > (size - 1) * gap
        sizes = replaced(x.shape, axis, count, size)
        return np.lib.stride_tricks.as_strided(x, sizes, strides, writeable=is_disjoint)

    def source_index(
        self, index: Index, result: Sizes, source: Sizes, axis: int, count: Size, size: Size, step: Size, dilation: int
    ) -> Index:
        return (*index[:axis], index[axis] * step + index[axis + 1] * dilation, *index[axis + 2 :])

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axis: int, *options: Any
    ) -> Tensor:
        return OverlapAdd.operator(gradient, axis, x.sizes[axis], *options[2:])


@primitive("prim::overlap_add(Tensor windows, int axis, SymInt length, SymInt step, int dilation) -> Tensor")
class OverlapAdd(Primitive):
    """The transpose of `windows`: each element is the sum of those that would show it."""

    pattern = Pattern.REDUCE
    derivative_reads_values = False

    def shape(self, x: Typed, axis: int, length: Size, step: Size, dilation: int) -> TensorType:
        return TensorType((*x.sizes[:axis], length, *x.sizes[axis + 2 :]), x.dtype)

    def reference(self, result: TensorType, x: Array, axis: int, length: int, step: int, dilation: int) -> Array:
        sums = np.zeros((*x.shape[:axis], length, *x.shape[axis + 2 :]), result.dtype.arithmetic.numpy)
        for tap, elements in enumerate(np.moveaxis(x, axis + 1, 0)):
            sums[strided_key(axis, tap * dilation, x.shape[axis], step)] += elements
        return sums

    def lower(
        self, result: TensorType, index: Index, x: Source, axis: int, length: Size, step: Size, dilation: int
    ) -> Scalar:
        count, size = x.sizes[axis : axis + 2]
        terms, wide = ceil_div(size, step) if dilation == 1 else size, x.dtype.arithmetic

        def term(number: Size) -> Scalar:
            miss: Size = 0
            if dilation == 1:  # Only one tap in every `step` can land here.
                window, tap = floor_div(index[axis], step) - number, mod(index[axis], step) + number * step
            else:
                start, tap = index[axis] - number * dilation, number
                window, miss = floor_div(start, step), mod(start, step)
            lands = _lies_within((window, count), (tap, size), (miss, 1))
            return branch(lands, cast(x.at(replaced(index, axis, window, tap)), wide), constant(0, wide))

        if terms == 2:  # Written out, their tests and offsets are computed once for all the channels.
            return cast(apply("add", term(0), term(1)), x.dtype)
        loops, (number,) = loop_nest("k", [terms])
        return cast(reduce("add", loops, term(number)), x.dtype)

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axis: int, *options: Any
    ) -> Tensor:
        return Windows.operator(gradient, axis, *x.sizes[axis : axis + 2], *options[1:])


@primitive("prim::regroup(Tensor(a) x, SymInt[] sizes) -> Tensor(a)")
class Regroup(Reshape):
    """A reshape that checks no sizes, since a decomposition may not add guards or checks."""

    def shape(self, x: Typed, sizes: Sizes) -> TensorType:
        return TensorType(sizes, x.dtype)


class Slide(NamedTuple):
    """How windows move along one axis. The first starts `before` elements ahead of the tensor."""

    size: Size
    step: Size
    dilation: int
    before: Size
    windows: Size

    @property
    def span(self) -> Size:
        return (self.windows - 1) * self.step + reach(self.size, self.dilation)

    def is_inside(self, length: Size) -> bool:
        return self.before == 0 and is_nonnegative(length - self.span)


def reach(size: Size, dilation: int) -> Size:
    return (size - 1) * dilation + 1


def slide_over(length: Size, size: Size, step: Size, dilation: int, before: Size, after: Size) -> Slide:
    """Returns every window that fits in the padded axis."""
    return Slide(size, step, dilation, before, floor_div(length + before + after - reach(size, dilation), step) + 1)


def windows_of(x: Tensor, slides: Sequence[Slide], fill: Any = 0) -> Tensor:
    """Splits each of the last axes into two: the window, and the position in it."""
    first = x.ndim - len(slides)
    if not all(s.before == 0 and known(le(s.span, n)) for s, n in zip(slides, x.sizes[first:], strict=True)):
        x = Pad.operator(x, [slide.before for slide in slides], [slide.span for slide in slides], fill)
    for axis, slide in reversed(list(enumerate(slides, first))):
        x = Windows.operator(x, axis, slide.windows, slide.size, slide.step, slide.dilation)
    return x


def taps_first(windows: Tensor, rank: int) -> Tensor:
    """Permutes `[..., window, tap, window, tap]` to `[..., tap, tap, window, window]`."""
    first = windows.ndim - 2 * rank
    return windows.permute([*range(first), *range(first + 1, windows.ndim, 2), *range(first, windows.ndim, 2)])


def overlapped(patches: Tensor, slides: Sequence[Slide], sizes: Sizes) -> Tensor:
    """Applies the transpose of `taps_first(windows_of(x))`, for an `x` whose last axes have these sizes."""
    rank = len(slides)
    first = patches.ndim - 2 * rank
    x = patches.permute([*range(first), *(first + axis + half for axis in range(rank) for half in (rank, 0))])
    for axis, slide in enumerate(slides, first):
        x = OverlapAdd.operator(x, axis, slide.span, slide.step, slide.dilation)
    return Pad.operator(x, [slide.before * -1 for slide in slides], sizes, 0)


def picked(x: Tensor, axis: int, *indices: Tensor) -> Tensor:
    """Replaces each axis from `axis` on by the axes of its index. The caller makes sure that the positions exist."""
    sizes = (*x.sizes[:axis], *(size for index in indices for size in index.sizes))
    spread, done = [positions(sizes, leading) for leading in range(axis)], axis
    for index in indices:
        done += index.ndim
        spread.append(index.view([*index.sizes, *[1] * (len(sizes) - done)]))
    return Take.operator(x, spread)


def for_each_axis(name: str, what: str, values: tuple[T, ...], rank: int, least: int | None = None) -> tuple[T, ...]:
    """Checks an option and returns a value for each axis. A single value applies to all."""
    require(len(values) in (1, rank), f"{name} needs 1 or {rank} values for {what}, not {{}}", values)
    if least is not None:
        sizes: Any = values
        require(all_of(*(ge(size, least) for size in sizes)), f"{name} needs {what} of {least} or more: {{}}", values)
    return values * rank if len(values) == 1 else values


def require_image(name: str, x: Tensor, rank: int, may_lack_channels: bool = False) -> None:
    """Requires channels and `rank` more axes, with or without a batch. Only the batch may be empty."""
    require(x.ndim - rank in (1, 2), f"{name} needs {rank + 1} or {rank + 2} axes, not shape {{}}", x.sizes)
    for size in x.sizes[-rank - (not may_lack_channels) :]:
        require(gt(size, 0), f"{name} cannot take the empty shape {{}}", x.sizes)


def require_windows(name: str, x: Tensor, slides: Sequence[Slide]) -> None:
    reaches = [reach(slide.size, slide.dilation) for slide in slides]
    for slide in slides:
        message = f"{name} cannot fit a window of {{}} in shape {{}} and its padding"
        require(gt(slide.windows, 0), message, reaches, x.sizes)


@composite("anyshape::unfold(Tensor(a) x, int dimension, SymInt size, SymInt step) -> Tensor(a)")
def unfold(x: Tensor, dimension: int, size: Size, step: Size) -> Tensor:
    axis = axis_of(dimension, x.ndim)
    if not x.ndim:
        return unfold(x.view(1), 0, size, step)[0]
    require(gt(step, 0), "the step of unfold must be positive, not {}", step, error=ArgumentError)
    require(all_of(ge(size, 0), le(size, x.sizes[axis])), "unfold cannot fit a window of {} in {}", size, x.sizes[axis])
    slide = slide_over(x.sizes[axis], size, step, 1, 0, 0)
    # Cut to their span, windows have as many elements as their source only if they tile it. Then a write through them
    # is one through a reshape, and any other is refused.
    spanned = Slice.operator(x, axis, 0, slide.span, 1)
    return Windows.operator(spanned, axis, slide.windows, size, step, 1).movedim(axis + 1, -1)


_PATCHES = "SymInt[2] kernel_size, int[2] dilation=1, SymInt[2] padding=0, SymInt[2] stride=1"


def _patch_slides(name: str, x: Tensor, sizes: Sizes, kernel: Sizes, dilation: Any, pad: Sizes, step: Sizes) -> Any:
    require(x.dtype.is_floating_point or x.dtype is DType.bool, f"{name} cannot take {x.dtype}", error=ArgumentError)
    kernel, step = for_each_axis(name, "a kernel size", kernel, 2, 1), for_each_axis(name, "a stride", step, 2, 1)
    dilation, pad = for_each_axis(name, "a dilation", dilation, 2, 1), for_each_axis(name, "padding", pad, 2, 0)
    slides = list(map(slide_over, sizes, kernel, step, dilation, pad, pad))
    require_windows(name, x, slides)
    return slides


@composite(f"anyshape::im2col(Tensor x, {_PATCHES}) -> Tensor")
def im2col(x: Tensor, *options: Any) -> Tensor:
    """Implements `torch.nn.functional.unfold`."""
    require_image("unfold", x, 2)
    patches = taps_first(windows_of(x, _patch_slides("unfold", x, x.sizes[-2:], *options)), 2)
    return patches.flatten(-2).flatten(-4, -2).clone()


@composite(f"anyshape::col2im(Tensor x, SymInt[2] output_size, {_PATCHES}) -> Tensor")
def col2im(x: Tensor, sizes: Sizes, *options: Any) -> Tensor:
    """Implements `torch.nn.functional.fold`."""
    require_image("fold", x, 1)
    sizes = for_each_axis("fold", "an output size", sizes, 2, 0)
    slides = _patch_slides("fold", x, sizes, *options)
    kernel, counts = [slide.size for slide in slides], [slide.windows for slide in slides]
    fits = all_of(eq(mod(x.sizes[-2], product(kernel)), 0), eq(x.sizes[-1], product(counts)))
    require(fits, "fold cannot take shape {} for {} windows of {}", x.sizes, counts, kernel)
    channels = floor_div(x.sizes[-2], product(kernel))
    return overlapped(Regroup.operator(x, [*x.sizes[:-2], channels, *kernel, *counts]), slides, sizes)
