"""Matrix products and distances."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, Translation, ours, same_as_ours, translates
from anyshape.ops.einsum import einsum, tensordot
from anyshape.ops.pointwise import convert
from anyshape.ops.rules import require_broadcasts_to, require_same_dtype
from anyshape.shapes import eq, require
from anyshape.tensor import Tensor

same_as_ours("bmm.default dot linear matmul mm.default mv")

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


def _added_to_product(multiply: Translation) -> Translation:
    def add(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        require_same_dtype("a matrix product", x, left, right)
        if not x.dtype.is_floating_point:
            beta, alpha = int(beta), int(alpha)
        result = multiply(convert(left, x.dtype.arithmetic), convert(right, x.dtype.arithmetic))
        result = result if alpha == 1 else result * alpha
        require_broadcasts_to(x.sizes, result.sizes, "a bias")
        return convert(result if beta == 0 else result.add(x, alpha=beta), x.dtype)

    return add


# Their other overloads take a dtype for the result.
for _adding, _name in ("addmm", "mm"), ("baddbmm", "bmm"), ("addmv", "mv"):
    TRANSLATIONS[f"{_adding}.default"] = _added_to_product(ours(_name))
