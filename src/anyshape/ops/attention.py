"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError, DTypeError
from anyshape.kernel import Scalar, build
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.normalisation import softmax_derivative
from anyshape.ops.pointwise import convert, where
from anyshape.ops.rules import broadcast, replaced, require_broadcasts_to, require_floating, require_same_dtype
from anyshape.shapes import Size, eq, floor_div, gt, require
from anyshape.tensor import Array, DType, Tensor, TensorType, Typed


@primitive(
    "prim::attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float? scale, bool is_causal) -> Tensor"
)
class Attention(Primitive):
    """Fused attention. A query whose scores are all -inf gets zeros. The default scale is `1 / sqrt(width)`."""

    pattern = Pattern.ATTENTION

    def shape(
        self, query: Typed, key: Typed, value: Typed, bias: Typed | None, scale: float | None, is_causal: bool
    ) -> TensorType:
        shapes = query.sizes, key.sizes, value.sizes
        message = "attention cannot take queries of shape {}, keys of shape {} and values of shape {}"
        require(min(map(len, shapes)) >= 2, message, *shapes)
        require(eq(query.sizes[-1], key.sizes[-1]), message, *shapes)
        require(eq(key.sizes[-2], value.sizes[-2]), message, *shapes)
        heads = broadcast(*(sizes[:-2] for sizes in shapes))
        if bias is not None:
            require_broadcasts_to(bias.sizes, (*heads, query.sizes[-2], key.sizes[-2]), "an attention mask")
        return TensorType((*heads, query.sizes[-2], value.sizes[-1]), query.dtype)

    def reference(
        self,
        result: TensorType,
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None,
        scale: float | None,
        is_causal: bool,
    ) -> Array:
        scores = query @ key.mT * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
        scores = scores if bias is None else scores + bias
        if is_causal:
            scores = np.where(np.tri(scores.shape[-2], scores.shape[-1], dtype=np.bool_), scores, -np.inf)
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        sums = weights.sum(-1, keepdims=True)
        return weights @ value / np.where(sums == 0, 1, sums)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, *args: Any) -> Tensor:
        return attention_derivative(position, gradient, *args)


@primitive(
    "prim::written_out_attention(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor scale, Tensor? hidden)"
    " -> Tensor"
)
class WrittenOutAttention(Attention):
    """`softmax(where(hidden, bias, query @ key.mT * scale + bias)) @ value`, which only a pass makes, for a CPU.

    A query whose scores are all -inf gets NaN, as from softmax.
    """

    def shape(self, query: Typed, key: Typed, value: Typed, bias: Typed | None, *_: Any) -> TensorType:
        return super().shape(query, key, value, bias, None, False)

    def reference(self, result: TensorType, query: Array, key: Array, value: Array, *options: Any) -> Array:
        bias, scale, hidden = options
        scores = query @ key.mT * scale + (0 if bias is None else bias)
        scores = scores if hidden is None else np.where(hidden, bias, scores)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return weights / weights.sum(-1, keepdims=True) @ value

    derivative = Primitive.derivative


def _scale_of(query: Tensor, scale: float | None) -> Tensor | float:
    return query.new_full((), query.sizes[-1]).clamp(1).rsqrt() if scale is None else scale


def scale_in_kernel(scale: float | None, features: Size, dtype: DType) -> Scalar:
    if scale is not None:
        return build.constant(scale, dtype)
    root, one = build.apply("sqrt", build.constant(features, dtype)), build.constant(1, dtype)
    return build.apply("div", one, build.apply("maximum", root, one))


def attention_weights(query: Tensor, key: Tensor, bias: Tensor | None, scale: float | None, is_causal: bool) -> Tensor:
    scores = query @ key.mT * _scale_of(query, scale)
    scores = scores if bias is None else scores + bias
    if is_causal:
        scores = where(scores.new_ones(scores.sizes[-2:], dtype=DType.bool).tril(), scores, -math.inf)
    return safe_softmax(scores, -1)


def safe_softmax(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Computes softmax, but gives zeros for a line that is all -inf."""
    is_masked_out = (x == -math.inf).all(dim, True)
    return where(is_masked_out, 0, where(is_masked_out, 0, x).softmax(dim, dtype))


def attention_derivative(
    position: int,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float | None,
    is_causal: bool,
    factors: Tensor | None = None,
) -> Tensor:
    """Returns the gradient of the operand at `position`. `factors` multiply the weights, as dropout does."""
    weights = attention_weights(query, key, bias, scale, is_causal)
    if position == 2:
        return (weights if factors is None else weights * factors).mT @ gradient
    of_weights = gradient @ value.mT if factors is None else gradient @ value.mT * factors
    of_scores = softmax_derivative(of_weights, weights, (weights.ndim - 1,))
    if position == 3:
        return of_scores
    return (of_scores @ key if position == 0 else of_scores.mT @ query) * _scale_of(query, scale)


def _shared_between(x: Tensor, heads: Size) -> Tensor:
    """Repeats each head of `x` for the group of query heads that uses it."""
    own = x.sizes[-3]
    require(gt(own, 0), "grouped attention needs at least one key and value head")
    group = floor_div(heads, own)
    require(eq(group * own, heads), "{} query heads cannot share {} key or value heads", heads, own)
    axis = x.ndim - 3
    return x.unsqueeze(-3).expand(replaced(x.sizes, axis, own, group)).reshape(replaced(x.sizes, axis, heads))


@composite(
    "anyshape::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None,"
    " *, bool is_causal=False, float? scale=None, bool enable_gqa=False) -> Tensor"
)
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, grouped: bool
) -> Tensor:
    operands = attention_operands(query, key, value, mask, is_causal, grouped)
    return convert(Attention.operator(*operands, scale, is_causal), query.dtype)


def attention_operands(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, grouped: bool
) -> list[Any]:
    """Checks the query, key, value and mask, and converts them to what the primitive takes."""
    require_floating("attention", query)
    require_same_dtype("attention", query, key, value)
    if grouped:
        require(min(query.ndim, key.ndim, value.ndim) >= 3, "grouped attention needs an axis of heads")
        key, value = _shared_between(key, query.sizes[-3]), _shared_between(value, query.sizes[-3])
    if mask is not None:
        if is_causal:
            raise ArgumentError("attention takes a mask or is_causal, not both")
        if mask.dtype not in (DType.bool, DType.float32, query.dtype):
            raise DTypeError(f"an attention mask must be bool, float32 or {query.dtype}, not {mask.dtype}")
        mask = where(mask, 0.0, -math.inf) if mask.dtype is DType.bool else mask
    return [None if x is None else convert(x, query.dtype.arithmetic) for x in (query, key, value, mask)]
