"""Eager PyTorch with its matrix products summed one term at a time, which is as right as its own order."""

from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def _product(left, right):
    wide = torch.promote_types(left.dtype, torch.float32)
    total = torch.zeros((*left.shape[:-1], right.shape[-1]), dtype=wide)
    for column, row in zip(left.to(wide).unbind(-1), right.to(wide).unbind(-2), strict=True):
        total += column.unsqueeze(-1) * row.unsqueeze(-2)
    return total


class _InOrder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (aten.mm.default, aten.bmm.default) and args[0].is_floating_point():
            return _product(*args).to(args[0].dtype)
        if operator is aten.addmm.default and args[0].is_floating_point() and not kwargs:
            return (_product(*args[1:]) + args[0]).to(args[0].dtype)
        return operator(*args, **kwargs or {})


@contextmanager
def sums_in_order():
    with sdpa_kernel(SDPBackend.MATH), _InOrder():
        yield
