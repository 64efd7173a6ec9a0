"""The innermost loop of a nest, which stores a run of elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.widths import width_for
from anyshape.backends.llvm.ir import Value, Variable
from anyshape.kernel import Scalar
from anyshape.kernel.loops import Store, loads_of, scalars_of
from anyshape.kernel.scalar import Apply, Branch, Constant, IndexValue, Load, walk
from anyshape.schedule.nests import is_cheap
from anyshape.shapes import Size, Symbol, extent_of, mod, stride_of

_MOST_IN_COPY = 3  # Operations.
_MOST_BORDERS = 8  # Each segment looks at all of them.


def emit_stores(
    emitter: Emitter, store: Store, index: Symbol, start: Value, stop: Value, before: Callable[[], None] | None = None
) -> None:
    """Stores for a range of the index. It starts at a multiple of any width, and ends at one or at the extent.

    `before` runs at the start of each step that has no mask.
    """
    function, target = emitter.function, emitter.target

    def step() -> None:
        if before and emitter.lanes and not emitter.mask:
            before()
        emitter.store(store)

    borders, loads = _borders(emitter, store, index), loads_of(store)
    is_quick_without_lanes = is_cheap(store) and not target.has_masks
    if is_quick_without_lanes and _only_gathers(store, index):
        with emitter.loop(index, start, stop, [store]):
            step()
        return
    width = width_for(index, target, store)
    may_repeat = not store.function and all(load.buffer != store.buffer for load in loads)
    with emitter.entered(start, stop, [store]), _segments(emitter, index, start, stop, borders) as (start, stop):
        is_whole = not borders and emitter.is_whole(extent_of(index))
        if is_whole or not may_repeat:
            end = stop - ((stop - start) & (width - 1))
            emitter.steps(index, start, end, width, step)
            if not is_whole or mod(extent_of(index), width) != 0:
                emitter.steps(index, end, stop, target.lanes, step, is_masked=not is_whole)
            return
        # A masked store is slow, so the last vector overlaps the one before it.
        is_short, last = stop - start < width, stop - width
        if _is_copy(store, index) and width == target.lanes and not borders:
            start_of_rest = stop - ((stop - start) & (4 * width - 1))
            emitter.steps(index, start, start_of_rest, 4 * width, step)
        else:
            start_of_rest = start
        with function.loop(start_of_rest, is_short.select(start, stop), width) as first:
            emitter.step(index, first.at_most(last), width, step)
        if is_quick_without_lanes:
            with emitter.loop(index, start, is_short.select(stop, start), ()):
                step()
        else:
            emitter.steps(index, start, is_short.select(stop, start), target.lanes, step, is_masked=True)


def _is_copy(store: Store, index: Symbol) -> bool:
    """Whether a step does so little that the loop around it would be most of the work."""
    moving = [scalar for scalar in scalars_of(store) if index in scalar.symbols]
    is_dense = all(stride_of(x.offset, index) == 1 for x in (store, *moving) if isinstance(x, Load | Store))
    return len(moving) <= _MOST_IN_COPY and is_dense and is_cheap(store)


def _only_gathers(store: Store, index: Symbol) -> bool:
    """Whether it copies elements from places that a tensor gives. Plain loads are quicker than a gather of those."""
    strides = {load: stride_of(load.offset, index) for load in loads_of(store)}
    return strides.get(store.value, 0) is None  # type: ignore[call-overload]


def _borders(emitter: Emitter, store: Store, index: Symbol) -> dict[Scalar, Size]:
    """Finds the conditions of branches that change once along the loop, as in padding and `cat`, and where they do."""
    found: dict[Scalar, Size] = {}
    for test in walk(*(branch.operands[0] for branch in scalars_of(store) if isinstance(branch, Branch))):
        if not (isinstance(test, Apply) and test.function in ("lt", "le") and emitter.is_bound(test.symbols - {index})):
            continue
        sides = [x.size if isinstance(x, IndexValue) else x.value for x in test.operands if _is_index(x)]  # type: ignore[attr-defined]
        if len(sides) == 2:
            margin = sides[1] - sides[0] + (test.function == "le")  # The test holds where this is positive.
            if (slope := stride_of(margin, index)) in (1, -1):
                found[test] = margin + index if slope == -1 else index - margin + 1
    return found if len(found) <= _MOST_BORDERS else {}


def _is_index(scalar: Scalar) -> bool:
    return isinstance(scalar, IndexValue) or (isinstance(scalar, Constant) and isinstance(scalar.value, int))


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
