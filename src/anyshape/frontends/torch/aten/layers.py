"""Embeddings, norms and attention."""

from __future__ import annotations

import math
from typing import Any

from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, same_as_ours, translates
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.normalisation import Standardise
from anyshape.ops.pointwise import convert, where
from anyshape.ops.rules import axis_of, require_equal, require_floating
from anyshape.shapes import eq, floor_div, mod, product, require
from anyshape.tensor import DType, Tensor

same_as_ours("rms_norm")

TRANSLATIONS["embedding"] = lambda weight, indices, *for_backward: ours("embedding")(weight, indices)
TRANSLATIONS["layer_norm"] = lambda *args: ours("layer_norm")(*args[:5])


def _in_training(name: str) -> UnsupportedError:
    return UnsupportedError(f"the operator {name} is not supported in training mode", fix="call `.eval()` on the model")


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


def _per_channel(name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    for parameter, apply in (weight, ours("mul")), (bias, ours("add")):
        if parameter is not None:
            message = f"{name} with parameters of shape {{}} cannot take a tensor of shape {{}}"
            require_equal(parameter.sizes, x.sizes[1:2], message, parameter.sizes, x.sizes)
            x = apply(x, parameter.view([*parameter.sizes, *[1] * (x.ndim - 2)]))
    return x


def _standardised(name: str, x: Tensor, axes: list[int], weight: Any, bias: Any, eps: float) -> Tensor:
    require_floating(name, x)
    return in_floats(x, lambda x: _per_channel(name, Standardise.operator(x, axes, eps), weight, bias))


@translates("batch_norm")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, from_input: bool, momentum: float, eps: float, _: bool
) -> Tensor:
    if not from_input:
        return x.batch_norm(mean, variance, weight, bias, eps=eps)
    if mean is not None or variance is not None:
        raise _in_training("batch_norm")
    return _standardised("batch_norm", x, [0, *range(2, x.ndim)], weight, bias, eps)


@translates("instance_norm")
def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, from_input: bool, momentum: float, eps: float, _: bool
) -> Tensor:
    if not from_input:
        return x.batch_norm(mean, variance, weight, bias, eps=eps)
    if mean is not None or variance is not None:
        raise _in_training("instance_norm")
    return _standardised("instance_norm", x, [*range(2, x.ndim)], weight, bias, eps)


@translates("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """As in PyTorch, a `dim` of -1 stands for the whole tensor."""
    require_floating("weight_norm", direction)
    others = [axis for axis in range(direction.ndim) if dim == -1 or axis != axis_of(dim, direction.ndim)]
    return in_floats(direction, lambda x: x * (length / (x.norm(2, others, True) if others else abs(x))))


@translates("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: bool) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        grouped = x.reshape(x.sizes[0], groups, floor_div(x.sizes[1], groups) * product(x.sizes[2:]))
        return _per_channel("group_norm", Standardise.operator(grouped, [2], eps).view(x.sizes), weight, bias)

    require_floating("group_norm", x)
    divides = x.ndim >= 2 and groups > 0 and eq(mod(x.sizes[1], groups), 0)
    require(divides, "group_norm cannot make {} groups of the channels of shape {}", groups, x.sizes)
    return in_floats(x, formula)
