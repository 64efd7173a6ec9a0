"""Transforms a bundle of rows side by side, one in each lane. Short rows and columns then need no shuffles."""

from __future__ import annotations

from anyshape.backends.cpu.blocks import Axis, drain, fill
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.fourier.butterflies import Complex, Planes, interleaved
from anyshape.backends.cpu.fourier.fft import Plan
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.kernel import build
from anyshape.kernel.loops import FourierKernel, Store
from anyshape.kernel.rewrite import Rewriter
from anyshape.shapes import Size, extent_of, floor_div, loop_index


class Bundle:
    """Element `k` of every row is one vector. The rows are a range of `member`, and `first_row` is that of member 0."""

    def __init__(self, emitter: Emitter, kernel: FourierKernel, plan: Plan, members: Axis, first_row: Size) -> None:
        self._emitter, self._kernel, self._plan, self._members = emitter, kernel, plan, members
        self._row, self._lanes = first_row + members.symbol, emitter.target.lanes
        self._function, self._length = emitter.function, emitter.size(kernel.length)

    def emit(self) -> None:
        emitter, kernel, plan, lanes = self._emitter, self._kernel, self._plan, self._lanes
        order, signal = -1 if kernel.form == "ifft" else 1, plan.other_than(plan.first).real
        positions = Axis(kernel.position, self._length.like(0), emitter.size(extent_of(kernel.position)), lanes)
        planes = [signal] if kernel.form == "rfft" else plan.first[::order]
        for plane, part in zip(planes, Rewriter({kernel.row: self._row})(kernel.parts), strict=True):
            fill(emitter, part, [positions, self._members], plane)
        if kernel.form == "irfft":
            self._unfold(plan.first, signal)
            spectrum = self._of_real(signal)
            self._unfold(spectrum, result := plan.other_than(spectrum).real)
            self._store(result, kernel.length)
            return
        spectrum = self._of_real(signal) if kernel.form == "rfft" else plan.transform_bundle()
        if kernel.is_across:
            self._store_across(Planes(*spectrum[::order]))
            return
        count = floor_div(kernel.length, 2) + 1 if kernel.form == "rfft" else kernel.length
        result = plan.other_than(spectrum).real
        with self._function.loop(0, emitter.size(count)) as k:
            for half, plane in enumerate(spectrum[::order]):
                (result + (k * 2 + half) * lanes).store((plane + k * lanes).load(lanes))
        self._store(result, count * 2)

    def _load(self, planes: Planes, k: Value) -> Complex:
        return planes.load(k * self._lanes, self._lanes)

    def _store(self, block: Pointer, width: Size) -> None:
        buffer, place = self._kernel.result, loop_index("place", width)
        store = Store(buffer, self._row * width + place, build.accumulated(buffer.dtype, self._members.symbol, place))
        places = Axis(place, self._length.like(0), self._emitter.size(width), self._lanes)
        drain(self._emitter, store, [places, self._members], block)

    def _store_across(self, spectrum: Planes) -> None:
        emitter, function, lanes, members = self._emitter, self._function, self._lanes, self._members
        apart, first_row = emitter.size(self._kernel.rows_in_line), emitter.size(self._row - members.symbol)
        result, count = (
            emitter.buffers[self._kernel.result] + (first_row * self._length + members.start) * 2,
            members.stop - members.start,
        )
        with function.loop(0, self._length) as k:
            pairs, place = interleaved([(plane + k * lanes).load(lanes) for plane in spectrum]), result + k * apart * 2
            with function.when(count.equals(lanes)):
                place.store(pairs)
            with function.when(count < lanes):
                place.store(pairs, function.lane_numbers(2 * lanes) < count * 2)

    def _unfold(self, spectrum: Planes, result: Pointer) -> None:
        """Stores the real less the imaginary part, for the given frequencies and for their conjugates."""
        lanes, length = self._lanes, self._length
        for end in length.like(0), length // 2:
            (result + end * lanes).store(self._load(spectrum, end).real)
        with self._function.loop(1, (length + 1) // 2) as k:
            x = self._load(spectrum, k)
            (result + k * lanes).store(x.real - x.imag)
            (result + (length - k) * lanes).store(x.real + x.imag)

    def _of_real(self, signal: Pointer) -> Planes:
        """With an even length, the odd samples serve as the imaginary parts of the even ones."""
        function, plan, lanes, half = self._function, self._plan, self._lanes, self._plan.length
        is_even, zero = half < self._length, function.constant(0, signal.element, lanes)
        with function.when(is_even), function.loop(0, half) as k:
            plan.first.store(k * lanes, self._load(Planes(signal, signal + lanes), k * 2))
        with function.when(~is_even), function.loop(0, half) as k:
            plan.first.store(k * lanes, Complex((signal + k * lanes).load(lanes), zero))
        mixed = plan.transform_bundle()
        spectrum = plan.other_than(mixed)
        with function.when(is_even):
            mixed.store(half * lanes, mixed.load(0, lanes))
            with function.loop(0, half + 1) as k:
                ahead, behind = self._load(mixed, k), self._load(mixed, half - k).conjugate()
                spectrum.store(
                    k * lanes, (ahead + behind + ((ahead - behind) * plan.spare.load(k)).turned()).scaled(0.5)
                )
            (spectrum.imag + half * lanes).store(zero)
        with function.when(~is_even), function.loop(0, half // 2 + 1) as k:
            spectrum.store(k * lanes, self._load(mixed, k))
        spectrum.imag.store(zero)
        return spectrum
