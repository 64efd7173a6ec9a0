"""Operators that list, take or fill the places where a mask is true."""

from __future__ import annotations

from functools import partial

from anyshape import shapes
from anyshape.errors import DTypeError
from anyshape.ops.assertions import CheckAll
from anyshape.ops.creation import Iota, filled
from anyshape.ops.definition import composite, with_options
from anyshape.ops.indexing import Take, coordinates_of, true_positions
from anyshape.ops.joining import stack
from anyshape.ops.pointwise import convert, less, less_equal, where
from anyshape.ops.rules import broadcast, require_same_dtype, require_valid_sizes
from anyshape.ops.scatters import Scatter
from anyshape.ops.sequential import TruePositions
from anyshape.shapes import Size, floor_div, product, require
from anyshape.tensor import DType, Tensor, TensorOptions


def _with_mask(name: str, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    require(mask.dtype is DType.bool, f"{name} needs a bool mask, not {{}}", mask.dtype, error=DTypeError)
    sizes = broadcast(x.sizes, mask.sizes)
    return x.expand(sizes), mask.expand(sizes)


@composite("anyshape::masked_select(Tensor x, Tensor mask) -> Tensor")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = _with_mask("masked_select", x, mask)
    return Take.operator(x.flatten(), [true_positions(mask)])


@composite("anyshape::masked_scatter(Tensor x, Tensor mask, Tensor source) -> Tensor")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = _with_mask("masked_scatter", x, mask)
    require_same_dtype("masked_scatter", x, source)
    is_enough = less_equal(mask.sum(), product(source.sizes))
    CheckAll.operator(is_enough, "masked_scatter needs an element of the source for each true one of the mask")
    seen = mask.flatten().cumsum(0).view(x.sizes)
    return where(mask, Take.operator(source.flatten().pad([1, 0]), [seen]), x)


@composite("anyshape::nonzero_static(Tensor x, *, SymInt size, int fill_value=-1) -> Tensor")
def nonzero_static(x: Tensor, size: Size, fill_value: int) -> Tensor:
    require_valid_sizes((size,))
    mask = convert(x.detach(), DType.bool).flatten()
    rank = mask.cumsum(0) - 1
    row = where(mask & less(rank, size), rank, size)  # All other elements go to a spare row.
    places = Scatter.operator(filled((size + 1,), -1, DType.int64), [row], Iota.operator(mask.sizes[0]), None)
    places = places.narrow(0, 0, size)
    return where(places.unsqueeze(1) < 0, fill_value, stack(coordinates_of(places, x.sizes), 1)).narrow(1, 0, x.ndim)


def _lower_count(rows: Size, columns: Size, offset: Size) -> Size:
    def of_rows_up_to(longest: Size) -> Size:
        """Counts the elements in rows of length 1 to `longest`, each cut off at the last column."""
        longest = shapes.maximum(longest, 0)
        whole = shapes.minimum(longest, columns)
        return floor_div(whole * (whole + 1), 2) + (longest - whole) * columns

    return of_rows_up_to(rows + offset) - of_rows_up_to(offset)


def _triangle_indices(name: str, rows: Size, columns: Size, offset: Size, options: TensorOptions) -> Tensor:
    mask = getattr(filled((rows, columns), True, DType.bool), name)(offset)
    if name == "tril":
        count = _lower_count(rows, columns, offset)
    else:
        count = rows * columns - _lower_count(rows, columns, offset - 1)
    places = TruePositions.operator(mask.flatten(), shapes.maximum(count, 0))
    return convert(stack(coordinates_of(places, mask.sizes)), options.dtype or DType.int64)


_TRIANGLE = "(SymInt row, SymInt col, SymInt offset=0, *, OPTIONS) -> Tensor"
with_options(f"anyshape::tril_indices{_TRIANGLE}")(partial(_triangle_indices, "tril"))
with_options(f"anyshape::triu_indices{_TRIANGLE}")(partial(_triangle_indices, "triu"))
