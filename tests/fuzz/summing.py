"""Eager PyTorch with its matrix products summed one term at a time, from either end. Any order is right."""

from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class _InOrder(TorchDispatchMode):
    def __init__(self, step):
        super().__init__()
        self._step = step

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (aten.mm.default, aten.bmm.default) and args[0].is_floating_point():
            return self._product(*args).to(args[0].dtype)
        if operator is aten.addmm.default and args[0].is_floating_point() and not kwargs:
            return (self._product(*args[1:]) + args[0]).to(args[0].dtype)
        return operator(*args, **kwargs or {})

    def _product(self, left, right):
        wide = torch.promote_types(left.dtype, torch.float32)
        total = torch.zeros((*left.shape[:-1], right.shape[-1]), dtype=wide)
        for term in range(left.shape[-1])[:: self._step]:
            total += left[..., term, None].to(wide) * right[..., term, None, :].to(wide)
        return total


@contextmanager
def sums_in_order(is_reversed):
    with sdpa_kernel(SDPBackend.MATH), _InOrder(-1 if is_reversed else 1):
        yield
