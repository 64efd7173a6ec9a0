"""The primitives behind `padding=`."""

from __future__ import annotations

import numpy as np

from anyshape.ops.attention import Attention
from anyshape.ops.definition import Pattern, Primitive, primitive
from anyshape.ops.rules import require_equal
from anyshape.shapes import require
from anyshape.tensor import Array, TensorType, Typed


@primitive("prim::declare_padding(Tensor mask, Tensor tokens) -> ()")
class DeclarePadding(Primitive):
    """A hint that work may be skipped where the mask is zero. It changes no result, and a pass removes it."""

    pattern = Pattern.CHECK

    def shape(self, mask: Typed, tokens: Typed) -> None:
        message = "a padding mask of shape {} cannot describe tokens of shape {}"
        require(len(mask.sizes) == 2, message, mask.sizes, tokens.sizes)
        require_equal(mask.sizes, tokens.sizes[:2], message, mask.sizes, tokens.sizes)

    def reference(self, result: None, mask: Array, tokens: Array) -> None:
        return None


@primitive(
    "prim::ragged_attention(Tensor query, Tensor key, Tensor value, Tensor bias, Tensor starts, Tensor lengths,"
    " float? scale) -> Tensor"
)
class RaggedAttention(Primitive):
    """Attention within each of the sequences that lie end to end in a batch of one.

    The bias has a batch for each sequence, padded to the longest.
    """

    pattern = Pattern.ATTENTION

    def shape(self, query: Typed, key: Typed, value: Typed, *_: object) -> TensorType:
        return TensorType((*query.sizes[:-1], value.sizes[-1]), query.dtype)

    def reference(
        self, result: TensorType, query: Array, key: Array, value: Array, bias: Array, starts: Array, lengths: Array,
        scale: float | None,
    ) -> Array:  # fmt: skip
        attended = np.zeros((*query.shape[:-1], value.shape[-1]), query.dtype)
        for own_bias, start, length in zip(bias, starts, lengths, strict=True):
            own = np.s_[..., start : start + length, :]
            operands = query[own], key[own], value[own], own_bias[..., :length, :length]
            attended[own] = Attention().reference(result, *operands, scale, False)
        return attended
