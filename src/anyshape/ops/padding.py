"""Padding with a tensor's own elements. The amounts are pairs, from the last axis backwards; a negative one crops."""

from __future__ import annotations

from collections.abc import Callable

from anyshape import shapes
from anyshape.ops.creation import Iota
from anyshape.ops.definition import composite
from anyshape.ops.joining import cat
from anyshape.ops.pointwise import add, less, maximum, minimum, sub, where
from anyshape.ops.windows import picked, require_image
from anyshape.shapes import Size, all_of, any_of, ge, gt, le, lt, require
from anyshape.tensor import Sizes, Tensor

# Maps (positions relative to the first element, the axis's size, before, after) to the source positions.
Rule = Callable[[Tensor, Size, Size, Size], Tensor]


def _padded(x: Tensor, amounts: Sizes, rule: Rule, may_be_empty: bool = False) -> Tensor:
    rank, message = len(amounts) // 2, "cannot pad shape {} by {} with its own elements"
    require(len(amounts) in (2, 4, 6) and x.ndim - rank in (1, 2), message, x.sizes, amounts)
    axes = list(zip(x.sizes[-rank:], amounts[-2::-2], amounts[::-2], strict=True))
    sizes = [length + before + after for length, before, after in axes]
    require(all_of(*(ge(size, 0) for size in sizes)), message, x.sizes, amounts)
    if not may_be_empty:
        require_image("padding", x, rank)
        require(any_of(*(gt(size, 0) for size in sizes)), message, x.sizes, amounts)

    def sources(count: Size, first: Size, axis: tuple[Size, Size, Size]) -> Tensor:
        return rule(sub(Iota.operator(count), first * -1), *axis)

    *rows, columns = (sources(size, axis[1] * -1, axis) for size, axis in zip(sizes, axes, strict=True))
    length, before, after = axes[-1]
    if not (isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0):
        return picked(x, x.ndim - rank, *rows, columns)
    # The middle of a row is a plain copy, which is much quicker than a gather.
    left, right = (
        picked(x, x.ndim - rank, *rows, sources(*end, axes[-1])) for end in ((before, -before), (after, length))
    )
    return cat([left, picked(x, x.ndim - rank, *rows) if rows else x, right], -1)


@composite("anyshape::reflection_pad(Tensor x, SymInt[] pad) -> Tensor")
def reflection_pad(x: Tensor, amounts: Sizes) -> Tensor:
    def mirrored(position: Tensor, length: Size, before: Size, after: Size) -> Tensor:
        fits = all_of(lt(before, length), lt(after, length))
        require(fits, "cannot reflect {} and {} elements of an axis of size {}", before, after, length)
        return minimum(abs(position), sub((length - 1) * 2, position))

    return _padded(x, amounts, mirrored)


@composite("anyshape::replication_pad(Tensor x, SymInt[] pad) -> Tensor")
def replication_pad(x: Tensor, amounts: Sizes) -> Tensor:
    return _padded(x, amounts, lambda position, length, *_: minimum(maximum(position, 0), length - 1))


@composite("anyshape::circular_pad(Tensor x, SymInt[] pad) -> Tensor")
def circular_pad(x: Tensor, amounts: Sizes) -> Tensor:
    def wrapped(position: Tensor, length: Size, before: Size, after: Size) -> Tensor:
        start, stop = shapes.maximum(before * -1, 0), length + shapes.minimum(after, 0)  # Cropping comes first.
        kept = stop - start
        fits = all_of(le(before, kept), le(after, kept), ge(kept, 0))
        require(fits, "cannot wrap {} and {} elements around an axis of size {}", before, after, length)
        inside = where(less(position, stop), position, sub(position, kept))
        return where(less(position, start), add(position, kept), inside)

    return _padded(x, amounts, wrapped, may_be_empty=True)
