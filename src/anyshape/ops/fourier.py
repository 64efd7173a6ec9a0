"""Discrete Fourier transforms along the last axis, with no scaling. The primitives trust their callers' sizes.

A complex operand comes as its two parts, and a complex result has one more axis, last, for those. For a GPU they are
decomposed into matmuls.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.kernel import Source, unflatten
from anyshape.kernel.build import accumulated
from anyshape.ops.creation import Iota
from anyshape.ops.definition import primitive
from anyshape.ops.joining import Concatenate
from anyshape.ops.matmul import Matmul
from anyshape.ops.pointwise import convert, mul, truncated_quotient, where
from anyshape.ops.sequential import Destination, Sequential
from anyshape.ops.windows import Pad, Regroup
from anyshape.shapes import Size, floor_div, loop_index, product
from anyshape.tensor import Array, DType, Tensor, TensorType, Typed

if TYPE_CHECKING:
    from anyshape.kernel.loops import Kernel


def frequencies_of(length: Size) -> Size:
    """Returns how many frequencies describe a real signal. The others are their conjugates."""
    return floor_div(length, 2) + 1


class Fourier(Sequential):
    def _kernel(
        self, destination: Destination, rank: int, form: str, length: Size, *parts: Source, axis: int = -1
    ) -> Kernel:
        from anyshape.kernel.loops import FourierKernel

        sizes, axis = parts[0].sizes, axis % len(parts[0].sizes)
        lines, after = (*sizes[:axis], *sizes[axis + 1 :]), sizes[axis + 1 :]
        row, position = loop_index("row", product(lines)), loop_index("position", sizes[axis])
        result = destination((0,) * rank, accumulated(parts[0].dtype)).buffer
        index = unflatten(row, lines)
        elements = tuple(part.at((*index[:axis], position, *index[axis:])) for part in parts)
        return FourierKernel(row, position, length, form, elements, result, product(after or lines[-1:]), bool(after))


@primitive("prim::dft(Tensor real, Tensor imag, bool inverse, int axis=-1) -> Tensor")
class Dft(Fourier):
    def shape(self, real: Typed, imag: Typed, inverse: bool, axis: int) -> TensorType:
        return TensorType((*real.sizes, 2), real.dtype)

    def reference(self, result: TensorType, real: Array, imag: Array, inverse: bool, axis: int) -> Array:
        x = _complex(real, imag)
        return _parts(np.fft.ifft(x, axis=axis, norm="forward") if inverse else np.fft.fft(x, axis=axis))

    def kernel(self, destination: Destination, real: Source, imag: Source, inverse: bool, axis: int) -> Kernel:
        form = "ifft" if inverse else "fft"
        return self._kernel(destination, len(real.sizes) + 1, form, real.sizes[axis], real, imag, axis=axis)

    def decompose(self, real: Tensor, imag: Tensor, inverse: bool, axis: int) -> Tensor:
        length, axis, real, imag = real.sizes[axis], axis % real.ndim, real.movedim(axis, -1), imag.movedim(axis, -1)
        cos, sin = _waves(length, length, length, real.dtype)
        sin = sin if inverse else -sin
        return _paired(_times(real, cos) - _times(imag, sin), _times(real, sin) + _times(imag, cos)).movedim(-2, axis)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, *args: Any) -> Tensor:
        return Dft.operator(gradient.select(-1, 0), gradient.select(-1, 1), not args[2], args[3]).select(-1, position)


@primitive("prim::real_dft(Tensor x) -> Tensor")
class RealDft(Fourier):
    def shape(self, x: Typed) -> TensorType:
        return TensorType((*x.sizes[:-1], frequencies_of(x.sizes[-1]), 2), x.dtype)

    def reference(self, result: TensorType, x: Array) -> Array:
        return _parts(np.fft.rfft(x.astype(np.float64)))

    def kernel(self, destination: Destination, x: Source) -> Kernel:
        return self._kernel(destination, len(x.sizes) + 1, "rfft", x.sizes[-1], x)

    def decompose(self, x: Tensor) -> Tensor:
        cos, sin = _waves(x.sizes[-1], frequencies_of(x.sizes[-1]), x.sizes[-1], x.dtype)
        return _paired(_times(x, cos), _times(x, -sin))

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor) -> Tensor:
        parts = (Pad.operator(gradient.select(-1, part), [0], x.sizes[-1:], 0) for part in (0, 1))
        return Dft.operator(*parts, True).select(-1, 0)


@primitive("prim::inverse_real_dft(Tensor real, Tensor imag, SymInt length) -> Tensor")
class InverseRealDft(Fourier):
    """The parts have exactly the frequencies of a real signal of that length."""

    def shape(self, real: Typed, imag: Typed, length: Size) -> TensorType:
        return TensorType((*real.sizes[:-1], length), real.dtype)

    def reference(self, result: TensorType, real: Array, imag: Array, length: int) -> Array:
        return np.fft.irfft(_complex(real, imag), length, norm="forward")

    def kernel(self, destination: Destination, real: Source, imag: Source, length: Size) -> Kernel:
        return self._kernel(destination, len(real.sizes), "irfft", length, real, imag)

    def decompose(self, real: Tensor, imag: Tensor, length: Size) -> Tensor:
        (cos, sin), is_paired = _waves(real.sizes[-1], length, length, real.dtype), _has_conjugate(length)
        return _times(where(is_paired, real * 2, real), cos) - _times(where(is_paired, imag * 2, 0), sin)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, *args: Any) -> Tensor:
        part = RealDft.operator(gradient).select(-1, position)
        return where(_has_conjugate(args[2]), part * 2, part)


def _has_conjugate(length: Size) -> Tensor:
    """Returns whether each frequency of a real signal stands for a second one too."""
    frequencies = Iota.operator(frequencies_of(length))
    return (frequencies != 0) & (frequencies * 2 != frequencies.new_full((), length))


def _waves(rows: Size, columns: Size, length: Size, dtype: DType) -> tuple[Tensor, Tensor]:
    steps = Regroup.operator(Iota.operator(rows), (rows, 1)) * Regroup.operator(Iota.operator(columns), (1, columns))
    steps = convert(steps - mul(truncated_quotient(steps, length), length), DType.float64)
    angles = steps * (2 * math.pi) / steps.new_full((), length)
    return convert(angles.cos(), dtype), convert(angles.sin(), dtype)


def _times(x: Tensor, matrix: Tensor) -> Tensor:
    rows = Regroup.operator(x, (product(x.sizes[:-1]), x.sizes[-1]))
    return Regroup.operator(Matmul.operator(rows, matrix), (*x.sizes[:-1], matrix.sizes[-1]))


def _paired(real: Tensor, imag: Tensor) -> Tensor:
    return Concatenate.operator([Regroup.operator(part, (*part.sizes, 1)) for part in (real, imag)], real.ndim)


def _complex(real: Array, imag: Array) -> Array:
    return np.stack([real, imag], -1, dtype=np.float64).copy().view(np.complex128)[..., 0]


def _parts(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1)
