"""Matmul: a task for each tile of the result, with its epilogue. The sizes of a call pick the tile."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import Lanes, width_for
from anyshape.backends.cuda.plans import Planner
from anyshape.backends.cuda.routines import Option, Routine, Variant
from anyshape.backends.cuda.writer import COLUMNS, ROWS, Term
from anyshape.kernel import Scalar, build
from anyshape.kernel.loops import MatmulKernel
from anyshape.shapes import Size, ceil_div, extent_of, maximum
from anyshape.tensor import DType


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None


# By the size of an element, smallest tile first, each with the most tasks for one processor that it is taken for.
TILES: dict[int, list[tuple[Tile, float]]] = {
    2: [
        (Tile(16, 32, 256, 4, 4), 1),
        (Tile(64, 32, 128, 4, 6), 1),
        (Tile(64, 64, 64, 4, 6), 1),
        (Tile(64, 128, 64, 4, 4), 2),
        (Tile(128, 128, 64, 8, 3, 128), 2.5),
        (Tile(128, 256, 64, 8, 3), 0),
    ],
    4: [(Tile(16, 32, 64, 4, 3), 4), (Tile(64, 64, 32, 4, 3), 0)],
    8: [(Tile(32, 32, 16, 4, 2), 0)],
}
LEAST_SIDE = 16  # Of an operand of the tensor cores.
_BAND = 8  # Tiles are visited down bands of so many, so that running tasks share their operands in the cache.


def matmul_variants(planner: Planner, kernel: MatmulKernel) -> Iterator[Variant]:
    limits: dict[Tile, float] = {}
    for tile, waves in TILES[kernel.right.dtype.itemsize]:
        rows, columns, depth = (
            width_for(extent_of(index), LEAST_SIDE, most)
            for index, most in zip((kernel.row, kernel.column, kernel.inner), tile[:3], strict=True)
        )
        warps = tile.warps if rows * columns == tile.rows * tile.columns else 4
        limits[tile._replace(rows=rows, columns=columns, depth=depth, warps=warps)] = waves
    options = [
        Option(tile, [(_tasks(kernel, tile), int(waves * planner.target.processors))] if waves else [])
        for tile, waves in limits.items()
    ]
    for condition, tile in planner.choose(options):
        yield Variant(condition, [_routine(planner, kernel, tile)])


def multiply_add(emitter: Emitter, left: Term, right: Term, total: Term, dtype: DType) -> Term:
    """float32 keeps all its bits, as PyTorch's matmul does."""
    options = f"input_precision='ieee', out_dtype=tl.{dtype.arithmetic}"
    return emitter.writer.let_here(f"tl.dot({{}}, {{}}, {{}}, {options})", left, right, total)


def zeros(emitter: Emitter, rows: int, columns: int, dtype: DType) -> Term:
    return emitter.writer.let(f"tl.full([{rows}, {columns}], 0, tl.{dtype.arithmetic})", span=ROWS | COLUMNS)


def _tasks(kernel: MatmulKernel, tile: Tile) -> Size:
    down, across = ceil_div(extent_of(kernel.row), tile.rows), ceil_div(extent_of(kernel.column), tile.columns)
    return extent_of(kernel.batch) * down * across


def _routine(planner: Planner, kernel: MatmulKernel, tile: Tile) -> Routine:
    emitter, right, dtype = planner.emitter(), kernel.right, kernel.right.dtype
    assert isinstance(right, Scalar)
    writer, depth = emitter.writer, extent_of(kernel.inner)
    batch, rows, columns = _locate(emitter, kernel, tile)
    left = build.load(kernel.left.buffer, kernel.left.offset + kernel.row * kernel.left.stride + kernel.inner)
    total = writer.variable(zeros(emitter, tile.rows, tile.columns, dtype))
    with emitter.tile(batch):
        if depth != 0:
            with writer.loop(0, emitter.size(depth), tile.depth) as start:
                with emitter.tile(rows, Lanes(kernel.inner, COLUMNS, tile.depth, start)):
                    left_tile = emitter.operand(left)
                with emitter.tile(Lanes(kernel.inner, ROWS, tile.depth, start), columns):
                    right_tile = emitter.operand(right)
                writer.assign(total, multiply_add(emitter, left_tile, right_tile, writer.read(total), dtype))
        emitter.accumulated = writer.read(total)
        with emitter.tile(rows, columns):
            emitter.store(kernel.store)
    stages = planner.stages(tile.stages, (tile.rows + tile.columns) * tile.depth * dtype.itemsize)
    return emitter.routine("matmul", _tasks(kernel, tile), tile.warps, stages, tile.registers)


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
