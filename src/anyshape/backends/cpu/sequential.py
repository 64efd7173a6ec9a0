"""Running totals: one task for each line, for each vector of neighbouring lines, or for a part of a mask."""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.host.context import THREADS
from anyshape.backends.llvm import elements
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.build import apply, identity_of, index_value
from anyshape.kernel.loops import PrefixKernel
from anyshape.schedule.nests import is_cheap
from anyshape.shapes import ceil_div, extent_of, floor_div, maximum, minimum
from anyshape.tensor import DType

_BLOCK = 1024  # Elements of a mask that are worked out at a time.
_LEAST_PART, _MOST_PARTS = 1 << 14, 16


class PrefixTasks(Tasks):
    def __init__(self, kernel: PrefixKernel, target: Target) -> None:
        self._kernel = kernel
        self._blocks = ceil_div(extent_of(kernel.column), target.lanes)
        self.count = extent_of(kernel.row) * self._blocks
        self.work = self.count * (extent_of(kernel.position) * 6 + 8)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, lanes = self._kernel, emitter.function, emitter.target.lanes
        blocks, columns = emitter.size(self._blocks), emitter.size(extent_of(kernel.column))
        with function.loop(first, end) as task, emitter.scope({kernel.row: task // blocks}):
            start = (task - task // blocks * blocks) * lanes
            if kernel.column.extent == 1:
                with emitter.scope({kernel.column: start}):
                    if is_cheap(kernel.element) or not kernel.element.dtype.is_floating_point:
                        self._walk(emitter, 0)
                    else:
                        self._walk_in_blocks(emitter)
            else:
                stop = (start + lanes).at_most(columns)
                emitter.vector_loop(kernel.column, start, stop, lambda: self._walk(emitter, lanes))

    def _walk(self, emitter: Emitter, lanes: int) -> None:
        kernel, dtype = self._kernel, self._kernel.element.dtype
        total = Variable(emitter.value(identity_of(kernel.function, dtype)).splat(lanes))
        with emitter.loop(kernel.position, 0, emitter.size(extent_of(kernel.position)), [kernel.element]):
            emitter.accumulated = elements.apply(kernel.function, dtype, total.get(), emitter.value(kernel.element))
            total.set(emitter.accumulated)
            emitter.store(kernel.store)

    def _walk_in_blocks(self, emitter: Emitter) -> None:
        """Only the total needs one element at a time, so costly elements are first computed in vectors."""
        kernel, function, dtype = self._kernel, emitter.function, self._kernel.element.dtype
        total, length = (
            Variable(emitter.value(identity_of(kernel.function, dtype))),
            emitter.size(extent_of(kernel.position)),
        )
        block = function.stack(elements.register_type(dtype), _BLOCK)
        with function.loop(0, length, _BLOCK) as start:
            stop, values = (start + _BLOCK).at_most(length), block + (start.like(0) - start)

            def compute() -> None:
                emitter.put(values, emitter.value(kernel.element))

            emitter.vector_loop(kernel.position, start, stop, compute, [kernel.element])
            with emitter.loop(kernel.position, start, stop, ()) as position:
                emitter.accumulated = elements.apply(kernel.function, dtype, total.get(), (values + position).load())
                total.set(emitter.accumulated)
                emitter.store(kernel.store)


class CompactionTasks(Tasks):
    """A running count with a condition. Each thread first counts what lies before its part of the line."""

    def __init__(self, kernel: PrefixKernel, target: Target) -> None:
        self._kernel, length = kernel, extent_of(kernel.position)
        self._flags = self.reserve(_BLOCK, DType.uint8)
        self.count = maximum(minimum(minimum(THREADS, _MOST_PARTS), floor_div(length, _LEAST_PART)), 1)
        self.work = length

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function = self._kernel, emitter.function
        flags, length = self._flags.within(scratch, emitter), emitter.size(extent_of(kernel.position))
        is_counted, seen = apply("ne", kernel.element, index_value(0)), Variable(function.integer(0))
        share = (length // (emitter.size(self.count) * _BLOCK) + 1) * _BLOCK
        stop = (end * share).at_most(length)

        def flag() -> None:
            emitter.put(flags + (block.like(0) - block), emitter.value(is_counted).cast("zext", "i8"))

        for index in kernel.row, kernel.column:
            emitter.bind(index, function.integer(0))
        with function.loop(0, stop, _BLOCK) as block:
            size = (stop - block).at_most(_BLOCK)
            emitter.vector_loop(kernel.position, block, block + size, flag, [is_counted])
            with function.loop(0, size, 64) as word:
                exists = function.integer(-1) >> (word + 64 - size).at_least(0)
                bits = function.emit(f"bitcast {(flags + word).load(64).differs(0)} to i64", "i64") & exists
                is_own = ~(block < first * share)
                seen.set(seen.get() + is_own.select(0, bits.intrinsic("ctpop")))
                self._store_at_bits(emitter, block + word, is_own.select(bits, 0), seen)

    def _store_at_bits(self, emitter: Emitter, start: Value, bits: Value, seen: Variable) -> None:
        """A branch on each element would be mispredicted often. This loop's is, at most once for 64."""
        kernel, function, left = self._kernel, emitter.function, Variable(bits)
        assert kernel.condition is not None
        with function.repeat_while(lambda: left.get().differs(0)):
            bit = function.call("llvm.cttz.i64", [left.get(), function.constant(True, "i1")], "i64")
            left.set(left.get() & (left.get() - 1))
            seen.set(seen.get() + 1)
            with emitter.scope({kernel.position: start + bit}):
                emitter.accumulated = seen.get()
                with function.when(emitter.value(kernel.condition)), emitter.scope():
                    emitter.store(kernel.store)
