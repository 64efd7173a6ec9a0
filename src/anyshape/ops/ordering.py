"""Sorting, and the operators that are made of it."""

from __future__ import annotations

from anyshape.ops.definition import composite
from anyshape.ops.rules import axis_of
from anyshape.ops.sequential import Order
from anyshape.tensor import Tensor


@composite("anyshape::argsort(Tensor x, int dim=-1, bool descending=False, *, bool stable=False) -> Tensor")
def argsort(x: Tensor, dim: int, descending: bool, stable: bool) -> Tensor:
    """It is always stable."""
    axis, vector = axis_of(dim, x.ndim), x.detach() if x.ndim else x.detach().view(1)
    return Order.operator(vector, axis, descending, vector.sizes[axis]).view(x.sizes)
