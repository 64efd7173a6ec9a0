"""Matmul: a task for each tile of the result, with its epilogue. The sizes of a call pick the tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import Lanes, Mask, width_for
from anyshape.backends.cuda.plans import Option, Planner
from anyshape.backends.cuda.products import LEAST_SIDE, multiply_add, zeros
from anyshape.backends.cuda.routines import Routine, Variant
from anyshape.backends.cuda.writer import COLUMNS, ROWS, Term
from anyshape.kernel import Buffer, Scalar, build, flatten
from anyshape.kernel.loops import MatmulKernel
from anyshape.shapes import Size, Symbol, all_of, ceil_div, extent_of, floor_div, loop_index, maximum, product
from anyshape.shapes.bounds import bounds


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None
    least_depth: int = 0  # A shorter sum would not fill its pipeline.


# By the size of an element, smallest tile first, each with the most tasks for one processor that it is taken for.
TILES: dict[int, list[tuple[Tile, float]]] = {
    2: [
        (Tile(16, 32, 256, 4, 4), 1),
        (Tile(64, 32, 128, 4, 6), 1),
        (Tile(64, 64, 64, 4, 6), 1),
        (Tile(64, 128, 64, 4, 6, least_depth=2048), 1),
        (Tile(64, 128, 64, 4, 4), 2),
        (Tile(128, 128, 64, 8, 3, 128), 2.5),
        (Tile(128, 256, 64, 8, 3), 0),
    ],
    4: [(Tile(16, 32, 64, 4, 3), 4), (Tile(64, 64, 32, 4, 3), 0)],
    8: [(Tile(32, 32, 16, 4, 2), 0)],
}
# For operands that are computed, or read an element at a time.
NARROW_TILES: dict[int, list[tuple[Tile, float]]] = TILES | {
    2: [(Tile(16, 32, 128, 4, 1), 1), (Tile(64, 64, 64, 4, 1), 2), (Tile(128, 128, 32, 8, 1), 0)],
}
_BAND = 8  # Tiles are visited down bands of so many, so that running tasks share their operands in the cache.


class _Factors(NamedTuple):
    """The two operands. Their product is summed over a convolution's taps, and `along` each run."""

    left: Scalar
    right: Scalar
    along: Symbol


def matmul_variants(planner: Planner, kernel: MatmulKernel) -> Iterator[Variant]:
    left, right, along = factors = _factors(kernel)
    for is_aligned, own in planner.by_alignment((left, [along, kernel.row]), (right, [along, kernel.column])):
        for suits, tile in own.choose(_options(own, kernel, along)):
            yield Variant(all_of(is_aligned, suits), [_routine(own, kernel, factors, tile)])


def _factors(kernel: MatmulKernel) -> _Factors:
    left, right, along, depth = kernel.left, kernel.right, kernel.inner, extent_of(kernel.inner)
    if isinstance(right, Buffer):
        along = loop_index("channel", floor_div(depth, product(map(extent_of, left.taps))))
        loops = kernel.batch, *left.taps, along, kernel.column
        right = build.load(right, flatten(loops, [extent_of(loop) for loop in loops]))
    return _Factors(build.load(left.buffer, left.offset + kernel.row * left.stride + along * left.step), right, along)


def _options(planner: Planner, kernel: MatmulKernel, along: Symbol) -> list[Option[Tile]]:
    limits: dict[Tile, float] = {}
    for tile, waves in (TILES if planner.reads_wide else NARROW_TILES)[kernel.right.dtype.itemsize]:
        if bounds(extent_of(kernel.inner))[1] < tile.least_depth:
            continue
        rows, columns, depth = (
            width_for(extent_of(index), LEAST_SIDE, most)
            for index, most in zip((kernel.row, kernel.column, along), tile[:3], strict=True)
        )
        warps = tile.warps if rows * columns == tile.rows * tile.columns else 4
        limits[tile._replace(rows=rows, columns=columns, depth=depth, warps=warps)] = waves
    return [
        Option(tile, [(_tasks(kernel, tile), int(waves * planner.target.processors))] if waves else [])
        for tile, waves in limits.items()
    ]


def _tasks(kernel: MatmulKernel, tile: Tile) -> Size:
    down, across = ceil_div(extent_of(kernel.row), tile.rows), ceil_div(extent_of(kernel.column), tile.columns)
    return extent_of(kernel.batch) * down * across


def _routine(planner: Planner, kernel: MatmulKernel, factors: _Factors, tile: Tile) -> Routine:
    emitter = planner.emitter()
    writer, (left, right, along) = emitter.writer, factors
    batch, rows, columns = _locate(emitter, kernel, tile)
    total = writer.variable(zeros(emitter, tile.rows, tile.columns, right.dtype))

    def read(operand: Scalar, limits: Sequence[tuple[Size, Size]], *lanes: Lanes) -> Term:
        with emitter.tile(*lanes):
            inside = (Mask(writer.let("({0} >= 0) & ({0} < {1})", *map(emitter.typed, limit))) for limit in limits)
            with emitter.scope(*inside):
                return emitter.operand(operand)

    with emitter.tile(batch):
        if kernel.inner.extent != 0:
            with _steps(emitter, kernel.left.taps, along, tile.depth) as start:
                left_tile = read(left, kernel.left.limits, rows, Lanes(along, COLUMNS, tile.depth, start))
                right_tile = read(right, (), Lanes(along, ROWS, tile.depth, start), columns)
                writer.assign(total, multiply_add(writer, left_tile, right_tile, writer.read(total), right.dtype))
        emitter.accumulated = writer.read(total)
        with emitter.tile(rows, columns):
            emitter.store(kernel.store)
    stages = planner.stages(tile.stages, (tile.rows + tile.columns) * tile.depth * kernel.right.dtype.itemsize)
    return emitter.routine("matmul", _tasks(kernel, tile), tile.warps, stages, tile.registers)


@contextmanager
def _steps(emitter: Emitter, taps: Sequence[Symbol], along: Symbol, depth: int) -> Iterator[Term]:
    """Emits one loop, so that one pipeline runs through all the taps. Yields where each step starts in its run."""
    writer, length, values = emitter.writer, extent_of(along), {}
    if not taps:
        with writer.loop(0, emitter.size(length), depth) as start:
            yield start
        return
    pieces = ceil_div(length, depth)
    with writer.loop(0, emitter.size(product(map(extent_of, taps)) * pieces), 1) as step:
        rest, piece = emitter.divided(step, emitter.size(pieces))
        for tap in reversed(taps):
            rest, values[tap] = emitter.divided(rest, emitter.size(extent_of(tap)))
        with emitter.bound(values):
            yield writer.let(f"{{}} * {depth}", piece)


def _locate(emitter: Emitter, kernel: MatmulKernel, tile: Tile) -> tuple[Lanes, Lanes, Lanes]:
    writer = emitter.writer
    down = emitter.typed(maximum(ceil_div(extent_of(kernel.row), tile.rows), 1))
    across = emitter.typed(maximum(ceil_div(extent_of(kernel.column), tile.columns), 1))
    batch, task = Term("0"), emitter.task()
    if kernel.batch.extent != 1:
        batch, task = emitter.divided(task, writer.let("{} * {}", down, across))
    band, task = emitter.divided(task, writer.let(f"{{}} * {_BAND}", across))
    column, row = emitter.divided(task, writer.let(f"tl.minimum({{}} - {{}} * {_BAND}, {_BAND})", down, band))
    top = writer.let(f"({{}} * {_BAND} + {{}}) * {tile.rows}", band, row)
    return (
        Lanes(kernel.batch, 0, 1, batch),
        Lanes(kernel.row, ROWS, tile.rows, top),
        Lanes(kernel.column, COLUMNS, tile.columns, writer.let(f"{{}} * {tile.columns}", column)),
    )
