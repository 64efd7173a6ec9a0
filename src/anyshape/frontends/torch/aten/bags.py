"""`embedding_bag`, which reduces groups of a table's rows."""

from __future__ import annotations

from typing import Any

import torch

from anyshape.errors import ArgumentError, OutOfRangeError
from anyshape.frontends.torch.aten.slopes import with_gradients
from anyshape.frontends.torch.aten.table import NotTranslated, ours, translates
from anyshape.graph.tracer import running_tracer
from anyshape.ops import PRIMITIVES
from anyshape.ops.assertions import CheckAll
from anyshape.ops.creation import Iota, positions
from anyshape.ops.indexing import require_indices
from anyshape.ops.pointwise import Convert, add, convert, div, equal, less_equal, mul, where
from anyshape.ops.rules import require_equal, require_floating, require_same_dtype
from anyshape.shapes import Expr, Size, all_of, ceil_div, floor_div, ge, le, lt, mod, require
from anyshape.tensor import DType, Tensor

_SUM, _MEAN, _MAX = range(3)  # ATen's numbers for `mode`.


def _bag_of_each(indices: Tensor, offsets: Tensor) -> Tensor:
    """Bags are counted from 1, and an index before the first is in bag 0."""
    count = indices.sizes[0]
    CheckAll.operator(offsets[:1] == 0, "the first offset of embedding_bag must be 0")
    CheckAll.operator(offsets[:-1] <= offsets[1:], "the offsets of embedding_bag cannot decrease")
    CheckAll.operator(less_equal(offsets, count), "an offset of embedding_bag lies past the end of the indices")
    return offsets.new_zeros([count + 1]).index_add(0, offsets, offsets.ones_like()).narrow(0, 0, count).cumsum(0)


def _length_of_all(indices: Tensor, offsets: Tensor) -> Size | None:
    """Returns the bags' length if the offsets are `arange(0, len(indices), length)`, as for a matrix of indices."""
    value, numbers = running_tracer().value_of(offsets), list[Any]()
    if value.node and isinstance(value.node.primitive, Convert) and value.dtype is DType.int32:
        value = value.node.source
    for operator in add, mul:
        if value.node is None or value.node.primitive is not PRIMITIVES[operator] or len(value.node.operands) != 1:
            return None
        numbers.append(value.node.args[1])
        value = value.node.source
    (start, length), count = numbers, indices.sizes[0]
    is_range = value.node and isinstance(value.node.primitive, Iota) and isinstance(length, int | Expr) and start == 0
    if is_range and length != 0 and mod(count, length) == 0 and value.sizes == (ceil_div(count, length),):
        return length
    return None


def _to_first_maximum(gradient: Tensor, rows: Tensor, largest: Tensor, places: Tensor) -> list[Tensor]:
    order, count = positions(rows.sizes, 0), rows.sizes[0]
    candidates = where(rows == largest[places], order, count)
    first = order.new_full(largest.sizes, count).index_reduce(0, places, candidates, "amin")
    return [where(order == first[places], gradient[places], 0)]


@translates("embedding_bag")
def _embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor, scales_gradient: bool = False, mode: int = _SUM,
    is_sparse: bool = False, factors: Any = None, has_end: bool = False, padding: int | None = None,
) -> tuple[Tensor, None, None, None]:  # fmt: skip
    """The other three results serve only PyTorch's own backward."""
    if indices.ndim != 1 or ((scales_gradient or is_sparse) and torch.is_grad_enabled()):
        raise NotTranslated
    require_floating("embedding_bag", weight)
    require_indices("embedding_bag", offsets)
    require(offsets.ndim == 1, "the offsets of embedding_bag must be a vector, not shape {}", offsets.sizes)
    bags, rows = offsets.sizes[0] - has_end, convert(ours("embedding")(weight, indices), weight.dtype.arithmetic)
    require(ge(bags, 0), "with include_last_offset, embedding_bag needs at least one offset")
    if factors is not None:
        require(mode == _SUM, "only a sum of embeddings takes per_sample_weights", error=ArgumentError)
        require_same_dtype("embedding_bag", weight, factors)
        require_equal(factors.sizes, indices.sizes, "{} indices cannot have {} weights", indices.sizes, factors.sizes)
        rows = rows * factors.unsqueeze(1)
    if mode != _MAX and padding is None and not has_end and (length := _length_of_all(indices, offsets)) is not None:
        totals = rows.reshape(floor_div(indices.sizes[0], length), length, rows.sizes[1]).sum(1)
        return convert(totals if mode == _SUM else div(totals, length), weight.dtype), None, None, None
    # An extra bag takes the rows that belong to none.
    places = _bag_of_each(indices, offsets := convert(offsets, DType.int64))
    if padding is not None:
        length = weight.sizes[0]
        fits = all_of(lt(padding, length), le(-padding, length))
        require(fits, "padding_idx {} is out of range for {} rows", padding, length, error=OutOfRangeError)
        places = where(equal(indices, padding if padding >= 0 else length + padding), 0, places)
    blank = rows.new_zeros([offsets.sizes[0] + 1, rows.sizes[1]])
    if mode == _SUM:
        combined = blank.index_add(0, places, rows)
    elif mode == _MEAN and padding is None:
        edges = ours("cat")([offsets.new_zeros([1]), offsets, offsets.new_full([1], indices.sizes[0])])
        combined = blank.index_add(0, places, rows) / (edges[1:] - edges[:-1]).clamp_min(1).unsqueeze(1)
    else:
        combined = blank.index_reduce(0, places, rows, "mean" if mode == _MEAN else "amax", include_self=False)
    if mode == _MAX:
        with_gradients(combined, [rows], _to_first_maximum, combined, places)
    return convert(combined.narrow(0, 1, bags), weight.dtype), None, None, None
