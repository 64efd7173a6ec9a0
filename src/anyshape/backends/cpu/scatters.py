"""Scatters. One thread makes all the stores to an element, in their order, so the result is the same on any number."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.rows.passes import operations_in
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.backends.llvm.target import Target
from anyshape.kernel.build import as_size
from anyshape.kernel.loops import Nest, RowKernel, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Branch, Indirect, Reduce
from anyshape.shapes import (
    Expr,
    Size,
    Symbol,
    extent_of,
    floor_div,
    lies_below,
    maximum,
    minimum,
    mod,
    product,
    stride_of,
    symbols_of,
)
from anyshape.shapes.algebra import rewrite
from anyshape.shapes.expr import Atom, factors_of, split_linear

_STEPS_AHEAD = 12
_CACHED_BYTES, _MOST_PREFETCHED = 1 << 22, 512
_LEAST_SLICE = 32  # Elements. To skip a shorter slice costs about as much as to store it.


class ScatterTasks(Tasks):
    """A task is a step of the first loop if those never meet, and otherwise a range of the destination."""

    def __init__(self, kernel: RowKernel, target: Target) -> None:
        assert kernel.scattered_over is not None
        (nest,) = kernel.nests
        self._row, self._nest, self._elements = kernel.row, nest, kernel.scattered_over
        self._steps_are_apart, self._slice = _steps_are_apart(nest), _slice_length(nest)
        if self._steps_are_apart:
            self.count = extent_of(nest.loops[0])
        else:
            self.count = maximum(minimum(floor_div(self._slice, _LEAST_SLICE), 1) * THREADS, 1)
        self.work = floor_div(operations_in(nest), target.lanes if self._slice != 0 else 1)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        loops, uses = self._nest.loops, [self._nest.store]
        emitter.bind(self._row, emitter.function.integer(0))
        if self._steps_are_apart:
            with emitter.loop(loops[0], first, end, uses):
                self._emit_loops(emitter, loops[1:], None)
        elif self.count == 1:
            self._emit_loops(emitter, loops, None)
        else:
            share = emitter.size(self._elements) // emitter.size(self.count) + 1
            self._emit_loops(emitter, loops, (first * share, (end - first) * share))

    def _emit_loops(self, emitter: Emitter, loops: Sequence[Symbol], owned: tuple[Value, Value] | None) -> None:
        """If `owned` gives the start and length of a range, stores only the slices that start in it."""
        store, function = self._nest.store, emitter.function
        if len(loops) > 1:
            with emitter.loop(loops[0], 0, emitter.size(extent_of(loops[0])), [store]):
                self._emit_loops(emitter, loops[1:], owned)
        elif loops and loops[0].extent == 1 and self._slice == 0:
            with emitter.scope({loops[0]: function.integer(0)}):
                emitter.store(store)
        elif self._slice == 0:
            emitter.nest(loops, partial(emitter.store, store), [store])
        else:
            with function.when(emitter.size(self._slice) > 0), emitter.scope():
                is_owned = function.constant(True, "i1")
                if owned:
                    is_owned = (emitter.size(store.offset - loops[0]) - owned[0]).compare("ult", owned[1])
                with function.when(is_owned), emitter.scope():
                    self._prefetch(emitter)
                    emitter.nest(loops, partial(emitter.store, store), [store])

    def _prefetch(self, emitter: Emitter) -> None:
        """Prefetches the slices that a later step will gather from a large table, which no processor can foresee."""
        if any(isinstance(scalar, Branch | Reduce) for scalar in scalars_of(self._nest)):
            return  # The indices under those may not exist.
        function, (step, last) = emitter.function, self._nest.loops[-2:]
        later = Rewriter({step: minimum(step + _STEPS_AHEAD, extent_of(step) - 1), last: 0})
        for load in loads_of(self._nest):
            if stride_of(load.offset, last) == 1 and stride_of(load.offset, step) is None:
                assert isinstance(load.offset, Expr)
                rows = product(extent_of(x) for x in factors_of(load.offset) if isinstance(x, Indirect))
                length = self._slice * load.dtype.itemsize
                with function.when(emitter.size(rows * length) > _CACHED_BYTES), emitter.scope():
                    start = (emitter.buffers[load.buffer] + emitter.size(later(load.offset))).of("i8")
                    with function.loop(0, emitter.size(length).at_most(_MOST_PREFETCHED), CACHE_LINE) as byte:
                        (start + byte).prefetch()


def _steps_are_apart(nest: Nest) -> bool:
    def unclamped(atom: Atom) -> Size:  # Indices have been checked, so a step that is one needs no clamp.
        return nest.loops[0] if isinstance(atom, Indirect) and as_size(atom.value) is nest.loops[0] else atom

    parts = split_linear(rewrite(nest.store.offset, unclamped, {}), nest.loops[0]) if len(nest.loops) > 1 else None
    if parts is None or parts[0] == 0 or any(symbol.extent is not None for symbol in symbols_of(parts[0])):
        return False
    return lies_below(parts[1], parts[0])


def _slice_length(nest: Nest) -> Size:
    """Returns the length of the last loop if any two of its runs store to the same elements or to none, and else 0."""
    if len(nest.loops) < 2 or stride_of(nest.store.offset, last := nest.loops[-1]) != 1:
        return 0
    return extent_of(last) if mod(nest.store.offset - last, extent_of(last)) == 0 else 0
