"""Pointwise and reduction kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import Lanes, power_of_two, width_for
from anyshape.backends.cuda.plans import Option, Planner
from anyshape.backends.cuda.routines import Routine, Variant
from anyshape.backends.cuda.writer import COLUMNS, ROWS
from anyshape.kernel import Buffer, unflatten
from anyshape.kernel.loops import Nest, RowKernel, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Reduce
from anyshape.shapes import Size, Symbol, ceil_div, extent_of, loop_index, maximum, product, stride_of
from anyshape.shapes.bounds import bounds

T = TypeVar("T")

_POINTWISE_TILE = 1024
_SERIAL_REDUCTION = 32  # A reduction of no more steps runs in each lane by itself.
_LONGEST_ROW = 8192  # The longest row that stays in registers.
_ROW_TILE = 512  # Shorter rows share a task.


class _RowTile(NamedTuple):
    width: int
    holds_rows: bool


def row_variants(planner: Planner, kernel: RowKernel) -> Iterator[Variant]:
    reductions = [scalar for scalar in scalars_of(kernel) if isinstance(scalar, Reduce)]
    first = kernel.nests[0]
    if not reductions and len(kernel.nests) == 1 and len(first.loops) <= 1:
        yield Variant(True, [_pointwise(planner, kernel, first)])
    elif kernel.shares_rows:
        yield Variant(True, [_side_by_side(planner, kernel, first, reductions)])
    else:
        lasts = [*(nest.loops[-1] for nest in kernel.nests if nest.loops), *(x.indices[-1] for x in reductions)]
        extents = list(dict.fromkeys(map(extent_of, lasts)))
        for condition, tile in planner.choose(_row_tiles(extents, kernel.row)):
            yield Variant(condition, [_whole_rows(planner, kernel, tile, extents if tile.holds_rows else ())])


def flattened(loops: Sequence[Symbol], body: T) -> tuple[Symbol, T]:
    """Returns one index that covers all the loops, and the body in terms of it."""
    extents = [extent_of(loop) for loop in loops]
    flat = loop_index("element", product(extents))
    return flat, Rewriter(dict(zip(loops, unflatten(flat, extents), strict=True)))(body)


def task_lanes(emitter: Emitter, index: Symbol, axis: int, width: int) -> Lanes:
    """Each task takes the next `width` values."""
    return Lanes(index, axis if width > 1 else 0, width, emitter.writer.let(f"{{}} * {width}", emitter.task()))


def _pointwise(planner: Planner, kernel: RowKernel, nest: Nest) -> Routine:
    def transposes(loop: Symbol) -> bool:
        strides = ((stride_of(x.offset, loop), stride_of(x.offset, kernel.row)) for x in loads_of(nest))
        return any(along not in (0, 1) and across == 1 for along, across in strides)

    if any(map(transposes, nest.loops)):
        width = width_for(extent_of(nest.loops[0]), 2, 32)
        return _tiled(planner, kernel, nest, _POINTWISE_TILE // width, width, 1)
    emitter, (flat, store) = planner.emitter(), flattened((kernel.row, *nest.loops), nest.store)
    width = width_for(extent_of(flat), 128, _POINTWISE_TILE)
    with emitter.tile(task_lanes(emitter, flat, COLUMNS, width)):
        emitter.store(store)
    return emitter.routine("pointwise", kernel.runs * ceil_div(extent_of(flat), width))


def _side_by_side(planner: Planner, kernel: RowKernel, nest: Nest, reductions: Sequence[Reduce]) -> Routine:
    """Each lane of the loop has reductions of its own."""
    extent = extent_of(nest.loops[0])
    if all(bounds(extent_of(reduction.indices[-1]))[1] <= _SERIAL_REDUCTION for reduction in reductions):
        width = width_for(extent, 2, 256 if isinstance(extent, int) else 64)
        return _tiled(planner, kernel, nest, 256 // width, width, 1)
    width = width_for(extent, 2, 64)
    return _tiled(planner, kernel, nest, 1, width, _POINTWISE_TILE // width)


def _tiled(planner: Planner, kernel: RowKernel, nest: Nest, height: int, width: int, reduced: int) -> Routine:
    emitter, (loop,) = planner.emitter(), nest.loops
    emitter.reduction_widths[ROWS] = reduced
    pieces = ceil_div(extent_of(loop), width)
    down, along = emitter.divided(emitter.task(), emitter.size(maximum(pieces, 1)))
    top, left = emitter.writer.let(f"{{}} * {height}", down), emitter.writer.let(f"{{}} * {width}", along)
    with emitter.tile(Lanes(kernel.row, ROWS if height > 1 else 0, height, top), Lanes(loop, COLUMNS, width, left)):
        emitter.store(nest.store)
    return emitter.routine("tiles", kernel.runs * ceil_div(extent_of(kernel.row), height) * pieces)


def _row_tiles(extents: Sequence[Size], row: Symbol) -> list[Option[_RowTile]]:
    longest = max((bounds(extent)[1] for extent in extents), default=1)
    if longest <= _LONGEST_ROW:
        return [Option(_RowTile(power_of_two(longest, 2, _LONGEST_ROW), True))]
    looped = Option(_RowTile(2048, False))
    if any(not isinstance(extent, int) and row in extent.symbols for extent in extents):
        return [looped]
    length = reduce(maximum, extents)
    return [*(Option(_RowTile(width, True), [(length, width)], needs_limits=True) for width in (128, 1024)), looped]


def _whole_rows(planner: Planner, kernel: RowKernel, tile: _RowTile, fitting: Sequence[Size]) -> Routine:
    """What one nest stores stays in registers for the next, where that reads it lane for lane."""
    sizes, rows = dict(kernel.local_sizes), extent_of(kernel.row)
    nests = Rewriter(relocate=lambda buffer, at: (buffer, at + kernel.row * sizes.get(buffer, 0)))(kernel.nests)
    height = min(max(_ROW_TILE // tile.width, 1), width_for(rows, 1, _ROW_TILE))

    def emit(through_memory: set[Buffer]) -> Emitter:
        emitter = planner.emitter(fitting)
        emitter.reduction_widths[COLUMNS] = tile.width
        for local, size in sizes.items():
            if local in through_memory:
                emitter.reserve(local, kernel.runs * rows * size)
        with emitter.tile(task_lanes(emitter, kernel.row, ROWS, height)):
            for nest in nests:
                with emitter.nest(nest.loops, COLUMNS, tile.width):
                    emitter.store(nest.store)
                if nest.store.buffer in through_memory:
                    emitter.writer.do("tl.debug_barrier()")
        return emitter

    emitter = emit(set())
    if through_memory := emitter.loaded & {nest.store.buffer for nest in nests}:
        emitter = emit(through_memory)
    return emitter.routine("rows", kernel.runs * ceil_div(rows, height), warps=power_of_two(tile.width / 256, 4, 16))
