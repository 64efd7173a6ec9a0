"""The integer tiles. Each multiplies a few rows by one panel over their whole length, and stores int32 sums."""

from __future__ import annotations

from typing import NamedTuple

from anyshape.backends.cpu.integers.products import levels_of, products_for
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.ops.quantization import WORD_BYTES

MOST_ROWS_WITH_CODES = 2  # More rows share the work of decoding a panel first.


class Operands(NamedTuple):
    """What a tile is called with. Counts and pitches are in words."""

    rows: Value
    left: Value
    left_pitch: Value
    steps: Value
    panel: Value
    sums: Value
    sums_pitch: Value
    ahead: Value  # The tile prefetches from here,
    ahead_bytes: Value  # and this much.

    @staticmethod
    def of_new(module: Module, name: str, *more: str) -> Operands:
        kinds = ["i64", "ptr", "i64", "i64", "ptr", "ptr", "i64", "ptr", "i64"]
        return Operands(*Function(module, name, [*kinds, *more]).parameters[: len(kinds)])


class IntegerTile:
    def __init__(self, target: Target, bits: int) -> None:
        self._target, self._bits, self._products = target, bits, products_for(target, bits)
        self.height, self.width = self._products.rows, target.integer_layout.width
        self._columns = range(0, self.width, target.lanes)

    def routine(self, module: Module, has_codes: bool = False) -> str:
        """Returns the name of the tile's function. With codes, a step takes a word from each half of a row."""
        name = f"tile_i{4 if has_codes else self._bits}"
        if name not in module.functions:
            operands = Operands.of_new(module, name)
            for height in range(1, (MOST_ROWS_WITH_CODES if has_codes else self.height) + 1):
                with operands.rows.function.when(operands.rows.equals(height)):
                    self._emit(operands, height, 1 + has_codes)
        return name

    def _emit(self, operands: Operands, height: int, halves: int) -> None:
        function, lanes, products = operands.rows.function, self._target.lanes, self._products
        zeros = function.constant(0, "i32", lanes * products.sums_in_lane)
        sums = {(h, r, c): Variable(zeros) for h in range(halves) for r in range(height) for c in self._columns}
        rows = {
            (half, row): Pointer(operands.left, "i32") + (operands.left_pitch * row + operands.steps * half)
            for half in range(halves)
            for row in range(height)
        }
        streams = max(self.width * WORD_BYTES // CACHE_LINE, 1)
        apart = operands.ahead_bytes // streams
        pace = (apart + operands.steps - 1) // operands.steps
        right, fetched = Variable(operands.panel), Variable(operands.ahead)
        with function.loop(0, operands.steps) as step:
            for stream in range(streams):
                (Pointer(fetched.get(), "i8") + apart * stream).prefetch()
            fetched.set((Pointer(fetched.get(), "i8") + pace).address)
            words = {column: (Pointer(right.get(), "i32") + column).load(lanes) for column in self._columns}
            weights = {c: levels_of(x, self._target) if halves == 2 else (x,) for c, x in words.items()}
            place = step.frozen()  # It is hidden from LLVM, which would otherwise advance one address for each row.
            for (half, row), start in rows.items():
                activations = (start + place).load().splat(lanes)
                for column in self._columns:
                    total = sums[half, row, column]
                    total.set(products.add(total.get(), weights[column][half], activations))
            right.set((Pointer(right.get(), "i32") + self.width).address)
        for row in range(height):
            for column in self._columns:
                first, *others = (sums[half, row, column].get() for half in range(halves))
                whole = sum(others, first)
                if products.sums_in_lane == 2:
                    whole = whole.shuffle(range(0, 2 * lanes, 2)) + whole.shuffle(range(1, 2 * lanes, 2))
                (Pointer(operands.sums, "i32") + (operands.sums_pitch * row + column)).store(whole)
        function.leave()

    def decode(self, codes: Pointer, steps: Value, panel: Pointer) -> None:
        """Emits the decoding of a 4-bit panel of so many steps into one of bytes."""
        module, name, lanes = steps.function.module, "decode_panel", self._target.lanes
        if name not in module.functions:
            function = Function(module, name, ["ptr", "ptr", "i64"])
            source, target, words = *(Pointer(x, "i32") for x in function.parameters[:2]), function.parameters[2]
            with function.loop(0, words, lanes) as place:
                for half, levels in enumerate(levels_of((source + place).load(lanes), self._target)):
                    (target + (words * half + place)).store(levels)
        steps.function.call(name, [codes, panel, steps * self.width])
