"""The product of a matrix and a few vectors. It reads the matrix once, where it lies, since packing would not pay."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.llvm.ir import Pointer, Value, Variable
from anyshape.kernel import Scalar
from anyshape.kernel.loops import loads_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.shapes import Symbol, extent_of, loop_index, stride_of

_SLICE = 512  # Steps that are summed apart, since rounding errors grow with a chain's length.
_STEPS_TOGETHER = 8

Span = tuple[Symbol, Value, Value]  # An index, with its start and its end.


class Rows(NamedTuple):
    first: Pointer
    stride: Value
    height: Value

    def at(self, row: Value) -> Pointer:
        return self.first + row * self.stride


def multiply_thin(emitter: Emitter, matrix: Scalar, lines: Span, inner: Symbol, vectors: Rows, sums: Rows) -> None:
    """Emits `sums[row, line - start] = sum(vectors[row, inner] * matrix)`.

    The rows of `sums` must hold whole vectors, and be followed by as many spare ones.
    """
    function, lanes, depth = emitter.function, emitter.target.lanes, emitter.size(extent_of(inner))
    offsets, size = [load.offset for load in loads_of(matrix)], sums.height * sums.stride
    along, across = (sum(stride_of(at, index) == 1 for at in offsets) for index in (inner, lines[0]))
    with function.loop(0, depth.at_least(1), _SLICE) as start, emitter.scope():
        part = sums._replace(first=sums.first + (start > 0).select(size, 0))
        steps = inner, start, depth.at_most(start + _SLICE)
        (_dot_products if along >= across else _weighted_sums)(emitter, matrix, lines, steps, vectors, part)
        with function.when(start > 0), function.loop(0, size, lanes) as at:
            (sums.first + at).store((sums.first + at).load(lanes) + (part.first + at).load(lanes))


def _copies(matrix: Scalar, index: Symbol, count: int) -> dict[Symbol, Scalar]:
    """Returns the matrix at several new indices, so that one loop can walk them all."""
    indices = (loop_index(f"{index.text}_{number}", extent_of(index)) for number in range(count))
    return {new: Rewriter({index: new})(matrix) for new in indices}


def _dot_products(emitter: Emitter, matrix: Scalar, lines: Span, steps: Span, vectors: Rows, sums: Rows) -> None:
    function, lanes, (line, first, end) = emitter.function, emitter.target.lanes, lines
    copies = _copies(matrix, line, lanes)
    with function.loop(first, end, lanes) as top:
        places = {index: (top + number).at_most(end - 1) for number, index in enumerate(copies)}
        with emitter.scope(places), function.loop(0, sums.height) as row:
            totals = [Variable(function.constant(0, sums.first.element, lanes)) for _ in copies]

            def step() -> None:
                factor = emitter.get(vectors.at(row))
                for total, element in zip(totals, copies.values(), strict=True):
                    emitter.accumulate(total, factor.multiply_add(emitter.value(element), total.get()))

            emitter.vector_loop(*steps, step, list(copies.values()), emitter.is_whole(extent_of(steps[0])))
            (sums.at(row) + (top - first)).store(_sum_of_each([total.get() for total in totals]))


def _sum_of_each(vectors: list[Value]) -> Value:
    """Returns a vector whose lane `n` is the sum of the lanes of `vectors[n]`."""
    lanes, distance = len(vectors), 1
    while len(vectors) > 1:
        kept = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        swapped = [(lane ^ distance) + lanes * bool(lane & distance) for lane in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, distance = [a.shuffle(kept, b) + a.shuffle(swapped, b) for a, b in pairs], distance * 2
    return vectors[0]


def _weighted_sums(emitter: Emitter, matrix: Scalar, lines: Span, steps: Span, vectors: Rows, sums: Rows) -> None:
    function, lanes, (inner, start, stop) = emitter.function, emitter.target.lanes, steps
    sums.first.clear(sums.height * sums.stride * matrix.dtype.itemsize)

    def add_steps(first: Value, end: Value, count: int) -> None:
        copies = _copies(matrix, inner, count)
        with function.loop(first, end, count) as top:
            places = {index: top + number for number, index in enumerate(copies)}
            with emitter.scope(places), function.loop(0, sums.height) as row:
                weights = [(vectors.at(row) + place).load() for place in places.values()]

                def step() -> None:
                    assert emitter.lanes is not None
                    (weight, element), *others = zip(weights, map(emitter.value, copies.values()), strict=True)
                    total = reduce(lambda total, pair: pair[0].multiply_add(pair[1], total), others, weight * element)
                    place = sums.at(row) + (emitter.lanes.first - lines[1])
                    place.store(place.load(lanes) + total)

                emitter.vector_loop(*lines, step, list(copies.values()), emitter.is_whole(extent_of(lines[0])))

    end_of_whole = stop - ((stop - start) & (_STEPS_TOGETHER - 1))
    add_steps(start, end_of_whole, _STEPS_TOGETHER)
    add_steps(end_of_whole, stop, 1)
