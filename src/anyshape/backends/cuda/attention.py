"""Attention: a task for each head and block of queries. It walks the keys, rescaling its sums as their peak rises."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.groups import with_groups_as_queries
from anyshape.backends.cuda.indices import Lanes, Mask, width_for
from anyshape.backends.cuda.plans import Planner
from anyshape.backends.cuda.products import LEAST_SIDE, multiply_add, zeros
from anyshape.backends.cuda.routines import Option, Routine, Variant
from anyshape.backends.cuda.writer import COLUMNS, ROWS, Term
from anyshape.kernel import Buffer
from anyshape.kernel.loops import AttentionKernel
from anyshape.shapes import Size, Symbol, all_of, ceil_div, extent_of, floor_div, loop_index, maximum, minimum, round_up
from anyshape.tensor import DType


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By the size of an element, each with the most queries that it is taken for. The first is also the one for parts.
TILES: dict[int, list[tuple[Tile, int]]] = {
    2: [(Tile(16, 64, 4, 2), 32), (Tile(64, 128, 4, 2), 0)],
    4: [(Tile(16, 32, 4, 2), 0)],
    8: [(Tile(16, 16, 4, 1), 0)],
}
_WIDEST_BYTES = 256  # Of the piece of a head that a tile holds.
_FEWEST_KEYS_FOR_PARTS = 512  # Fewer are done before a second kernel could start.
_MOST_PARTS = 32
_PARTS_FOR_A_PROCESSOR = 2


def attention_variants(planner: Planner, kernel: AttentionKernel) -> Iterator[Variant]:
    grouped = with_groups_as_queries(kernel)
    operands = [(kernel.queries, [kernel.feature]), (kernel.keys, [kernel.feature, kernel.key])]
    for is_aligned, own in planner.by_alignment(*operands, (kernel.values, [kernel.column, kernel.key])):
        tiles = TILES[kernel.queries.dtype.itemsize]
        options = [
            Option((grouped if most else kernel, tile, False), [(extent_of(kernel.query), most)] if most else [])
            for tile, most in tiles
        ]
        if not kernel.is_causal and kernel.key.extent != kernel.query.extent:
            tile = tiles[0][0]
            limits = [
                (_tasks(grouped, tile), planner.target.processors),
                (-extent_of(kernel.key), -_FEWEST_KEYS_FOR_PARTS),
            ]
            options.insert(0, Option((grouped, tile, True), limits, needs_limits=True))
        for suits, (chosen, tile, is_in_parts) in own.choose(options):
            parts = _Parts(own, chosen, tile) if is_in_parts else None
            routines = [_Attention(own, chosen, tile, parts).routine(), *([parts.joining()] if parts else [])]
            yield Variant(all_of(is_aligned, suits), routines)


def _piece_width(kernel: AttentionKernel, index: Symbol) -> int:
    extent, widest = extent_of(index), _WIDEST_BYTES // kernel.queries.dtype.itemsize
    return width_for(extent, LEAST_SIDE, widest if isinstance(extent, int) else min(widest, 64))


def _pieces(kernel: AttentionKernel) -> Size:
    return ceil_div(extent_of(kernel.column), _piece_width(kernel, kernel.column))


def _tasks(kernel: AttentionKernel, tile: Tile) -> Size:
    return extent_of(kernel.head) * ceil_div(extent_of(kernel.query), tile.queries) * _pieces(kernel)


def _locate(emitter: Emitter, kernel: AttentionKernel, task: Term, queries: int) -> tuple[Lanes, Lanes, Lanes]:
    """The head, the block of so many queries, and the piece of the columns."""
    writer, width = emitter.writer, _piece_width(kernel, kernel.column)
    task, piece = emitter.divided(task, emitter.size(maximum(_pieces(kernel), 1)))
    head, block = emitter.divided(task, emitter.size(maximum(ceil_div(extent_of(kernel.query), queries), 1)))
    return (
        Lanes(kernel.head, 0, 1, head),
        Lanes(kernel.query, ROWS if queries > 1 else 0, queries, writer.let(f"{{}} * {queries}", block)),
        Lanes(kernel.column, COLUMNS, width, writer.let(f"{{}} * {width}", piece)),
    )


def _exp(emitter: Emitter, nonpositive: Term, dtype: DType) -> Term:
    if dtype is DType.float64:
        return emitter.writer.let("libdevice.exp({})", nonpositive)
    return elements.normal_exp2(emitter.writer, emitter.writer.let(f"{{}} * {math.log2(math.e)}", nonpositive))


def _finite_peak(emitter: Emitter, peak: Term) -> Term:
    """What is taken from the scores. If all are hidden they stay so."""
    return emitter.writer.let("tl.where({0} == float('-inf'), 0, {0})", peak)


def _share(emitter: Emitter, total: Term, dtype: DType) -> Term:
    share = elements.apply(emitter.writer, "div", dtype, emitter.constant(1, dtype), total)
    return emitter.writer.let("tl.where({} == 0, 0, {})", total, share)


class _Parts:
    """Too few tasks to fill the GPU each take a part of the keys, and a second routine joins what they found."""

    def __init__(self, planner: Planner, kernel: AttentionKernel, tile: Tile) -> None:
        self._planner, self._kernel, keys = planner, kernel, extent_of(kernel.key)
        most_tasks = _PARTS_FOR_A_PROCESSOR * planner.target.processors
        wanted = minimum(floor_div(most_tasks, maximum(_tasks(kernel, tile), 1)), _MOST_PARTS)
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
        with emitter.tile(*_locate(emitter, kernel, emitter.task(), 1)):
            with emitter.tile(Lanes(self.index, ROWS, _MOST_PARTS)):
                peaks, totals = emitter.load(self._peaks, self._row), emitter.load(self._totals, self._row)
                peaks = emitter.or_else(emitter.masks_for(ROWS), peaks, emitter.constant(-math.inf, wide))
                sums = emitter.load(self._sums, self._element)
            shift = _finite_peak(emitter, writer.let("tl.max({})", peaks, span=0))
            weights = _exp(emitter, writer.let("{} - {}", peaks, shift), wide)
            share = _share(emitter, writer.let("tl.sum({} * {})", totals, weights, span=0), wide)
            emitter.accumulated = writer.let("tl.sum({} * {}, 0)[None, :] * {}", sums, weights, share, span=COLUMNS)
            emitter.store(kernel.store)
        return emitter.routine("join_parts", extent_of(kernel.head) * extent_of(kernel.query) * _pieces(kernel))

    def _reserve(self, emitter: Emitter) -> None:
        emitter.reserve(self._peaks, self._most_rows)
        emitter.reserve(self._totals, self._most_rows)
        emitter.reserve(self._sums, self._most_rows * _piece_width(self._kernel, self._kernel.column))


class _Attention:
    def __init__(self, planner: Planner, kernel: AttentionKernel, tile: Tile, parts: _Parts | None) -> None:
        self._planner, self._kernel, self._tile, self._dtype = planner, kernel, tile, kernel.queries.dtype
        self._emitter = emitter = planner.emitter()
        self._parts, self._depth = parts, _piece_width(kernel, kernel.feature)
        self._tasks, task = _tasks(kernel, tile), emitter.task()
        if parts:
            self._tasks *= extent_of(parts.index)
            task, self._part = emitter.divided(task, emitter.size(extent_of(parts.index)))
        self._head, self._queries, self._columns = _locate(emitter, kernel, task, tile.queries)

    def routine(self) -> Routine:
        emitter, kernel, tile, wide = self._emitter, self._kernel, self._tile, self._dtype.arithmetic
        writer, stop, zero = emitter.writer, emitter.typed(extent_of(kernel.key)), emitter.constant(0, wide)
        first = Term("0")
        if self._parts:
            length = emitter.typed(self._parts.length)
            first = writer.let("{} * {}", self._part, length)
            stop = writer.let("tl.minimum({}, {} + {})", stop, first, length)
        if kernel.is_causal:
            stop = writer.let(f"tl.minimum({{}}, {{}} + {tile.queries})", stop, self._queries.start)
        lowest = emitter.constant(-math.inf, wide)
        peaks, totals = (
            writer.variable(writer.let(f"tl.broadcast_to({{}}, [{tile.queries}])", x)) for x in (lowest, zero)
        )
        sums = writer.variable(zeros(emitter, tile.queries, self._columns.width, wide))
        with emitter.tile(self._head):
            features = extent_of(kernel.feature)
            fits = isinstance(features, int) and 0 < features <= self._depth
            held = self._query_tile(Term("0")) if fits else None
            # Fetched a step ahead by hand: Triton's pipeline would have every thread copy the whole of so small a tile.
            next_bias = writer.variable(self._bias_of_keys(first, lowest))
            with writer.loop(first, stop, tile.keys) as start:
                bias = writer.read(next_bias)
                writer.assign(next_bias, self._bias_of_keys(writer.let(f"{{}} + {tile.keys}", start), lowest))
                scores, before = self._scores(start, held, bias, lowest), writer.read(peaks)
                # A NaN is skipped here, and poisons the total.
                peak = writer.let("tl.maximum({}, tl.max({}, 1))", before, scores, span=0)
                shift = _finite_peak(emitter, peak)
                weights = _exp(emitter, writer.let("{} - {}[:, None]", scores, shift), wide)
                decay = _exp(emitter, writer.let("{} - {}", before, shift), wide)
                writer.assign(peaks, peak)
                writer.assign(totals, writer.let("{} * {} + tl.sum({}, 1)", writer.read(totals), decay, weights))
                with emitter.tile(Lanes(kernel.key, ROWS, tile.keys, start), self._columns):
                    values = emitter.operand(kernel.values)
                earlier = writer.let("{} * {}[:, None]", writer.read(sums), decay)
                weights = elements.cast(writer, weights, wide, self._dtype)
                writer.assign(sums, multiply_add(writer, weights, values, earlier, self._dtype))
            peak, total = (writer.let("{}[:, None]", writer.read(x), span=ROWS) for x in (peaks, totals))
            with emitter.tile(self._queries, self._columns):
                if self._parts:
                    with emitter.bound({self._parts.index: self._part}):
                        self._parts.put(emitter, peak, total, writer.read(sums))
                else:
                    emitter.accumulated = writer.let("{} * {}", writer.read(sums), _share(emitter, total, wide))
                    emitter.store(kernel.store)
        itemsize = self._dtype.itemsize
        each = tile.keys * ((self._depth + self._columns.width) * itemsize + tile.queries * wide.itemsize)
        stages = self._planner.stages(tile.stages, each, tile.queries * (self._depth + tile.keys) * wide.itemsize)
        return emitter.routine("attention", self._tasks, tile.warps, stages)

    def _query_tile(self, start: Term) -> Term:
        with self._emitter.tile(self._queries, Lanes(self._kernel.feature, COLUMNS, self._depth, start)):
            return self._emitter.operand(self._kernel.queries)

    def _bias_of_keys(self, start: Term, lowest: Term) -> Term:
        """The part of it that is the same for all queries. It hides the keys beyond the last."""
        emitter, key, bias = self._emitter, self._kernel.key, self._kernel.bias
        exists = Mask(emitter.writer.let("{} < {}", start, emitter.size(extent_of(key))))
        with emitter.scope(exists), emitter.tile(Lanes(key, COLUMNS, self._tile.keys, start)):
            is_shared = bias is not None and self._kernel.query not in bias.symbols
            value = emitter.value(bias) if bias and is_shared else emitter.constant(0, self._dtype.arithmetic)
            return emitter.spread(emitter.or_else(emitter.masks, value, lowest), COLUMNS)

    def _scores(self, start: Term, held: Term | None, bias: Term, lowest: Term) -> Term:
        emitter, kernel, writer, wide = self._emitter, self._kernel, self._emitter.writer, self._dtype.arithmetic
        keys = Lanes(kernel.key, COLUMNS, self._tile.keys, start)
        products = writer.variable(zeros(emitter, self._tile.queries, keys.width, wide))

        def add(queries: Term, first: Term) -> None:
            with emitter.tile(Lanes(kernel.feature, ROWS, self._depth, first), keys):
                key_tile = emitter.operand(kernel.keys)
            writer.assign(products, multiply_add(writer, queries, key_tile, writer.read(products), self._dtype))

        if held:
            add(held, Term("0"))
        else:
            with writer.loop(0, emitter.size(extent_of(kernel.feature)), self._depth) as first:
                add(self._query_tile(first), first)
        with emitter.tile(self._queries, keys):
            if kernel.bias is not None and kernel.query in kernel.bias.symbols:
                own = emitter.or_else(emitter.masks_for(COLUMNS), emitter.value(kernel.bias), emitter.constant(0, wide))
                bias = writer.let("{} + {}", bias, own)
            scale, bias = (emitter.spread(term, ROWS | COLUMNS) for term in (emitter.value(kernel.scale), bias))
            scores = writer.let("tl.fma({}, {}, {})", writer.read(products), scale, bias)
            if not kernel.is_causal:
                return scores
            positions = map(emitter.size, (kernel.key, kernel.query))
            return writer.let("tl.where({} <= {}, {}, {})", *positions, scores, lowest)
