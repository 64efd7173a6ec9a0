"""Reductions, and the operators that would hand a tensor's value to Python."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from anyshape.errors import ArgumentError, DTypeError
from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, ours, same_as_ours, translates
from anyshape.ops.arithmetic import in_floats, widened
from anyshape.ops.pointwise import where
from anyshape.ops.rules import axis_of, broadcast, require_floating
from anyshape.shapes import all_of, assume, eq, guard, require
from anyshape.tensor import DType, Tensor, result_type

same_as_ours(
    "all amax amin any argmax argmin count_nonzero cumsum.default "
    "log_softmax logsumexp mean prod softmax std.correction sum "
    "trace var.correction"
)


def _with_mean(spread: str, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return ours(spread)(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@translates("equal")
def _equal(x: Tensor, other: Tensor) -> bool:
    is_alike = x.ndim == other.ndim and all_of(*map(eq, x.sizes, other.sizes))
    return (assume(is_alike) or guard(is_alike)) and bool((x == other).all())


TRANSLATIONS |= {
    "max.default": ours("amax"),
    "min.default": ours("amin"),
    "max.dim": lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    "min.dim": lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    "aminmax": lambda x, dim=None, keepdim=False: (x.amin(dim, keepdim), x.amax(dim, keepdim)),
    "var_mean.correction": partial(_with_mean, "var"),
    "std_mean.correction": partial(_with_mean, "std"),
    "dist": lambda x, other, p=2: (x - other).norm(p),
    "item": Tensor.item,
    "_local_scalar_dense": Tensor.item,
    "is_nonzero": Tensor.__bool__,
    "allclose": Tensor.allclose,
}


@translates("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
def _norm(x: Tensor, p: Any = None, dim: Any = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return x.to(dtype=dtype).norm(2 if p is None else p, dim, keepdim)


@translates("linalg_matrix_norm")
def _matrix_norm(
    x: Tensor, order: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if order not in ("fro", 1, -1, math.inf, -math.inf) or x.ndim < 2 or len(dim) != 2:
        raise NotTranslated  # The others need singular values.
    if order == "fro":
        return _norm(x, 2, dim, keepdim, dtype)
    summed, compared = dim if abs(order) == 1 else reversed(dim)
    sums = _norm(x, 1, [summed], True, dtype)
    if order > 0:  # An empty matrix has a norm of zero.
        sums = sums.transpose(compared, -1).pad([0, 1]).transpose(compared, -1)
    return (sums.amax if order > 0 else sums.amin)(dim, keepdim)


@translates("renorm")
def _renorm(x: Tensor, p: Any, dim: int, most: Any) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        norms = x.norm(p, [axis for axis in range(x.ndim) if axis != axis_of(dim, x.ndim)], True)
        return x * where(norms > most, most / (norms + 1e-7), 1)

    require_floating("renorm", x)
    require(x.ndim > 1, "renorm needs at least two axes, not shape {}", x.sizes)
    require(p > 0 and most >= 0, "renorm needs p > 0 and maxnorm >= 0, not {} and {}", p, most, error=ArgumentError)
    return in_floats(x, formula)


@translates("cosine_similarity")
def _cosine_similarity(x: Tensor, other: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        x = x.expand(sizes)
        length = x.norm(2, dim, True)
        return x / where(length < eps, length - length.detach() + eps, length)  # The gradient passes the floor.

    sizes = broadcast(x.sizes, other.sizes)
    require(result_type((x, other)).is_floating_point, "cosine_similarity needs floats", error=DTypeError)
    require(eps >= 0, "the eps of cosine_similarity cannot be negative, but is {}", eps, error=ArgumentError)
    return widened(lambda x, other: (unit(x) * unit(other)).sum(dim), x, other)


@translates("nansum")
def _nansum(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype)


@translates("nanmean")
def _nanmean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    require_floating("nanmean", x)
    return _nansum(x, dim, keepdim, dtype) / (x == x).sum(dim, keepdim)
