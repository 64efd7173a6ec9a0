"""The product of a matrix and a few vectors. It reads the matrix once, where it lies, since packing would not pay."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.panels import Span
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.llvm.ir import Function, Pointer, Value, Variable
from anyshape.kernel import Scalar
from anyshape.kernel.loops import loads_of
from anyshape.kernel.scalar import Load
from anyshape.shapes import Symbol, extent_of, stride_of

_SLICE = 512  # Steps that are summed apart, since rounding errors grow with a chain's length.
_STEPS_TOGETHER = 8


class Rows(NamedTuple):
    first: Pointer
    stride: Value
    height: Value

    def at(self, row: Value | int) -> Pointer:
        return self.first + self.stride * row

    def shifted(self, by: Value) -> Rows:
        return self._replace(first=self.first + by)


def multiply_thin(emitter: Emitter, matrix: Scalar, lines: Span, inner: Symbol, vectors: Rows, sums: Rows) -> None:
    """Emits `sums[row, line - start] = sum(vectors[row, inner] * matrix)`.

    The rows of `sums` must hold whole vectors, and be followed by as many spare ones.
    """
    function, lanes, depth = emitter.function, emitter.target.lanes, emitter.size(extent_of(inner))
    offsets, size = [load.offset for load in loads_of(matrix)], sums.height * sums.stride
    along, across = (sum(stride_of(at, index) == 1 for at in offsets) for index in (inner, lines[0]))
    routine = _dot_products if along >= across else _weighted_sums
    with function.loop(0, depth.at_least(1), _SLICE) as start, emitter.scope():
        part, steps = sums.shifted((start > 0).select(size, 0)), (inner, start, depth.at_most(start + _SLICE))
        part.first.clear(size * matrix.dtype.itemsize)

        def multiply(piece: Rows, length: Value, row: Value, column: Value) -> None:
            line, step = (row, column) if along >= across else (column, row)
            _call(routine, lanes, length, piece, vectors.shifted(step), part.shifted(line - lines[1]))

        _in_pieces(emitter, matrix, *((lines, steps) if along >= across else (steps, lines)), multiply)
        with function.when(start > 0), function.loop(0, size, lanes) as at:
            (sums.first + at).store((sums.first + at).load(lanes) + (part.first + at).load(lanes))


def _in_pieces(emitter: Emitter, matrix: Scalar, rows: Span, columns: Span, use: Callable[..., None]) -> None:
    """Calls `use(piece, length, first row, first column)`. What is not plain memory is computed a piece at a time."""
    function, (row, top, bottom), (column, left, right) = emitter.function, rows, columns
    if isinstance(matrix, Load) and stride_of(matrix.offset, column) == 1:
        stride = stride_of(matrix.offset, row)
        if stride is not None:
            with emitter.scope({row: top, column: left}), function.when((bottom > top) & (right > left)):
                first = emitter.buffers[matrix.buffer] + emitter.size(matrix.offset)
                use(Rows(first, emitter.size(stride), bottom - top), right - left, top, left)
            return
    height, element = max(emitter.target.lanes, _STEPS_TOGETHER), "float" if matrix.dtype.itemsize == 4 else "double"
    copy = function.stack(element, height * _SLICE)
    with function.loop(top, bottom, height) as first_row, function.loop(left, right, _SLICE) as start, emitter.scope():
        end_row, stop = bottom.at_most(first_row + height), right.at_most(start + _SLICE)
        piece = Rows(copy, (stop - start + (emitter.target.lanes - 1)) & -emitter.target.lanes, end_row - first_row)

        def put() -> None:
            assert emitter.lanes is not None
            (place + emitter.lanes.first).store(emitter.value(matrix).splat(emitter.target.lanes))

        with emitter.loop(row, first_row, end_row, [matrix]) as at:
            place = piece.at(at - first_row) + (start.like(0) - start)
            emitter.vector_loop(column, start, stop, put, [matrix], emitter.is_whole(extent_of(column)))
        use(piece, stop - start, first_row, start)


def _call(routine: Callable[..., None], lanes: int, length: Value, *operands: Rows) -> None:
    """Sizes are arguments, so a program holds one copy of each routine."""
    module, element = length.function.module, operands[0].first.element
    if (name := f"{routine.__name__[1:]}_{element}") not in module.functions:
        own, *rest = Function(module, name, ["i64", *["ptr", "i64", "i64"] * len(operands)]).parameters
        routine(
            lanes, own, *(Rows(Pointer(rest[at], element), *rest[at + 1 : at + 3]) for at in range(0, len(rest), 3))
        )
    length.function.call(name, [length, *(part for rows in operands for part in rows)])


def _over_vectors(lanes: int, length: Value, step: Callable[[Value, Value | None], None]) -> None:
    function, rest = length.function, length & (lanes - 1)
    with function.loop(0, length - rest, lanes) as at:
        step(at, None)
    with function.when(rest > 0):
        step(length - rest, function.lane_numbers(lanes, element="i32") < rest.cast("trunc", "i32"))


def _fetch_share(matrix: Rows, top: Value, count: int, length: Value, row: Value, height: Value) -> None:
    """Memory would be idle while all vectors but the first use some rows, so they share the fetching of the next."""
    function, itemsize = top.function, 4 if matrix.first.element == "float" else 8
    with function.when(height > 1):
        number = Variable(row)
        with function.repeat_while(lambda: number.get() < count):
            ahead = matrix.at(top + count + number.get())
            with function.loop(0, length, CACHE_LINE // itemsize) as at:
                (ahead + at).prefetch(1)
            number.set(number.get() + height)


def _dot_products(lanes: int, length: Value, matrix: Rows, vectors: Rows, sums: Rows) -> None:
    """Sets `sums[v, r]` to the dot product of vector `v` and the matrix's row `r`."""
    function = length.function
    with function.loop(0, matrix.height, lanes) as top:
        starts = [matrix.at((top + number).at_most(matrix.height - 1)) for number in range(lanes)]
        with function.loop(0, sums.height) as row:
            totals, vector = (
                [Variable(function.constant(0, sums.first.element, lanes)) for _ in starts],
                vectors.at(row),
            )

            def step(at: Value, mask: Value | None) -> None:
                factor = (vector + at).load(lanes, mask)
                for total, start in zip(totals, starts, strict=True):
                    total.set(factor.multiply_add((start + at).load(lanes, mask), total.get()))

            _fetch_share(matrix, top, lanes, length, row, sums.height)
            _over_vectors(lanes, length, step)
            (sums.at(row) + top).store(_sum_of_each([total.get() for total in totals]))


def _sum_of_each(vectors: list[Value]) -> Value:
    """Returns a vector whose lane `n` is the sum of the lanes of `vectors[n]`."""
    lanes, distance = len(vectors), 1
    while len(vectors) > 1:
        kept = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        swapped = [(lane ^ distance) + lanes * bool(lane & distance) for lane in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, distance = [a.shuffle(kept, b) + a.shuffle(swapped, b).frozen() for a, b in pairs], distance * 2
    return vectors[0]


def _weighted_sums(lanes: int, length: Value, matrix: Rows, vectors: Rows, sums: Rows) -> None:
    """Adds to `sums[v]` the matrix's rows, weighted by vector `v`."""
    function = length.function

    def add_rows(first: Value | int, end: Value, count: int) -> None:
        with function.loop(first, end, count) as top:
            starts = [matrix.at(top + number) for number in range(count)]
            with function.loop(0, sums.height) as row:
                vector, result = vectors.at(row) + top, sums.at(row)
                weights = [(vector + number).load().splat(lanes) for number in range(count)]

                def step(at: Value, mask: Value | None) -> None:
                    (weight, element), *others = zip(weights, ((x + at).load(lanes, mask) for x in starts), strict=True)
                    total = reduce(lambda total, pair: pair[0].multiply_add(pair[1], total), others, weight * element)
                    (result + at).store((result + at).load(lanes) + total)

                if count > 1:
                    _fetch_share(matrix, top, count, length, row, sums.height)
                _over_vectors(lanes, length, step)

    add_rows(0, end_of_whole := matrix.height & -_STEPS_TOGETHER, _STEPS_TOGETHER)
    add_rows(end_of_whole, matrix.height, 1)
