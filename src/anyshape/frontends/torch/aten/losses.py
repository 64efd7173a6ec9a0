"""Loss functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anyshape.errors import ArgumentError, DTypeError
from anyshape.frontends.torch.aten.pointwise import log_sigmoid
from anyshape.frontends.torch.aten.slopes import with_slopes
from anyshape.frontends.torch.aten.table import translates
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.assertions import CheckAll
from anyshape.ops.pointwise import convert, where
from anyshape.ops.rules import replaced, require_equal, require_floating, require_same_dtype
from anyshape.shapes import require
from anyshape.tensor import DType, Tensor, result_type

_NONE, _MEAN, _SUM = range(3)  # ATen's numbers for `reduction`.


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.sum() if reduction == _SUM else losses.mean()


def _of_difference(name: str, x: Tensor, target: Tensor, reduction: int, loss: Callable[[Tensor], Tensor]) -> Tensor:
    dtype = result_type((x, target))
    require(dtype.is_floating_point, f"{name} needs a floating-point tensor, not {dtype}", error=DTypeError)
    return convert(_reduced(loss(convert(x, dtype.arithmetic) - convert(target, dtype.arithmetic)), reduction), dtype)


@translates("mse_loss")
def _squared_error(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _of_difference("mse_loss", x, target, reduction, lambda error: error * error)


@translates("huber_loss")
def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    require(delta > 0, "the delta of huber_loss must be positive, not {}", delta, error=ArgumentError)
    return _of_difference(
        "huber_loss", x, target, reduction, lambda e: where(abs(e) < delta, e * e / 2, (abs(e) - delta / 2) * delta)
    )


@translates("smooth_l1_loss")
def _smooth_l1(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    require(beta >= 0, "the beta of smooth_l1_loss cannot be negative, but is {}", beta, error=ArgumentError)
    return _of_difference(
        "smooth_l1_loss", x, target, reduction, lambda e: where(abs(e) < beta, e * e / (2 * beta), abs(e) - beta / 2)
    )


@translates("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, positive_weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    require_floating("binary_cross_entropy_with_logits", target)
    x, wanted = convert(x, x.dtype.arithmetic), convert(target, target.dtype.arithmetic)
    surprise = -log_sigmoid(x) if positive_weight is None else -log_sigmoid(x) * ((positive_weight - 1) * wanted + 1)
    losses = (1 - wanted) * x + surprise
    return convert(_reduced(losses if weight is None else losses * weight, reduction), target.dtype)


def _class_axis(x: Tensor) -> int:
    require(x.ndim > 0, "a loss over classes needs a tensor with at least one axis")
    return min(1, x.ndim - 1)


def _weighted(scores: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return scores
    axis = _class_axis(scores)
    classes = scores.sizes[axis]
    require_equal(weight.sizes, (classes,), "{} classes cannot have weights of shape {}", classes, weight.sizes)
    return scores * weight.view([classes, *[1] * (scores.ndim - axis - 1)])


def _of_classes(scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Any, smoothing: float) -> Tensor:
    """`scores` are the logarithms of probabilities."""
    axis = _class_axis(scores)
    if target.dtype not in (DType.int64, DType.uint8):
        raise DTypeError(f"the classes of a target must be int64 or uint8, not {target.dtype}")
    target = convert(target, DType.int64)
    if scores.ndim == 1 and target.ndim == 1:
        target = target.reshape(())
    message = "scores of shape {} cannot have a target of shape {}"
    require_equal(target.sizes, replaced(scores.sizes, axis), message, scores.sizes, target.sizes)
    counts = target != ignored
    classes = where(counts, target, 0)
    scores = _weighted(scores, weight)
    losses = -scores.gather(axis, classes.unsqueeze(axis)).squeeze(axis)
    if smoothing:
        losses = losses * (1 - smoothing) - scores.mean(axis) * smoothing
    losses = where(counts, losses, 0)
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    return losses.sum() / (counts if weight is None else where(counts, weight[classes], 0)).sum(dtype=scores.dtype)


@translates("nll_loss_nd")
def _negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = _MEAN, ignored: Any = -100
) -> Tensor:
    require_floating("nll_loss", x)
    return in_floats(x, lambda x: _of_classes(x, target, weight, reduction, ignored, 0))


@translates("cross_entropy_loss")
def _cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = _MEAN, ignored: Any = -100, smoothing: float = 0
) -> Tensor:
    require_floating("cross_entropy", x)
    require(smoothing <= 1, "label_smoothing cannot exceed 1, but is {}", smoothing, error=ArgumentError)
    smoothing, axis = max(smoothing, 0), _class_axis(x)
    scores = convert(x, x.dtype.arithmetic).log_softmax(axis)
    if not target.dtype.is_floating_point:
        return convert(_of_classes(scores, target, weight, reduction, ignored, smoothing), x.dtype)
    message = "scores of shape {} cannot have probabilities of shape {} as their target"
    require_equal(target.sizes, x.sizes, message, x.sizes, target.sizes)
    require(ignored < 0, "a target of probabilities has no class to ignore", error=ArgumentError)
    if smoothing:
        target = target * (1 - smoothing) + target.new_full((), smoothing).div(x.sizes[axis])
    loss = _reduced(-(_weighted(scores, weight) * target).sum(axis), reduction)
    if reduction == _MEAN:  # Eager's mean is NaN where there are no classes.
        loss = where(loss.new_full((), x.sizes[axis]) == 0, math.nan, loss)
    return convert(loss, result_type((x, target)))


# As in PyTorch, the logarithms are at least -100, and the slope is that of a probability of at least 1e-12.
_cross_entropy_of = with_slopes(
    lambda p, wanted: (wanted - 1) * (-p).log1p().clamp_min(-100) - wanted * p.log().clamp_min(-100),
    lambda p, wanted: (p - wanted) / (p * (1 - p)).clamp_min(1e-12),
    lambda p, wanted: (-p).log1p() - p.log(),
)


@translates("binary_cross_entropy")
def _binary_cross_entropy_of_probabilities(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    require_floating("binary_cross_entropy", x)
    require_same_dtype("binary_cross_entropy", x, target)
    require_equal(x.sizes, target.sizes, "probabilities of shape {} have a target of shape {}", x.sizes, target.sizes)
    for name, values in ("input", x), ("target", target):
        CheckAll.operator((values >= 0) & (values <= 1), f"the {name} of binary_cross_entropy must lie between 0 and 1")
    p, wanted = convert(x, x.dtype.arithmetic), convert(target, x.dtype.arithmetic)
    losses = _cross_entropy_of(p, wanted)
    return convert(_reduced(losses if weight is None else losses * weight, reduction), x.dtype)


@translates("soft_margin_loss")
def _soft_margin(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    require_floating("soft_margin_loss", x)
    return in_floats(x, lambda x: _reduced((-x * target).exp().log1p(), reduction))
