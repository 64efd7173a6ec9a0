"""The innermost loop of a nest, which stores a run of elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.vectors.widths import MOST_LANES, width_for
from anyshape.backends.llvm.ir import Value, Variable
from anyshape.kernel import Scalar
from anyshape.kernel.build import as_size
from anyshape.kernel.loops import Store, loads_of, scalars_of
from anyshape.kernel.scalar import Apply, Branch, Load, walk
from anyshape.schedule.nests import is_cheap
from anyshape.shapes import Size, Symbol, extent_of, mod, stride_of

_FEW_ELEMENTS = 16  # Masks serve so short a loop, in less code than segments.
_UNROLLED = 4
_MOST_IN_COPY = 3  # Operations.
_MOST_BRANCHES = 3  # A loop for each arm takes time to compile.
_MOST_BORDERS = 8  # Each segment looks at all of them.


def emit_stores(
    emitter: Emitter, store: Store, index: Symbol, start: Value, stop: Value, before: Callable[[], None] | None = None
) -> None:
    """Stores for a range of the index. It starts at a multiple of any width, and ends at one or at the extent.

    An element may be stored twice, so the store must not read what it writes.
    `before` runs at the start of each step that has no mask.
    """
    extent = extent_of(index)
    borders = {} if isinstance(extent, int) and extent <= _FEW_ELEMENTS else _borders(emitter, store, index)
    branches = sum(isinstance(scalar, Branch) for scalar in scalars_of(store))

    def emit_arms(value: Scalar, start: Value, stop: Value) -> None:
        """A loop for each of a few arms that are not told apart within the range."""
        if branches <= _MOST_BRANCHES and isinstance(value, Branch) and is_decided(value.operands[0]):
            condition = emitter.value(value.operands[0])
            for taken, side in zip((condition, ~condition), value.operands[1:], strict=True):
                with emitter.function.when(taken), emitter.scope():
                    emit_arms(side, start, stop)
        elif not emitter.target.has_masks and _only_gathers(arm := replace(store, value=value), index):
            _emit_one_by_one(emitter, arm, index, start, stop, 1 if borders else _UNROLLED)
        else:
            _emit_run(emitter, replace(store, value=value), index, start, stop, bool(borders), before)

    def is_decided(test: Scalar) -> bool:
        is_logic = isinstance(test, Apply) and test.dtype is test.operands[0].dtype
        return test in borders or emitter.is_bound(test.symbols) or (is_logic and all(map(is_decided, test.operands)))

    with emitter.entered(start, stop, [store]), _segments(emitter, index, start, stop, borders) as segment:
        emit_arms(store.value, *segment)


def _emit_one_by_one(emitter: Emitter, store: Store, index: Symbol, start: Value, stop: Value, unrolled: int) -> None:
    with emitter.entered(start, stop, [store]):
        for count in dict.fromkeys((unrolled, 1)):
            end = stop - ((stop - start) & (count - 1))
            with emitter.function.loop(start, end, count) as first:
                for later in range(count):
                    with emitter.scope({index: first + later}):
                        emitter.store(store)
            start = end


def _emit_run(
    emitter: Emitter,
    store: Store,
    index: Symbol,
    start: Value,
    stop: Value,
    is_segment: bool,
    before: Callable[[], None] | None,
) -> None:
    target, width, extent = emitter.target, width_for(index, emitter.target, store), extent_of(index)

    def step() -> None:
        if before and emitter.lanes and not emitter.mask:
            before()
        emitter.store(store)

    def whole_steps(start: Value, width: int) -> Value:
        emitter.steps(index, start, end := stop - ((stop - start) & (width - 1)), width, step)
        return end

    rest = whole_steps(start, 4 * width) if width == target.lanes and _is_copy(store, index) else start
    if not is_segment and mod(extent, width) == 0:
        emitter.steps(index, rest, stop, width, step)
        return
    # A masked store is slow, so the last vector overlaps the one before it. Another thread may store the same values.
    is_long = not is_segment and isinstance(extent, int) and extent > width and -extent % width <= extent // 3
    has_plain_form = is_cheap(store) and not target.has_masks
    if not is_long and not has_plain_form:
        emitter.last_steps(index, start, whole_steps(rest, width), stop, lambda _: step())
        return
    is_short, last = stop - start < width, stop - width
    with emitter.function.loop(rest, stop if is_long else is_short.select(start, stop), width) as first:
        emitter.step(index, first.at_most(last), width, step)
    if not is_long:
        with emitter.function.loop(start, is_short.select(stop, start)) as position, emitter.scope({index: position}):
            step()


def _is_copy(store: Store, index: Symbol) -> bool:
    """Whether a step does so little that the loop around it would be much of the work."""
    moving, extent = [scalar for scalar in scalars_of(store) if index in scalar.symbols], extent_of(index)
    is_dense = all(stride_of(x.offset, index) in (1, -1) for x in (store, *moving) if isinstance(x, Load | Store))
    is_short = isinstance(extent, int) and extent < MOST_LANES
    return 0 < len(moving) <= _MOST_IN_COPY and is_dense and is_cheap(store) and not is_short


def _only_gathers(store: Store, index: Symbol) -> bool:
    """Whether it copies elements from places that a tensor gives. Plain loads are quicker than a gather of those."""
    return isinstance(store.value, Load) and stride_of(store.value.offset, index) is None and is_cheap(store)


def _borders(emitter: Emitter, store: Store, index: Symbol) -> dict[Scalar, Size]:
    """Finds the conditions of branches that change once along the loop, as in padding and `cat`, and where they do."""
    found: dict[Scalar, Size] = {}
    for test in walk(*(branch.operands[0] for branch in scalars_of(store) if isinstance(branch, Branch))):
        if not (isinstance(test, Apply) and test.function in ("lt", "le") and emitter.is_bound(test.symbols - {index})):
            continue
        sides = [size for size in map(as_size, test.operands) if size is not None]
        if len(sides) == 2 and not loads_of(test):  # What an arm reads need not exist.
            margin = sides[1] - sides[0] + (test.function == "le")  # The test holds where this is positive.
            if (slope := stride_of(margin, index)) in (1, -1):
                found[test] = margin + index if slope == -1 else index - margin + 1
    return found if len(found) <= _MOST_BORDERS else {}


@contextmanager
def _segments(
    emitter: Emitter, index: Symbol, start: Value, stop: Value, borders: dict[Scalar, Size]
) -> Iterator[tuple[Value, Value]]:
    """Loops over the ranges between the borders. Within each, the conditions are the same for every lane."""
    if not borders:
        yield start, stop
        return
    position, places = Variable(start), [emitter.size(place) for place in borders.values()]
    with emitter.function.repeat_while(lambda: position.get() < stop), emitter.scope():
        first, end = position.get(), stop
        for place in places:
            end = (place > first).select(place.at_most(end), end)
        with emitter.scope({index: first}):
            outcomes = {test: emitter.value(test) for test in borders}
        emitter.known.update(outcomes.items())
        yield first, end
        position.set(end)
