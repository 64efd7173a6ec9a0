"""Fourier transforms, by rows or by bundles of them. That of a real signal is made from one of half the length."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.backends.cpu.blocks import Axis
from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.fourier.bundles import Bundle
from anyshape.backends.cpu.fourier.butterflies import Complex, Planes, interleaved
from anyshape.backends.cpu.fourier.fft import Plan, scratch_elements
from anyshape.backends.cpu.tasks import Tasks, at_most
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.backends.llvm.target import Target
from anyshape.kernel.loops import FourierKernel, loads_of
from anyshape.shapes import ceil_div, extent_of, floor_div, loop_index, maximum, minimum, mod, stride_of

_LONGEST_IN_BUNDLE = 1024  # The buffers of a longer one would not stay in the second-level cache.


class FourierTasks(Tasks):
    def __init__(self, kernel: FourierKernel, target: Target) -> None:
        self._kernel, self._lanes, length = kernel, target.lanes_of(kernel.result.dtype), kernel.length
        self._is_real = kernel.form in ("rfft", "irfft")
        self._complex_length = floor_div(length, 2 - mod(length, 2)) if self._is_real else length
        rows, loads = extent_of(kernel.row), [load for part in kernel.parts for load in loads_of(part)]
        is_flat = not kernel.is_across and all(stride_of(load.offset, kernel.row) is not None for load in loads)
        in_line = rows if is_flat else kernel.rows_in_line  # A bundle stays within a line, so it needs no divisions.
        self._line = loop_index("line", 1 if is_flat else ceil_div(rows, maximum(in_line, 1)))
        self._member = loop_index("member", in_line)
        suits = minimum(at_most(self._complex_length, _LONGEST_IN_BUNDLE), 1 - at_most(in_line, target.lanes // 2 - 1))
        self._bundle = 1 + (target.lanes - 1) * suits
        self._bundles = ceil_div(in_line, self._bundle)
        self._scratch = self.reserve(scratch_elements(self._complex_length, self._bundle), kernel.result.dtype)
        self.count = extent_of(self._line) * self._bundles
        self.work = rows * (self._complex_length * 4 + 64)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        kernel, function, length = self._kernel, emitter.function, emitter.size(self._kernel.length)
        constant = self._complex_length if isinstance(self._complex_length, int) else None
        sizes = self._complex_length, self._bundle, self._bundles, extent_of(self._member)
        complex_length, bundle, bundles, in_line = map(emitter.size, sizes)
        plan = Plan(self._scratch.within(scratch, emitter), self._lanes, complex_length, constant, bundle)
        if self._is_real:
            with function.when(plan.length < length):
                plan.fill_roots(plan.spare, plan.length + 1, length)
        with function.loop(first, end) as task, emitter.scope({self._line: (line := task // bundles)}):
            start = (task - line * bundles) * bundle
            members = Axis(self._member, start, (start + bundle).at_most(in_line))
            if self._bundle != 1:
                with function.when(plan.bundle > 1), emitter.scope():
                    Bundle(emitter, kernel, plan, members, self._line * extent_of(self._member)).emit()
            with function.when(plan.bundle.equals(1)), emitter.scope():
                self._emit_rows(emitter, plan, line * in_line + members.start, line * in_line + members.stop)

    def _emit_rows(self, emitter: Emitter, plan: Plan, first: Value, end: Value) -> None:
        kernel, length = self._kernel, emitter.size(self._kernel.length)
        # Swapping the parts before and after a transform makes it the inverse.
        order, frequencies = -1 if kernel.form == "ifft" else 1, length // 2 + 1
        signal = plan.other_than(plan.first).real  # A real one may take both planes.
        with emitter.loop(kernel.row, first, end, ()) as row:
            for plane, part in zip(
                [signal] if kernel.form == "rfft" else plan.first[::order], kernel.parts, strict=True
            ):
                emitter.fill(plane, kernel.position, part)
            if kernel.form == "irfft":
                # Hartley's transform is its own inverse, and is the real less the imaginary part of Fourier's.
                self._unfold(plan.first, length, signal)
                self._unfold(self._of_real(plan, signal, length), length, emitter.buffers[kernel.result] + row * length)
            elif kernel.form == "rfft":
                result = emitter.buffers[kernel.result] + row * frequencies * 2
                self._store_pairs(self._of_real(plan, signal, length), frequencies, result)
            elif kernel.is_across:
                spectrum, apart = plan.transform()[::order], emitter.size(kernel.rows_in_line)
                result = emitter.buffers[kernel.result] + (row // apart * apart * (length - 1) + row) * 2
                with emitter.function.loop(0, length) as k:
                    (result + k * apart * 2).store(interleaved([(plane + k).load(1) for plane in spectrum]))
            else:
                result = emitter.buffers[kernel.result] + row * length * 2
                self._store_pairs(Planes(*plan.transform()[::order]), length, result)

    def _each(self, start: int, stop: Value, step: Callable[[Value, int], None]) -> None:
        """Calls `step(first, lanes)` for whole vectors, and then for single elements."""
        end_of_whole = stop - ((stop - start) & (self._lanes - 1))
        for first, end, lanes in (start, end_of_whole, self._lanes), (end_of_whole, stop, 1):
            with stop.function.loop(first, end, lanes) as at:
                step(at, lanes)

    def _store_pairs(self, spectrum: Planes, count: Value, result: Pointer) -> None:
        self._each(
            0, count, lambda at, lanes: (result + at * 2).store(interleaved([(x + at).load(lanes) for x in spectrum]))
        )

    def _unfold(self, spectrum: Planes, length: Value, result: Pointer) -> None:
        """Stores the real less the imaginary part, for the given frequencies and for their conjugates."""

        def step(at: Value, lanes: int) -> None:
            x = spectrum.load(at, lanes)
            (result + at).store(x.real - x.imag)
            (result + (length - at - (lanes - 1))).store(_reversed(x.real + x.imag))

        for end in length.like(0), length // 2:
            (result + end).store((spectrum.real + end).load())
        self._each(1, (length + 1) // 2, step)

    def _of_real(self, plan: Plan, signal: Pointer, length: Value) -> Planes:
        """With an even length, the odd samples serve as the imaginary parts of the even ones."""
        function, lanes, half = length.function, self._lanes, plan.length
        is_even, zero = half < length, function.constant(0, signal.element)
        with function.when(is_even), function.loop(0, half, lanes) as at:
            both = (signal + at * 2).load(2 * lanes)
            plan.first.store(at, Complex(*(both.shuffle(range(part, 2 * lanes, 2)) for part in (0, 1))))
        with function.when(~is_even), function.loop(0, length, lanes) as at:
            plan.first.store(at, Complex((signal + at).load(lanes), zero.splat(lanes)))
        mixed = plan.transform()
        spectrum = plan.other_than(mixed)

        def separate(at: Value, lanes: int) -> None:
            ahead, behind = mixed.load(at, lanes), mixed.load(half - at - (lanes - 1), lanes).map(_reversed).conjugate()
            spectrum.store(at, (ahead + behind + ((ahead - behind) * plan.spare.load(at, lanes)).turned()).scaled(0.5))

        with function.when(is_even):
            mixed.store(half, mixed.load(0))
            self._each(0, half + 1, separate)
            (spectrum.imag + half).store(zero)
        with function.when(~is_even), function.loop(0, length // 2 + 1, lanes) as at:
            spectrum.store(at, mixed.load(at, lanes))
        spectrum.imag.store(zero)
        return spectrum


def _reversed(vector: Value) -> Value:
    return vector.shuffle(range(vector.lanes)[::-1])
