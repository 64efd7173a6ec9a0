"""Binary search, and the operators that are made of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyshape.errors import ArgumentError, DTypeError
from anyshape.ops.checks import CheckIndex
from anyshape.ops.creation import Full, Iota, filled
from anyshape.ops.definition import composite
from anyshape.ops.loops import Tensors, scan
from anyshape.ops.ordering import picked_along, sort
from anyshape.ops.pointwise import convert, less, truncated_quotient, where
from anyshape.ops.rules import require_equal, require_not_bool, require_tensors
from anyshape.shapes import Size, floor_div, minimum, product, require, total
from anyshape.tensor import DType, Tensor, result_type

_MOST_HALVINGS = 40  # No axis that fits in memory needs more.
_MOST_COMPARED = 32  # Up to this many members, comparing with each is faster than a search.


def halvings(length: Size) -> Tensor:
    """Returns a sequence for `scan`, with one step for each binary digit of the length."""
    return Iota.operator(1 + total(minimum(floor_div(length, 2**digit), 1) for digit in range(1, _MOST_HALVINGS)))


def bisect(table: Tensor, values: Tensor, is_before: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Counts the entries before each value, along the last axis of both, or in a table that is a vector."""
    length, values = table.sizes[-1], values.detach()
    padded = table.detach().pad([0, 1])  # A search that has ended may look one past the end.

    def halve(bounds: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        start, end = bounds
        middle = truncated_quotient(start + end, 2)
        moves_on = is_before(picked_along(padded, table.ndim - 1, middle), values) & (start < end)
        return [where(moves_on, middle + 1, start), where(moves_on, end, middle)], []

    return scan(halve, [filled(values.sizes, bound, DType.int64) for bound in (0, length)], [halvings(length)])[0][0]


def _promoted(*operands: Any) -> list[Tensor]:
    dtype = result_type(operands)
    return [convert(x, dtype) if isinstance(x, Tensor) else Full.operator((), x, dtype) for x in operands]


@composite(
    "anyshape::searchsorted(Tensor sorted_sequence, Tensor x, *, bool out_int32=False, bool right=False, "
    "str? side=None, Tensor? sorter=None) -> Tensor",
    numbers_as_tensors=True,
)
def searchsorted(table: Tensor, x: Any, out_int32: bool, right: bool, side: str | None, sorter: Any) -> Tensor:
    require_tensors("searchsorted", table)
    require(side in (None, "left", "right"), "the side must be 'left' or 'right', not {!r}", side, error=ArgumentError)
    require(not (right and side == "left"), "right=True contradicts side='left'", error=ArgumentError)
    table, x = _promoted(table, x)
    require_not_bool("searchsorted", x.dtype)
    message = "cannot search sequences of shape {} for values of shape {}"
    require(table.ndim == 1 or table.ndim == x.ndim > 0, message, table.sizes, x.sizes)
    require_equal(table.sizes[:-1], x.sizes[: table.ndim - 1], message, table.sizes, x.sizes)
    if sorter is not None:
        require(sorter.dtype is DType.int64, "a sorter must be int64, not {}", sorter.dtype, error=DTypeError)
        require_equal(table.sizes, sorter.sizes, "shape {} has a sorter of shape {}", table.sizes, sorter.sizes)
        CheckIndex.operator(sorter, table.sizes[-1], False, "a sorted sequence")
        table = picked_along(table, table.ndim - 1, sorter)
    # The negations put NaN last.
    found = bisect(table, x, lambda entry, value: ~(entry > value if right or side == "right" else entry >= value))
    return convert(found, DType.int32 if out_int32 else DType.int64)


@composite(
    "anyshape::bucketize(Tensor x, Tensor boundaries, *, bool out_int32=False, bool right=False) -> Tensor",
    numbers_as_tensors=True,
)
def bucketize(x: Any, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    require_tensors("bucketize", boundaries)
    require(boundaries.ndim == 1, "the boundaries must be a vector, not shape {}", boundaries.sizes)
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@composite(
    "anyshape::isin(Tensor elements, Tensor test_elements, *, bool assume_unique=False, bool invert=False) -> Tensor",
    numbers_as_tensors=True,
)
def isin(elements: Any, members: Any, assume_unique: bool, invert: bool) -> Tensor:
    for operand in (elements, members):
        require_not_bool("isin", result_type([operand]))
    elements, members = _promoted(elements, members)
    count = product(members.sizes)
    if isinstance(count, int) and count <= _MOST_COMPARED:
        found = (elements.unsqueeze(-1) == members.flatten()).any(-1)
    else:
        table = sort(members.detach().flatten()).values
        place = bisect(table, elements, less)
        found = less(place, count) & (picked_along(table.pad([0, 1]), 0, place) == elements)
    return ~found if invert else found
