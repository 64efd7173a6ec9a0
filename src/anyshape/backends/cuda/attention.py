"""Attention: a task for each head and block of queries. It walks the keys, rescaling its sums as their peak rises."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.attention_parts import Parts
from anyshape.backends.cuda.attention_tiles import Tile, exp, finite_peak, locate, piece_width, share_of, tasks_of
from anyshape.backends.cuda.indices import Lanes, Mask
from anyshape.backends.cuda.plans import Option, Planner
from anyshape.backends.cuda.products import multiply_add, zeros
from anyshape.backends.cuda.routines import Routine, Variant
from anyshape.backends.cuda.writer import COLUMNS, ROWS, Term
from anyshape.kernel.loops import AttentionKernel, loads_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.shapes import all_of, extent_of, floor_div, loop_index, mod
from anyshape.shapes.expr import FloorDiv, atoms_of

# By the size of an element, each with the most queries that it is taken for. The first is also the one for parts.
TILES: dict[int, list[tuple[Tile, int]]] = {
    2: [(Tile(16, 64, 4, 2), 32), (Tile(64, 64, 4, 3), 127), (Tile(64, 128, 4, 2), 0)],
    4: [(Tile(16, 32, 4, 2), 0)],
    8: [(Tile(16, 16, 4, 1), 0)],
}
NARROW_TILES = TILES | {2: [(Tile(16, 32, 4, 2), 32), (Tile(64, 32, 4, 2), 0)]}  # Each load holds a register.
_MOST_KEYS, _FEWEST_KEYS = 128, 32  # In a tile that has more than the fewest queries.
_FEWEST_KEYS_FOR_PARTS = 512  # Fewer are done before a second kernel could start.


def attention_variants(planner: Planner, kernel: AttentionKernel) -> Iterator[Variant]:
    operands = [(kernel.queries, [kernel.feature]), (kernel.keys, [kernel.feature, kernel.key])]
    for is_aligned, own in planner.by_alignment(*operands, (kernel.values, [kernel.column, kernel.key])):
        for suits, (chosen, tile, is_in_parts) in own.choose(list(_options(own, kernel))):
            parts = Parts(own, chosen, tile) if is_in_parts else None
            routines = [_Attention(own, chosen, tile, parts).routine(), *([parts.joining()] if parts else [])]
            yield Variant(all_of(is_aligned, suits), routines)


def _options(planner: Planner, kernel: AttentionKernel) -> Iterator[Option[tuple[AttentionKernel, Tile, bool]]]:
    """Yields options, each a form of the kernel, its tile, and whether it takes the keys in parts."""
    grouped, queries, keys = _with_groups_as_queries(kernel), extent_of(kernel.query), extent_of(kernel.key)
    tiles = _tiles_that_fit(planner, kernel)
    if not kernel.is_causal and keys != queries:
        limits = [(tasks_of(grouped, tiles[0][0]), planner.target.processors), (-keys, -_FEWEST_KEYS_FOR_PARTS)]
        yield Option((grouped, tiles[0][0], True), limits, needs_limits=True)
    for tile, most in tiles[:-1]:
        yield Option((grouped, tile, False), [(queries, most)])
    yield Option((grouped if len(tiles) == 1 else kernel, tiles[-1][0], False))


def _tiles_that_fit(planner: Planner, kernel: AttentionKernel) -> list[tuple[Tile, int]]:
    """Returns the tiles whose values stay in registers, by rules that tests/gpu/test_registers.py checks with ptxas."""
    first, *larger = (TILES if planner.reads_wide else NARROW_TILES)[kernel.queries.dtype.itemsize]
    is_wide_head = max(piece_width(kernel, index) for index in (kernel.feature, kernel.column)) > 64
    has_bias_for_each_query = kernel.bias is not None and kernel.query in kernel.bias.symbols
    is_in_pieces = not _holds_whole_head(kernel)
    halvings = is_wide_head + has_bias_for_each_query + is_in_pieces
    if not planner.reads_wide and (is_in_pieces or halvings > 1):
        return [first]
    most_keys = max(_MOST_KEYS >> halvings, _FEWEST_KEYS)
    fitting = [(tile, most) for tile, most in larger if tile.keys <= most_keys]
    return [first, *(fitting or [(tile._replace(keys=most_keys), most) for tile, most in larger[:1]])]


def _holds_whole_head(kernel: AttentionKernel) -> bool:
    features = extent_of(kernel.feature)
    return isinstance(features, int) and 0 < features <= piece_width(kernel, kernel.feature)


def _with_groups_as_queries(kernel: AttentionKernel) -> AttentionKernel:
    """Grouped-query attention: heads that share keys and values become one with more queries, to read them once."""
    heads, queries = extent_of(kernel.head), extent_of(kernel.query)
    shared = kernel.keys, kernel.values
    atoms = (atom for load in loads_of(shared) for atom in atoms_of(load.offset) if isinstance(atom, FloorDiv))
    divisors = {heads, *(atom.operands[1] for atom in atoms)}
    for size in sorted((divisor for divisor in divisors if isinstance(divisor, int)), reverse=True):
        if kernel.is_causal or size < 2 or mod(heads, size) != 0:
            continue
        group, member = loop_index("group", floor_div(heads, size)), loop_index("member", size)
        grouped = Rewriter({kernel.head: group * size + member})(replace(kernel, head=group))
        if member not in grouped.keys.symbols | grouped.values.symbols:
            row = loop_index("query", queries * size)
            indices = {member: mod(row, size), kernel.query: floor_div(row, size)}
            return Rewriter(indices)(replace(grouped, query=row))
    return kernel


class _Attention:
    def __init__(self, planner: Planner, kernel: AttentionKernel, tile: Tile, parts: Parts | None) -> None:
        self._planner, self._kernel, self._tile, self._dtype = planner, kernel, tile, kernel.queries.dtype
        self._emitter = emitter = planner.emitter()
        self._parts, self._depth = parts, piece_width(kernel, kernel.feature)
        self._tasks, task = tasks_of(kernel, tile), emitter.task()
        if parts:
            self._tasks *= extent_of(parts.index)
            task, self._part = emitter.divided(task, emitter.size(extent_of(parts.index)))
        self._head, self._queries, self._columns = locate(emitter, kernel, task, tile.queries)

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
            held = self._query_tile(Term("0")) if _holds_whole_head(kernel) else None
            # Fetched a step ahead by hand. Triton would have every thread copy the whole of a mask of keys, and
            # would move the whole softmax into the layout in which it loads a mask of queries and keys.
            next_bias = writer.variable(self._bias(first, lowest))
            with writer.loop(first, stop, tile.keys) as start:
                bias = writer.read(next_bias)
                writer.assign(next_bias, self._bias(writer.let(f"{{}} + {tile.keys}", start), lowest))
                scores, before = self._scores(start, held, bias, lowest), writer.read(peaks)
                # A NaN is skipped here, and poisons the total.
                peak = writer.let("tl.maximum({}, tl.max({}, 1))", before, scores, span=0)
                shift = finite_peak(emitter, peak)
                weights = exp(emitter, writer.let("{} - {}[:, None]", scores, shift), wide)
                decay = exp(emitter, writer.let("{} - {}", before, shift), wide)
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
                    emitter.accumulated = writer.let("{} * {}", writer.read(sums), share_of(emitter, total, wide))
                    emitter.store(kernel.store)
        itemsize = self._dtype.itemsize
        each = tile.keys * (self._depth + self._columns.width) * itemsize
        stages = self._planner.stages(tile.stages, each, tile.queries * self._depth * itemsize)
        return emitter.routine("attention", self._tasks, tile.warps, stages)

    def _query_tile(self, start: Term) -> Term:
        with self._emitter.tile(self._queries, Lanes(self._kernel.feature, COLUMNS, self._depth, start)):
            return self._emitter.operand(self._kernel.queries)

    def _bias(self, start: Term, lowest: Term) -> Term:
        """Returns the bias for a tile of keys, with `lowest` for the keys beyond the last."""
        emitter, key, bias = self._emitter, self._kernel.key, self._kernel.bias
        exists = Mask(emitter.writer.let("{} < {}", start, emitter.size(extent_of(key))))
        with emitter.scope(exists), emitter.tile(Lanes(key, COLUMNS, self._tile.keys, start)):
            with emitter.tile(self._queries):
                value = emitter.value(bias) if bias else emitter.constant(0, self._dtype.arithmetic)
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
            scale, bias = (emitter.spread(term, ROWS | COLUMNS) for term in (emitter.value(kernel.scale), bias))
            scores = writer.let("tl.fma({}, {}, {})", writer.read(products), scale, bias)
            if not kernel.is_causal:
                return scores
            positions = map(emitter.size, (kernel.key, kernel.query))
            return writer.let("tl.where({} <= {}, {}, {})", *positions, scores, lowest)
