"""A complex FFT of any length: by passes of small radices, or else as a convolution, by Bluestein's algorithm."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from anyshape.backends.cpu.fourier.butterflies import Complex, Planes, first_pass, later_pass
from anyshape.backends.llvm.ir import Function, Pointer, Value, Variable
from anyshape.shapes import Size, maximum

_RADICES = 8, 7, 5, 4, 3, 2  # The largest goes first, so that later passes fill their vectors.
_SPARE = 160  # Elements after each plane. Whole vectors spill into them, and planes do not share cache sets.


def scratch_elements(length: Size, bundle: Size) -> Size:
    """Returns what a plan may need. Bluestein's convolution is less than four times as long."""
    return 10 * ((maximum(bundle, 4) * length + 32 * bundle) + _SPARE) + 4 * (length + 16 + _SPARE)


def _radices_of(length: int) -> list[int] | None:
    """Returns the radix of each pass, or None if the length has a larger prime factor."""
    radices = []
    for radix in _RADICES:
        while length > 1 and length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if length <= 1 else None


class Plan:
    """The tables for one length, and two buffers. A transform reads `first`, and leaves its result in either."""

    def __init__(self, scratch: Pointer, lanes: int, length: Value, constant: int | None, bundle: Value) -> None:
        """If the length is a known constant, only the code that it needs is compiled.

        It transforms `bundle` rows at once, unless it `convolves`.
        """
        self._function, self._lanes, self.length = length.function, lanes, length
        function, radices = length.function, None if constant is None else _radices_of(constant)
        self._may_convolve = radices is None
        possible = _RADICES if constant is None else (8, 4, 2) if radices is None else radices
        self._later = tuple(dict.fromkeys(possible))
        self._earliest = tuple(radices[:1] if radices else possible)

        rest, padded = Variable(length), Variable(length)
        if self._may_convolve:
            for prime in 2, 3, 5, 7:
                with function.repeat_while(partial(_has_factor, rest, prime)):
                    rest.set(rest.get() // prime)
            with function.when(rest.get() > 1):
                padded.set(1)
                with function.repeat_while(lambda: padded.get() < length * 2 - 1):
                    padded.set(padded.get() * 2)
        self._padded = padded.get()
        self.convolves = self._padded > length
        self.bundle = self.convolves.select(1, bundle)
        whole, short = ((size + 15) & -16 for size in (self._padded, length))
        self._stride, short = (whole + 16) * self.bundle + _SPARE, short + _SPARE
        self.first, self._second, self._roots, self._twiddles, self._filter = (
            self._planes(scratch + self._stride * (2 * number)) for number in range(5)
        )
        self._chirp, self.spare = (
            Planes(*(scratch + (self._stride * 10 + short * n) for n in (at, at + 1))) for at in (0, 2)
        )

        self.fill_roots(self._roots, self._padded, self._padded)
        radix = _radix_of(self._padded)
        apart = self._padded // radix
        with function.loop(1, radix) as k, function.loop(0, apart) as at:
            self._twiddles.store(k * apart + at, self._roots.load(k * at))
        self._when_convolving(self._prepare_convolution)

    def _planes(self, start: Pointer) -> Planes:
        return Planes(start, start + self._stride)

    def other_than(self, buffer: Planes) -> Planes:
        start = buffer.real.address.equals(self.first.real.address).select(
            self._second.real.address, self.first.real.address
        )
        return self._planes(Pointer(start, buffer.real.element))

    def fill_roots(self, table: Planes, count: Value, order: Value) -> None:
        """Stores `exp(-2j * pi * k / order)` for each `k` below the count. It overwrites both buffers.

        Each root is the product, in float64, of one for each of its bits, so few sines are needed.
        """
        function, lanes, start = self._function, self._lanes, self.first.real.of("double")
        wide, done = Planes(start, start + self._stride), Variable(function.integer(1))
        wide.store(0, Complex(function.constant(1, "double"), function.constant(0, "double")))
        with function.repeat_while(lambda: done.get() < count):
            root = _root(done.get(), order)
            with function.loop(0, done.get().at_most(count - done.get()), lanes) as at:
                wide.store(done.get() + at, wide.load(at, lanes) * root)
            done.set(done.get() * 2)
        with function.loop(0, count, lanes) as at:
            table.store(at, self._rounded(wide.load(at, lanes)))

    def _rounded(self, wide: Complex) -> Complex:
        return wide.map(lambda x: x.cast("fptrunc", "float")) if self.first.real.element == "float" else wide

    def _when_convolving(self, emit: Callable[[], None]) -> None:
        if self._may_convolve:
            with self._function.when(self.convolves):
                emit()

    def _prepare_convolution(self) -> None:
        function, length, padded = self._function, self.length, self._padded
        self.fill_roots(self._filter, length + 1, length * 2)
        square = Variable(function.integer(0))  # Of `k`, modulo twice the length.
        for plane in self.first:
            plane.clear(padded * self._itemsize)
        with function.loop(0, length) as k:
            mirrored = square.get().at_most(length * 2 - square.get())
            root = self._filter.load(mirrored)
            chirp = Complex(root.real, (mirrored < square.get()).select(root.conjugate().imag, root.imag))
            self._chirp.store(k, chirp)
            for at in k, (padded - k) & (padded - 1):
                self.first.store(at, chirp.conjugate())
            following = square.get() + k * 2 + 1
            square.set((following < length * 2).select(following, following - length * 2))
        spectrum, scale = self._passes(), function.constant(1, self.first.real.element)
        scale = scale / padded.cast("sitofp", scale.element)
        self._over(padded, self._filter, lambda at: spectrum.load(at, self._lanes).scaled(scale))

    @property
    def _itemsize(self) -> int:
        return 4 if self.first.real.element == "float" else 8

    def _over(self, count: Value, target: Planes, element: Callable[[Value], Complex]) -> None:
        with self._function.loop(0, count, self._lanes) as at:
            target.store(at, element(at))

    def transform(self) -> Planes:
        lanes, length, first = self._lanes, self.length, self.first

        def modulate() -> None:
            self._over(length, first, lambda at: first.load(at, lanes) * self._chirp.load(at, lanes))
            for plane in first:
                (plane + length).clear((self._padded - length) * self._itemsize)

        def convolve() -> None:
            # The inverse transform is the conjugate of that of the conjugate.
            self._over(
                self._padded, first, lambda at: (result.load(at, lanes) * self._filter.load(at, lanes)).conjugate()
            )
            self._passes()
            self._over(length, result, lambda at: result.load(at, lanes).conjugate() * self._chirp.load(at, lanes))

        self._when_convolving(modulate)
        result = self._passes()
        self._when_convolving(convolve)
        return result

    def transform_bundle(self) -> Planes:
        return self._passes(self.bundle)

    def _passes(self, bundle: Value | int = 1) -> Planes:
        element, module = self.first.real.element, self._function.module
        name = "_".join(map(str, ("fft", element, *self._earliest, "then", *self._later)))
        if name not in module.functions:
            self._define_passes(Function(module, name, ["i64", "i64", "i64", *["ptr"] * 4], "ptr"))
        buffers = (planes.real for planes in (self.first, self._second, self._roots, self._twiddles))
        result = self._function.call(name, [self._padded * bundle, bundle, self._stride, *buffers], "ptr")
        return self._planes(Pointer(result, element))

    def _define_passes(self, function: Function) -> None:
        length, bundle, stride, first, second, roots, twiddles = function.parameters
        run, source, target = Variable(bundle), Variable(first), Variable(second)

        def planes(address: Value) -> Planes:
            return Planes(start := Pointer(address, self.first.real.element), start + stride)

        with function.repeat_while(lambda: run.get() < length):
            done, read, written = run.get(), source.get(), target.get()
            radix = _radix_of(length // done)
            for candidate in self._earliest:
                with function.when(radix.equals(candidate) & done.equals(1)):
                    first_pass(candidate, self._lanes, length, planes(read), planes(written), planes(twiddles))
            for candidate in self._later:
                with function.when(radix.equals(candidate) & (done > 1)):
                    later_pass(
                        candidate, self._lanes, length, done, bundle, planes(read), planes(written), planes(roots)
                    )
            run.set(done * radix)
            source.set(written)
            target.set(read)
        function.leave(source.get())


def _radix_of(length: Value) -> Value:
    radix = length.like(1)
    for candidate in reversed(_RADICES):
        radix = _divides(candidate, length).select(candidate, radix)
    return radix


def _has_factor(number: Variable, factor: int) -> Value:
    return (number.get() > 1) & _divides(factor, number.get())


def _divides(divisor: int, number: Value) -> Value:
    return number.binary("urem", divisor).equals(0)


def _root(number: Value, order: Value) -> Complex:
    angle = number.cast("sitofp", "double") * (-2 * math.pi) / order.cast("sitofp", "double")
    return Complex(angle.intrinsic("cos"), angle.intrinsic("sin"))
