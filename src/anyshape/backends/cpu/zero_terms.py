"""Finds the work that zeros save in a product. A gradient is zero for each token that is padding, or has no loss.

The results are those of the whole product, NaN included. A run that is not zero costs one load to tell.
"""

from __future__ import annotations

from typing import Any

from anyshape.backends.llvm.calls import call_shared
from anyshape.backends.llvm.ir import Pointer, Value, Variable, leave_if

Runs = tuple[Pointer, Value, Value]  # The first run, how far apart they lie, and their length.


def merge_zero_rows(lanes: int, element: str, table: Pointer, count: Value, depth: Value, maps: Pointer) -> Value:
    """Keeps only the first row of zeros in a table of rows, since the others give the same. Returns how many are left.

    `maps` gets each row's new position. Then, `count` further on, it gets the reverse, which ends with `count`.
    """

    def define(table: Pointer, maps: Pointer, count: Value, depth: Value) -> None:
        function, origins = count.function, maps + count
        kept, shared = Variable(count.like(0)), Variable(count.like(-1))
        with function.loop(0, count) as row:
            address, place = (table + row).load(), kept.get()
            is_zero = _holds_for_all(lanes, Pointer(address, element), depth, "zero")
            shared.set((is_zero & (shared.get() < 0)).select(place, shared.get()))
            (maps + row).store(own := is_zero.select(shared.get(), place))
            (table + place).store(address)
            (origins + place).store(row)
            kept.set(place + own.equals(place).cast("zext", "i64"))
        (origins + kept.get()).store(count)
        function.leave(kept.get())

    return call_shared(f"merge_zero_rows_{element}", define, [table.of("ptr"), maps, count, depth], "i64")


def list_steps(lanes: int, left: Runs, right: Runs, first: Value, end: Value, steps: Pointer) -> Value:
    """Lists the steps that add anything, and returns their number. In the rest, zeros multiply finite numbers."""

    def define(steps: Pointer, first: Value, end: Value, *sides: Any) -> None:
        function, kept = first.function, Variable(first.like(0))
        with function.loop(first, end) as step:
            runs = [(start + step * apart, length) for start, apart, length in (sides[:3], sides[3:])]
            adds = Variable(function.constant(True, "i1"))
            for one, other in (runs, runs[::-1]):
                with function.when(adds.get() & _holds_for_all(lanes, *one, "zero")):
                    adds.set(~_holds_for_all(lanes, *other, "finite"))
            (steps + kept.get()).store(step)
            kept.set(kept.get() + adds.get().cast("zext", "i64"))
        function.leave(kept.get())

    return call_shared("list_steps", define, [steps, first, end, *left, *right], "i64")


def _holds_for_all(lanes: int, run: Pointer, length: Value, test: str) -> Value:
    """Returns whether all the elements are "zero", or "finite"."""

    def define(run: Pointer, length: Value) -> None:
        function, whole = length.function, length & -lanes
        for span, width in ((0, whole, lanes), lanes), ((whole, length), 0):
            with function.loop(*span) as at:
                elements = (run + at).load(width)
                leave_if(
                    (elements if test == "zero" else elements * 0).differs(0).any(), function.constant(False, "i1")
                )
        function.leave(function.constant(True, "i1"))

    return call_shared(f"is_{test}", define, [run, length], "i1")
