"""Attention for a few queries over many keys."""

from __future__ import annotations

import math

from anyshape.backends.cuda.attention_tiles import (
    Tile,
    exp,
    finite_peak,
    locate,
    piece_width,
    pieces_of,
    share_of,
    tasks_of,
)
from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import Lanes
from anyshape.backends.cuda.plans import Planner
from anyshape.backends.cuda.routines import Routine
from anyshape.backends.cuda.writer import COLUMNS, ROWS, Term
from anyshape.kernel import Buffer
from anyshape.kernel.loops import AttentionKernel
from anyshape.shapes import ceil_div, extent_of, floor_div, loop_index, maximum, minimum, round_up

_MOST_PARTS = 32
_PARTS_FOR_A_PROCESSOR = 2


class Parts:
    """Splits the keys among tasks when too few would fill the GPU. A second routine joins the partial results."""

    def __init__(self, planner: Planner, kernel: AttentionKernel, tile: Tile) -> None:
        self._planner, self._kernel, keys = planner, kernel, extent_of(kernel.key)
        most_tasks = _PARTS_FOR_A_PROCESSOR * planner.target.processors
        wanted = minimum(floor_div(most_tasks, maximum(tasks_of(kernel, tile), 1)), _MOST_PARTS)
        self.length = round_up(ceil_div(keys, maximum(wanted, 1)), tile.keys)
        self.index = loop_index("part", ceil_div(keys, maximum(self.length, 1)))
        self._peaks, self._totals, self._sums = (Buffer(-n, kernel.queries.dtype.arithmetic) for n in (1, 2, 3))
        self._most_rows = most_tasks * tile.queries
        self._row = (kernel.head * extent_of(kernel.query) + kernel.query) * extent_of(self.index) + self.index
        self._element = self._row * extent_of(kernel.column) + kernel.column

    def put(self, emitter: Emitter, peak: Term, total: Term, sums: Term) -> None:
        self._reserve(emitter)
        emitter.put(self._peaks, self._row, peak)
        emitter.put(self._totals, self._row, total)
        emitter.put(self._sums, self._element, sums)

    def joining(self) -> Routine:
        emitter, kernel, wide = self._planner.emitter(), self._kernel, self._sums.dtype
        writer = emitter.writer
        self._reserve(emitter)
        with emitter.tile(*locate(emitter, kernel, emitter.task(), 1)):
            with emitter.tile(Lanes(self.index, ROWS, _MOST_PARTS)):
                peaks, totals = emitter.load(self._peaks, self._row), emitter.load(self._totals, self._row)
                peaks = emitter.or_else(emitter.masks_for(ROWS), peaks, emitter.constant(-math.inf, wide))
                sums = emitter.load(self._sums, self._element)
            shift = finite_peak(emitter, writer.let("tl.max({})", peaks, span=0))
            weights = exp(emitter, writer.let("{} - {}", peaks, shift), wide)
            share = share_of(emitter, writer.let("tl.sum({} * {})", totals, weights, span=0), wide)
            emitter.accumulated = writer.let("tl.sum({} * {}, 0)[None, :] * {}", sums, weights, share, span=COLUMNS)
            emitter.store(kernel.store)
        return emitter.routine("join_parts", extent_of(kernel.head) * extent_of(kernel.query) * pieces_of(kernel))

    def _reserve(self, emitter: Emitter) -> None:
        emitter.reserve(self._peaks, self._most_rows)
        emitter.reserve(self._totals, self._most_rows)
        emitter.reserve(self._sums, self._most_rows * piece_width(self._kernel, self._kernel.column))
