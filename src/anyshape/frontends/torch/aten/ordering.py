"""Operators whose results depend on the order of elements, or whose sizes depend on their values."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, same_as_ours, translates
from anyshape.ops.assertions import CheckAll
from anyshape.ops.counting import distinct, repeated_positions
from anyshape.shapes import eq, product, require
from anyshape.shapes.numbers import size_of_number
from anyshape.tensor import DType, Tensor

same_as_ours("""
    argsort bincount bucketize cummax cummin cumprod histc index_copy index_fill index_reduce isin kthvalue
    logcumsumexp masked_scatter masked_select nanquantile nonzero_static quantile repeat_interleave scatter_reduce
    searchsorted take topk tril_indices triu_indices
""")

for _name in ("median", "nanmedian"):
    TRANSLATIONS[f"{_name}.default"], TRANSLATIONS[f"{_name}.dim"] = ours(f"{_name}.all"), ours(f"{_name}.dim")

_OTHERS: dict[str, Any] = {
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
