"""The tiles for Intel's Advanced Matrix Extensions. That for bytes reads the same panels as the tile for VNNI."""

from __future__ import annotations

import itertools
from functools import partial

from anyshape.backends.cpu.integers.tiles import Operands
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable
from anyshape.ops.quantization import WORD_BYTES

SIDE = 16  # A register has this many rows of this many words.
HEIGHT, WIDTH = 2 * SIDE, 4 * SIDE
CONFIGURATION_BYTES = 64
_REGISTERS = 8
_EMULATED_ROWS = 4
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def start(caller: Function, earlier: Pointer) -> Value:
    """Emits the configuration of this thread's registers. Returns false if Linux does not let the process use them."""
    module, name, answer = caller.module, "start_amx", "amx_permission"
    if name not in module.functions:
        function = Function(module, name, ["ptr"], "i1")
        module.define_variable(answer)
        known = Pointer(function.address_of(answer), "i64")  # It is 1 if granted, and 2 if refused.
        with function.when(known.load().equals(0)):
            status = function.call("syscall", [_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA], "i64")
            known.store(status.equals(0).select(1, status.like(2)))
        with function.when(is_granted := known.load().equals(1)):
            function.call("llvm.x86.sttilecfg", function.parameters)
            configuration = function.stack("i8", CONFIGURATION_BYTES)
            configuration.clear(CONFIGURATION_BYTES)
            configuration.store(1)
            (configuration + 16).store(function.constant(SIDE * WORD_BYTES, "i16", _REGISTERS))
            (configuration + 48).store(function.constant(SIDE, "i8", _REGISTERS))
            function.call("llvm.x86.ldtilecfg", [configuration])
        function.leave(is_granted)
    return caller.call(name, [earlier], "i1")


def finish(caller: Function, earlier: Pointer) -> None:
    """Restores the configuration, which other libraries set once for a thread. A blank one frees the registers."""
    if (name := "finish_amx") not in caller.module.functions:
        function = Function(caller.module, name, ["ptr"])
        function.call("llvm.x86.ldtilecfg", function.parameters)
    caller.call(name, [earlier])


def routine(module: Module) -> str:
    """Returns the name of the tile's function. It reads and stores whole registers, whatever the number of rows."""
    if (name := "tile_amx") not in module.functions:
        _define(Operands.of_new(module, name), "tdpbsud")
    return name


def bfloat16_routine(caller: Function, has_amx: Value) -> Value:
    """Returns a like function for pairs of bfloat16. It adds to the sums unless one more argument is zero."""
    names = "tile_amx_bfloat16", "tile_without_amx_bfloat16"
    if names[0] not in caller.module.functions:
        real, emulated = (Operands.of_new(caller.module, name, "i64") for name in names)
        _define(real, "tdpbf16ps", real.rows.function.parameters[-1].differs(0))
        _emulate(emulated, emulated.rows.function.parameters[-1].differs(0))
    return has_amx.select(*map(caller.address_of, names))


def _emulate(operands: Operands, adds: Value) -> None:
    function, pitch = operands.rows.function, operands.sums_pitch

    def widened(words: Value) -> list[Value]:
        return [half.cast("bitcast", "float") for half in (words << 16, words & -(1 << 16))]

    with function.loop(0, operands.rows, _EMULATED_ROWS) as top:
        rows, columns = [top + row for row in range(_EMULATED_ROWS)], range(0, WIDTH, SIDE)
        places = {(r, c): Pointer(operands.sums, "float") + (r * pitch + c) for r in rows for c in columns}
        sums = {key: Variable(adds.select(place.load(SIDE), 0)) for key, place in places.items()}
        with function.loop(0, operands.steps) as step:
            right = {c: widened((Pointer(operands.panel, "i32") + (step * WIDTH + c)).load(SIDE)) for c in columns}
            for row in rows:
                left = widened((Pointer(operands.left, "i32") + (row * operands.left_pitch + step)).load().splat(SIDE))
                for column, half in itertools.product(columns, range(2)):
                    sums[row, column].set(left[half].multiply_add(right[column][half], sums[row, column].get()))
        for key, place in places.items():
            place.store(sums[key].get())


def _define(operands: Operands, product: str, adds: Value | None = None) -> None:
    emit = partial(_emit, operands, product, adds, Variable(operands.ahead))

    def two_by_two() -> None:
        for first in 0, 2:
            emit(range(2), range(first, first + 2))

    operands.rows.function.either(operands.rows > SIDE, two_by_two, lambda: emit(range(1), range(4)))


def _emit(operands: Operands, product: str, adds: Value | None, fetched: Variable, rows: range, columns: range) -> None:
    function = operands.rows.function

    def instruction(name: str, *registers: int, at: tuple[Pointer, Value] | None = None) -> None:
        function.call(f"llvm.x86.{name}", [*(function.constant(x, "i8") for x in registers), *(at or ())])

    def place(start: Value, pitch: Value, row: Value | int, column: Value | int) -> tuple[Pointer, Value]:
        return Pointer(start, "i32") + (pitch * row + column), pitch * WORD_BYTES

    def move_sums(how: str) -> None:
        for (row, column), register in sums.items():
            instruction(how, register, at=place(operands.sums, operands.sums_pitch, row * SIDE, column * SIDE))

    sums = {key: number for number, key in enumerate((row, column) for row in rows for column in columns)}
    for register in sums.values():
        instruction("tilezero", register)
    if adds is not None:
        with function.when(adds):
            move_sums("tileloadd64")
    turns = operands.steps // SIDE * len(rows) * CACHE_LINE
    lines = (operands.ahead_bytes + turns - 1) // turns
    with function.loop(0, operands.steps, SIDE) as step:
        for column in columns:
            right = _REGISTERS - 1 - column % 2
            instruction("tileloaddt164", right, at=place(operands.panel, step.like(WIDTH), step, column * SIDE))
            for row in rows:
                left = len(sums) + row
                if column == columns[0]:
                    instruction("tileloadd64", left, at=place(operands.left, operands.left_pitch, row * SIDE, step))
                instruction(product, sums[row, column], left, right)
        with function.loop(0, lines):
            Pointer(fetched.get(), "i8").prefetch()
            fetched.set((Pointer(fetched.get(), "i8") + CACHE_LINE).address)
    move_sums("tilestored64")
