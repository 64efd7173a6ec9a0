"""Matrix products and distances."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, same_as_ours, translates
from anyshape.ops.einsum import einsum, tensordot
from anyshape.ops.rules import require_same_dtype
from anyshape.shapes import eq, require
from anyshape.tensor import Tensor

same_as_ours("addmm.default baddbmm.default bmm.default dot linear matmul mm.default mv")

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
    return (x.unsqueeze(-2) - other.unsqueeze(-3)).norm(p, -1)


@translates("addmv.default")
def _addmv(x: Tensor, matrix: Tensor, vector: Tensor, **factors: Any) -> Tensor:
    return ours("addmm")(x.unsqueeze(-1), matrix, vector.unsqueeze(-1), **factors).squeeze(-1)
