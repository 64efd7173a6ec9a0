"""Loss functions."""

from __future__ import annotations

from anyshape.errors import ArgumentError, DTypeError
from anyshape.ops.definition import composite
from anyshape.ops.pointwise import where
from anyshape.ops.rules import replaced, require_equal, require_floating
from anyshape.shapes import require
from anyshape.tensor import DType, Tensor


def _reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ArgumentError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    return losses.sum() if reduction == "sum" else losses


@composite('anyshape::mse_loss(Tensor x, Tensor target, *, str reduction="mean") -> Tensor')
def mse_loss(x: Tensor, target: Tensor, reduction: str) -> Tensor:
    difference = x - target
    require_floating("mse_loss", difference)
    return _reduced(difference.square(), reduction)


@composite('anyshape::nll_loss(Tensor x, Tensor target, *, int ignore_index=-100, str reduction="mean") -> Tensor')
def nll_loss(x: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """Computes the negative log likelihood. The classes lie along the second axis, or along the only one."""
    require_floating("nll_loss", x)
    if target.dtype not in (DType.int64, DType.uint8):
        raise DTypeError(f"the classes of a loss must be int64 or uint8, not {target.dtype}")
    message = "scores of shape {} do not fit targets of shape {}"
    require(x.ndim > 0, message, x.sizes, target.sizes)
    axis = min(x.ndim - 1, 1)
    require_equal(replaced(x.sizes, axis), target.sizes, message, x.sizes, target.sizes)
    target = target.long()
    counts = target != ignore_index
    chosen = x.gather(axis, where(counts, target, 0).unsqueeze(axis)).squeeze(axis)
    return _reduced(where(counts, -chosen, 0), reduction, counts.sum())


@composite('anyshape::cross_entropy(Tensor x, Tensor target, *, int ignore_index=-100, str reduction="mean") -> Tensor')
def cross_entropy(x: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    return nll_loss(x.log_softmax(min(x.ndim - 1, 1)), target, ignore_index=ignore_index, reduction=reduction)
