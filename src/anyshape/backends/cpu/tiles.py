"""The register tile that every matmul, convolution and attention kernel is built on."""

from __future__ import annotations

from typing import NamedTuple

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.llvm.elements import from_memory, memory_type, register_type
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import Store
from anyshape.shapes import Size, Symbol, extent_of, mod
from anyshape.tensor import DType

FEW_ROWS = 2  # A tile with no more rows than this is bound by memory.
_LONGEST_CHAIN = 64  # Terms that are added one after another. The roundings of a chain grow with its length.


Result = tuple[Pointer, Value | int]  # The first row, and the stride of the rows.


class Left(NamedTuple):
    """Rows that are made of runs. Row `r` finds the address of its run `n` at `table[r * pitch + n]`."""

    table: Pointer
    length: Value | int  # Elements to take from each run,
    skipped: Value | int = 0  # after this many,
    step: Value | int = 1  # which lie this far apart.
    runs: Value | int = 1
    pitch: Value | int = 1


class Prefetch(NamedTuple):
    """Memory to fetch meanwhile: `size` bytes, in several streams.

    A call takes piece number `part` of each stream, at the pace at which `parts` calls keep up with one.
    """

    start: Pointer
    size: Value | int = 0
    part: Value | int = 0
    parts: Value | int = 1 << 20


class Tile:
    """Up to `height` rows of one panel's `width` columns. Sizes are arguments, so a program holds one copy."""

    def __init__(self, target: Target, panel_dtype: DType, columns: Size) -> None:
        self.target, self.panel_dtype = target, panel_dtype
        self.dtype = DType.float32 if panel_dtype is DType.int8 else panel_dtype.arithmetic
        self.element = register_type(self.dtype)
        self.height, self.vectors, _ = target.tile_for(self.dtype, columns)
        self.width = target.panel_width(self.dtype, columns)
        self.step_bytes = self.width * panel_dtype.itemsize

    def multiply(
        self,
        rows: Value,
        left: Left,
        panel: Pointer,
        result: Result,
        adds: Value | int = 0,
        ahead: Prefetch | None = None,
    ) -> None:
        """Emits `result = left @ panel`, or `+=` if it `adds`."""
        function = rows.function
        name = f"tile_{self.panel_dtype.short}_{self.width}{'_fetching' * bool(ahead)}"
        if name not in function.module.functions:
            self._define(function.module, name, bool(ahead))
        function.call(name, [rows, *left, panel, *result, adds, *(ahead or Prefetch(panel))])

    def multiply_in_slices(self, rows: Value, table: Pointer, depth: Value, panel: Pointer, result: Result) -> None:
        """Emits `result = left @ panel`, for rows of one run each, which may be long."""
        with rows.function.loop(0, depth.at_least(1), _LONGEST_CHAIN) as skipped:
            left = Left(table, (depth - skipped).at_most(_LONGEST_CHAIN), skipped)
            self.multiply(rows, left, panel + skipped * self.width, result, adds=skipped)

    def finish_row(
        self, emitter: Emitter, store: Store, column: Symbol, start: Value, sums: Pointer, scale: Value | None = None
    ) -> None:
        """Runs the epilogue on one row of a tile, whose first column is `start`."""

        def step() -> None:
            summed = emitter.get(sums + (start.like(0) - start))
            emitter.accumulated = summed if scale is None else summed * scale
            emitter.store(store)

        stop = self.end_of_panel(emitter, column, start)
        emitter.vector_loop(column, start, stop, step, [store], self.holds_whole_vectors(emitter, column))

    def end_of_panel(self, emitter: Emitter, column: Symbol, start: Value) -> Value:
        end = start + self.width
        return end if mod(extent_of(column), self.width) == 0 else end.at_most(emitter.size(extent_of(column)))

    def holds_whole_vectors(self, emitter: Emitter, column: Symbol) -> bool:
        return emitter.is_whole(extent_of(column)) and emitter.is_whole(self.width)

    def _define(self, module: Module, name: str, fetches: bool) -> None:
        kinds = ["i64", "ptr", *["i64"] * 5, "ptr", "ptr", "i64", "i64", "ptr", *["i64"] * 3]
        function = Function(module, name, kinds)
        rows, parts = function.parameters[0], function.parameters[-1]
        lines = -(-self.step_bytes // CACHE_LINE)
        for height in range(self.height, 0, -1):
            with function.when(rows.equals(height)):
                # Memory gives more to several streams than to one, but a prefetch takes the place of a load.
                streams = fetches * max(min(self.step_bytes // (16 if height <= FEW_ROWS else 32), 8), 1)
                if streams > 1 and height >= self.height - 1:
                    with function.when(parts > lines - 1):
                        self._emit_variant(function, height, 1)
                self._emit_variant(function, height, streams)

    def _widened(self, stored: Value) -> Value:
        if self.panel_dtype is DType.int8:
            return stored.cast("sitofp", self.element)
        return from_memory(stored, self.panel_dtype, self.target)

    def _emit_variant(self, function: Function, height: int, streams: int) -> None:
        _, table, length, skipped, step, runs, pitch, panel, result, stride, adds, *ahead = function.parameters
        lanes = self.target.lanes_of(self.dtype)
        columns = range(0, self.width, lanes)
        sums = {(r, c): Variable(function.constant(0, self.element, lanes)) for r in range(height) for c in columns}
        right = Variable(panel)
        if streams:
            start, size, part, parts = ahead
            apart, pace = size // streams, (parts + (self.step_bytes - 1) // streams) // parts
            fetched = Variable((Pointer(start, "i8") + part * pace * length * runs).address)
        with function.when(length > 0), function.loop(0, runs) as run:
            starts = [(Pointer(table, "ptr") + (pitch * row + run)).load() for row in range(height)]
            place = Variable(skipped * step * self.dtype.itemsize)
            end = (Pointer(right.get(), "i8") + length * self.step_bytes).address
            with function.repeat_while(lambda: right.get().differs(end)):
                if streams:
                    for stream in range(streams):
                        (Pointer(fetched.get(), "i8") + apart * stream).prefetch(1 if height <= FEW_ROWS else 2)
                    fetched.set((Pointer(fetched.get(), "i8") + pace).address)
                row_of_panel = Pointer(right.get(), memory_type(self.panel_dtype))
                vectors = {c: self._widened((row_of_panel + c).load(lanes)) for c in columns}
                for row, address in enumerate(starts):
                    factor = (Pointer(address, "i8") + place.get()).of(self.element).load().splat(lanes)
                    for column, vector in vectors.items():
                        sums[row, column].set(factor.multiply_add(vector, sums[row, column].get()))
                # Hidden from LLVM, which would otherwise advance one address for each row.
                place.set((place.get() + step * self.dtype.itemsize).frozen())
                right.set((row_of_panel + self.width).address)
        places = {(row, column): Pointer(result, self.element) + (stride * row + column) for row, column in sums}
        with function.when(adds.differs(0)):
            for key, variable in sums.items():
                variable.set(variable.get() + places[key].load(lanes))
        for key, variable in sums.items():
            places[key].store(variable.get())
        function.leave()


def share(total: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    """Returns the start and the end of one of several even parts: 7 rows run as 3 and 4, not as 6 and 1."""
    return total * part // parts, total * (part + 1) // parts
