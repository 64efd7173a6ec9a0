"""Matmuls that would leave most of a register tile idle, and the choice of a form from the sizes of each call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from anyshape.backends.cpu.bfloat16_matmul import BFloat16MatmulTasks, suits_bfloat16
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.narrow_matmul import NarrowMatmulTasks, suits_narrow
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, Tasks, at_most, first_that_suits
from anyshape.backends.cpu.thin_products import Rows, multiply_thin
from anyshape.backends.cpu.tiles import share
from anyshape.backends.cpu.unpacked_matmul import UnpackedMatmulTasks
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.elements import register_type
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Scalar, build
from anyshape.kernel.loops import MatmulKernel, Store, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Accumulated
from anyshape.schedule.nests import merge_innermost
from anyshape.shapes import Symbol, ceil_div, extent_of, maximum, minimum, round_up

_FEW = 8  # Rows or columns.
_SMALL_DEPTH = 8
_MOST_LINES = 1024  # In a task, so that its sums stay in the first-level cache.
_UNIT = 16  # A task has a multiple of this many lines, which is whole vectors on every target.
_SMALL_ROWS = 64  # In a task.


def unpacked_matmul_tasks(kernel: MatmulKernel, target: Target) -> Tasks:
    rows, columns, depth = map(extent_of, (kernel.row, kernel.column, kernel.inner))
    is_small = minimum(at_most(columns, target.lanes), at_most(depth, _SMALL_DEPTH))
    has_few_rows, has_few_columns = at_most(rows, _FEW), at_most(columns, _FEW)
    # Each form adds to the time to compile, so the products of training are spared those that they seldom need.
    if isinstance(columns, int):
        is_small, has_few_rows = (x if isinstance(x, int) else 0 for x in (is_small, has_few_rows))
    elif columns == rows:
        has_few_rows = has_few_columns = 0
    return first_that_suits(
        (is_small, partial(SmallMatmulTasks, kernel, target)),
        (has_few_columns, partial(ThinMatmulTasks, kernel, target, kernel.column)),
        (has_few_rows, partial(ThinMatmulTasks, kernel, target, kernel.row)),
        (suits_narrow(kernel, target), partial(NarrowMatmulTasks, kernel, target)),
        (suits_bfloat16(kernel, target), partial(BFloat16MatmulTasks, kernel, target)),
        (1, partial(UnpackedMatmulTasks, kernel, target)),
    )


def _factors(kernel: MatmulKernel) -> tuple[Scalar, Scalar]:
    assert isinstance(kernel.right, Scalar)
    if kernel.inner.extent == 0:  # An empty sum has no left buffer.
        return build.constant(0, kernel.right.dtype), kernel.right
    left = kernel.left
    return build.load(left.buffer, left.offset + kernel.row * left.stride + kernel.inner * left.step), kernel.right


class ThinMatmulTasks(Tasks):
    """`few` is the index of the rows or of the columns, and a task is a block of the others, the lines."""

    def __init__(self, kernel: MatmulKernel, target: Target, few: Symbol) -> None:
        self._kernel, self._few, (left, right) = kernel, few, _factors(kernel)
        sides = (kernel.column, right, left) if few is kernel.row else (kernel.row, left, right)
        self._line, self._matrix, self._vector = sides
        batches, lines, depth = extent_of(kernel.batch), extent_of(self._line), extent_of(kernel.inner)
        for_threads = ceil_div(THREADS * (CHUNKS_PER_THREAD // 2), maximum(batches, 1))
        self._blocks = maximum(ceil_div(lines, _MOST_LINES), minimum(for_threads, ceil_div(lines, _UNIT)))
        self._stride = minimum(round_up(lines, _UNIT), _MOST_LINES)
        self._vectors = self.reserve(extent_of(few) * depth, right.dtype)
        self._sums = self.reserve(2 * extent_of(few) * self._stride, right.dtype)
        self.count = batches * self._blocks
        self.work = batches * (extent_of(few) + 1) * ceil_div(lines, target.lanes) * (depth + 16)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, few, line = self._kernel, emitter.function, self._few, self._line
        count, lines, depth = (emitter.size(extent_of(index)) for index in (few, line, kernel.inner))
        vectors, blocks = Rows(self._vectors.within(scratch, emitter), depth, count), emitter.size(self._blocks)
        with function.loop(first // blocks, (end - 1) // blocks + 1) as batch, emitter.scope({kernel.batch: batch}):
            with emitter.loop(few, 0, count, ()) as row:
                emitter.fill(vectors.at(row), kernel.inner, self._vector)
            own = (first - batch * blocks).at_least(0), (end - batch * blocks).at_most(blocks)
            with function.loop(*own) as block, emitter.scope():
                top, bottom = (unit * _UNIT for unit in share((lines + (_UNIT - 1)) // _UNIT, block, blocks))
                sums, span = (
                    Rows(self._sums.within(scratch, emitter), bottom - top, count),
                    (top, bottom.at_most(lines)),
                )
                multiply_thin(emitter, self._matrix, (line, *span), kernel.inner, vectors, sums)
                with emitter.loop(few, 0, count, ()) as row:
                    finish = partial(_finish, emitter, kernel.store, sums.at(row) + (top.like(0) - top))
                    emitter.vector_loop(line, *span, finish, [kernel.store], emitter.is_whole(extent_of(line)))


def _finish(emitter: Emitter, store: Store, sums: Pointer) -> None:
    emitter.accumulated = emitter.get(sums)
    emitter.store(store)


class SmallMatmulTasks(Tasks):
    """Rows of at most one vector, and short sums. A task is a run of rows, which may span many matrices."""

    def __init__(self, kernel: MatmulKernel, target: Target) -> None:
        self._kernel, self._rows = kernel, extent_of(kernel.batch) * extent_of(kernel.row)
        self.count = ceil_div(self._rows, _SMALL_ROWS)
        self.work = self._rows * (2 * extent_of(kernel.inner) + 16)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, lanes = self._kernel, emitter.function, emitter.target.lanes
        rows, columns = (emitter.size(extent_of(index)) for index in (kernel.row, kernel.column))
        # Masked stores are slow, so rows that lie end to end are collected and stored as whole vectors.
        indices = kernel.batch, kernel.row, kernel.column
        loops, merged = merge_innermost(kernel.store, tuple(index for index in indices if index.extent != 1))
        sums = function.stack(register_type(_factors(kernel)[1].dtype), _SMALL_ROWS * lanes)
        with function.loop(first, end) as task, emitter.scope():
            top = task * _SMALL_ROWS
            bottom, place = (top + _SMALL_ROWS).at_most(emitter.size(self._rows)), Variable(sums.address)

            def keep(total: Value) -> None:
                emitter.accumulated = total
                if len(loops) != 1:
                    emitter.store(kernel.store)
                else:
                    Pointer(place.get(), sums.element).store(total)
                    place.set((Pointer(place.get(), sums.element) + columns).address)

            with function.loop(top // rows, (bottom - 1) // rows + 1) as batch, emitter.scope({kernel.batch: batch}):
                span = (top - batch * rows).at_least(0), (bottom - batch * rows).at_most(rows)
                emitter.nest([kernel.column], partial(self._multiply, emitter, *span, keep), ())
            if len(loops) == 1:
                found = (x for x in scalars_of(kernel.store) if isinstance(x, Accumulated))
                moved: dict[Scalar, Scalar] = {x: build.accumulated(x.dtype, loops[0]) for x in found}
                store = Rewriter({index: 0 for index in indices if index.extent == 1} | merged, scalars=moved)(
                    kernel.store
                )
                finish = partial(_finish, emitter, store, sums + (top.like(0) - top * columns))
                emitter.vector_loop(loops[0], top * columns, bottom * columns, finish)

    def _multiply(self, emitter: Emitter, top: Value, bottom: Value, keep: Callable[[Value], None]) -> None:
        kernel, function, lanes = self._kernel, emitter.function, emitter.target.lanes
        left, right, depth = kernel.left, _factors(kernel)[1], emitter.size(extent_of(kernel.inner))
        panel = function.stack(register_type(right.dtype), _SMALL_DEPTH * lanes)
        with emitter.loop(kernel.inner, 0, depth, [right]) as step:
            (panel + step * lanes).store(emitter.value(right).splat(lanes))
        with emitter.loop(kernel.row, top, bottom, [kernel.store]):
            start = emitter.buffers[left.buffer].of(panel.element) + emitter.size(
                left.offset + kernel.row * left.stride
            )
            total, apart = Variable(function.constant(0, panel.element, lanes)), emitter.size(left.step)
            with ExitStack() as unrolled:
                for number in range(_SMALL_DEPTH):
                    unrolled.enter_context(function.when(depth > number))
                    factor = (start + apart * number).load()
                    total.set(factor.multiply_add((panel + number * lanes).load(lanes), total.get()))
            keep(total.get())
