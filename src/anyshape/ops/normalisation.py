"""Softmax and the norms. Softmax, log-softmax and standardise are primitives, so that each has its own derivative."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.errors import DTypeError
from anyshape.ops.arithmetic import in_floats, widened
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.pointwise import convert
from anyshape.ops.reductions import largest_over, mean_over, sum_over
from anyshape.ops.rules import axes_of, require_equal, require_floating, require_same_dtype
from anyshape.shapes import require
from anyshape.tensor import Array, DType, Sizes, Tensor, TensorType, Typed, convert_array


class _OverAxes(Primitive):
    pattern = Pattern.DECOMPOSED

    def shape(self, x: Typed, *args: Any) -> TensorType:
        require_floating(str(self), x)
        return TensorType(x.sizes, x.dtype)


def _below_peak(x: Array, axes: tuple[int, ...]) -> Array:
    x = convert_array(x, DType.float64)
    return x - x.max(axes, keepdims=True, initial=-np.inf)


@primitive("prim::softmax(Tensor x, int[] axes) -> Tensor")
class Softmax(_OverAxes):
    def reference(self, result: TensorType, x: Array, axes: tuple[int, ...]) -> Array:
        weights = np.exp(_below_peak(x, axes))
        return weights / weights.sum(axes, keepdims=True)

    def decompose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        def formula(x: Tensor) -> Tensor:
            weights = (x - largest_over(x, axes)).exp()
            return weights * (1 / sum_over(weights, axes))

        return in_floats(x, formula)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return widened(lambda gradient, weights: softmax_derivative(gradient, weights, axes), gradient, result)


def softmax_derivative(gradient: Tensor, weights: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Returns the gradient, less its rounded sum. That should be 0, and would swamp the slope of a weight near 1."""
    slopes = weights * (gradient - sum_over(gradient * weights, axes))
    return slopes - weights * sum_over(slopes, axes).nan_to_num(0.0, 0.0, 0.0)


@primitive("prim::log_softmax(Tensor x, int[] axes) -> Tensor")
class LogSoftmax(_OverAxes):
    def reference(self, result: TensorType, x: Array, axes: tuple[int, ...]) -> Array:
        shifted = _below_peak(x, axes)
        return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))

    def decompose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        def formula(x: Tensor) -> Tensor:
            shifted = x - largest_over(x, axes)
            return shifted - sum_over(shifted.exp(), axes).log()

        return in_floats(x, formula)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return gradient - result.exp() * sum_over(gradient, axes)


@primitive("prim::standardise(Tensor x, int[] axes, float eps) -> Tensor")
class Standardise(_OverAxes):
    def reference(self, result: TensorType, x: Array, axes: tuple[int, ...], eps: float) -> Array:
        x = convert_array(x, DType.float64)
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps) if x.size else x.copy()

    def decompose(self, x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
        def formula(x: Tensor) -> Tensor:
            centred = x - mean_over(x, axes)
            return centred * (mean_over(centred * centred, axes) + eps).rsqrt()

        return in_floats(x, formula)

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...], eps: float
    ) -> Tensor:
        centred = x - mean_over(x, axes)
        along_result = result * mean_over(gradient * result, axes)
        projected = gradient - mean_over(gradient, axes) - along_result
        return projected * (mean_over(centred * centred, axes) + eps).rsqrt()


@composite("anyshape::softmax(Tensor x, int dim, ScalarType? dtype=None) -> Tensor")
def softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return Softmax.operator(convert(x, dtype or x.dtype), axes_of([dim], x.ndim))


@composite("anyshape::log_softmax(Tensor x, int dim, ScalarType? dtype=None) -> Tensor")
def log_softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return LogSoftmax.operator(convert(x, dtype or x.dtype), axes_of([dim], x.ndim))


def _trailing_axes(name: str, x: Tensor, shape: Sizes, *parameters: Tensor | None) -> tuple[int, ...]:
    require_floating(name, x)
    require(len(shape) > 0, f"{name} needs at least one axis to normalise")
    message = f"{name} over a trailing shape of {{}} cannot take a tensor of shape {{}}"
    require_equal(x.sizes[-len(shape) :], shape, message, shape, x.sizes)
    for parameter in parameters:
        if parameter is not None:
            require_equal(parameter.sizes, shape, message, shape, parameter.sizes)
    return tuple(range(x.ndim - len(shape), x.ndim))


def require_parameter_dtypes(name: str, x: Tensor, *parameters: Tensor | None) -> None:
    require_same_dtype(name, *parameters)
    for parameter in parameters:
        if parameter is not None and parameter.dtype not in (x.dtype, x.dtype.arithmetic):
            raise DTypeError(f"{name} cannot apply {parameter.dtype} parameters to a {x.dtype} tensor")


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@composite(
    "anyshape::layer_norm(Tensor x, SymInt[1] normalized_shape, Tensor? weight=None, Tensor? bias=None,"
    " float eps=1e-05) -> Tensor"
)
def layer_norm(x: Tensor, shape: Sizes, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    axes = _trailing_axes("layer_norm", x, shape, weight, bias)
    require_parameter_dtypes("layer_norm", x, weight, bias)
    return in_floats(x, lambda x: _affine(Standardise.operator(x, axes, eps), weight, bias))


@composite("anyshape::rms_norm(Tensor x, SymInt[1] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor")
def rms_norm(x: Tensor, shape: Sizes, weight: Tensor | None, eps: float | None) -> Tensor:
    axes = _trailing_axes("rms_norm", x, shape, weight)
    eps = float(x.dtype.arithmetic.finfo.eps) if eps is None else eps
    return in_floats(x, lambda x: _affine(x * (mean_over(x * x, axes) + eps).rsqrt(), weight, None))


@composite(
    "anyshape::batch_norm(Tensor x, Tensor running_mean, Tensor running_var, Tensor? weight=None, Tensor? bias=None,"
    " *, float eps=1e-05) -> Tensor"
)
def batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Normalises with the running statistics, as in evaluation mode."""

    def per_channel(parameter: Tensor | None) -> Any:
        if parameter is None:
            return None
        message = "batch_norm with parameters of shape {} cannot take a tensor of shape {}"
        require_equal(parameter.sizes, x.sizes[1:2], message, parameter.sizes, x.sizes)
        return convert(parameter, x.dtype.arithmetic).view([*parameter.sizes, *[1] * (x.ndim - 2)])

    require_floating("batch_norm", x)
    require_parameter_dtypes("batch_norm", x, mean, variance, weight, bias)
    scale = _affine((per_channel(variance) + eps).rsqrt(), per_channel(weight), None)
    return in_floats(x, lambda x: _affine(x - per_channel(mean), scale, per_channel(bias)))
