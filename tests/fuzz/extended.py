"""PyTorch has nothing wider than float64. So NumPy's long double takes those of its operators that hold long sums."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def _product(_, left, right):
    return left @ right


def _softmax(weights, x, axis, *_):
    return weights / weights.sum(axis, keepdims=True)


def _softmax_backward(_, gradient, weights, axis, dtype):
    mean = (gradient * weights).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True)
    return weights * (gradient - mean)


def _vector_norm(result, x, order=2, axes=None, *_):
    if order not in (1, 2):
        return result
    return (np.abs(x) ** order).sum(tuple(axes) if axes else None).reshape(result.shape) ** (1 / order)


def _batch_norm(result, x, weight, bias, means, variances, is_training, momentum, eps):
    if not is_training:
        return result
    others = 0, *range(2, x.ndim)
    standard = np.moveaxis((x - x.mean(others, keepdims=True)) / np.sqrt(x.var(others, keepdims=True) + eps), 1, -1)
    return np.moveaxis(standard * (1 if weight is None else weight) + (0 if bias is None else bias), -1, 1)


# Each takes eager's first result, and then the arguments.
_FORMULAS = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten._softmax.default: _softmax,
    aten._safe_softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.native_batch_norm.default: _batch_norm,
}


def _long(x):
    return x.detach().numpy().astype(np.longdouble) if isinstance(x, torch.Tensor) else x


class ExtendedPrecision(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or it imports Dynamo, which takes seconds.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        first = results[0] if isinstance(results, tuple) else results
        if operator in _FORMULAS and first.dtype is torch.float64 and first.numel() and args[0].dim():
            with np.errstate(all="ignore"):
                better = torch.tensor(np.array(_FORMULAS[operator](*map(_long, (first, *args))), np.float64))
            first.copy_(better.where(better.isfinite(), first))
        return results
