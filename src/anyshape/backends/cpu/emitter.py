"""Vector code for scalar expressions and the loops around them.

In a vector loop its index is bound to a vector, so whatever depends on it becomes a vector by broadcasting.
Before each loop, every part of its body that is already determined is computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from anyshape.backends.cpu.vectors.lanes import LaneEmitter
from anyshape.backends.cpu.vectors.totals import STEPS_IN_BLOCK, Totals
from anyshape.backends.cpu.vectors.widths import width_for
from anyshape.backends.llvm import elements, transcendental
from anyshape.backends.llvm.ir import Function, Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.build import cast
from anyshape.kernel.loops import Store, loads_of
from anyshape.kernel.rewrite import Rewriter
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
    walk,
)
from anyshape.schedule.nests import is_cheap
from anyshape.shapes import Expr, Size, Symbol, ceil_div, extent_of, minimum, mod, product, stride_of, total
from anyshape.shapes.expr import Atom, atoms_of
from anyshape.tensor import DType

_SLICES_AHEAD = 8


class Emitter(LaneEmitter):
    def __init__(
        self, function: Function, target: Target, symbols: Mapping[Symbol, Value], buffers: Mapping[Buffer, Pointer]
    ) -> None:
        super().__init__(function, target, symbols, buffers)
        self.accumulated: Value | None = None
        self.nonpositive: set[Scalar] = set()  # These are at most 0, or NaN.
        self._fixed_parts: dict[Size, Expr] = {}  # What was last hoisted of each offset.

    def value(self, scalar: Scalar) -> Value:
        if scalar not in self.known:
            self.known[scalar] = self._scalar(scalar)
        return self.known[scalar]

    def store(self, store: Store) -> None:
        stored, dtype = store.value, store.buffer.dtype
        if isinstance(stored, Apply) and stored.function == "cast" and dtype.is_floating_point and not store.function:
            stored = cast(stored.operands[0], dtype.arithmetic)  # Storing rounds to half precision.
        value = self.value(stored)
        if not store.function and (places := self._each_lane(store.buffer, store.offset)):
            value = elements.to_memory(value, dtype, self.target).splat(len(places))
            for lane, place in enumerate(places):
                place.store(value.lane(lane))
            return
        pointer, lanes = self._locate(store.buffer, store.offset)
        mask = self.mask if lanes else None
        # A vector with one place to go comes from a loop of one step, so only its first lane is in use.
        value = value.splat(lanes) if lanes else value.across(lambda low, high: low)
        if store.function:
            earlier = elements.from_memory(pointer.load(lanes, mask), dtype, self.target)
            value = elements.apply(store.function, dtype, earlier, value)
        value, along = elements.to_memory(value, dtype, self.target), self.lanes
        if along and store.buffer.is_local and store.offset is along.symbol:
            pointer.store(value)  # A local row has room for a vector beyond its end.
        elif along and self._may_be_full(stride_of(store.offset, along.symbol)):
            self._with_mask_if_needed(partial(pointer.store, value))
        else:
            pointer.store(value, mask)

    def store_pairs(self, even: Store, odd: Store) -> None:
        """Interleaves two stores, each of which fills every second place along the current vector loop."""
        width, buffer = self.target.lanes, even.buffer
        one, other = (self.value(x.value).splat(width) for x in (even, odd))
        both = elements.to_memory(one, buffer.dtype, self.target).shuffle(
            [lane // 2 + lane % 2 * width for lane in range(2 * width)],
            elements.to_memory(other, buffer.dtype, self.target),
        )
        mask = self.mask and self.mask.shuffle([lane // 2 for lane in range(2 * width)])
        self._first_of_pairs(buffer, even.offset).store(both, mask)

    def finish_row(self, store: Store, index: Symbol, sums: Pointer) -> None:
        """Runs an epilogue for every value of the index, on a row of sums."""

        def step() -> None:
            self.accumulated = self.get(sums)
            self.store(store)

        self.nest([index], step, [store])

    def fill(self, row: Pointer, index: Symbol, element: Scalar) -> None:
        """Stores the element in a row, for every value of the index."""
        self.nest([index], lambda: self.put(row, self.value(element)), [element])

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
            self.entered(start, stop, uses),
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
        width = self.target.lanes
        with self.entered(start, stop, uses):
            end_of_whole = stop if is_whole else stop - ((stop - start) & (width - 1))
            self.steps(index, start, end_of_whole, width, body)
            if not is_whole:
                with self.function.when(end_of_whole < stop):
                    self.step(index, end_of_whole, width, body, self._first_lanes(stop - end_of_whole, width))

    @contextmanager
    def entered(self, start: Value | int, stop: Value, uses: Sequence[Scalar | Store]) -> Iterator[None]:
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
        for load in loads_of(scalar) if isinstance(scalar, Branch) else ():
            if not loads_of(indirect_values(load.offset)):  # What an arm reads need not exist.
                self._hoist_atoms(load.offset)

    def _hoist_atoms(self, size: Size) -> None:
        """Hoists the bound atoms, and the sum of the terms that have no others."""
        for atom in atoms_of(size, self.derived):
            if self.is_bound(atom.symbols):
                self.size(atom)
        if self.lanes and (stride := stride_of(size, self.lanes.symbol)) is not None:
            size -= self.lanes.symbol * stride
        if isinstance(size, Expr) and not isinstance(size, Atom):
            fixed = (c * product(atoms) for atoms, c in size.terms if all(self.is_bound(x.symbols) for x in atoms))
            self.size(part := total(fixed))
            if isinstance(part, Expr) and part != size:
                self._fixed_parts[size] = part

    def _polynomial(self, size: Expr) -> Value:
        if (part := self._fixed_parts.get(size)) is not None and part in self.known:
            return self.known[part] + self.size(size - part)
        return super()._polynomial(size)

    def _atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Indirect):
            return super()._atom(atom)
        return self.value(atom.value).intrinsic("umin", self.size(extent_of(atom) - 1))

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
            if quicker := self._transcendental(scalar):
                return quicker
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

    def _transcendental(self, scalar: Apply) -> Value | None:
        """Emits a float32 `exp`, or the `1 + exp(x)` of a sigmoid or the `1 + erf(x)` of GELU, which take less."""
        first, last = scalar.operands[0], scalar.operands[-1]
        inner = last if scalar.function == "add" and isinstance(first, Constant) and first.value == 1 else scalar
        if not isinstance(inner, Apply) or inner.dtype is not DType.float32 or inner in self.known:
            return None
        if inner is not scalar:
            function = {"exp": transcendental.one_plus_exp, "erf": transcendental.one_plus_erf}.get(inner.function)
            return function(self.value(*inner.operands)) if function else None
        if inner.function != "exp":
            return None
        if first in self.nonpositive:
            return transcendental.exp_of_nonpositive(self.value(first))
        return transcendental.exp(self.value(first), has_scalef=self.target.name == "avx512")

    def _width_of(self, scalar: Scalar) -> int:
        return self.lanes.width if self.lanes and self.lanes.symbol in scalar.symbols else 0

    def _branch(self, scalar: Branch) -> Value:
        condition = self.value(scalar.operands[0])
        result = Variable(self.function.constant(0, elements.register_type(scalar.dtype), self._width_of(scalar)))
        for taken, arm in zip((condition, ~condition), scalar.operands[1:], strict=True):
            lanes = self.lanes
            if lanes and taken.lanes:
                taken = taken if lanes.mask is None else taken & lanes.mask
                lanes = lanes._replace(mask=taken, is_full=None)
            with self.function.when(taken.any()), self.scope(), self._using(lanes):
                result.set(taken.select(self.value(arm), result.get()) if taken.lanes else self.value(arm))
        return result.get()

    def reduce(self, scalar: Reduce, before: Callable[[], None] | None = None, *stores: Store) -> Value:
        """Emits one reduction per lane if it varies along a vector loop, and otherwise vectorises its own last loop.

        `before` runs at the start of each step.
        """
        (body,), (*outer, last), lanes = scalar.operands, scalar.indices, self._width_of(scalar)
        function, register, extent = self.function, self.target.lanes, extent_of(last)
        uses: list[Scalar | Store] = [*stores, body]
        steps = product(map(extent_of, outer)) * (extent if lanes else ceil_div(extent, register))
        totals = Totals(function, scalar, steps, lanes or register, bool(lanes))
        fetched = self._ahead_of(scalar) if lanes and not isinstance(steps, int) and not self.mask else []

        def step(counted: Value | None = None) -> None:
            if before:
                before()
            for buffer, offset in fetched:
                self.prefetch(buffer, offset)
            totals.add(self.value(body), counted)

        @contextmanager
        def blocks(stop: Value, width: int) -> Iterator[tuple[Value, Value]]:
            if not totals.has_blocks:
                yield function.integer(0), stop
                return
            with function.loop(0, stop, STEPS_IN_BLOCK * width) as start:
                if not lanes:  # The last block is flushed with the rest of the row.
                    with function.when(start > 0):
                        totals.flush()
                yield start, (start + STEPS_IN_BLOCK * width).at_most(stop)

        with self._using(self.lanes if lanes else None), ExitStack() as loops:
            for index in outer:
                loops.enter_context(self.loop(index, 0, self.size(extent_of(index)), uses))
            loops.enter_context(self.entered(0, stop := self.size(extent), uses))
            if lanes:
                start, end = loops.enter_context(blocks(stop, 1))
                with function.loop(start, end) as position, self.scope({last: position}):
                    step()
            else:
                width = width_for(last, self.target, *uses)
                with blocks(end_of_whole := stop & -width, width) as (start, end), totals.widened(width):
                    self.steps(last, start, end, width, step)
                is_light = width > register and not before and is_cheap(body)  # The masks would be most of its work.
                if mod(extent, width) != 0 and (self.is_whole(extent) or is_light):
                    self.steps(last, end_of_whole, stop & -register, register, step)
                    end_of_whole = stop & -register
                if not self.is_whole(extent):
                    self.last_steps(last, function.integer(0), end_of_whole, stop, step)
            totals.flush()
        return totals.result()

    def _ahead_of(self, reduction: Reduce) -> list[tuple[Buffer, Size]]:
        """Returns what reductions that are side by side will soon read, which no processor can foresee."""
        assert self.lanes is not None
        (body,), index, along = reduction.operands, reduction.indices[-1], self.lanes.symbol
        if self.lanes.width == self.target.lanes or any(isinstance(x, Branch | Reduce) for x in walk(body)):
            return []
        later = Rewriter({index: minimum(index + _SLICES_AHEAD, extent_of(index) - 1)})
        return [
            (x.buffer, later(x.offset) if stride_of(x.offset, index) is None else x.offset + 2 * self.lanes.width)
            for x in loads_of(body)
            if stride_of(x.offset, along) == 1 and index in x.symbols
        ]
