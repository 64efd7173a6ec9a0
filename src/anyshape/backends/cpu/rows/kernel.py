"""Pointwise and reduction kernels: a task is a row, a piece of one, or a vector of rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.rows.passes import emit_row, operations_in
from anyshape.backends.cpu.rows.stores import emit_stores
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.cpu.vectors.widths import MOST_LANES
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Buffer
from anyshape.kernel.loops import RowKernel, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import indirect_values, size_of
from anyshape.schedule.nests import indices_in, stores_pairs
from anyshape.shapes import Expr, ceil_div, extent_of, floor_div, is_nonnegative, mod, substitute, total
from anyshape.shapes.expr import FloorDiv, atoms_of

_PIECE = MOST_LANES  # Elements of a shared row in one task: whole vectors, and whole cache lines.


def target_for(kernel: RowKernel, target: Target) -> Target:
    """Where a step is mostly arithmetic on indices, every loop of the kernel takes several registers at once."""
    is_resampling = kernel.rows_in_lanes and any(indirect_values(size_of(scalar)) for scalar in scalars_of(kernel))
    registers = 2 if is_resampling else 1
    if kernel.scattered_over is not None and (loops := kernel.nests[0].loops):
        registers = 4 if mod(extent_of(loops[-1]), 4 * target.lanes) == 0 else 1
    return replace(target, lanes=registers * target.lanes)


class RowTasks(Tasks):
    def __init__(self, kernel: RowKernel, target: Target) -> None:
        self._kernel = kernel
        self._together = together = target.lanes if kernel.rows_in_lanes else 1
        self._locals = {
            buffer: self.reserve(size * together + target.lanes, buffer.dtype) for buffer, size in kernel.local_sizes
        }
        self.scratch_bytes *= kernel.runs
        rows = extent_of(kernel.row)
        self._pieces = ceil_div(extent_of(kernel.nests[0].loops[0]), _PIECE) if kernel.shares_rows else 1
        self.count = kernel.runs * ceil_div(rows, together) * self._pieces
        first_row = substitute(total(map(operations_in, kernel.nests)), {kernel.row: 0})
        lanes = 1 if kernel.shares_rows and len(kernel.nests[0].loops) > 1 else target.lanes
        lanes = target.lanes if stores_pairs(kernel.nests[0]) else lanes
        self.work = rows * (floor_div(first_row, lanes) + 8)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        places = {buffer: place.within(scratch, emitter) for buffer, place in self._locals.items()}
        if self._kernel.shares_rows:
            self._emit_pieces(emitter, first, end)
        elif self._kernel.rows_in_lanes:
            self._emit_side_by_side(emitter, first, end, places)
        else:
            emitter.buffers |= places
            # Nothing is hoisted out of the row loop: one nest may read what another wrote for the same row.
            with self._rows(emitter, first, end):
                emit_row(emitter, self._kernel)

    @contextmanager
    def _rows(self, emitter: Emitter, first: Value, end: Value) -> Iterator[Value]:
        """Loops over rows. Where they are taken apart into axes, it counts along each instead of dividing."""
        row, counters = self._kernel.row, []
        for atom in dict.fromkeys(
            x for nest in self._kernel.nests for at in indices_in(nest.store) for x in atoms_of(at)
        ):
            dividend, divisor = atom.operands if isinstance(atom, FloorDiv) else (None, 0)
            is_fixed = isinstance(divisor, Expr) and emitter.is_bound(divisor.symbols) and not indirect_values(divisor)
            if dividend is row and is_fixed and is_nonnegative(divisor):
                quotient = first // (period := emitter.size(divisor).at_least(1))
                counters.append((atom, period, Variable(quotient), Variable((quotient + 1) * period)))
        with emitter.loop(row, first, end, ()) as position:
            for atom, period, count, next_change in counters:
                changes = position.equals(next_change.get())
                count.set(count.get() + changes.cast("zext", "i64"))
                next_change.set(next_change.get() + changes.select(period, 0))
                emitter.known[atom] = count.get()
            yield position

    def _emit_pieces(self, emitter: Emitter, first: Value, end: Value) -> None:
        """A run of tasks may start and end in mid-row."""
        (nest,), pieces = self._kernel.nests, emitter.size(self._pieces)
        (loop, *tiny), store = nest.loops, partial(emitter.store, nest.store)
        length = emitter.size(extent_of(loop))
        first_row, last_row, uses = first // pieces, (end - 1) // pieces, [nest.store]
        next_start = Variable((first - first_row * pieces) * _PIECE)
        last_stop = ((end - last_row * pieces) * _PIECE).at_most(length)
        with self._rows(emitter, first_row, last_row + 1) as position:
            start, stop = next_start.get(), position.equals(last_row).select(last_stop, length)
            next_start.set(0)
            if self._pieces == 1:  # LLVM then sees how long the loop is.
                start, stop = first.like(0), length
            if not tiny:
                emit_stores(emitter, nest.store, loop, start, stop)
                return
            if stores_pairs(nest):
                is_whole = emitter.is_whole(extent_of(loop))
                both = [Rewriter({tiny[0]: part})(nest.store) for part in (0, 1)]
                emitter.vector_loop(loop, start, stop, partial(emitter.store_pairs, *both), both, is_whole)
                return
            steps = emitter.size(extent_of(tiny[0]))
            stop = (steps > 0).select(stop, start)  # Nothing may be hoisted out of an empty row.
            with emitter.loop(loop, start, stop, uses), emitter.loop(tiny[0], 0, steps, uses):
                store()

    def _emit_side_by_side(self, emitter: Emitter, first: Value, end: Value, places: dict[Buffer, Pointer]) -> None:
        """Runs one row in each lane, so a local buffer holds a vector for each element of a row."""
        row, lanes = self._kernel.row, self._together
        interleave = Rewriter(relocate=lambda buffer, at: (buffer, at * lanes + row if buffer.is_local else at))
        nests = interleave(self._kernel.nests)

        def step() -> None:
            assert emitter.lanes is not None
            back = first.like(0) - emitter.lanes.first
            emitter.buffers |= {buffer: place + back for buffer, place in places.items()}
            for nest in nests:
                with emitter.scope():
                    emitter.nest(nest.loops, partial(emitter.store, nest.store), [nest.store])

        stop = (end * lanes).at_most(emitter.size(extent_of(row)))
        emitter.vector_loop(row, first * lanes, stop, step, (), emitter.is_whole(extent_of(row)))
