"""Complex vectors, and the passes of Stockham's FFT, which need no reordering and load only adjacent elements."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from anyshape.backends.llvm.ir import Pointer, Value


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex | complex) -> Complex:
        real = self.real.multiply_add(other.real, _negated(self.imag * other.imag))
        return Complex(real, self.real.multiply_add(other.imag, self.imag * other.real))

    def map(self, change: Callable[[Value], Value]) -> Complex:
        return Complex(change(self.real), change(self.imag))

    def scaled(self, factor: Value | float, addend: Complex | None = None) -> Complex:
        if addend is None:
            return Complex(self.real * factor, self.imag * factor)
        return Complex(self.real.multiply_add(factor, addend.real), self.imag.multiply_add(factor, addend.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, _negated(self.imag))

    def turned(self) -> Complex:
        """Multiplies by `-1j`."""
        return Complex(self.imag, _negated(self.real))


def _negated(x: Value) -> Value:
    return x.function.emit(f"fneg {x}", x.element, x.lanes)


class Planes(NamedTuple):
    """Complex numbers whose real and imaginary parts lie apart."""

    real: Pointer
    imag: Pointer

    def load(self, at: Value | int, lanes: int = 0) -> Complex:
        return Complex((self.real + at).load(lanes), (self.imag + at).load(lanes))

    def store(self, at: Value | int, number: Complex) -> None:
        (self.real + at).store(number.real)
        (self.imag + at).store(number.imag)


def interleaved(vectors: Sequence[Value]) -> Value:
    """Returns lane 0 of each vector, then lane 1 of each, and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    joined = [*vectors, *[vectors[0]] * ((1 << (count - 1).bit_length()) - count)]
    while len(joined) > 2:
        joined = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(joined[::2], joined[1::2], strict=True)]
    return joined[0].shuffle([number * lanes + lane for lane in range(lanes) for number in range(count)], joined[1])


def _dft(x: Sequence[Complex]) -> list[Complex]:
    count, half = len(x), len(x) // 2
    if count == 1:
        return [*x]
    if count % 2 == 0:
        even, odd = _dft(x[::2]), _dft(x[1::2])
        for k in range(1, half):
            odd[k] = odd[k].turned() if 2 * k == half else odd[k] * cmath.exp(-2j * math.pi * k / count)
        return [*map(Complex.__add__, even, odd), *map(Complex.__sub__, even, odd)]
    sums, differences = (
        [combine(x[j], x[-j]) for j in range(1, half + 1)] for combine in (Complex.__add__, Complex.__sub__)
    )
    results = [reduce(Complex.__add__, sums, x[0])] * count
    for k in range(1, half + 1):
        angles = [2 * math.pi * j * k / count for j in range(1, half + 1)]
        cosines, sines = x[0], None
        for angle, total, difference in zip(angles, sums, differences, strict=True):
            cosines, sines = total.scaled(math.cos(angle), cosines), difference.scaled(math.sin(angle), sines)
        assert sines is not None
        results[k], results[-k] = cosines + sines.turned(), cosines - sines.turned()
    return results


def first_pass(radix: int, lanes: int, length: Value, source: Planes, target: Planes, twiddles: Planes) -> None:
    """Runs neighbouring butterflies side by side. `twiddles[k * length / radix + p]` is for result `k` of the `p`th."""
    apart = length // radix
    with length.function.loop(0, apart, lanes) as at:
        first, *rest = _dft([source.load(at + apart * j, lanes) for j in range(radix)])
        results = [first, *(x * twiddles.load(at + apart * k, lanes) for k, x in enumerate(rest, 1))]
        target.store(
            at * radix, Complex(interleaved([x.real for x in results]), interleaved([x.imag for x in results]))
        )


def later_pass(
    radix: int, lanes: int, length: Value, run: Value, bundle: Value, source: Planes, target: Planes, roots: Planes
) -> None:
    """Earlier passes have left `run` interleaved transforms, which run side by side. An element is `bundle` numbers.

    If those are fewer than the lanes, each store spills into a place that a later one fills.
    """
    function, apart, last = length.function, length // radix, (run - lanes).at_least(0)
    step = run // bundle
    with function.loop(0, apart // run) as number:
        start = number * run
        twiddles = [roots.load(number * step * k) for k in range(1, radix)]
        with function.loop(0, run, lanes) as position:
            at = position.at_most(last)
            first, *rest = _dft([source.load(start + at + apart * j, lanes) for j in range(radix)])
            for k, x in enumerate([first, *map(Complex.__mul__, rest, twiddles)]):
                target.store(start * radix + at + run * k, x)
