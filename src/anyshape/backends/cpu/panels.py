"""Packs the right side of a product into the panels that a tile reads."""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.tiles import Tile
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value
from anyshape.kernel import Scalar
from anyshape.kernel.loops import loads_of
from anyshape.shapes import Symbol, extent_of, mod, stride_of
from anyshape.tensor import DType

_STRIP = 128  # Steps of a transposed side that are read at a time.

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
    if tile.dtype is DType.float32 and _lies_along(element, inner, column):
        _pack_transposed(emitter, tile, element, steps, (column, start, stop), panel)
        return
    with emitter.loop(inner, first, end, ()) as step:
        row = panel + ((step - first) * tile.width - start)
        is_whole = tile.holds_whole_vectors(emitter, column)
        emitter.vector_loop(column, start, stop, lambda: emitter.put(row, emitter.value(element)), [element], is_whole)


def _lies_along(element: Scalar, index: Symbol, other: Symbol) -> bool:
    """Returns whether more of the element's loads are contiguous along `index` than along `other`."""
    offsets = [load.offset for load in loads_of(element)]
    return sum(stride_of(at, index) == 1 for at in offsets) > sum(stride_of(at, other) == 1 for at in offsets)


def _pack_transposed(emitter: Emitter, tile: Tile, element: Scalar, steps: Span, columns: Span, panel: Pointer) -> None:
    """Reads along memory and transposes squares in registers, which is several times as fast as gathering."""
    function, lanes = emitter.function, tile.target.lanes
    (inner, first, end), (column, start, stop) = steps, columns
    strip = function.stack("float", lanes * _STRIP)
    if "transpose" not in function.module.functions:
        _define_transpose(function.module, lanes)
    with function.loop(start, stop, lanes) as left, function.loop(first, end, _STRIP) as top, emitter.scope():
        right, bottom = (left + lanes).at_most(stop), (top + _STRIP).at_most(end)
        with function.when(right - left < lanes):
            (strip + (right - left) * _STRIP).clear((left + lanes - right) * (_STRIP * 4))
        with emitter.loop(column, left, right, ()) as at:
            row = strip + ((at - left) * _STRIP - top)
            emitter.vector_loop(inner, top, bottom, lambda: emitter.put(row, emitter.value(element)), [element])
        with function.loop(top, bottom, lanes) as step:
            corner = panel + ((step - first) * tile.width + (left - start))
            function.call("transpose", [strip + (step - top), corner, tile.width])


def _define_transpose(module: Module, lanes: int) -> None:
    function = Function(module, "transpose", ["ptr", "ptr", "i64"])
    source, target, stride = function.parameters
    rows, half = [(Pointer(source, "float") + row * _STRIP).load(lanes) for row in range(lanes)], lanes // 2
    zips = [[base + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for base in (0, half)]
    for _ in range(lanes.bit_length() - 1):  # Each round moves one bit of the row's number into the lane's.
        rows = [rows[row].shuffle(order, rows[row + half]) for row in range(half) for order in zips]
    for number, row in enumerate(rows):
        (Pointer(target, "float") + stride * number).store(row)
