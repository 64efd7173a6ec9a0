"""The register tile that every matmul and attention kernel is built on, and the panels that it reads."""

from __future__ import annotations

from anyshape.backends.cpu.elements import register_type
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.cpu.target import Target
from anyshape.kernel import Scalar
from anyshape.kernel.loops import Store
from anyshape.shapes import Symbol, extent_of, mod
from anyshape.tensor import DType

CACHE_LINE = 64


class Tile:
    """Up to `height` rows of one panel's `width` columns. Strides are arguments, so a program holds one copy."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.target, self.dtype = target, dtype
        self.element = register_type(dtype)
        self.height, self.width = target.tile_rows, target.panel_width(dtype)
        self.lines_per_step = max(self.width * dtype.itemsize // CACHE_LINE, 1)

    def multiply(
        self,
        rows: Value,
        depth: Value,
        left: tuple[Pointer, Value | int],
        panel: Pointer,
        result: tuple[Pointer, Value | int],
        prefetch: tuple[Pointer, Value | int] | None = None,
    ) -> None:
        """`result = left @ panel`, each with its row stride. `prefetch` is an address and its step in bytes."""
        function, name = rows.function, f"tile_{self.dtype.short}"
        if name not in function.module.functions:
            self._define(function.module, name)
        function.call(name, [rows, depth, *left, panel, *result, *(prefetch or (panel, 0))])

    def pack(
        self, emitter: Emitter, element: Scalar, inner: Symbol, column: Symbol, start: Value, panel: Pointer
    ) -> None:
        """Fills a panel with the columns from `start` on. Those beyond the end are zero."""
        function = emitter.function
        depth, stop = emitter.size(extent_of(inner)), self._end_of_panel(emitter, column, start)
        if mod(extent_of(column), self.width) != 0:
            with function.when(stop - start < self.width):
                zero, volatile = function.constant(0, "i8"), function.constant(False, "i1")
                function.call("llvm.memset.p0.i64", [panel, zero, depth * (self.width * self.dtype.itemsize), volatile])
        with emitter.loop(inner, 0, depth, ()) as step:
            row = panel + (step * self.width - start)
            emitter.vector_loop(
                column, start, stop, lambda: emitter.put(row, emitter.value(element)), [element],
                emitter.is_whole(extent_of(column)),
            )  # fmt: skip

    def finish_row(
        self, emitter: Emitter, store: Store, column: Symbol, start: Value, sums: Pointer, scale: Value | None = None
    ) -> None:
        """Runs the epilogue on one row of a tile, whose first column is `start`."""

        def step() -> None:
            summed = emitter.get(sums + (start.like(0) - start))
            emitter.accumulated = summed if scale is None else summed * scale
            emitter.store(store)

        stop = self._end_of_panel(emitter, column, start)
        emitter.vector_loop(column, start, stop, step, [store], emitter.is_whole(extent_of(column)))

    def _end_of_panel(self, emitter: Emitter, column: Symbol, start: Value) -> Value:
        end = start + self.width
        return end if mod(extent_of(column), self.width) == 0 else end.at_most(emitter.size(extent_of(column)))

    def _define(self, module: Module, name: str) -> None:
        function = Function(module, name, ["i64", "i64", "ptr", "i64", "ptr", "ptr", "i64", "ptr", "i64"])
        rows, depth, left, left_stride, panel, result, result_stride, ahead, pace = function.parameters
        lanes = self.target.lanes_of(self.dtype)
        columns = range(0, self.width, lanes)
        into_second_level = [function.constant(option, "i32") for option in (0, 2, 1)]
        for height in range(self.height, 0, -1):
            with function.when(rows.equals(height)):
                zero = function.constant(0, self.element, lanes)
                sums = {(row, column): Variable(zero) for row in range(height) for column in columns}
                starts = [Pointer(left, self.element) + left_stride * row for row in range(height)]
                with function.loop(0, depth) as step:
                    for line in range(self.lines_per_step):
                        address = Pointer(ahead, "i8") + (step * pace + line * CACHE_LINE)
                        function.call("llvm.prefetch.p0", [address, *into_second_level])
                    right = Pointer(panel, self.element) + step * self.width
                    vectors = {column: (right + column).load(lanes) for column in columns}
                    for row, start in enumerate(starts):
                        factor = (start + step).load().splat(lanes)
                        for column, vector in vectors.items():
                            sums[row, column].set(factor.multiply_add(vector, sums[row, column].get()))
                for (row, column), variable in sums.items():
                    (Pointer(result, self.element) + (result_stride * row + column)).store(variable.get())
                function.leave()


def share(total: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    """The start and the end of one of several even parts: 7 rows run as 3 and 4, not as 6 and 1."""
    return total * part // parts, total * (part + 1) // parts
