"""The gradients of attention: one task for each head, which computes its scores again, a block of queries at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

from anyshape.backends.cpu.attention import emit_softmax
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.panels import pack, spare_elements
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.cpu.tiles import Left, Tile, share
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Scalar
from anyshape.kernel.loops import AttentionGradientKernel
from anyshape.shapes import Symbol, ceil_div, extent_of, round_up

_BLOCK_QUERIES = 64


class _Workspace(NamedTuple):
    # Panels, of the whole head.
    keys_by_feature: Pointer
    values_by_column: Pointer
    keys: Pointer
    # Sums, as panels.
    of_keys: Pointer
    of_values: Pointer
    # Panels, of one block.
    queries: Pointer
    gradients: Pointer
    # Rows, of one block: the weights after dropout, and the gradients of the scores.
    weights: Pointer
    slopes: Pointer
    # Rows, of one tile.
    scores: Pointer
    left: Pointer


class AttentionGradientTasks(Tasks):
    def __init__(self, kernel: AttentionGradientKernel, target: Target) -> None:
        self._kernel = kernel
        self._tile = tile = Tile(target, kernel.queries.dtype, extent_of(kernel.column))
        queries, keys = extent_of(kernel.query), extent_of(kernel.key)
        padded, features, columns = (
            round_up(extent_of(index), tile.width) for index in (kernel.key, kernel.feature, kernel.column)
        )
        self._stride = padded + target.lanes  # Not a power of two, or a column would crowd into one set of the cache.
        counts = (
            *(padded * width for width in (features, columns, features, features, columns)),
            *(_BLOCK_QUERIES * width for width in (features, columns, self._stride, self._stride)),
            *(tile.height * width for width in (self._stride, features + columns)),
        )
        self._scratch = [self.reserve(count + spare_elements(tile), tile.dtype) for count in counts]
        self._sums_bytes = [count * tile.dtype.itemsize for count in counts[3:5]]
        self.count = extent_of(kernel.head)
        self.work = self.count * (queries + 16) * ceil_div(keys + 16, target.lanes) * (3 * features + 2 * columns + 64)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        space = _Workspace(*(place.within(scratch, emitter) for place in self._scratch))
        queries, keys = (emitter.size(extent_of(index)) for index in (kernel.query, kernel.key))
        with function.loop(first, end) as head, emitter.scope({kernel.head: head}):
            self._pack(emitter, kernel.keys, kernel.feature, kernel.key, space.keys_by_feature)
            self._pack(emitter, kernel.values, kernel.column, kernel.key, space.values_by_column)
            self._pack(emitter, kernel.keys, kernel.key, kernel.feature, space.keys)
            for sums, size in zip((space.of_keys, space.of_values), self._sums_bytes, strict=True):
                sums.clear(emitter.size(size))
            blocks = (queries + (_BLOCK_QUERIES - 1)) // _BLOCK_QUERIES
            with function.loop(0, blocks) as block, emitter.scope():
                self._emit_block(emitter, space, *share(queries, block, blocks))
            for sums, store, index in (
                (space.of_keys, kernel.of_keys, kernel.feature),
                (space.of_values, kernel.of_values, kernel.column),
            ):
                with (
                    function.loop(0, emitter.size(extent_of(index)), tile.width) as start,
                    emitter.loop(kernel.key, 0, keys, [store]) as key,
                ):
                    tile.finish_row(emitter, store, index, start, sums + (start * keys + key * tile.width))

    def _pack(
        self, emitter: Emitter, element: Scalar, inner: Symbol, column: Symbol, panels: Pointer, *steps: Value
    ) -> None:
        first, end = steps or (emitter.function.integer(0), emitter.size(extent_of(inner)))
        with emitter.function.loop(0, emitter.size(extent_of(column)), self._tile.width) as start, emitter.scope():
            pack(emitter, self._tile, element, (inner, first, end), (column, start), panels + start * (end - first))

    def _emit_block(self, emitter: Emitter, space: _Workspace, top: Value, bottom: Value) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        keys, stride, count = emitter.size(extent_of(kernel.key)), emitter.size(self._stride), bottom - top
        visible = keys.at_most(bottom) if kernel.is_causal else keys
        self._pack(emitter, kernel.queries, kernel.query, kernel.feature, space.queries, top, bottom)
        self._pack(emitter, kernel.gradient, kernel.query, kernel.column, space.gradients, top, bottom)
        tiles = (count + (tile.height - 1)) // tile.height
        with function.loop(0, tiles) as number, emitter.scope():
            start, stop = share(count, number, tiles)
            rows = space._replace(weights=space.weights + start * stride, slopes=space.slopes + start * stride)
            self._emit_tile(emitter, rows, top + start, top + stop, visible)
        for block, panels, sums, index in (
            (space.slopes, space.queries, space.of_keys, kernel.feature),
            (space.weights, space.gradients, space.of_values, kernel.column),
        ):
            with function.loop(0, visible, tile.height) as key, emitter.scope():
                columns = Left(self._rows(block + key, 1), count, step=stride)
                height = (visible - key).at_most(tile.height)
                with function.loop(0, emitter.size(extent_of(index)), tile.width) as start:
                    result = sums + (start * keys + key * tile.width), tile.width
                    tile.multiply(height, columns, panels + start * count, result, adds=1)

    def _emit_tile(self, emitter: Emitter, space: _Workspace, top: Value, bottom: Value, visible: Value) -> None:
        kernel, tile, function = self._kernel, self._tile, emitter.function
        height, stride, keys = bottom - top, emitter.size(self._stride), emitter.size(extent_of(kernel.key))
        for element, index, panels, result in (
            (kernel.queries, kernel.feature, space.keys_by_feature, space.scores),
            (kernel.gradient, kernel.column, space.values_by_column, space.slopes),
        ):
            depth = emitter.size(extent_of(index))
            with emitter.loop(kernel.query, top, bottom, ()) as query:
                emitter.fill(space.left + (query - top) * depth, index, element)
            left = self._rows(space.left, depth)
            with function.loop(0, visible, tile.width) as start:
                tile.multiply_in_slices(height, left, depth, panels + start * depth, (result + start, stride))
        with emitter.loop(kernel.query, top, bottom, [kernel.scale]) as query:
            rows = (block + (query - top) * stride for block in (space.scores, space.weights, space.slopes))
            self._emit_slopes(emitter, query, visible, *rows)
        left, sums = self._rows(space.slopes, stride), function.stack(tile.element, tile.height * tile.width)
        with function.loop(0, emitter.size(extent_of(kernel.feature)), tile.width) as start:
            tile.multiply_in_slices(height, left, visible, space.keys + start * keys, (sums, tile.width))
            with emitter.loop(kernel.query, top, bottom, [kernel.store]) as query:
                tile.finish_row(emitter, kernel.store, kernel.feature, start, sums + (query - top) * tile.width)

    def _emit_slopes(self, emitter: Emitter, query: Value, visible: Value, *rows: Pointer) -> None:
        """`slopes` holds the gradients of the weights after dropout, and gets what `softmax_derivative` gives."""
        kernel, zero, (scores, weights, slopes) = self._kernel, emitter.function.integer(0), rows
        normaliser = emit_softmax(emitter, kernel, scores, query, visible)
        shares, excesses = (Variable(normaliser.like(0.0).splat(emitter.target.lanes)) for _ in range(2))

        def weigh() -> None:
            weight = emitter.get(scores) * normaliser
            weight = weight if kernel.factors is None else weight * emitter.value(kernel.factors)
            emitter.put(weights, weight)
            emitter.put(slopes, own := weight * emitter.get(slopes))
            emitter.accumulate(shares, shares.get() + own)

        def centre() -> None:
            emitter.put(slopes, slope := emitter.get(slopes) - emitter.get(scores) * mean)
            emitter.accumulate(excesses, excesses.get() + slope)

        def correct() -> None:
            emitter.put(slopes, (emitter.get(slopes) - emitter.get(scores) * excess) * emitter.value(kernel.scale))

        emitter.vector_loop(kernel.key, zero, visible, weigh, [] if kernel.factors is None else [kernel.factors])
        mean = shares.get().across(Value.__add__) * normaliser
        emitter.vector_loop(kernel.key, zero, visible, centre)
        excess = excesses.get().across(Value.__add__) * normaliser
        excess = (excess.intrinsic("fabs") < math.inf).select(excess, 0.0)
        emitter.vector_loop(kernel.key, zero, visible, correct)

    def _rows(self, first: Pointer, stride: Value | int) -> Pointer:
        """Returns a table of the addresses of one tile's rows."""
        table = first.address.function.stack("ptr", self._tile.height)
        for row in range(self._tile.height):
            (table + row).store((first + stride * row).address)
        return table
