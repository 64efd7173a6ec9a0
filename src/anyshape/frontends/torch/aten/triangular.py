"""Triangular systems, as the chunks of a linear attention solve them."""

from __future__ import annotations

from anyshape.frontends.torch.aten.table import NotTranslated, ours, translates
from anyshape.ops.loops import Tensors, scan
from anyshape.ops.rules import broadcast, require_same_dtype
from anyshape.shapes import assume, eq, gt, require
from anyshape.tensor import DType, Tensor


@translates("linalg_solve_triangular")
def _solve(matrix: Tensor, known: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """By substitution: each step finds one row, and takes its share out of the others."""
    message = "solve_triangular cannot take shapes {} and {}"
    require(min(matrix.ndim, known.ndim) >= 2, message, matrix.sizes, known.sizes)
    if not left:
        return _solve(matrix.mT, known.mT, not upper, True, unitriangular).mT
    size = matrix.sizes[-1]
    for other in matrix.sizes[-2], known.sizes[-2]:
        require(eq(size, other), message, matrix.sizes, known.sizes)
    require_same_dtype("solve_triangular", matrix, known)
    if matrix.dtype not in (DType.float32, DType.float64) or not assume(gt(size, 0)):
        raise NotTranslated

    def substitute(carried: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        (rest,), (number, column, pivot) = carried, items
        row = rest.index_select(-2, number)
        row = row if unitriangular else row / pivot[..., None, None]
        return [rest - column.unsqueeze(-1) * row], [row.squeeze(-2)]

    known = known.expand([*broadcast(matrix.sizes[:-2], known.sizes[:-2]), *known.sizes[-2:]])
    columns, pivots = matrix.movedim(-1, 0), matrix.diagonal(0, -2, -1).movedim(-1, 0)
    return scan(substitute, [known], [ours("arange")(size).unsqueeze(1), columns, pivots], upper)[1][0].movedim(0, -2)
