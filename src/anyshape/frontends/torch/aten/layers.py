"""Embeddings and attention."""

from __future__ import annotations

import math
from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, translates
from anyshape.ops.pointwise import convert, where
from anyshape.shapes import floor_div
from anyshape.tensor import DType, Tensor

TRANSLATIONS["embedding"] = lambda weight, indices, *for_backward: ours("embedding")(weight, indices)


@translates("scaled_dot_product_attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, p: float = 0, causal: bool = False, **options: Any
) -> Tensor:
    plain = ours("scaled_dot_product_attention")(query, key, value, mask, is_causal=causal, **options)
    if not p:
        return plain
    # Only its checks remain: dropout needs the weights, which the fused kernel never holds.
    query, key, value = (convert(x, plain.dtype.arithmetic) for x in (query, key, value))
    if options.get("enable_gqa"):
        key, value = (x.repeat_interleave(floor_div(query.sizes[-3], x.sizes[-3]), -3) for x in (key, value))
    weights = _attention_weights(query, key, mask, causal, options.get("scale"))
    weights = weights.expand([*plain.sizes[:-1], weights.sizes[-1]])
    return convert(TRANSLATIONS["dropout"](weights, p, True) @ value, plain.dtype)


def _attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = query @ key.mT * (query.new_full((), query.sizes[-1]).clamp(1).rsqrt() if scale is None else scale)
    mask = scores.new_ones(scores.sizes[-2:], dtype=DType.bool).tril() if causal else mask
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype is DType.bool else scores + mask
    return safe_softmax(scores, -1)


@translates("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """A line that is all minus infinity gives zeros."""
    is_masked_out = (x == -math.inf).all(dim, True)
    return where(is_masked_out, 0, where(is_masked_out, 0, x).softmax(dim, dtype))
