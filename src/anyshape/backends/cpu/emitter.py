"""Vector code for scalar expressions and the loops around them.

In a vector loop its index is bound to a vector, so whatever depends on it becomes a vector by broadcasting.
Before each loop, every part of its body that is already determined is computed once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm import elements
from anyshape.backends.llvm.ir import Function, Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.build import identity_of
from anyshape.kernel.loops import Store
from anyshape.kernel.scalar import (
    Apply,
    Branch,
    Buffer,
    Constant,
    IndexValue,
    Indirect,
    Load,
    Reduce,
    Scalar,
    indirect_values,
    size_of,
)
from anyshape.shapes import Size, Symbol, ceil_div, extent_of, mod, product, stride_of
from anyshape.shapes.expr import Atom, atoms_of
from anyshape.tensor import DType

# Terms that one lane adds in a row. A longer sum, or one of unknown length, is taken in float64.
# If its terms are float64 already, its roundings are summed too.
_LONGEST_PLAIN_SUM = 128


class Lanes(NamedTuple):
    symbol: Symbol
    first: Value  # The index in lane 0.
    mask: Value | None  # None when every lane is in use.


class Emitter(SizeEmitter):
    def __init__(
        self, function: Function, target: Target, symbols: Mapping[Symbol, Value], buffers: Mapping[Buffer, Pointer]
    ) -> None:
        super().__init__(function, symbols)
        self.target = target
        self.buffers = dict(buffers)
        self.lanes: Lanes | None = None
        self.accumulated: Value | None = None

    def value(self, scalar: Scalar) -> Value:
        if scalar not in self.known:
            self.known[scalar] = self._scalar(scalar)
        return self.known[scalar]

    def store(self, store: Store) -> None:
        value, dtype = self.value(store.value), store.buffer.dtype
        pointer, lanes = self._locate(store.buffer, store.offset)
        mask = self.mask if lanes else None
        # A vector with one place to go comes from a loop of one step, so only its first lane is in use.
        value = value.splat(lanes) if lanes else value.across(lambda low, high: low)
        if store.function:
            earlier = elements.from_memory(pointer.load(lanes, mask), dtype, self.target)
            value = elements.apply(store.function, dtype, earlier, value)
        pointer.store(elements.to_memory(value, dtype, self.target), mask)

    def prefetch(self, buffer: Buffer, offset: Size) -> None:
        """Prefetches elements that are adjacent along the current vector loop."""
        self._locate(buffer, offset)[0].prefetch()

    def get(self, row: Pointer) -> Value:
        """Loads the elements of a row at the index of the current vector loop."""
        assert self.lanes is not None
        return (row + self.lanes.first).load(self.target.lanes, self.mask)

    def put(self, row: Pointer, value: Value) -> None:
        assert self.lanes is not None
        (row + self.lanes.first).store(value.splat(self.target.lanes), self.mask)

    def fill(self, row: Pointer, index: Symbol, element: Scalar) -> None:
        """Stores the element in a row, for every value of the index."""
        self.nest([index], lambda: self.put(row, self.value(element)), [element])

    def accumulate(self, total: Variable, combined: Value) -> None:
        """Updates a running total in the lanes that are in use."""
        total.set(combined if self.mask is None else self.mask.select(combined, total.get()))

    @property
    def mask(self) -> Value | None:
        return self.lanes.mask if self.lanes else None

    def nest(self, loops: Sequence[Symbol], body: Callable[[], None], uses: Sequence[Scalar | Store]) -> None:
        """Emits a loop nest. The last loop is a vector loop, unless an enclosing one already is."""
        if not loops:
            body()
        elif len(loops) == 1 and self.lanes is None:
            extent = extent_of(loops[0])
            self.vector_loop(loops[0], self.function.integer(0), self.size(extent), body, uses, self.is_whole(extent))
        else:
            with self.loop(loops[0], 0, self.size(extent_of(loops[0])), uses):
                self.nest(loops[1:], body, uses)

    def is_whole(self, count: Size) -> bool:
        return mod(count, self.target.lanes) == 0

    @contextmanager
    def loop(self, index: Symbol, start: Value | int, stop: Value, uses: Sequence[Scalar | Store]) -> Iterator[Value]:
        with (
            self._entered(start, stop, uses),
            self.function.loop(start, stop) as position,
            self.scope({index: position}),
        ):
            yield position

    def vector_loop(
        self,
        index: Symbol,
        start: Value,
        stop: Value,
        body: Callable[[], None],
        uses: Sequence[Scalar | Store] = (),
        is_whole: bool = False,
    ) -> None:
        """Loops over whole vectors, then a masked one for the rest, unless `is_whole` says that there is none."""
        function, width = self.function, self.target.lanes

        def step(first: Value, mask: Value | None) -> None:
            with self.scope({index: first + function.lane_numbers(width)}), self._using(Lanes(index, first, mask)):
                body()

        with self._entered(start, stop, uses):
            end_of_whole = stop if is_whole else stop - ((stop - start) & (width - 1))
            with function.loop(start, end_of_whole, width) as first:
                step(first, None)
            if not is_whole:
                with function.when(end_of_whole < stop):
                    rest = (stop - end_of_whole).cast("trunc", "i32")
                    step(end_of_whole, function.lane_numbers(width, element="i32") < rest)

    @contextmanager
    def _entered(self, start: Value | int, stop: Value, uses: Sequence[Scalar | Store]) -> Iterator[None]:
        """Hoists a loop's invariants, but only if the loop runs: what an empty loop's body reads need not exist."""
        with self.function.when(stop > start), self.scope():
            seen: set[Scalar] = set()
            for use in uses:
                if isinstance(use, Store):
                    self._hoist_atoms(use.offset)
                self._hoist(use.value if isinstance(use, Store) else use, seen)
            yield

    def _hoist(self, scalar: Scalar, seen: set[Scalar]) -> None:
        if scalar in seen:
            return
        seen.add(scalar)
        if self.is_bound(scalar.symbols):
            self.value(scalar)
            return
        if (size := size_of(scalar)) is not None:
            self._hoist_atoms(size)
        # The arms of a branch may not be taken, and the loops of a reduction may be empty.
        certain = 0 if isinstance(scalar, Reduce) else 1 if isinstance(scalar, Branch) else None
        for child in (*scalar.operands[:certain], *indirect_values(size)):
            self._hoist(child, seen)

    def _hoist_atoms(self, size: Size) -> None:
        for atom in atoms_of(size, self.derived):
            if self.is_bound(atom.symbols):
                self.size(atom)

    @contextmanager
    def _using(self, lanes: Lanes | None) -> Iterator[None]:
        outer, self.lanes = self.lanes, lanes
        yield
        self.lanes = outer

    def _atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Indirect):
            return super()._atom(atom)
        return self.value(atom.value).intrinsic("umin", self.size(extent_of(atom) - 1))

    def _locate(self, buffer: Buffer, offset: Size) -> tuple[Pointer, int]:
        """Returns the elements' pointer and their number of lanes, which is 0 if the offset is the same for all."""
        base, width = self.buffers[buffer], self.target.lanes
        stride = stride_of(offset, self.lanes.symbol) if self.lanes else 0
        if stride == 0:
            return base + self.size(offset), 0
        assert self.lanes is not None
        if stride is None:
            return base + self.size(offset), width
        first = base + (self.size(offset - stride * self.lanes.symbol) + self.size(stride) * self.lanes.first)
        if stride == 1:
            return first, width
        if isinstance(stride, int) and abs(stride) * width < 2**31:  # Narrow offsets make one gather, not two.
            return first + self.function.lane_numbers(width, stride, "i32"), width
        return first + self.function.lane_numbers(width) * self.size(stride), width

    def _load(self, buffer: Buffer, offset: Size) -> Value:
        if self.lanes and buffer.dtype.itemsize >= 4 and stride_of(offset, self.lanes.symbol) == 2:
            # Two masked loads and a shuffle are much quicker than a gather.
            width, function = self.target.lanes, self.function
            first = self.buffers[buffer] + (self.size(offset - 2 * self.lanes.symbol) + self.lanes.first * 2)
            mask = self.mask or function.constant(True, "i1", width)
            spaced = [width if lane % 2 else lane // 2 for lane in range(2 * width)]
            both = first.load(2 * width, mask.shuffle(spaced, function.constant(False, "i1", width)))
            return both.shuffle(range(0, 2 * width, 2))
        pointer, lanes = self._locate(buffer, offset)
        return pointer.load(lanes, self.mask if lanes else None)

    def _scalar(self, scalar: Scalar) -> Value:
        if isinstance(scalar, Constant):
            return self.function.constant(scalar.value, elements.register_type(scalar.dtype))
        if isinstance(scalar, IndexValue):
            return self.size(scalar.size)
        if isinstance(scalar, Load):
            return elements.from_memory(self._load(scalar.buffer, scalar.offset), scalar.dtype, self.target)
        if isinstance(scalar, Branch):
            return self._branch(scalar)
        if isinstance(scalar, Reduce):
            return self.reduce(scalar)
        if isinstance(scalar, Apply):
            first, *rest = map(self.value, scalar.operands)
            if scalar.function == "cast":
                return elements.cast(first, scalar.operands[0].dtype, scalar.dtype, self.target)
            if scalar.function == "bitcast":
                return first.cast("bitcast", elements.register_type(scalar.dtype))
            if scalar.function == "select":
                return first.select(*rest)
            return elements.apply(scalar.function, scalar.operands[0].dtype, first, *rest)
        assert self.accumulated is not None
        return self.accumulated

    def _width_of(self, scalar: Scalar) -> int:
        return self.target.lanes if self.lanes and self.lanes.symbol in scalar.symbols else 0

    def _branch(self, scalar: Branch) -> Value:
        condition = self.value(scalar.operands[0])
        result = Variable(self.function.constant(0, elements.register_type(scalar.dtype), self._width_of(scalar)))
        for taken, arm in zip((condition, ~condition), scalar.operands[1:], strict=True):
            lanes = self.lanes
            if lanes and taken.lanes:
                taken = taken if lanes.mask is None else taken & lanes.mask
                lanes = lanes._replace(mask=taken)
            with self.function.when(taken.any()), self.scope(), self._using(lanes):
                result.set(taken.select(self.value(arm), result.get()))
        return result.get()

    def reduce(self, scalar: Reduce, before: Callable[[], None] | None = None, uses: Sequence[Store] = ()) -> Value:
        """Emits one reduction per lane if it varies along a vector loop, and otherwise vectorises its own last loop.

        `before` runs at the start of each step.
        """
        (body,), is_side_by_side = scalar.operands, bool(self._width_of(scalar))
        *outer, last = map(extent_of, scalar.indices)
        steps = product(outer) * (last if is_side_by_side else ceil_div(last, self.target.lanes))
        is_long_sum = scalar.function == "add" and not (isinstance(steps, int) and steps <= _LONGEST_PLAIN_SUM)
        dtype = DType.float64 if is_long_sum and body.dtype is DType.float32 else body.dtype
        identity = self.value(identity_of(scalar.function, dtype)).splat(self.target.lanes)
        is_widened = isinstance(body, Apply) and body.function == "cast" and body.operands[0].dtype.is_floating_point
        is_compensated = is_long_sum and body.dtype is DType.float64 and not is_widened
        total, lost = Variable(identity), Variable(identity) if is_compensated else None

        def combine(left: Value, right: Value) -> Value:
            return elements.apply(scalar.function, dtype, left, right)

        def step() -> None:
            if before:
                before()
            earlier, term = total.get(), elements.cast(self.value(body), body.dtype, dtype, self.target)
            self.accumulate(total, combined := combine(earlier, term))
            if lost:
                added = combined - earlier
                self.accumulate(lost, lost.get() + ((earlier - (combined - added)) + (term - added)))

        with self._using(self.lanes if is_side_by_side else None):
            self.nest(scalar.indices, step, [*uses, body])
        result = total.get()
        if lost:  # Beside an infinity it is NaN.
            result += (lost.get().intrinsic("fabs") < math.inf).select(lost.get(), 0.0)
        return elements.cast(result if is_side_by_side else result.across(combine), dtype, body.dtype, self.target)
