"""Operators whose results depend on the order of elements, or whose sizes depend on their values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from anyshape.frontends.torch.aten.slopes import with_gradients
from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, same_as_ours, translates
from anyshape.ops.assertions import CheckAll
from anyshape.ops.counting import distinct, repeated_positions
from anyshape.ops.pointwise import convert, where
from anyshape.shapes import eq, product, require
from anyshape.shapes.numbers import size_of_number
from anyshape.tensor import DType, Tensor

same_as_ours("""
    argsort bincount bucketize cummax cummin cumprod histc index_copy index_fill isin kthvalue
    masked_scatter masked_select nanquantile nonzero_static quantile repeat_interleave
    searchsorted take topk tril_indices triu_indices
""")

for _name in ("median", "nanmedian"):
    TRANSLATIONS[f"{_name}.default"], TRANSLATIONS[f"{_name}.dim"] = ours(f"{_name}.all"), ours(f"{_name}.dim")


@translates("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Eager's gradient is NaN wherever an element and its result are the same infinity, and in a line with a NaN."""

    def gradients_of(gradient: Tensor, x: Tensor) -> list[Tensor]:
        return [where((x.isinf() & (x == x.cummax(dim)[0])) | x.isnan().any(dim, True), math.nan, gradient)]

    return ours("logcumsumexp")(with_gradients(x.clone(), [x], gradients_of) if x.ndim else x, dim)


def _reduce_into(
    name: str, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """PyTorch counts an element of `x` among the ties even if it was left out, and drops its share of the gradient."""
    result = ours(name)(x, dim, index, source, reduce, include_self=include_self)
    if include_self or reduce not in ("amax", "amin"):
        return result
    add, take = ("scatter_add", "gather") if name == "scatter_reduce" else ("index_add", "index_select")

    def gradients_of(gradient: Tensor, x: Tensor, source: Tensor, index: Tensor, result: Tensor) -> list[Tensor]:
        reached = ours(take)(result, dim, index)
        used = source  # It may be larger than the indices.
        for axis, size in enumerate(reached.sizes[: source.ndim]):
            used = used.narrow(axis, 0, size)
        won = convert(used == reached, x.dtype)
        share = gradient / ours(add)(convert(x == result, x.dtype), dim, index, won)
        is_replaced = ours(add)(x.zeros_like(), dim, index, won.ones_like()) != 0
        margins = [n for size, own in zip(source.sizes[::-1], used.sizes[::-1], strict=True) for n in (0, size - own)]
        return [where(is_replaced, 0, gradient), (won * ours(take)(share, dim, index)).pad(margins)]

    return with_gradients(result, [x, source], gradients_of, index, result)


_OTHERS: dict[str, Any] = {
    **{name: partial(_reduce_into, name) for name in ("scatter_reduce", "index_reduce")},
    "sort": lambda x, dim=-1, descending=False, stable=None: x.sort(dim, descending),
    "_unique2": lambda x, *flags: distinct(x, None, sorts=True)[:3],
    "unique_dim": lambda x, dim, *flags: distinct(x, dim, sorts=True)[:3],
    "unique_consecutive": lambda x, inverse=False, counts=False, dim=None: distinct(x, dim, sorts=False)[:3],
    "tensor_split": lambda x, places, dim=0: x.tensor_split(places, dim),
    "_is_all_true": ours("all"),
    "_is_any_true": ours("any"),
}
TRANSLATIONS.update(_OTHERS)


@translates("repeat_interleave.Tensor")
def _repeated_positions(repeats: Tensor, output_size: Any = None) -> Tensor:
    return repeated_positions(repeats, None if output_size is None else size_of_number(output_size)).to(repeats.dtype)


@translates("_assert_async")
def _assert(x: Tensor, message: str = "") -> None:
    require(eq(product(x.sizes), 1), "an assertion needs a tensor of one element, not shape {}", x.sizes)
    CheckAll.operator(x.to(DType.bool), message or "an assertion failed: its tensor is zero")
