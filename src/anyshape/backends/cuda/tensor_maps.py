"""Matrices whose tiles the GPU's copy engine moves. The host describes each to it at every launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.indices import IndexEmitter, Lanes, is_uniform
from anyshape.kernel import Buffer
from anyshape.shapes import Size, Symbol, extent_of, is_nonnegative, stride_of

BOX_WIDTH = 64  # The halves in 128 bytes, which is what one swizzle of shared memory spans.


class TensorMap(NamedTuple):
    """Of halves. `inner` runs along adjacent ones, and what lies beyond the extents reads as zero."""

    buffer: Buffer
    start: Size
    stride: Size
    outer: Symbol
    inner: Symbol
    tile: tuple[int, int]

    @property
    def type(self) -> str:
        return f"tensordesc<{elements.pointer_type(self.buffer.dtype)[1:]}{list(self.tile)}>"


def tensor_map_of(emitter: IndexEmitter, buffer: Buffer, offset: Size, lanes: Sequence[Lanes]) -> TensorMap | None:
    for outer, inner in lanes, lanes[::-1]:
        stride = stride_of(offset, outer.loop)
        if stride is None or stride_of(offset, inner.loop) != 1 or buffer.dtype.itemsize != 2:
            continue
        start, length = offset - outer.loop * stride - inner.loop, extent_of(inner.loop)
        is_even = all(is_uniform(size) and emitter.is_aligned(size) for size in (start, stride))
        if is_even and is_nonnegative(stride - length) and inner.width >= BOX_WIDTH:
            return TensorMap(buffer, start, stride, outer.loop, inner.loop, (outer.width, inner.width))
    return None
