"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anyshape.errors import ArgumentError
from anyshape.ops import pointwise
from anyshape.ops.arithmetic import clamp, in_floats, logaddexp
from anyshape.ops.definition import composite
from anyshape.ops.pointwise import mul, where
from anyshape.ops.rules import require_floating, require_not_bool
from anyshape.tensor import Tensor


@composite("anyshape::relu(Tensor x) -> Tensor")
def relu(x: Tensor) -> Tensor:
    require_not_bool("relu", x.dtype)
    return where(x <= 0, 0, x)  # Not maximum, whose gradient at zero is a half.


def _activation(name: str, x: Tensor, formula: Callable[[Tensor], Tensor]) -> Tensor:
    require_floating(name, x)
    return in_floats(x, formula)


@composite("anyshape::silu(Tensor x) -> Tensor")
def silu(x: Tensor) -> Tensor:
    return _activation("silu", x, lambda x: x * pointwise.sigmoid(x))


@composite('anyshape::gelu(Tensor x, *, str approximate="none") -> Tensor')
def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return _activation("gelu", x, lambda x: x * 0.5 * (1 + pointwise.erf(x * math.sqrt(0.5))))
    if approximate != "tanh":
        raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    scale = math.sqrt(2 / math.pi)
    return _activation("gelu", x, lambda x: x * 0.5 * (1 + pointwise.tanh((x + x * x * x * 0.044715) * scale)))


@composite("anyshape::leaky_relu(Tensor x, Scalar negative_slope=0.01) -> Tensor")
def leaky_relu(x: Tensor, negative_slope: Any) -> Tensor:
    return _activation("leaky_relu", x, lambda x: where(x > 0, x, mul(x, negative_slope)))


@composite("anyshape::elu(Tensor x, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor")
def elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Tensor:
    return _activation(
        "elu",
        x,
        lambda x: mul(where(x > 0, x, mul(pointwise.expm1(mul(clamp(x, None, 0), input_scale)), alpha)), scale),
    )


@composite("anyshape::softplus(Tensor x, float beta=1.0, float threshold=20.0) -> Tensor")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return _activation(
        "softplus", x, lambda x: where(x * beta > threshold, x, clamp(x * beta, None, threshold).exp().log1p() / beta)
    )


@composite("anyshape::mish(Tensor x) -> Tensor")
def mish(x: Tensor) -> Tensor:
    return _activation("mish", x, lambda x: x * softplus(x).tanh())


@composite("anyshape::logsigmoid(Tensor x) -> Tensor")
def logsigmoid(x: Tensor) -> Tensor:
    return _activation("logsigmoid", x, lambda x: -logaddexp(x.new_zeros(()), -x))


def _ramp(x: Tensor) -> Tensor:
    return where(x <= -3, 0, where(x >= 3, 6, x + 3))  # Not clamp, which has a slope at its bounds.


@composite("anyshape::hardsigmoid(Tensor x) -> Tensor")
def hardsigmoid(x: Tensor) -> Tensor:
    return _activation("hardsigmoid", x, lambda x: _ramp(x) / 6)


@composite("anyshape::hardswish(Tensor x) -> Tensor")
def hardswish(x: Tensor) -> Tensor:
    return _activation("hardswish", x, lambda x: x * _ramp(x) * (1 / 6))  # A division would be most of its time.
