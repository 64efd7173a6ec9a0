"""ATen operators in terms of ours. One that is not here is decomposed by PyTorch, if it can be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes

from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.ops.arithmetic import clamp, in_floats
from anyshape.ops.creation import filled
from anyshape.ops.matmul import matmul
from anyshape.ops.pointwise import where
from anyshape.ops.rules import require_broadcasts_to, require_same_dtype
from anyshape.shapes import eq, require
from anyshape.tensor import DType, Tensor
from anyshape.tensor.core import named_operator, needs_data

Translation = Callable[..., Any]

# Ours have the same arguments in the same order.
_SAME = """
    abs add all amax amin any arange argmax argmin bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil chunk clamp
    clone contiguous cos detach div elu empty empty_like eq erf exp expm1 eye flatten flip floor floor_divide fmod full
    full_like ge gelu gt index index_select isfinite isinf isnan le leaky_relu linear log log1p log2 log_softmax
    logical_and logical_not logical_or logical_xor logsumexp lt masked_fill matmul maximum mean minimum mul narrow ne
    neg new_empty new_full new_ones new_zeros ones ones_like permute pow prod reciprocal relu remainder repeat reshape
    rms_norm roll round rsqrt select sigmoid sign silu sin slice softmax softplus split split_with_sizes sqrt square
    squeeze stack sub sum tanh transpose tril triu trunc unbind unflatten unsqueeze view zeros zeros_like
    fill_ zero_ std.correction var.correction where.self where.Scalar where.ScalarSelf where.ScalarOther
"""
_RENAMED = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "_unsafe_view": "reshape",
    "lift_fresh": "clone",  # What torch.tensor() makes may be written to.
    "max.default": "amax",
    "max.other": "maximum",
    "min.default": "amin",
    "min.other": "minimum",
    "clamp_min": "clamp",
}

TRANSLATIONS: dict[str, Translation] = {
    name: named_operator(f"anyshape::{_RENAMED.get(name, name.partition('.')[0])}")
    for name in (*_SAME.split(), *_RENAMED)
}


def translates(*names: str) -> Callable[[Translation], Translation]:
    """Each name is an operator with all its overloads, or `operator.overload`."""

    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register


def _ours(name: str) -> Translation:
    return named_operator(f"anyshape::{name}")


TRANSLATIONS.update(
    {
        "alias": lambda x: x.view(x.sizes),
        "expand": lambda x, size, implicit=False: x.expand(size),
        "t": lambda x: x.transpose(0, -1) if x.ndim <= 2 else x.permute(1, 0),
        "gather": lambda x, dim, index, sparse_grad=False: x.gather(dim, index),
        "embedding": lambda weight, indices, *for_backward: _ours("embedding")(weight, indices),
        "layer_norm": lambda *args: _ours("layer_norm")(*args[:5]),
        "copy_": lambda x, source, non_blocking=False: x.copy_(source),
        "rsub": lambda x, other, alpha=1: _ours("sub")(other, x, alpha=alpha),
        "clamp_max": lambda x, high: clamp(x, None, high),
        "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high).to(x.dtype),
        "hardsigmoid": lambda x: in_floats(x, lambda x: clamp(x + 3, 0, 6) / 6),
        "hardswish": lambda x: in_floats(x, lambda x: x * clamp(x + 3, 0, 6) / 6),
        "mish": lambda x: in_floats(x, lambda x: x * x.softplus().tanh()),
        "log_sigmoid": lambda x: in_floats(x, lambda x: clamp(x, None, 0) - (-abs(x)).exp().log1p()),
        "glu": lambda x, dim=-1: _gated(*x.unflatten(dim, (2, -1)).unbind(dim if dim >= 0 else dim - 1)),
        "addcmul": lambda x, first, second, value=1: x + value * first * second,
        "addcdiv": lambda x, first, second, value=1: x + value * first / second,
        "constant_pad_nd": lambda x, pad, value=0: x.pad(pad, value=value),
        "scalar_tensor": lambda value, **options: _ours("full")((), value, **{"dtype": DType.float32, **options}),
        "max.dim": lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
        "min.dim": lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
        "var_mean.correction": lambda x, dim=None, correction=None, keepdim=False: (
            x.var(dim, correction=correction, keepdim=keepdim),
            x.mean(dim, keepdim),
        ),
        "linalg_vector_norm": lambda x, p=2, dim=None, keepdim=False, dtype=None: x.to(dtype=dtype).norm(
            p, dim, keepdim
        ),
        "to.dtype": lambda x, dtype, non_blocking=False, copy=False, *_: x.to(dtype=dtype, copy=copy),
        "to.device": lambda x, device, dtype, non_blocking=False, copy=False, *_: x.to(device, dtype, copy=copy),
        "to.other": lambda x, other, non_blocking=False, copy=False, *_: x.to(other, copy=copy),
        "to.dtype_layout": lambda x, non_blocking=False, **options: x.to(**options),
        "_to_copy": lambda x, non_blocking=False, **options: x.to(copy=True, **options),
    }
)


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


@translates("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
def _python_value(*args: Any, **kwargs: Any) -> None:
    raise needs_data("turning a tensor into a Python value")


@translates("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    require(0 <= p <= 1, "the probability of dropout must lie between 0 and 1, not {}", p, error=ArgumentError)
    if train and p:
        raise UnsupportedError(
            "the operator dropout is not supported in training mode", fix="call .eval() on the model"
        )
    return x


@translates("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    p: float = 0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    return _ours("scaled_dot_product_attention")(
        _dropout(query, p, True), key, value, mask, is_causal=causal, **options
    )


@translates("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    if training:
        raise UnsupportedError(
            "the operator batch_norm is not supported in training mode", fix="call .eval() on the model"
        )
    return x.batch_norm(mean, variance, weight, bias, eps=eps)


@translates("pad")
def _pad(x: Tensor, pad: list[Any], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode != "constant":
        raise UnsupportedError(f"the operator pad is not supported in the mode {mode!r}")
    return x.pad(pad, value=value or 0)


@translates("nan_to_num")
def _nan_to_num(x: Tensor, nan: float | None = None, high: float | None = None, low: float | None = None) -> Tensor:
    if not x.dtype.is_floating_point:
        return x.clone()
    largest = float(ml_dtypes.finfo(x.dtype.numpy).max)
    replacement = where(x > 0, filled((), largest if high is None else high, x.dtype), -largest if low is None else low)
    return where(x.isnan(), nan or 0, where(x.isinf(), replacement, x))


def _product_of_rank(name: str, left_rank: int, right_rank: int) -> Translation:
    def multiply(left: Tensor, right: Tensor) -> Tensor:
        message = f"{name} cannot multiply tensors of shapes {{}} and {{}}"
        require((left.ndim, right.ndim) == (left_rank, right_rank), message, left.sizes, right.sizes)
        require(left_rank < 3 or eq(left.sizes[0], right.sizes[0]), message, left.sizes, right.sizes)
        return matmul(left, right)

    return multiply


def _added_to_product(multiply: Translation) -> Translation:
    def add(x: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
        require_same_dtype("a matrix product", x, left, right)
        result = multiply(left, right) if alpha == 1 else multiply(left, right) * alpha
        require_broadcasts_to(x.sizes, result.sizes, "a bias")
        return result if beta == 0 else result.add(x, alpha=beta)

    return add


for _name, _adding, _ranks in ("mm", "addmm", (2, 2)), ("bmm", "baddbmm", (3, 3)), ("mv", "addmv", (2, 1)):
    TRANSLATIONS[_name] = _product_of_rank(_name, *_ranks)
    TRANSLATIONS[_adding] = _added_to_product(TRANSLATIONS[_name])
TRANSLATIONS["dot"] = _product_of_rank("dot", 1, 1)
