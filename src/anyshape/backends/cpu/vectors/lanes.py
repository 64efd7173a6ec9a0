"""The steps of a vector loop, and the loads and stores of their lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.ir import Function, Pointer, Value, Variable, vector_of
from anyshape.backends.llvm.target import Target
from anyshape.kernel.scalar import Buffer
from anyshape.shapes import Size, Symbol, stride_of


class Lanes(NamedTuple):
    symbol: Symbol
    first: Value  # The index in lane 0.
    width: int
    mask: Value | None  # None when every lane is in use.
    is_full: Value | None = None  # Whether the mask has every lane, if it may.


class LaneEmitter(SizeEmitter):
    def __init__(
        self, function: Function, target: Target, symbols: Mapping[Symbol, Value], buffers: Mapping[Buffer, Pointer]
    ) -> None:
        super().__init__(function, symbols)
        self.target = target
        self.buffers = dict(buffers)
        self.lanes: Lanes | None = None

    @property
    def mask(self) -> Value | None:
        return self.lanes.mask if self.lanes else None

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

    def accumulate(self, total: Variable, combined: Value) -> None:
        """Updates a running total in the lanes that are in use."""
        total.set(combined if self.mask is None else self.mask.select(combined, total.get()))

    def _first_lanes(self, count: Value, width: int) -> Value:
        return self.function.lane_numbers(width, element="i32") < count.cast("trunc", "i32")

    @contextmanager
    def _using(self, lanes: Lanes | None) -> Iterator[None]:
        outer, self.lanes = self.lanes, lanes
        yield
        self.lanes = outer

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
        stride = stride_of(offset, lanes.symbol) if lanes and not (lanes.mask or self.target.has_masks) else None
        if lanes is None or stride is None or stride in (0, 1):
            return []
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
            # Two loads and a shuffle are much quicker than a gather.
            width, function = self.lanes.width, self.function
            first, mask = self._first_of_pairs(buffer, offset), self.mask
            if mask is None:  # The loads overlap, so that the second ends at the last element that is wanted.
                order = [*range(0, width, 2), *range(width + 1, 2 * width, 2)]
                return first.load(width).shuffle(order, (first + (width - 1)).load(width))
            spaced = [width if lane % 2 else lane // 2 for lane in range(2 * width)]
            both = first.load(2 * width, mask.shuffle(spaced, function.constant(False, "i1", width)))
            return both.shuffle(range(0, 2 * width, 2))
        if places := self._each_lane(buffer, offset):
            return vector_of([place.load() for place in places])
        pointer, lanes = self._locate(buffer, offset)
        if not self._may_be_full(stride):
            return pointer.load(lanes, self.mask if lanes else None)
        loaded = Variable(self.function.constant(0, pointer.element, lanes))
        self._with_mask_if_needed(lambda mask: loaded.set(pointer.load(lanes, mask)))
        return loaded.get()

    def _first_of_pairs(self, buffer: Buffer, offset: Size) -> Pointer:
        assert self.lanes is not None
        return self.buffers[buffer] + (self.size(offset - 2 * self.lanes.symbol) + self.lanes.first * 2)

    def _may_be_full(self, stride: Size | None) -> bool:
        return bool(self.lanes and self.lanes.is_full and stride == 1 and not self.target.has_masks)

    def _with_mask_if_needed(self, access: Callable[[Value | None], None]) -> None:
        assert self.lanes and self.lanes.is_full
        self.function.either(self.lanes.is_full, lambda: access(None), lambda: access(self.mask))
