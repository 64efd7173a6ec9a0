"""Running totals and sorts: one task for each line, or for each vector of neighbouring lines."""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.tasks import Tasks
from anyshape.backends.llvm import elements
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.build import identity_of
from anyshape.kernel.loops import PrefixKernel, SortKernel
from anyshape.shapes import ceil_div, extent_of
from anyshape.tensor import DType

_LONGEST_INSERTION = 24  # Up to this many are found in one pass. For more, a whole merge sort is cheaper.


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
                    self._walk(emitter, 0)
            else:
                stop = (start + lanes).at_most(columns)
                emitter.vector_loop(kernel.column, start, stop, lambda: self._walk(emitter, lanes))

    def _walk(self, emitter: Emitter, lanes: int) -> None:
        kernel, dtype = self._kernel, self._kernel.element.dtype
        total = Variable(emitter.value(identity_of(kernel.function, dtype)).splat(lanes))
        with emitter.loop(kernel.position, 0, emitter.size(extent_of(kernel.position)), [kernel.element]):
            emitter.accumulated = elements.apply(kernel.function, dtype, total.get(), emitter.value(kernel.element))
            total.set(emitter.accumulated)
            is_stored = emitter.value(kernel.condition) if kernel.condition else emitter.function.constant(True, "i1")
            with emitter.function.when(is_stored), emitter.scope():
                emitter.store(kernel.store)


class SortTasks(Tasks):
    def __init__(self, kernel: SortKernel, target: Target) -> None:
        self._kernel = kernel
        length = extent_of(kernel.position)
        self._keys, self._order, self._spare = (self.reserve(length, DType.int64) for _ in range(3))
        self.count = extent_of(kernel.row) * extent_of(kernel.column)
        self.work = self.count * (length * 4 + extent_of(kernel.rank) * 64)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function = self._kernel, emitter.function
        keys, order, spare = (place.within(scratch, emitter) for place in (self._keys, self._order, self._spare))
        columns, length, count = (emitter.size(extent_of(i)) for i in (kernel.column, kernel.position, kernel.rank))
        if "sort" not in function.module.functions:
            _define_sort(function.module)

        def store() -> None:
            emitter.accumulated = emitter.get(ranked)
            emitter.store(kernel.store)

        with function.loop(first, end) as task, function.when(count > 0):
            row = task // columns
            with emitter.scope({kernel.row: row, kernel.column: task - row * columns}):
                emitter.fill(keys, kernel.position, kernel.key)
                ranked = Pointer(function.call("sort", [keys, order, spare, length, count], "ptr"), "i64")
                emitter.nest([kernel.rank], store, ())


def _define_sort(module: Module) -> None:
    """`sort(keys, order, spare, length, count)` returns whichever of the two holds the first `count` positions."""
    function = Function(module, "sort", ["ptr", "ptr", "ptr", "i64", "i64"], "ptr")
    keys, order, spare = (Pointer(address, "i64") for address in function.parameters[:3])
    length, count = function.parameters[3:]
    with function.when(count < _LONGEST_INSERTION + 1):
        _insert(keys, order, function.integer(0), length, count)
        function.leave(order.address)
    run = _LONGEST_INSERTION // 3
    with function.loop(0, length, run) as start:
        stop = (start + run).at_most(length)
        _insert(keys, order + start, start, stop, stop - start)
    width, source, target = Variable(function.integer(run)), Variable(order.address), Variable(spare.address)
    with function.repeat_while(lambda: width.get() < length):
        read, written, half = source.get(), target.get(), width.get()
        with function.loop(0, (length + (half * 2 - 1)) // (half * 2)) as pair:
            start = pair * half * 2
            middle, stop = (start + half).at_most(length), (start + half * 2).at_most(length)
            _merge(keys, Pointer(read, "i64"), Pointer(written, "i64"), start, middle, stop)
        source.set(written)
        target.set(read)
        width.set(half * 2)
    function.leave(source.get())


def _insert(keys: Pointer, best: Pointer, start: Value, stop: Value, count: Value) -> None:
    """Keeps the `count` least of the positions from `start` to `stop`, in order."""
    function = start.function
    with function.loop(start, stop) as position:
        key, place = (keys + position).load(), Variable((position - start).at_most(count))

        def moves_up() -> Value:
            beats = Variable(function.constant(False, "i1"))
            with function.when(place.get() > 0):
                beats.set(key < (keys + (best + (place.get() - 1)).load()).load())
            return beats.get()

        with function.repeat_while(moves_up):
            with function.when(place.get() < count):
                (best + place.get()).store((best + (place.get() - 1)).load())
            place.set(place.get() - 1)
        with function.when(place.get() < count):
            (best + place.get()).store(position)


def _merge(keys: Pointer, source: Pointer, target: Pointer, start: Value, middle: Value, stop: Value) -> None:
    """Merges two sorted runs with no branch on the keys, which would be mispredicted half of the time."""
    function = start.function
    left, right = Variable(start), Variable(middle)
    with function.loop(start, stop) as place:
        i, j = left.get(), right.get()
        first, second = (source + i.at_most(middle - 1)).load(), (source + j.at_most(stop - 1)).load()
        takes_second = (j < stop) & (~(i < middle) | ((keys + second).load() < (keys + first).load()))
        (target + place).store(takes_second.select(second, first))
        left.set(i + (~takes_second).cast("zext", "i64"))
        right.set(j + takes_second.cast("zext", "i64"))
