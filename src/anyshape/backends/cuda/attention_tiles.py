"""How attention is cut into tasks, and the steps of a softmax that is summed in pieces."""

from __future__ import annotations

import math
from typing import NamedTuple

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import Lanes, width_for
from anyshape.backends.cuda.products import LEAST_SIDE
from anyshape.backends.cuda.writer import COLUMNS, ROWS, Term
from anyshape.kernel.loops import AttentionKernel
from anyshape.shapes import Size, Symbol, ceil_div, extent_of, maximum
from anyshape.tensor import DType

_WIDEST_BYTES = 256  # The widest piece of a head that a tile holds.


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def piece_width(kernel: AttentionKernel, index: Symbol) -> int:
    extent, widest = extent_of(index), _WIDEST_BYTES // kernel.queries.dtype.itemsize
    if not isinstance(extent, int):  # Then each element has an address and a mask of its own, in registers.
        widest = min(widest, 64) // (2 if index is kernel.feature else 1)
    return width_for(extent, LEAST_SIDE, widest)


def pieces_of(kernel: AttentionKernel) -> Size:
    return ceil_div(extent_of(kernel.column), piece_width(kernel, kernel.column))


def tasks_of(kernel: AttentionKernel, tile: Tile) -> Size:
    return extent_of(kernel.head) * ceil_div(extent_of(kernel.query), tile.queries) * pieces_of(kernel)


def locate(emitter: Emitter, kernel: AttentionKernel, task: Term, queries: int) -> tuple[Lanes, Lanes, Lanes]:
    """Returns the lanes of a task's head, of its block of `queries` queries, and of its piece of the columns."""
    writer, width = emitter.writer, piece_width(kernel, kernel.column)
    task, piece = emitter.divided(task, emitter.size(maximum(pieces_of(kernel), 1)))
    head, block = emitter.divided(task, emitter.size(maximum(ceil_div(extent_of(kernel.query), queries), 1)))
    return (
        Lanes(kernel.head, 0, 1, head),
        Lanes(kernel.query, ROWS if queries > 1 else 0, queries, writer.let(f"{{}} * {queries}", block)),
        Lanes(kernel.column, COLUMNS, width, writer.let(f"{{}} * {width}", piece)),
    )


def exp(emitter: Emitter, nonpositive: Term, dtype: DType) -> Term:
    if dtype is DType.float64:
        return emitter.writer.let("libdevice.exp({})", nonpositive)
    return elements.normal_exp2(emitter.writer, emitter.writer.let(f"{{}} * {math.log2(math.e)}", nonpositive))


def finite_peak(emitter: Emitter, peak: Term) -> Term:
    """Returns what to subtract from the scores: their peak, or 0 if all are masked, so that they stay masked."""
    return emitter.writer.let("tl.where({0} == float('-inf'), 0, {0})", peak)


def share_of(emitter: Emitter, total: Term, dtype: DType) -> Term:
    share = elements.apply(emitter.writer, "div", dtype, emitter.constant(1, dtype), total)
    return emitter.writer.let("tl.where({} == 0, 0, {})", total, share)
