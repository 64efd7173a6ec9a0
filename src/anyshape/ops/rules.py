"""Pieces that shape rules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from anyshape.errors import ArgumentError, DTypeError, OutOfRangeError
from anyshape.shapes import (
    Size,
    all_of,
    any_of,
    assume,
    can_guard,
    eq,
    ge,
    guard,
    known,
    maximum,
    minimum,
    ne,
    require,
    simplify,
)
from anyshape.tensor import DType, Sizes, Tensor, Typed
from anyshape.tensor.methods import CONVERSION_METHODS

T = TypeVar("T")


def axis_of(dim: int, rank: int) -> int:
    """Normalises a dimension. As in PyTorch, a tensor with no axes accepts 0 and -1."""
    span = max(rank, 1)
    if not -span <= dim < span:
        raise OutOfRangeError(
            f"dimension {dim} is out of range: expected one from {-span} to {span - 1}",
            fix="if the tensor lacks its batch axis, add one with `.unsqueeze(0)`",
        )
    return dim % span


def existing_axis(x: Typed, dim: int) -> int:
    require(len(x.sizes) > 0, "cannot index a tensor that has no axes", error=OutOfRangeError)
    return axis_of(dim, len(x.sizes))


def axes_of(dims: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Normalises and sorts dimensions. None or an empty list means all of them."""
    axes = sorted(axis_of(dim, rank) for dim in dims or range(rank))
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"a dimension appears twice in {list(dims or ())}")
    return tuple(axes) if rank else ()


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def broadcast(*shapes: Sizes) -> Sizes:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            rank = max(len(result), len(shape))
            pairs = zip(_padded(result, rank), _padded(shape, rank), strict=True)
            result = tuple(_broadcast_size(left, right, result, shape) for left, right in pairs)
    return result


def _padded(sizes: Sizes, rank: int) -> Sizes:
    return (1,) * (rank - len(sizes)) + sizes


def _broadcast_size(left: Size, right: Size, *shapes: Sizes) -> Size:
    if left == right or known(eq(right, 1)):
        return left
    if known(eq(left, 1)):
        return right
    require(
        any_of(eq(left, right), eq(left, 1), eq(right, 1)),
        "cannot broadcast shapes {} and {}: the sizes {} and {} differ, and neither is 1",
        *shapes, left, right,
    )  # fmt: skip
    # Try equality first, so that a first call with one token does not specialise either size to 1.
    if can_guard(eq(left, right)):
        if assume(eq(left, right)) or assume(eq(right, 1)):
            return simplify(left)
        assume(eq(left, 1))
    if known(eq(left, 1)) or known(ne(right, 1)):
        return right
    # Only the data can tell which is 1. Kernels clamp the index of an operand whose size is another expression.
    return left if known(ne(left, 1)) else maximum(left, right) * minimum(minimum(left, right), 1)


def require_broadcasts_to(sizes: Sizes, target: Sizes, what: str) -> None:
    message = f"{what} of shape {{}} cannot be broadcast to {{}}"
    require(len(sizes) <= len(target), message, sizes, target)
    for size, wanted in zip(reversed(sizes), reversed(target), strict=False):
        require(any_of(eq(size, wanted), eq(size, 1)), message, sizes, target)
        if can_guard(eq(size, wanted)) and not known(eq(size, 1)) and not assume(eq(size, wanted)):
            assume(eq(size, 1))


def require_equal(left: Sizes, right: Sizes, template: str, *details: object) -> None:
    require(len(left) == len(right), template, *details)
    for one, other in zip(left, right, strict=True):
        require(eq(one, other), template, *details)


def is_minus_one(size: Size) -> bool:
    """Tests for the -1 that means "infer this size". A value read from data is taken for a size, and must be one."""
    return can_guard(eq(size, -1)) and guard(eq(size, -1))


def is_constant(number: object, value: float) -> bool:
    """Returns whether a plain number equals `value`. A symbolic one is not compared, which would add a guard."""
    return type(number) in (bool, int, float) and number == value


def require_valid_sizes(sizes: Sizes) -> None:
    require(all_of(*(ge(size, 0) for size in sizes)), "a shape cannot have a negative size: {}", sizes)


def require_tensors(name: str, *operands: object) -> None:
    """Rejects numbers in these operands, for an operator that accepts numbers in place of its other tensors."""
    if not all(isinstance(operand, Tensor) for operand in operands):
        raise ArgumentError(f"{name} was given a number where it needs a tensor")


def require_floating(name: str, x: Typed) -> None:
    if not x.dtype.is_floating_point:
        raise DTypeError(f"{name} needs a floating-point tensor, not {x.dtype}", fix="convert it with `.float()`")


def require_not_bool(name: str, dtype: DType) -> None:
    require(dtype is not DType.bool, f"{name} is not defined for bool tensors", error=DTypeError)


def require_same_dtype(name: str, *tensors: Typed | None) -> None:
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors if tensor is not None))
    if len(dtypes) > 1:
        fix = f"convert the first with `.{CONVERSION_METHODS[dtypes[1]]}()`"
        raise DTypeError(f"{name} needs tensors of one dtype, but got {' and '.join(map(str, dtypes))}", fix=fix)
