"""Sorts: one task for each line, or for a range of a long line's keys."""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.radix_sort import (
    ITEM,
    LONGEST_INSERTION,
    counters_for,
    define_sorts,
    key_of,
    position_of,
    put_item,
    room_for_candidates,
)
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import SortKernel
from anyshape.shapes import extent_of, floor_div, maximum, minimum
from anyshape.tensor import DType

_LEAST_PART = 4096  # Ranks that are worth a thread.
_MOST_PARTS = 16  # Each part reads the whole line.
_SAMPLES = 512
_SPARSE = 4  # If the candidates are at most one key in so many, the others are filtered out before any sorting.
_ALWAYS_RANKED, _LONGEST_RANKED = 8, 32  # Keys. Between them, comparing all pairs pays if most ranks are wanted.
_PADDING = 32  # Vectors are read whole, even past the last key or item.


class SortTasks(Tasks):
    def __init__(self, kernel: SortKernel, target: Target) -> None:
        self._kernel = kernel
        length, lines = extent_of(kernel.position), extent_of(kernel.row) * extent_of(kernel.column)
        wanted = extent_of(kernel.rank) - kernel.first_rank
        self._items, self._spare = (self.reserve(length * 2 + _PADDING, DType.int64) for _ in range(2))
        self._counters = self.reserve(counters_for(length), DType.int64)
        idle = minimum(floor_div(THREADS, maximum(lines, 1)), _MOST_PARTS)
        self._parts = maximum(minimum(idle, floor_div(wanted, _LEAST_PART)), 1)
        self.count = lines * self._parts
        self.work = lines * (length * 4 + wanted * 64)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, lanes = self._kernel, emitter.function, emitter.target.lanes
        items, keys, counters = (place.within(scratch, emitter) for place in (self._items, self._spare, self._counters))
        items = items.of(ITEM)
        columns, length, count = (emitter.size(extent_of(i)) for i in (kernel.column, kernel.position, kernel.rank))
        parts, first_rank = emitter.size(self._parts), emitter.size(kernel.first_rank)
        is_sparse = (count < LONGEST_INSERTION + 1) | (room_for_candidates(count) * _SPARSE < length)
        is_short = length < (count * 2).at_least(_ALWAYS_RANKED).at_most(_LONGEST_RANKED) + 1
        filters = is_sparse & parts.equals(1)
        define_sorts(function.module)

        def store() -> None:
            assert emitter.lanes is not None
            pairs = (items + (emitter.lanes.first - below.get())).of("i64").load(2 * lanes)
            emitter.accumulated = pairs.shuffle(range(1, 2 * lanes, 2))
            emitter.store(kernel.store)

        def sort_short_line() -> None:
            with emitter.loop(kernel.position, 0, length, [kernel.key]) as position:
                (keys + position).store(emitter.value(kernel.key))
            function.call("rank_keys", [keys, items, counters, length])
            with emitter.loop(kernel.rank, first_rank, count, [kernel.store]) as rank:
                emitter.accumulated = position_of(items + rank)
                emitter.store(kernel.store)

        def sort_line() -> None:
            emitter.fill(keys, kernel.position, kernel.key)
            with function.when(filters):
                function.call("keep_least", [keys, items, counters, length, count])
            with function.when(~filters):
                _gather_part(keys, items, counters, length, task - line * parts, parts, below, held)
            start, stop = first_rank.at_least(below.get()), count.at_most(below.get() + held.get())
            with function.when(~filters & (start < stop)):  # The keys are no longer needed.
                ranks = start - below.get(), stop - below.get()
                function.call("sort_items", [items, keys, counters, held.get(), *ranks])
            emitter.vector_loop(kernel.rank, start, stop, store)

        with function.loop(first, end) as task, function.when(count > first_rank):
            line = _quotient(task, parts)
            row = _quotient(line, columns)
            below, held = Variable(function.integer(0)), Variable(count)
            with emitter.scope({kernel.row: row, kernel.column: line - row * columns}):
                for condition, sort in (is_short, sort_short_line), (~is_short, sort_line):
                    with function.when(condition), emitter.scope():
                        sort()


def _quotient(number: Value, divisor: Value) -> Value:
    """The divisor is nearly always one, and a division would be much of the work on a short line."""
    result = Variable(number)
    with number.function.when(divisor > 1):
        result.set(number // divisor)
    return result.get()


def _gather_part(
    keys: Pointer, items: Pointer, counters: Pointer, length: Value, part: Value, parts: Value,
    below: Variable, held: Variable,
) -> None:  # fmt: skip
    """Makes items of the keys in this part's range, and counts them and the lesser keys.

    All parts take their bounds from the same sample, so they agree without waiting for each other.
    """
    function = length.function
    low, high = Variable(function.integer(0)), Variable(function.integer(0))
    with function.when(parts > 1):
        with function.loop(0, _SAMPLES) as sample:
            put_item(items + sample, (keys + sample * (length // _SAMPLES)).load(), sample)
        function.call("sort_items", [items, items + _SAMPLES, counters, _SAMPLES, 0, _SAMPLES])
        low.set(key_of(items + part * (_SAMPLES - 1) // parts))
        high.set(key_of(items + (part + 1) * (_SAMPLES - 1) // parts))
    least, is_last = (part > 0).select(low.get(), -(2**63)), (part + 1).equals(parts)
    held.set(0)
    with function.loop(0, length) as position:
        key = (keys + position).load()
        put_item(items + held.get(), key, position)
        below.set(below.get() + (key < least).cast("zext", "i64"))
        held.set(held.get() + (~(key < least) & (is_last | (key < high.get()))).cast("zext", "i64"))
