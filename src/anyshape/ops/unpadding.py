"""The primitives behind `padding=`."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.ops.attention import Attention, WrittenOutAttention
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
        *options: Any,
    ) -> Array:  # fmt: skip
        attended = np.zeros((*query.shape[:-1], value.shape[-1]), query.dtype)
        for sequence, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            own, scores = np.s_[..., start : start + length, :], np.s_[sequence, ..., :length, :length]
            operands = query[own], key[own], value[own], bias[scores]
            attended[own] = self._attend(result, operands, scores, *options)
        return attended

    def _attend(self, result: TensorType, operands: Any, scores: Any, *options: Any) -> Array:
        query, key, value, bias = operands
        return Attention().reference(result, query, key, value, bias, options[0], False)


@primitive(
    "prim::ragged_written_out_attention(Tensor query, Tensor key, Tensor value, Tensor bias, Tensor starts,"
    " Tensor lengths, Tensor scale, Tensor? hidden) -> Tensor"
)
class RaggedWrittenOutAttention(RaggedAttention):
    """`hidden` lies as the bias does, and the scale is the same for all tokens."""

    def _attend(self, result: TensorType, operands: Any, scores: Any, *options: Any) -> Array:
        (query, key, value, bias), (scale, hidden) = operands, options
        own = None if hidden is None else hidden[scores]
        return WrittenOutAttention().reference(result, query, key, value, bias, scale, own)
