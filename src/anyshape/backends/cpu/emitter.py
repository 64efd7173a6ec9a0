"""Vector code for scalar expressions and the loops around them.

In a vector loop its index is bound to a vector, so whatever depends on it becomes a vector by broadcasting.
Before each loop, every part of its body that is already determined is computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from anyshape.backends.cpu.totals import STEPS_IN_BLOCK, Totals
from anyshape.backends.cpu.widths import width_for
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm import elements, transcendental
from anyshape.backends.llvm.ir import Function, Pointer, Value, Variable, vector_of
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


class Lanes(NamedTuple):
    symbol: Symbol
    first: Value  # The index in lane 0.
    width: int
    mask: Value | None  # None when every lane is in use.
    is_full: Value | None = None  # Whether the mask has every lane, if it may.


class Emitter(SizeEmitter):
    def __init__(
        self, function: Function, target: Target, symbols: Mapping[Symbol, Value], buffers: Mapping[Buffer, Pointer]
    ) -> None:
        super().__init__(function, symbols)
        self.target = target
        self.buffers = dict(buffers)
        self.lanes: Lanes | None = None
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
        if places := self._each_lane(store.buffer, store.offset) if not store.function else ():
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

    def prefetch(self, buffer: Buffer, offset: Size) -> None:
        """Prefetches elements that are adjacent along the current vector loop."""
        first, lanes = self._locate(buffer, offset)
        for lane in range(0, lanes, CACHE_LINE // buffer.dtype.itemsize):
            (first + lane).prefetch()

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

    def steps(self, index: Symbol, start: Value, stop: Value, width: int, body: Callable[[], None]) -> None:
        """Loops over whole vectors, and hoists nothing."""
        with self.function.loop(start, stop, width) as first:
            self.step(index, first, width, body)

    def last_steps(
        self, index: Symbol, lowest: Value, start: Value, stop: Value, body: Callable[[Value], None]
    ) -> None:
        """Loops over a few registers. The last one steps back as far as `lowest`, so it seldom needs a mask.

        The body is given the lanes that have not been visited yet.
        """
        width = self.target.lanes
        with self.function.loop(start, stop, width) as position:
            first = position.at_most(stop - width).at_least(lowest)
            mask, count = self._first_lanes(stop - first, width), stop - first
            are_new = mask & ~self._first_lanes(position - first, width)
            self.step(index, first, width, partial(body, are_new), mask, count > width - 1)

    def step(
        self,
        index: Symbol,
        first: Value,
        width: int,
        body: Callable[[], None],
        mask: Value | None = None,
        is_full: Value | None = None,
    ) -> None:
        lanes = Lanes(index, first, width, mask, is_full)
        with self.scope({index: first + self.function.lane_numbers(width)}), self._using(lanes):
            body()

    def _first_lanes(self, count: Value, width: int) -> Value:
        return self.function.lane_numbers(width, element="i32") < count.cast("trunc", "i32")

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
        for atom in atoms_of(size):
            if self.is_bound(atom.symbols):
                self.size(atom)
        if self.lanes and (stride := stride_of(size, self.lanes.symbol)) is not None:
            size -= stride * self.lanes.symbol
        if isinstance(size, Expr) and not isinstance(size, Atom):
            fixed = (c * product(atoms) for atoms, c in size.terms if all(self.is_bound(x.symbols) for x in atoms))
            self.size(part := total(fixed))
            if isinstance(part, Expr) and part != size:
                self._fixed_parts[size] = part

    def _polynomial(self, size: Expr) -> Value:
        if (part := self._fixed_parts.get(size)) in self.known:
            return self.known[part] + self.size(size - part)
        return super()._polynomial(size)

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
        base = self.buffers[buffer]
        stride = stride_of(offset, self.lanes.symbol) if self.lanes else 0
        if stride == 0:
            return base + self.size(offset), 0
        assert self.lanes is not None
        width = self.lanes.width
        if stride is None:
            return base + self.size(offset), width
        first = base + (self.size(offset - stride * self.lanes.symbol) + self.size(stride) * self.lanes.first)
        if stride == 1:
            return first, width
        if isinstance(stride, int) and abs(stride) * width < 2**31:  # Narrow offsets make one gather, not two.
            return first + self.function.lane_numbers(width, stride, "i32"), width
        return first + self.function.lane_numbers(width) * self.size(stride), width

    def _each_lane(self, buffer: Buffer, offset: Size) -> list[Pointer]:
        """Returns the places of evenly spaced elements, if a gather would take each out of a vector of addresses."""
        lanes = self.lanes
        if (
            not lanes
            or lanes.mask
            or self.target.has_masks
            or (stride := stride_of(offset, lanes.symbol)) in (0, 1, None)
        ):
            return []
        assert stride is not None
        places = [self.buffers[buffer] + (self.size(offset - stride * lanes.symbol) + self.size(stride) * lanes.first)]
        while len(places) < lanes.width:
            places.append(places[-1] + self.size(stride))
        return places

    def _load(self, buffer: Buffer, offset: Size) -> Value:
        stride = stride_of(offset, self.lanes.symbol) if self.lanes else 0
        if self.lanes and stride == -1:
            width, backwards = self.lanes.width, range(self.lanes.width)[::-1]
            last = self.buffers[buffer] + (self.size(offset + self.lanes.symbol - width + 1) - self.lanes.first)
            return last.load(width, self.mask and self.mask.shuffle(backwards)).shuffle(backwards)
        if self.lanes and buffer.dtype.itemsize >= 4 and stride == 2:
            # Two masked loads and a shuffle are much quicker than a gather.
            width, function = self.lanes.width, self.function
            first = self.buffers[buffer] + (self.size(offset - 2 * self.lanes.symbol) + self.lanes.first * 2)
            mask = self.mask or function.constant(True, "i1", width)
            spaced = [width if lane % 2 else lane // 2 for lane in range(2 * width)]
            both = first.load(2 * width, mask.shuffle(spaced, function.constant(False, "i1", width)))
            return both.shuffle(range(0, 2 * width, 2))
        if places := self._each_lane(buffer, offset):
            return vector_of([place.load() for place in places])
        pointer, lanes = self._locate(buffer, offset)
        loaded = Variable(self.function.constant(0, pointer.element, lanes)) if self._may_be_full(stride) else None
        if loaded is None:
            return pointer.load(lanes, self.mask if lanes else None)
        self._with_mask_if_needed(lambda mask: loaded.set(pointer.load(lanes, mask)))
        return loaded.get()

    def _may_be_full(self, stride: Size | None) -> bool:
        return bool(self.lanes and self.lanes.is_full and stride == 1 and not self.target.has_masks)

    def _with_mask_if_needed(self, access: Callable[[Value | None], None]) -> None:
        assert self.lanes and self.lanes.is_full
        self.function.either(self.lanes.is_full, lambda: access(None), lambda: access(self.mask))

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
            return function and function(self.value(*inner.operands))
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
        function, register, extent, uses = self.function, self.target.lanes, extent_of(last), (*stores, body)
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
                if mod(extent, width) != 0 and (
                    self.is_whole(extent) or (width > register and not before and is_cheap(body))
                ):
                    self.steps(last, end_of_whole, end_of_whole := stop & -register, register, step)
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
