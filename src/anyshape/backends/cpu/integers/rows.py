"""Rotates a row of activations, and rounds it to integers with a scale of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from anyshape.backends.llvm.elements import memory_type
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.llvm.target import Target
from anyshape.ops.quantization import ACTIVATION_NORM, ROTATED_MULTIPLE, UNSIGNED_OFFSET
from anyshape.tensor import DType

LANES = ROTATED_MULTIPLE  # LLVM splits these vectors into the target's.
_UNROLLED = 4
_ROUNDER = 1.5 * 2**23  # A float that has had this added has its nearest integer in its low bits.
_LEAST_PEAK = 2.0**-110  # Any integer's limit over this is finite.


class RowFormat(NamedTuple):
    dtype: DType  # Of the activations. Integers are taken as they are.
    bits: int
    radices: tuple[int, ...]  # If there are any, a row is one run, and has an equalizer.
    limits_pairs: bool
    has_even_runs: bool

    def routine(self, module: Module, target: Target) -> str:
        """Returns the name of `round_row(table, runs, length, equalizer, floats, integers, count, summary)`.

        It takes `length` elements from each address in the table, and stores `count` integers. `floats` is scratch
        memory that is zero from the row's end to `count`. The summary is two words: the scale, and what the offset of
        unsigned weights adds to every sum.
        """
        flags = "p" * self.limits_pairs + "e" * self.has_even_runs
        name = f"round_{self.dtype.short}_{self.bits}{flags}_{''.join(map(str, self.radices))}"
        if name not in module.functions:
            self._define(Function(module, name, ["ptr", "i64", "i64", "ptr", "ptr", "ptr", "i64", "ptr"]), target)
        return name

    def _define(self, function: Function, target: Target) -> None:
        table, runs, length, equalizer, scratch, integers, count, summary = function.parameters
        floats, peaks = Pointer(scratch, "float"), Variable(function.constant(0, "i32", LANES))

        def note(x: Value) -> None:
            """As integers, the magnitudes of NaN and infinity are the greatest."""
            others = [x + (x.shuffle([lane ^ 1 for lane in range(LANES)]) if self.has_even_runs else x)]
            for one in [x, *others] if self.limits_pairs else [x]:
                peaks.set(peaks.get().intrinsic("smax", one.cast("bitcast", "i32") & 0x7FFFFFFF))

        if self.radices:
            source, factors = Pointer(Pointer(table, "ptr").load(), "float"), Pointer(equalizer, "float")
            first = lambda at: (source + at).load(LANES) * (factors + at).load(LANES)  # noqa: E731
            emit_rotation(first, floats, length, self.radices, target, note)
        else:
            with function.loop(0, runs) as run:
                source = Pointer((Pointer(table, "ptr") + run).load(), memory_type(self.dtype))
                self._copy(source, floats + run * length, length, note)
        inverse = function.constant(1, "float")
        if self.dtype.is_floating_point:
            peak = (
                peaks.get().across(lambda x, y: x.intrinsic("smax", y)).cast("bitcast", "float").at_least(_LEAST_PEAK)
            )
            top = peak.like(127) if self.bits == 8 else _top_by_norm(floats, count, peak)
            inverse = top / peak
            # An infinite scale could give an infinity of either sign, so it becomes NaN.
            Pointer(summary, "float").store(peak / top + (peak - peak))
        total = Variable(function.constant(0, "i32", LANES))

        def round_vector(at: Value) -> None:
            rounded = (floats + at).load(LANES).multiply_add(inverse, _ROUNDER).cast("bitcast", "i32")
            (Pointer(integers, f"i{self.bits}") + at).store(rounded.cast("trunc", f"i{self.bits}"))
            total.set(total.get() + rounded)

        _each_vector(count, round_vector)
        # Times the offset, the high bits of sixteen rounders add up to a multiple of 2**32.
        (Pointer(summary, "i32") + 1).store(total.get().across(Value.__add__) * UNSIGNED_OFFSET)

    def _copy(self, source: Pointer, floats: Pointer, length: Value, note: Callable[[Value], None]) -> None:
        function, whole = length.function, length & -LANES

        def step(at: Value, mask: Value | None = None) -> None:
            x = (source + at).load(LANES, mask)
            (floats + at).store(x := x if x.is_float else x.cast("sitofp", "float"))
            note(x)

        _each_vector(whole, step)
        with function.when(whole < length):
            step(whole, function.lane_numbers(LANES, element="i32") < (length - whole).cast("trunc", "i32"))


def _each_vector(count: Value, step: Callable[[Value], None]) -> None:
    """A step does so little that the loop around it would be much of the work."""
    with count.function.loop(0, end := count & -(_UNROLLED * LANES), _UNROLLED * LANES) as at:
        for vector in range(_UNROLLED):
            step(at + vector * LANES)
    with count.function.loop(end, count, LANES) as at:
        step(at)


def _top_by_norm(floats: Pointer, count: Value, peak: Value) -> Value:
    """Returns the integer for the row's peak at which no sum can overflow. Rounding adds up to a half to each."""
    function, inverse = count.function, peak.like(1) / peak
    totals = [Variable(function.constant(0, "float", LANES)) for _ in range(4)]
    with function.loop(0, count, LANES) as at:
        x = (floats + at).load(LANES) * inverse
        latest = x.multiply_add(x, totals[0].get())
        for total, value in zip(totals, [*(x.get() for x in totals[1:]), latest], strict=True):
            total.set(value)  # They take turns, which hides the latency.
    first, *others = (total.get() for total in totals)
    norm = sum(others, first).across(Value.__add__).intrinsic("sqrt")
    room = peak.like(ACTIVATION_NORM) - count.cast("sitofp", "float").intrinsic("sqrt") * 0.5
    return (room / norm).at_most(2**15 - 2)


def rotation_routine(module: Module, radices: Sequence[int], target: Target) -> str:
    """Returns the name of `rotate(floats, length)`, which works in place."""
    if (name := f"rotate_{''.join(map(str, radices))}") not in module.functions:
        start, length = Function(module, name, ["ptr", "i64"]).parameters
        floats = Pointer(start, "float")
        emit_rotation(lambda at: (floats + at).load(LANES), floats, length, radices, target, lambda _: None)
    return name


def emit_rotation(
    first: Callable[[Value], Value],
    floats: Pointer,
    length: Value,
    radices: Sequence[int],
    target: Target,
    note: Callable[[Value], None],
) -> None:
    """Rotates the vectors that `first` loads into `floats`, and shows each finished vector to `note`."""
    function, stride = length.function, LANES
    passes = list(_passes(radices[2:], 24 if target.lanes == LANES else 6))
    for number, digits in enumerate(passes):
        count = math.prod(digits)
        with function.loop(0, length, stride * count) as block, function.loop(block, block + stride, LANES) as start:
            places = [start + stride * position for position in range(count)]
            vectors = [(floats + at).load(LANES) if number else _within_lanes(first(at)) for at in places]
            for at, vector in zip(places, _across_vectors(vectors, digits), strict=True):
                (floats + at).store(vector)
                if number == len(passes) - 1:
                    note(vector)
        stride *= count


def _passes(radices: Sequence[int], most: int) -> Iterator[list[int]]:
    """Groups the digits, so that the vectors that a pass mixes stay in registers."""
    digits: list[int] = []
    for radix in radices:
        if digits and math.prod(digits) * radix > most:
            yield digits
            digits = []
        digits.append(radix)
    yield digits


def _within_lanes(x: Value) -> Value:
    for step in 1, 4:
        total = x
        for partner in step, 2 * step:
            total += total.shuffle([lane ^ partner for lane in range(LANES)])
        x = total.multiply_add(-0.5, x)
    return x


def _across_vectors(vectors: list[Value], digits: Sequence[int]) -> list[Value]:
    inner = 1
    for radix in digits:
        for start in (at for at in range(len(vectors)) if at // inner % radix == 0):
            first, *others = line = vectors[start : start + radix * inner : inner]
            total = sum(others, first)
            vectors[start : start + radix * inner : inner] = [total.multiply_add(-2 / radix, x) for x in line]
        inner *= radix
    return vectors
