"""Matmuls that would leave most of a register tile idle, and the choice of a form from the sizes of each call."""

from __future__ import annotations

from functools import partial

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.tasks import CHUNKS_PER_THREAD, Tasks, at_most, first_that_suits
from anyshape.backends.cpu.thin_products import Rows, multiply_thin
from anyshape.backends.cpu.tiles import share
from anyshape.backends.cpu.unpacked_matmul import UnpackedMatmulTasks
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm.elements import register_type
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel import Scalar, build
from anyshape.kernel.loops import MatmulKernel
from anyshape.shapes import Symbol, ceil_div, extent_of, maximum, minimum, round_up

_FEW = 6  # Rows or columns.
_SMALL = 8  # Columns and depth.
_MOST_LINES = 1024  # In a task, so that its sums stay in the first-level cache.
_UNIT = 16  # A task has a multiple of this many lines, which is whole vectors on every target.
_SMALL_ROWS = 64  # In a task.


def unpacked_matmul_tasks(kernel: MatmulKernel, target: Target) -> Tasks:
    rows, columns, depth = map(extent_of, (kernel.row, kernel.column, kernel.inner))
    is_small, has_few_rows = at_most(maximum(columns, depth), _SMALL), at_most(rows, _FEW)
    if isinstance(columns, int):  # It is a layer in training, and each form adds to the time to compile.
        is_small, has_few_rows = (x if isinstance(x, int) else 0 for x in (is_small, has_few_rows))
    return first_that_suits(
        (is_small, partial(SmallMatmulTasks, kernel, target)),
        (at_most(columns, _FEW), partial(ThinMatmulTasks, kernel, target, kernel.column)),
        (has_few_rows, partial(ThinMatmulTasks, kernel, target, kernel.row)),
        (1, partial(UnpackedMatmulTasks, kernel, target)),
    )


def _factors(kernel: MatmulKernel) -> tuple[Scalar, Scalar]:
    assert isinstance(kernel.right, Scalar)
    if kernel.inner.extent == 0:  # An empty sum has no left buffer.
        return kernel.right, kernel.right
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
                    finish = partial(_finish, emitter, kernel, sums.at(row) + (top.like(0) - top))
                    emitter.vector_loop(line, *span, finish, [kernel.store], emitter.is_whole(extent_of(line)))


def _finish(emitter: Emitter, kernel: MatmulKernel, sums: Pointer) -> None:
    emitter.accumulated = emitter.get(sums)
    emitter.store(kernel.store)


class SmallMatmulTasks(Tasks):
    """With few columns and short sums, each row is summed in a register straight from the operands."""

    def __init__(self, kernel: MatmulKernel, target: Target) -> None:
        self._kernel = kernel
        batches, rows = extent_of(kernel.batch), extent_of(kernel.row)
        self._blocks = ceil_div(rows, _SMALL_ROWS)
        self.count = batches * self._blocks
        self.work = batches * rows * (2 * extent_of(kernel.inner) + 16)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, (left, right) = self._kernel, emitter.function, _factors(self._kernel)
        rows, depth, blocks = map(emitter.size, (extent_of(kernel.row), extent_of(kernel.inner), self._blocks))
        with function.loop(first // blocks, (end - 1) // blocks + 1) as batch, emitter.scope({kernel.batch: batch}):
            top, bottom = ((task - batch * blocks) * _SMALL_ROWS for task in (first, end))

            def step() -> None:
                with emitter.loop(kernel.row, top.at_least(0), bottom.at_most(rows), [kernel.store]):
                    total = Variable(function.constant(0, register_type(right.dtype), emitter.target.lanes))
                    with emitter.loop(kernel.inner, 0, depth, [left, right]):
                        total.set(emitter.value(left).multiply_add(emitter.value(right), total.get()))
                    emitter.accumulated = total.get()
                    emitter.store(kernel.store)

            emitter.nest([kernel.column], step, ())
