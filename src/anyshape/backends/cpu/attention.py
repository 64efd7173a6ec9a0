"""Attention: one task for each head and block of queries. Only a few rows of scores exist at any time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.panels import pack, spare_elements
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, Tasks, at_most, first_that_suits
from anyshape.backends.cpu.thin_products import Rows, multiply_thin
from anyshape.backends.cpu.tiles import Tile, share
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm import elements
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.backends.llvm.transcendental import LOG2_E, exp2_of_nonpositive
from anyshape.kernel.loops import AttentionKernel
from anyshape.shapes import Symbol, ceil_div, extent_of, floor_div, maximum, minimum, round_up

_LEAST_BLOCK_QUERIES = 32  # A block may have to pack the keys and values again.
_VECTORS_IN_A_SLICE = 32  # A row's weights are summed in slices, since rounding errors grow with a chain's length.
_CACHED_BYTES = 384 << 10  # Larger keys and values are not in the second-level cache,
_ROWS_TOGETHER = 36  # so up to this many rows use each of their panels at once.
_FEW_QUERIES = 3  # They would leave most of a tile idle.
_FEW_ROWS = 24  # Queries of a whole group of heads. So few would not pay for packing the keys and values.


def attention_tasks(kernel: AttentionKernel, target: Target) -> Tasks:
    queries = extent_of(kernel.query)
    is_decoding = maximum(at_most(queries, _FEW_QUERIES), at_most(queries * kernel.group, _FEW_ROWS))
    # With no more keys than queries, a few queries are too little work to be worth compiling a second form.
    if kernel.is_causal or kernel.factors is not None or queries == extent_of(kernel.key):
        is_decoding = 0
    return first_that_suits(
        (is_decoding, partial(DecodingTasks, kernel, target)), (1, partial(AttentionTasks, kernel, target))
    )


class DecodingTasks(Tasks):
    """Few queries over many keys. A task takes the queries of a group of heads, and reads their keys in place."""

    def __init__(self, kernel: AttentionKernel, target: Target) -> None:
        self._kernel, dtype = kernel, kernel.queries.dtype
        self._element = elements.register_type(dtype)
        groups, keys = floor_div(extent_of(kernel.head), kernel.group), extent_of(kernel.key)
        self._rows = rows = extent_of(kernel.query) * kernel.group
        features, columns = extent_of(kernel.feature), extent_of(kernel.column)
        self._blocks = maximum(ceil_div(rows, _FEW_ROWS), minimum(ceil_div(THREADS, maximum(groups, 1)), rows))
        self._strides = features, round_up(keys, target.lanes), round_up(columns, target.lanes)
        self._scratch = [self.reserve(2 * minimum(rows, _FEW_ROWS) * stride, dtype) for stride in self._strides]
        self.count = groups * self._blocks
        self.work = groups * (rows + 2) * ceil_div(keys + 16, target.lanes) * (features + columns + 32)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, zero = self._kernel, emitter.function, emitter.function.integer(0)
        count, keys, columns = (emitter.size(extent_of(index)) for index in (kernel.query, kernel.key, kernel.column))
        blocks, normalisers = emitter.size(self._blocks), function.stack(self._element, _FEW_ROWS)
        with function.loop(first, end) as task, emitter.scope():
            head = task // blocks * emitter.size(kernel.group)
            top, bottom = share(emitter.size(self._rows), task - task // blocks * blocks, blocks)
            queries, scores, sums = (
                Rows(place.within(scratch, emitter), emitter.size(stride), bottom - top)
                for place, stride in zip(self._scratch, self._strides, strict=True)
            )

            @contextmanager
            def each_row() -> Iterator[Value]:
                with function.loop(top, bottom) as row:
                    member = row // count
                    with emitter.scope({kernel.head: head + member, kernel.query: row - member * count}):
                        yield row - top

            def finish() -> None:
                emitter.accumulated = emitter.get(sums.at(row)) * (normalisers + row).load()
                emitter.store(kernel.store)

            with each_row() as row:
                emitter.fill(queries.at(row), kernel.feature, kernel.queries)
            with emitter.scope({kernel.head: head}):
                multiply_thin(emitter, kernel.keys, (kernel.key, zero, keys), kernel.feature, queries, scores)
            with each_row() as row:
                (normalisers + row).store(emit_softmax(emitter, kernel, scores.at(row), zero, keys))
            with emitter.scope({kernel.head: head}):
                multiply_thin(emitter, kernel.values, (kernel.column, zero, columns), kernel.key, scores, sums)
            with each_row() as row:
                emitter.nest([kernel.column], finish, [kernel.store])


class _Workspace(NamedTuple):
    queries: Pointer
    keys: Pointer
    values: Pointer
    scores: Pointer
    query_rows: Pointer
    score_rows: Pointer


class AttentionTasks(Tasks):
    def __init__(self, kernel: AttentionKernel, target: Target) -> None:
        self._kernel = kernel
        self._tile = tile = Tile(target, kernel.queries.dtype, extent_of(kernel.column))
        heads, queries, keys = extent_of(kernel.head), extent_of(kernel.query), extent_of(kernel.key)
        features, columns = extent_of(kernel.feature), round_up(extent_of(kernel.column), tile.width)
        self._padded_keys = round_up(keys, tile.width)
        are_cached = at_most(keys * (features + columns) * tile.dtype.itemsize, _CACHED_BYTES)
        self._height = height = tile.height * maximum(_ROWS_TOGETHER // tile.height * (1 - are_cached), 1)
        counts = height * features, self._padded_keys * features, columns * keys, height * self._padded_keys
        self._scratch = [self.reserve(count + spare_elements(tile), tile.dtype) for count in counts]
        for_threads = ceil_div(THREADS * CHUNKS_PER_THREAD, maximum(heads, 1))
        self._blocks = minimum(for_threads, ceil_div(queries, _LEAST_BLOCK_QUERIES))
        self.count = heads * self._blocks
        self.work = heads * (queries + 16) * ceil_div(keys + 16, target.lanes) * (features + columns + 32)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        tables = [function.stack("ptr", _ROWS_TOGETHER) for _ in range(2)]
        space = _Workspace._make([*(place.within(scratch, emitter) for place in self._scratch), *tables])
        zero, height = function.integer(0), emitter.size(self._height)
        widths = emitter.size(extent_of(kernel.feature)), emitter.size(self._padded_keys)
        with function.loop(0, height) as row:
            for table, rows, width in zip(tables, (space.queries, space.scores), widths, strict=True):
                (table + row).store((rows + row * width).address)
        blocks, in_group = emitter.size(self._blocks), emitter.size(self._blocks * kernel.group)
        features, columns = (emitter.size(extent_of(index)) for index in (kernel.feature, kernel.column))
        with function.loop(first, end) as task, emitter.scope({kernel.head: task // blocks}):
            queries, keys = self._count(emitter, kernel.query), self._count(emitter, kernel.key)
            with function.when(task.equals(first) | (task // in_group * in_group).equals(task)):
                with function.loop(0, keys, tile.width) as start, emitter.scope():
                    panel = space.keys + start * features
                    pack(emitter, tile, kernel.keys, (kernel.feature, zero, features), (kernel.key, start), panel)
                with function.loop(0, columns, tile.width) as start, emitter.scope():
                    panel = space.values + start * keys
                    pack(emitter, tile, kernel.values, (kernel.key, zero, keys), (kernel.column, start), panel)
            top, bottom = share(queries, task - task // blocks * blocks, blocks)
            tiles = (bottom - top + (height - 1)) // height
            with function.loop(0, tiles) as number, emitter.scope():
                start, stop = (top + row for row in share(bottom - top, number, tiles))
                self._emit_rows(emitter, space, start, stop)

    def _count(self, emitter: Emitter, index: Symbol) -> Value:
        """Returns how many queries or keys the current head has."""
        extent, length = emitter.size(extent_of(index)), self._kernel.length
        return extent if length is None else emitter.value(length).at_most(extent)

    def _emit_rows(self, emitter: Emitter, space: _Workspace, top: Value, bottom: Value) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        features, columns = (emitter.size(extent_of(index)) for index in (kernel.feature, kernel.column))
        keys, rows, stride = self._count(emitter, kernel.key), bottom - top, emitter.size(self._padded_keys)
        visible = keys.at_most(bottom) if kernel.is_causal else keys
        normalisers = function.stack(tile.element, _ROWS_TOGETHER)
        sums = function.stack(tile.element, _ROWS_TOGETHER * tile.width)

        def multiply(table: Pointer, depth: Value, panel: Pointer, result: Pointer, apart: Value | int) -> None:
            with function.loop(0, rows, tile.height) as row:
                own = (rows - row).at_most(tile.height)
                tile.multiply_in_slices(own, table + row, depth, panel, (result + row * apart, apart))

        with emitter.loop(kernel.query, top, bottom, ()) as query:
            emitter.fill(space.queries + (query - top) * features, kernel.feature, kernel.queries)
        with function.loop(0, visible, tile.width) as start:
            multiply(space.query_rows, features, space.keys + start * features, space.scores + start, stride)
        with emitter.loop(kernel.query, top, bottom, [kernel.scale]) as query:
            weights = space.scores + (query - top) * stride
            (normalisers + (query - top)).store(emit_softmax(emitter, kernel, weights, query, visible))
            if (factors := kernel.factors) is not None:
                emitter.vector_loop(
                    kernel.key, visible.like(0), visible,
                    lambda: emitter.put(weights, emitter.get(weights) * emitter.value(factors)), [factors],
                )  # fmt: skip
        with function.loop(0, columns, tile.width) as start:
            multiply(space.score_rows, visible, space.values + start * keys, sums, tile.width)
            with emitter.loop(kernel.query, top, bottom, [kernel.store]) as query:
                normaliser = (normalisers + (query - top)).load()
                row = sums + (query - top) * tile.width
                tile.finish_row(emitter, kernel.store, kernel.column, start, row, normaliser)


def emit_softmax(emitter: Emitter, kernel: AttentionKernel, scores: Pointer, query: Value, visible: Value) -> Value:
    """Turns a row of scores into weights, and returns what to multiply their weighted sum by."""
    function, element = emitter.function, scores.element
    peaks = Variable(function.constant(-math.inf, element, emitter.target.lanes))
    nothing = function.constant(0, element, emitter.target.lanes)
    totals, of_slice = Variable(nothing), Variable(nothing)

    def scale() -> None:
        score = emitter.get(scores) * emitter.value(kernel.scale)
        if kernel.bias is not None:
            score += emitter.value(kernel.bias)
            if kernel.hidden is not None:
                score = emitter.value(kernel.hidden).select(emitter.value(kernel.bias), score)
        if kernel.is_causal:
            score = (emitter.size(kernel.key) > query).select(-math.inf, score)
        emitter.put(scores, score)
        emitter.accumulate(peaks, peaks.get().at_least(score))  # A NaN is skipped here, and poisons the total.

    def exponentiate() -> None:
        below = emitter.get(scores) - shift
        if element == "float":
            weight = exp2_of_nonpositive(below * LOG2_E)
        else:
            weight = elements.apply("exp", kernel.queries.dtype, below)
        emitter.put(scores, weight)
        emitter.accumulate(of_slice, of_slice.get() + weight)

    zero = function.integer(0)
    emitter.vector_loop(kernel.key, zero, visible, scale, [x for x in (kernel.scale, kernel.bias, kernel.hidden) if x])
    peak = peaks.get().across(Value.at_least)
    shift = peak.equals(-math.inf).select(0.0, peak) if kernel.is_safe else peak
    length = _VECTORS_IN_A_SLICE * emitter.target.lanes
    with function.loop(0, visible, length) as start, emitter.scope():
        emitter.vector_loop(kernel.key, start, visible.at_most(start + length), exponentiate)
        totals.set(totals.get() + of_slice.get())
        of_slice.set(nothing)
    total = totals.get().across(Value.__add__)
    return total.equals(0.0).select(0.0, total.like(1.0) / total)
