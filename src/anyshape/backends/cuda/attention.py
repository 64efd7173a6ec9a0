"""Attention: a task for each head and block of queries. It walks the keys, rescaling its sums as their peak rises."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.indices import Lanes, Mask, width_for
from anyshape.backends.cuda.matmul import LEAST_SIDE, multiply_add, zeros
from anyshape.backends.cuda.plans import Planner
from anyshape.backends.cuda.routines import Option, Routine, Variant
from anyshape.backends.cuda.writer import COLUMNS, ROWS, Term
from anyshape.kernel.loops import AttentionKernel
from anyshape.shapes import ceil_div, extent_of, maximum
from anyshape.tensor import DType


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By the size of an element, each with the most queries that it is taken for.
TILES: dict[int, list[tuple[Tile, int]]] = {
    2: [(Tile(16, 64, 4, 2), 32), (Tile(64, 64, 4, 3), 0)],
    4: [(Tile(16, 32, 4, 2), 0)],
    8: [(Tile(16, 16, 4, 1), 0)],
}
_WIDEST_BYTES = 256  # Of the part of a head that a tile holds. A wider one is taken in pieces.


def attention_variants(planner: Planner, kernel: AttentionKernel) -> Iterator[Variant]:
    queries = extent_of(kernel.query)
    options = [Option(tile, [(queries, most)] if most else []) for tile, most in TILES[kernel.queries.dtype.itemsize]]
    for condition, tile in planner.choose(options):
        yield Variant(condition, [_Attention(planner, kernel, tile).routine()])


class _Attention:
    def __init__(self, planner: Planner, kernel: AttentionKernel, tile: Tile) -> None:
        self._planner, self._kernel, self._tile, self._dtype = planner, kernel, tile, kernel.queries.dtype
        self._emitter = emitter = planner.emitter()
        widest = _WIDEST_BYTES // self._dtype.itemsize
        self._depth, width = (
            width_for(extent, LEAST_SIDE, widest if isinstance(extent, int) else min(widest, 64))
            for extent in map(extent_of, (kernel.feature, kernel.column))
        )
        blocks, pieces = ceil_div(extent_of(kernel.query), tile.queries), ceil_div(extent_of(kernel.column), width)
        self._tasks = extent_of(kernel.head) * blocks * pieces
        task, piece = emitter.divided(emitter.task(), emitter.size(maximum(pieces, 1)))
        self._head, block = emitter.divided(task, emitter.size(maximum(blocks, 1)))
        self._queries = Lanes(kernel.query, ROWS, tile.queries, emitter.writer.let(f"{{}} * {tile.queries}", block))
        self._columns = Lanes(kernel.column, COLUMNS, width, emitter.writer.let(f"{{}} * {width}", piece))

    def routine(self) -> Routine:
        emitter, kernel, tile, wide = self._emitter, self._kernel, self._tile, self._dtype.arithmetic
        writer, stop, zero = emitter.writer, emitter.typed(extent_of(kernel.key)), emitter.constant(0, wide)
        if kernel.is_causal:
            stop = writer.let(f"tl.minimum({{}}, {{}} + {tile.queries})", stop, self._queries.start)
        lowest = emitter.constant(-math.inf, wide)
        peaks, totals = (
            writer.variable(writer.let(f"tl.broadcast_to({{}}, [{tile.queries}])", x)) for x in (lowest, zero)
        )
        sums = writer.variable(zeros(emitter, tile.queries, self._columns.width, wide))
        with emitter.tile(Lanes(kernel.head, 0, 1, self._head)):
            features = extent_of(kernel.feature)
            fits = isinstance(features, int) and 0 < features <= self._depth
            held = self._query_tile(Term("0")) if fits else None
            # Fetched a step ahead by hand: Triton's pipeline would have every thread copy the whole of so small a tile.
            next_bias = writer.variable(self._bias_of_keys(Term("0"), lowest))
            with writer.loop(0, stop, tile.keys) as start:
                bias = writer.read(next_bias)
                writer.assign(next_bias, self._bias_of_keys(writer.let(f"{{}} + {tile.keys}", start), lowest))
                scores, before = self._scores(start, held, bias, lowest), writer.read(peaks)
                # A NaN is skipped here, and poisons the total.
                peak = writer.let("tl.maximum({}, tl.max({}, 1))", before, scores, span=0)
                shift = writer.let("tl.where({0} == {1}, {2}, {0})", peak, lowest, zero)
                weights = self._exp(writer.let("{} - {}[:, None]", scores, shift))
                decay = self._exp(writer.let("{} - {}", before, shift))
                writer.assign(peaks, peak)
                writer.assign(totals, writer.let("{} * {} + tl.sum({}, 1)", writer.read(totals), decay, weights))
                with emitter.tile(Lanes(kernel.key, ROWS, tile.keys, start), self._columns):
                    values = emitter.operand(kernel.values)
                earlier = writer.let("{} * {}[:, None]", writer.read(sums), decay)
                weights = elements.cast(writer, weights, wide, self._dtype)
                writer.assign(sums, multiply_add(emitter, weights, values, earlier, wide))
            total = writer.read(totals)
            share = elements.apply(writer, "div", wide, emitter.constant(1, wide), total)
            share = writer.let("tl.where({} == 0, {}, {})", total, zero, share)
            emitter.accumulated = writer.let("{} * {}[:, None]", writer.read(sums), share)
            with emitter.tile(self._queries, self._columns):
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
            writer.assign(products, multiply_add(emitter, queries, key_tile, writer.read(products), wide))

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

    def _exp(self, nonpositive: Term) -> Term:
        is_double = self._dtype is DType.float64
        return self._emitter.writer.let(
            "libdevice.exp({})" if is_double else f"tl.exp2({{}} * {math.log2(math.e)})", nonpositive
        )
