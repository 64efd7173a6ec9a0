"""Embeddings and attention."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, translates
from anyshape.ops.attention import Attention, attention_operands, safe_softmax
from anyshape.ops.attention_training import DroppedAttention, swap_heads_and_rows
from anyshape.ops.pointwise import convert
from anyshape.tensor import Tensor

TRANSLATIONS["embedding"] = lambda weight, indices, *for_backward: ours("embedding")(weight, indices)
TRANSLATIONS["_safe_softmax"] = safe_softmax


@translates("scaled_dot_product_attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, p: float = 0, causal: bool = False, **options: Any
) -> Tensor:
    if not p:
        return ours("scaled_dot_product_attention")(query, key, value, mask, is_causal=causal, **options)
    operands = attention_operands(query, key, value, mask, causal, options.get("enable_gqa", False))
    plain = Attention.operator(*operands, options.get("scale"), causal)  # Only its checks and its shape remain.
    factors = TRANSLATIONS["dropout"](plain.new_ones([*plain.sizes[:-1], key.sizes[-2]]), p, True)
    dropped = DroppedAttention.operator(*operands, options.get("scale"), causal, factors)
    return convert(swap_heads_and_rows(dropped), query.dtype)
