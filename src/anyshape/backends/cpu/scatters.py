"""Scatters. One thread makes all the stores to an element, in their order, so the result is the same on any number."""

from __future__ import annotations

from functools import partial

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.row_passes import operations_in
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.backends.llvm.target import Target
from anyshape.kernel import index_value
from anyshape.kernel.loops import Nest, RowKernel, Store, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Branch, Reduce
from anyshape.shapes import Size, extent_of, floor_div, lies_below, maximum, minimum, mod, stride_of, symbols_of
from anyshape.shapes.expr import split_linear

_STEPS_AHEAD = 12
_LEAST_SLICE = 32  # Elements. To skip a shorter slice costs about as much as to store it.


class ScatterTasks(Tasks):
    """A task is a step of the first loop if those never meet, and otherwise a range of the destination."""

    def __init__(self, kernel: RowKernel, target: Target) -> None:
        assert kernel.scattered_over is not None
        self._kernel, (nest,), self._elements = kernel, kernel.nests, kernel.scattered_over
        self._steps_are_apart, self._slice = _steps_are_apart(nest), _slice_length(nest)
        self._upcoming = _upcoming_slices(nest)
        if self._steps_are_apart:
            self.count = extent_of(nest.loops[0])
        else:
            self.count = maximum(minimum(floor_div(self._slice, _LEAST_SLICE), 1) * THREADS, 1)
        self.work = floor_div(operations_in(nest), target.lanes if self._slice != 0 else 1)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        (nest,), function = self._kernel.nests, emitter.function
        store, uses = partial(self._step, emitter), [nest.store, *self._upcoming]
        emitter.bind(self._kernel.row, function.integer(0))
        if self._steps_are_apart:
            with emitter.loop(nest.loops[0], first, end, uses):
                emitter.nest(nest.loops[1:], store, uses)
        elif self.count == 1:
            emitter.nest(nest.loops, store, uses)
        else:
            share = emitter.size(self._elements) // emitter.size(self.count) + 1
            self._emit_range(emitter, 0, first * share, end * share)

    def _emit_range(self, emitter: Emitter, depth: int, start: Value, stop: Value) -> None:
        """Stores the slices that start in this range of the destination."""
        (nest,) = self._kernel.nests
        loop, uses = nest.loops[depth], [nest.store]
        if depth < len(nest.loops) - 1:
            with emitter.loop(loop, 0, emitter.size(extent_of(loop)), uses):
                self._emit_range(emitter, depth + 1, start, stop)
            return
        with emitter.function.when(emitter.size(self._slice) > 0), emitter.scope():
            is_owned = (emitter.size(nest.store.offset - loop) - start).compare("ult", stop - start)
            with emitter.function.when(is_owned), emitter.scope():
                emitter.nest([loop], partial(self._step, emitter), [*uses, *self._upcoming])

    def _step(self, emitter: Emitter) -> None:
        for upcoming in self._upcoming:
            emitter.prefetch(upcoming.buffer, upcoming.offset)
        emitter.store(self._kernel.nests[0].store)


def _upcoming_slices(nest: Nest) -> list[Store]:
    """Returns where the slices lie that a later step will gather, which no processor can foresee."""
    if len(nest.loops) < 2 or any(isinstance(scalar, Branch | Reduce) for scalar in scalars_of(nest)):
        return []
    step, last = nest.loops[-2:]
    later = Rewriter({step: minimum(step + _STEPS_AHEAD, extent_of(step) - 1)})
    gathered = [x for x in loads_of(nest) if stride_of(x.offset, last) == 1 and stride_of(x.offset, step) is None]
    return [Store(load.buffer, later(load.offset), index_value(0)) for load in gathered]


def _steps_are_apart(nest: Nest) -> bool:
    parts = split_linear(nest.store.offset, nest.loops[0]) if len(nest.loops) > 1 else None
    if parts is None or parts[0] == 0 or any(symbol.extent is not None for symbol in symbols_of(parts[0])):
        return False
    return lies_below(parts[1], parts[0])


def _slice_length(nest: Nest) -> Size:
    """Returns the length of the last loop if any two of its runs store to the same elements or to none, and else 0."""
    if len(nest.loops) < 2 or stride_of(nest.store.offset, last := nest.loops[-1]) != 1:
        return 0
    return extent_of(last) if mod(nest.store.offset - last, extent_of(last)) == 0 else 0
