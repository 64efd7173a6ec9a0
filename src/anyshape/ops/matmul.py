"""Matrix products."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from anyshape.dispatch import Operator
from anyshape.errors import DTypeError
from anyshape.kernel import Index, Scalar, Source, apply, branch, constant, index_value
from anyshape.ops.creation import filled
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.pointwise import convert
from anyshape.ops.reductions import sum_over
from anyshape.ops.rules import broadcast, is_constant, require_broadcasts_to, require_equal, require_same_dtype
from anyshape.shapes import ceil_div, eq, require
from anyshape.tensor import Array, DType, Tensor, TensorType, Typed

_MISMATCH = "cannot multiply matrices of shapes {} and {}"


@primitive("prim::matmul(Tensor left, Tensor right) -> Tensor")
class Matmul(Primitive):
    """Multiplies float32 or float64 tensors with two axes or more. The axes before the last two broadcast.

    For a GPU, a pass gives it the half-precision tensors that its operands were converted from.
    """

    pattern = Pattern.MATMUL

    def shape(self, left: Typed, right: Typed) -> TensorType:
        require(eq(left.sizes[-1], right.sizes[-2]), _MISMATCH, left.sizes, right.sizes)
        batches = broadcast(left.sizes[:-2], right.sizes[:-2])
        return TensorType((*batches, left.sizes[-2], right.sizes[-1]), left.dtype.arithmetic)

    def reference(self, result: TensorType, left: Array, right: Array) -> Array:
        return np.matmul(left, right)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if position == 0:
            return gradient @ right.mT
        if right.ndim == 2:  # One product over all the rows, not one for each batch and then their sum.
            left, gradient = left.flatten(0, -2), gradient.flatten(0, -2)
        return left.mT @ gradient


@primitive("prim::pack_panels(Tensor matrix, int width) -> Tensor")
class PackPanels(Primitive):
    """Cuts a matrix into panels of `width` columns, the last padded with zeros: the order a matmul reads it in.

    Any axes before the last two stay in front.
    """

    pattern = Pattern.CONCATENATE

    def shape(self, matrix: Typed, width: int) -> TensorType:
        *batches, rows, columns = matrix.sizes
        return TensorType((*batches, ceil_div(columns, width), rows, width), matrix.dtype)

    def reference(self, result: TensorType, matrix: Array, width: int) -> Array:
        padded = np.pad(matrix, [*[(0, 0)] * (matrix.ndim - 1), (0, -matrix.shape[-1] % width)])
        return padded.reshape(*matrix.shape[:-1], padded.shape[-1] // width, width).swapaxes(-3, -2).copy()

    def lower(self, result: TensorType, index: Index, matrix: Source, width: int) -> Scalar:
        *batch, panel, row, lane = index
        column = panel * width + lane
        exists = apply("lt", index_value(column), index_value(matrix.sizes[-1]))
        return branch(exists, matrix.at((*batch, row, column)), constant(0, matrix.dtype))


@primitive("prim::matmul_panels(Tensor left, Tensor panels, int columns) -> Tensor")
class MatmulPanels(Primitive):
    """Multiplies by a prepacked right operand, whose panels may still be in half precision."""

    pattern = Pattern.MATMUL

    def shape(self, left: Typed, panels: Typed, columns: int) -> TensorType:
        return TensorType((*left.sizes[:-1], columns), left.dtype)

    def reference(self, result: TensorType, left: Array, panels: Array, columns: int) -> Array:
        return np.matmul(left, unpacked(panels, columns).astype(left.dtype))


def unpacked(panels: Array, columns: int) -> Array:
    *batches, count, rows, width = panels.shape
    return panels.swapaxes(-3, -2).reshape(*batches, rows, count * width)[..., :columns]


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns the product before it is rounded to half precision."""
    require(left.ndim > 0 and right.ndim > 0, _MISMATCH, left.sizes, right.sizes)
    require_same_dtype("a matrix product", left, right)
    if left.dtype is DType.bool:
        raise DTypeError("a matrix product is not defined for bool tensors")
    require(eq(left.sizes[-1], right.sizes[-2 if right.ndim > 1 else 0]), _MISMATCH, left.sizes, right.sizes)
    left, right = convert(left, left.dtype.arithmetic), convert(right, right.dtype.arithmetic)
    if right.ndim == 1:
        return sum_over(left * right, [left.ndim - 1]).squeeze(-1)
    if left.ndim == 1:
        return _wide_product(left.unsqueeze(0), right).squeeze(-2)
    if left.dtype.is_floating_point:
        return Matmul.operator(left, right)
    terms = left.unsqueeze(-1) * right.unsqueeze(-3)
    return sum_over(terms, [terms.ndim - 2]).squeeze(-2)


@composite("anyshape::matmul(Tensor x, Tensor other) -> Tensor")
def matmul(x: Tensor, other: Tensor) -> Tensor:
    return convert(_wide_product(x, other), x.dtype)


def _for_ranks(name: str, ranks: tuple[int, int], x: Tensor, other: Tensor) -> Tensor:
    message = f"{name} cannot multiply tensors of shapes {{}} and {{}}"
    require((x.ndim, other.ndim) == ranks, message, x.sizes, other.sizes)
    require_equal(x.sizes[:-2], other.sizes[:-2], message, x.sizes, other.sizes)
    return matmul(x, other)


def _added(name: str, multiply: Operator, x: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    require_same_dtype(name, x, left, right)
    wide = x.dtype.arithmetic
    result = multiply(convert(left, wide), convert(right, wide))
    require_broadcasts_to(x.sizes, result.sizes, "a bias")
    result = result if is_constant(alpha, 1) else result * filled((), alpha, wide)
    # With beta == 0, `x` is ignored, and so are its NaNs.
    return convert(result if beta == 0 else result + convert(x, wide) * filled((), beta, wide), x.dtype)


composite("anyshape::dot(Tensor x, Tensor tensor) -> Tensor")(partial(_for_ranks, "dot", (1, 1)))
composite("anyshape::mv(Tensor x, Tensor vec) -> Tensor")(partial(_for_ranks, "mv", (2, 1)))
mm = composite("anyshape::mm(Tensor x, Tensor mat2) -> Tensor")(partial(_for_ranks, "mm", (2, 2)))
bmm = composite("anyshape::bmm(Tensor x, Tensor mat2) -> Tensor")(partial(_for_ranks, "bmm", (3, 3)))
_SCALED = "*, Scalar beta=1, Scalar alpha=1) -> Tensor"
composite(f"anyshape::addmm(Tensor x, Tensor mat1, Tensor mat2, {_SCALED}")(partial(_added, "addmm", mm))
composite(f"anyshape::baddbmm(Tensor x, Tensor batch1, Tensor batch2, {_SCALED}")(partial(_added, "baddbmm", bmm))


@composite("anyshape::outer(Tensor x, Tensor vec2) -> Tensor")
def outer(x: Tensor, other: Tensor) -> Tensor:
    require(x.ndim == other.ndim == 1, "outer needs two vectors, not shapes {} and {}", x.sizes, other.sizes)
    return x.unsqueeze(1) * other


@composite("anyshape::linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    message = "a linear layer with a weight of shape {} cannot take a tensor of shape {}"
    require(x.ndim > 0 and weight.ndim in (1, 2), message, weight.sizes, x.sizes)
    require(eq(x.sizes[-1], weight.sizes[-1]), message, weight.sizes, x.sizes)
    require_same_dtype("a linear layer", x, weight, bias)
    result = _wide_product(x, weight.T)
    if bias is not None:
        require_broadcasts_to(bias.sizes, result.sizes, "a bias")
        result = result + bias
    return convert(result, x.dtype)
