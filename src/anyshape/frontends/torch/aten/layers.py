"""Embeddings, norms, dropout and attention."""

from __future__ import annotations

from typing import Any

from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, same_as_ours, translates
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.normalisation import Standardise
from anyshape.ops.rules import require_equal, require_floating
from anyshape.shapes import eq, floor_div, mod, product, require
from anyshape.tensor import Tensor

same_as_ours("rms_norm")

TRANSLATIONS["embedding"] = lambda weight, indices, *for_backward: ours("embedding")(weight, indices)
TRANSLATIONS["layer_norm"] = lambda *args: ours("layer_norm")(*args[:5])


def _in_training(name: str) -> UnsupportedError:
    return UnsupportedError(f"the operator {name} is not supported in training mode", fix="call `.eval()` on the model")


@translates("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    require(0 <= p <= 1, "the probability of dropout must lie between 0 and 1, not {}", p, error=ArgumentError)
    if train and p:
        raise _in_training("dropout")
    return x


@translates("scaled_dot_product_attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, p: float = 0, causal: bool = False, **options: Any
) -> Tensor:
    return ours("scaled_dot_product_attention")(_dropout(query, p, True), key, value, mask, is_causal=causal, **options)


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


@translates("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: bool) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        grouped = x.reshape(x.sizes[0], groups, floor_div(x.sizes[1], groups) * product(x.sizes[2:]))
        return _per_channel("group_norm", Standardise.operator(grouped, [2], eps).view(x.sizes), weight, bias)

    require_floating("group_norm", x)
    divides = x.ndim >= 2 and groups > 0 and eq(mod(x.sizes[1], groups), 0)
    require(divides, "group_norm cannot make {} groups of the channels of shape {}", groups, x.sizes)
    return in_floats(x, formula)
