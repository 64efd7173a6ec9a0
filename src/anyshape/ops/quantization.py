"""Weights that are held as integers, and products in integer arithmetic.

`dequantize` stands for such a weight in a graph. A matmul or a convolution that reads one may round its other operand
too, which `passes/integer_packing.py` does for a CPU. Any other reader gets the floats.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from anyshape.kernel import Source, unflatten
from anyshape.kernel.build import accumulated
from anyshape.ops.convolution import Convolution
from anyshape.ops.definition import Pattern, Primitive, primitive
from anyshape.ops.joining import Concatenate
from anyshape.ops.pointwise import convert, where
from anyshape.ops.reductions import sum_over
from anyshape.ops.sequential import Destination, Sequential
from anyshape.ops.windows import Regroup
from anyshape.shapes import ceil_div, floor_div, loop_index, product, specialise
from anyshape.tensor import Array, DType, Sizes, Tensor, TensorType, Typed

if TYPE_CHECKING:
    from anyshape.kernel.loops import Kernel

Precision = Literal["int16", "int8", "int4"]

# The sixteen levels with the least squared error for a normal distribution, which a rotated row has.
_UPPER_LEVELS = 6, 18, 31, 44, 58, 75, 96, 127
LEVELS = (*(-level for level in reversed(_UPPER_LEVELS)), *_UPPER_LEVELS)
LEVELS_IN_DEVIATION = 46.5

LONGEST_SUM = 1 << 16  # This many products of bytes fit in 31 bits.
# A sum of products is at most the product of the two rows' norms, and these two multiply to less than 2**31.
WEIGHT_NORM, ACTIVATION_NORM = 32_700, 65_400
ROTATED_MULTIPLE = 16
UNSIGNED_OFFSET = 128
WORD_BYTES = 4


class IntegerLayout(NamedTuple):
    """How a processor's integer tiles want their panels."""

    width: int
    depth_multiple: int
    is_unsigned: bool  # Bytes are stored with `UNSIGNED_OFFSET` added.
    multiplies_bytes: bool = True  # If not, every panel has 16 bits.
    limits_pairs: bool = False  # Two products are added in 16 bits, so two activations must add up to a byte.


def radices_of(length: int) -> list[int]:
    """Returns the digits of a position that a rotation mixes, the least significant first."""
    radices = []
    for radix in 4, 6, 3, 5, 7:
        while length and length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices


@primitive("prim::rotate(Tensor x) -> Tensor")
class Rotate(Sequential):
    """Spreads each row's large elements over the whole row. It keeps dot products, and is its own inverse.

    Along each digit of the position, it subtracts twice the mean, which is a Householder reflection.
    """

    derivative_reads_values = False

    def shape(self, x: Typed) -> TensorType:
        return TensorType(x.sizes, x.dtype)

    def reference(self, result: TensorType, x: Array) -> Array:
        return rotated(x)

    def kernel(self, destination: Destination, x: Source) -> Kernel:
        from anyshape.kernel.loops import RotationKernel

        row, position = loop_index("row", product(x.sizes[:-1])), loop_index("position", x.sizes[-1])
        index = (*unflatten(row, x.sizes[:-1]), position)
        return RotationKernel(row, position, x.at(index), destination(index, accumulated(x.dtype, row, position)))

    def decompose(self, x: Tensor) -> Tensor:
        length, inner, y = specialise(x.sizes[-1]), 1, x
        for radix in radices_of(length):
            y = Regroup.operator(y, (*x.sizes[:-1], length // (radix * inner), radix, inner))
            y, inner = y - sum_over(y, [x.ndim]) * (2 / radix), inner * radix
        return Regroup.operator(y, x.sizes)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor) -> Tensor:
        return Rotate.operator(gradient)


def rotated(x: Array) -> Array:
    inner, y = 1, x
    for radix in radices_of(x.shape[-1]):
        y = y.reshape(-1, radix, inner)
        y, inner = y - 2 * y.mean(1, keepdims=True) if y.size else y, inner * radix
    return y.reshape(x.shape).copy()


@primitive("prim::dequantize(Tensor values, Tensor scales, Tensor? equalizer) -> Tensor")
class Dequantize(Primitive):
    """Scales `values` along its first axis. With an `equalizer`, it then rotates each row and multiplies it by that.

    A row of `uint8` has two positions in `LEVELS` in each byte: the low bits give its first half, and the high bits
    its second.
    """

    pattern = Pattern.DECOMPOSED

    def shape(self, values: Typed, scales: Typed, equalizer: Typed | None) -> TensorType:
        *leading, last = values.sizes
        return TensorType((*leading, last * 2 if values.dtype is DType.uint8 else last), DType.float32)

    def reference(self, result: TensorType, values: Array, scales: Array, equalizer: Array | None) -> Array:
        whole = _decoded(values) if values.dtype == np.uint8 else values
        scaled = whole.astype(np.float32) * scales.reshape(-1, *[1] * (values.ndim - 1))
        return scaled if equalizer is None else rotated(scaled) * equalizer

    def decompose(self, values: Tensor, scales: Tensor, equalizer: Tensor | None) -> Tensor:
        whole = decoded(values) if values.dtype is DType.uint8 else values
        scaled = convert(whole, DType.float32) * Regroup.operator(scales, (*scales.sizes, *[1] * (values.ndim - 1)))
        return scaled if equalizer is None else Rotate.operator(scaled) * equalizer


def _decoded(codes: Array) -> Array:
    return np.array(LEVELS, np.int8)[np.concatenate([codes & 15, codes >> 4], -1)]


def decoded(codes: Tensor) -> Tensor:
    """Returns the levels that the bytes of a 4-bit weight stand for, as int16."""
    places = convert(Concatenate.operator([codes & 15, codes // 16], codes.ndim - 1), DType.int16)
    levels = places.new_full((), LEVELS[0])
    for place, level in enumerate(LEVELS[1:], 1):
        levels = where(places == place, places.new_full((), level), levels)
    return levels


@primitive("prim::pack_integers(Tensor matrix, int width) -> Tensor")
class PackIntegers(Sequential):
    """Interleaves each `width` rows of a matrix, four bytes at a time. Its rows fill whole panels and whole words."""

    def shape(self, matrix: Typed, width: int) -> TensorType:
        (rows, length), run = matrix.sizes, WORD_BYTES // matrix.dtype.itemsize
        return TensorType((ceil_div(rows, width), floor_div(length, run), width, run), matrix.dtype)

    def reference(self, result: TensorType, matrix: Array, width: int) -> Array:
        return matrix.reshape(-1, width, *np.array(result.sizes)[[1, 3]]).swapaxes(1, 2).copy()

    def kernel(self, destination: Destination, matrix: Source, width: int) -> Kernel:
        from anyshape.kernel.loops import InterleaveKernel

        row, position = loop_index("row", matrix.sizes[0]), loop_index("position", matrix.sizes[1])
        panels = destination((0,) * 4, accumulated(matrix.dtype)).buffer
        return InterleaveKernel(row, position, matrix.at((row, position)), width, panels)


def _unpacked(panels: Array, rows: int, length: int, has_codes: bool = False) -> Array:
    matrix = panels.swapaxes(1, 2).reshape(-1, panels.shape[1] * panels.shape[3])[:rows]
    if matrix.dtype == np.uint8:
        matrix = _decoded(matrix) if has_codes else matrix.astype(np.int16) - UNSIGNED_OFFSET
    return matrix[:, :length]


@primitive("prim::integer_matmul(Tensor left, Tensor panels, Tensor? equalizer, int columns, bool has_codes) -> Tensor")
class IntegerMatmul(Primitive):
    """Multiplies by packed integers. An int8 `left` gives exact int32 sums.

    A kernel rounds each row of a float32 `left` to integers, after multiplying it by any `equalizer` and rotating it.
    The reference does not round.
    """

    pattern = Pattern.MATMUL

    def shape(self, left: Typed, panels: Typed, equalizer: Typed | None, columns: int, has_codes: bool) -> TensorType:
        return TensorType((*left.sizes[:-1], columns), DType.int32 if left.dtype is DType.int8 else DType.float32)

    def reference(
        self, result: TensorType, left: Array, panels: Array, equalizer: Array | None, columns: int, has_codes: bool
    ) -> Array:
        rows = left.astype(result.dtype.numpy) if equalizer is None else rotated(left * equalizer)
        return rows @ _unpacked(panels, columns, left.shape[-1], has_codes).T.astype(rows.dtype)


@primitive(
    "prim::integer_convolution(Tensor x, Tensor panels, int channels, int[] kernel, int[] stride, int[] dilation,"
    " SymInt[] before, SymInt[] sizes) -> Tensor"
)
class IntegerConvolution(Primitive):
    """A convolution in one group by packed integers, with its channels last. A kernel rounds each patch by itself."""

    pattern = Pattern.MATMUL

    def shape(self, x: Typed, panels: Typed, channels: int, *geometry: Sizes) -> TensorType:
        return TensorType((x.sizes[0], channels, *geometry[-1]), x.dtype)

    def reference(
        self, result: TensorType, x: Array, panels: Array, channels: int, kernel: tuple[int, ...], *geometry: Any
    ) -> Array:
        by_tap = _unpacked(panels, channels, math.prod(kernel) * x.shape[1]).reshape(channels, *kernel, -1)
        return Convolution().reference(result, x, np.moveaxis(by_tap, -1, 1).astype(x.dtype), 1, *geometry)
