"""Matrix products and distances."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, ours, same_as_ours, translates
from anyshape.ops.arithmetic import widened
from anyshape.ops.einsum import einsum, tensordot
from anyshape.ops.joining import cat
from anyshape.ops.pointwise import where
from anyshape.ops.rules import axis_of, require_equal, require_same_dtype
from anyshape.ops.views import Slice
from anyshape.shapes import Size, eq, guard, is_negative, maximum, require
from anyshape.tensor import DType, Tensor

_MOST_MEASURED_DIRECTLY = 25  # Points. Between more, PyTorch finds Euclidean distances by a matmul.

same_as_ours("addmm.default baddbmm.default bmm.default dot linear matmul mm.default mv")

TRANSLATIONS["vdot"] = ours("dot")
TRANSLATIONS["einsum"] = lambda equation, tensors, path=None: einsum(equation, tensors)


@translates("tensordot")
def _tensordot(x: Tensor, other: Tensor, dims: list[int], other_dims: list[int]) -> Tensor:
    require_same_dtype("tensordot", x, other)
    return tensordot(x, other, dims, other_dims)


@translates("cdist")
def _distances(x: Tensor, other: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    message = "cdist cannot measure between shapes {} and {}, with p={}"
    require(min(x.ndim, other.ndim) >= 2 and p >= 0, message, x.sizes, other.sizes, p)
    require(eq(x.sizes[-1], other.sizes[-1]), message, x.sizes, other.sizes, p)
    require_same_dtype("cdist", x, other)
    is_euclidean, rows = p == 2 and x.dtype in (DType.float32, DType.float64), x.sizes[-2]
    by_product: Size = int(is_euclidean and compute_mode == 1)
    if is_euclidean and not compute_mode:  # PyTorch's rule, as a size, so that one program serves both sides of it.
        by_product = is_negative(_MOST_MEASURED_DIRECTLY - maximum(rows, other.sizes[-2]))
    if isinstance(by_product, int):
        return _by_product(x, other) if by_product else _directly(x, other, p)
    some, rest = (Slice.operator(x, x.ndim - 2, 0, rows * share, 1) for share in (by_product, 1 - by_product))
    return cat([_by_product(some, other), _directly(rest, other, p)], -2)


def _directly(x: Tensor, other: Tensor, p: float) -> Tensor:
    return (x.unsqueeze(-2) - other.unsqueeze(-3)).norm(p, -1)


def _by_product(x: Tensor, other: Tensor) -> Tensor:
    squares = (x * x).sum(-1, True) + (other * other).sum(-1).unsqueeze(-2) - (x @ other.transpose(-1, -2)) * 2
    return where(squares <= 0, 0, where(squares <= 0, 1, squares).sqrt())  # At zero there is no gradient.


@translates("addmv.default")
def _addmv(x: Tensor, matrix: Tensor, vector: Tensor, **factors: Any) -> Tensor:
    return ours("addmm")(x.unsqueeze(-1), matrix, vector.unsqueeze(-1), **factors).squeeze(-1)


@translates("pdist")
def _distances_within(x: Tensor, p: float = 2) -> Tensor:
    require(x.ndim == 2 and p >= 0, "pdist cannot measure within shape {}, with p={}", x.sizes, p)
    one, other = ours("triu_indices")(x.sizes[0], x.sizes[0], 1).unbind(0)
    return (x[one] - x[other]).norm(p, -1)


@translates("addr.default")
def _addr(x: Tensor, column: Tensor, row: Tensor, **factors: Any) -> Tensor:
    require(column.ndim == row.ndim == 1, "addr needs two vectors, not shapes {} and {}", column.sizes, row.sizes)
    if not x.dtype is column.dtype is row.dtype is not DType.bool:
        raise NotTranslated
    return ours("addmm")(x, column.unsqueeze(1), row.unsqueeze(0), **factors)


@translates("addbmm.default")
def _addbmm(x: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    message = "addbmm cannot multiply shapes {} and {}"
    require(left.ndim == right.ndim == 3, message, left.sizes, right.sizes)
    require_equal(left.sizes[::2], right.sizes[:2], message, left.sizes, right.sizes)
    return ours("addmm")(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@translates("linalg_cross")
def _cross(x: Tensor, other: Tensor, dim: int = -1) -> Tensor:
    message = "cross needs vectors of 3 along dimension {}, not shapes {} and {}"
    require(x.ndim == other.ndim > 0, message, dim, x.sizes, other.sizes)
    axis = axis_of(dim, x.ndim)
    require_equal((x.sizes[axis], other.sizes[axis]), (3, 3), message, dim, x.sizes, other.sizes)
    require_same_dtype("cross", x, other)
    return widened(lambda a, b: a.roll(2, axis) * b.roll(1, axis) - a.roll(1, axis) * b.roll(2, axis), x, other)


@translates("cross")
def _cross_along_any(x: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    dim = next((axis for axis, size in enumerate(x.sizes) if guard(eq(size, 3))), -1) if dim is None else dim
    return _cross(x, other, dim)


@translates("bilinear")
def _bilinear(x: Tensor, other: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    message = "bilinear cannot take shapes {} and {} with a weight of shape {}"
    shapes = x.sizes, other.sizes, weight.sizes
    require(x.ndim > 0 and other.ndim > 0 and weight.ndim == 3, message, *shapes)
    require_equal((*x.sizes, other.sizes[-1]), (*other.sizes[:-1], *weight.sizes[1:]), message, *shapes)
    result = einsum("...i,oij,...j->...o", [x, weight, other])
    if bias is None:
        return result
    require_equal(bias.sizes, weight.sizes[:1], "bilinear cannot add a bias of shape {}", bias.sizes)
    return result + bias


@translates("linalg_multi_dot")
def _multi_dot(tensors: list[Tensor]) -> Tensor:
    """Translates only a pair. The best order for more depends on their sizes, and PyTorch finds it at each call."""
    if len(tensors) != 2 or any(x.ndim not in (1, 2) for x in tensors):
        raise NotTranslated
    return tensors[0] @ tensors[1]


@translates("linalg_matrix_power")
def _matrix_power(x: Tensor, count: int) -> Tensor:
    if count < 0:
        raise NotTranslated
    require(x.ndim >= 2 and eq(*x.sizes[-2:]), "matrix_power needs square matrices, not shape {}", x.sizes)
    if count < 2:
        return (x if count else ours("eye")(x.sizes[-1], dtype=x.dtype).expand(x.sizes)).clone()
    root = _matrix_power(x, count // 2)
    return root @ root @ x if count % 2 else root @ root
