"""Packs the right side of a product into the panels that a tile reads."""

from __future__ import annotations

from anyshape.backends.cpu.blocks import Axis, adjacent_loads, fill
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.tiles import Tile
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.kernel import Scalar
from anyshape.shapes import Symbol, extent_of, mod
from anyshape.tensor import DType

Span = tuple[Symbol, Value, Value]  # An index, with its start and its end.


def spare_elements(tile: Tile) -> int:
    """Returns how many elements beyond the end of a panel `pack` may write."""
    return tile.target.lanes * tile.width


def pack(
    emitter: Emitter, tile: Tile, element: Scalar, steps: Span, columns: tuple[Symbol, Value], panel: Pointer
) -> None:
    """Fills a panel with a range of steps, and the columns from a start on. Those beyond the end are zero."""
    (inner, first, end), (column, start) = steps, columns
    stop = tile.end_of_panel(emitter, column, start)
    if mod(extent_of(column), tile.width) != 0:
        with emitter.function.when(stop - start < tile.width):
            panel.clear((end - first) * tile.step_bytes)
    is_whole = tile.holds_whole_vectors(emitter, column)
    if tile.dtype is DType.float32 and adjacent_loads(element, inner) > adjacent_loads(element, column):
        fill(emitter, element, [Axis(*steps, tile.width), Axis(column, start, stop, 1, is_whole)], panel)
        return
    with emitter.loop(inner, first, end, ()) as step:
        row = panel + ((step - first) * tile.width - start)
        emitter.vector_loop(column, start, stop, lambda: emitter.put(row, emitter.value(element)), [element], is_whole)
