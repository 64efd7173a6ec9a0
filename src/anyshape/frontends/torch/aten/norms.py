"""Layers that normalise, with the statistics that they return or keep."""

from __future__ import annotations

from functools import partial
from itertools import compress
from typing import Any

from anyshape.errors import ArgumentError
from anyshape.frontends.torch.aten.slopes import with_gradients
from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, ours, same_as_ours, size_of, translates
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.normalisation import Standardise, require_parameter_dtypes
from anyshape.ops.pointwise import convert, div, greater, where
from anyshape.ops.reductions import mean_over, sum_over
from anyshape.ops.rules import axis_of, require_equal, require_floating
from anyshape.shapes import eq, floor_div, gt, guard, mod, product, require
from anyshape.tensor import Tensor

same_as_ours("rms_norm")

TRANSLATIONS["layer_norm"] = lambda *args: ours("layer_norm")(*args[:5])


def _require_one_per_channel(name: str, x: Tensor, parameter: Tensor) -> None:
    message = f"{name} with parameters of shape {{}} cannot take a tensor of shape {{}}"
    require_equal(parameter.sizes, x.sizes[1:2], message, parameter.sizes, x.sizes)


def _along_channels(x: Tensor, parameter: Tensor) -> Tensor:
    return parameter.view([*parameter.sizes, *[1] * (x.ndim - 2)])


def _per_channel(name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    for parameter, apply in (weight, ours("mul")), (bias, ours("add")):
        if parameter is not None:
            _require_one_per_channel(name, x, parameter)
            x = apply(x, _along_channels(x, parameter))
    return x


def _over_batch(x: Tensor, axes: tuple[int, ...], eps: float, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Each sum is a pass over memory. The backward reads the forward's, and its own two serve all three gradients."""

    def gradients_of(gradient: Tensor, x: Tensor, *others: Tensor) -> list[Tensor]:
        *parameters, standard, scale = others
        of_weight, of_bias = sum_over(gradient * standard, axes), sum_over(gradient, axes)
        count = product(x.sizes[axis] for axis in axes)
        scale = scale * _along_channels(x, parameters[0]) if present[0] else scale
        found = [convert(total.flatten(), parameters[0].dtype) for total in compress((of_weight, of_bias), present)]
        return [(gradient - div(of_bias, count) - standard * div(of_weight, count)) * scale, *found]

    present, centred = (weight is not None, bias is not None), x - mean_over(x, axes)
    standard = centred * (scale := (mean_over(centred * centred, axes) + eps).rsqrt())
    inputs = [x, *(parameter for parameter in (weight, bias) if parameter is not None)]
    return with_gradients(_per_channel("batch_norm", standard, weight, bias), inputs, gradients_of, standard, scale)


def _update_running(name: str, x: Tensor, axes: list[int], mean: Any, variance: Any, momentum: float) -> None:
    """Updates the running statistics, unless the batch is empty."""
    values = convert(x.detach(), x.dtype.arithmetic)
    for running, found in (mean, values.mean(axes, True)), (variance, values.var(axes, keepdim=True)):
        if running is not None:
            _require_one_per_channel(name, x, running)
            moved = found.mean(0).flatten() * momentum + running * (1 - momentum)
            running.copy_(where(greater(product(x.sizes), 0), moved, running))


def _channel_norm(name: str, batch_axes: list[int], x: Tensor, weight: Any, bias: Any, *options: Any) -> Tensor:
    mean, variance, from_input, momentum, eps, _ = options
    if x.ndim == 1 and guard(eq(x.sizes[0], 0)):
        return x.clone()
    if not from_input:
        has_both = mean is not None and variance is not None
        require(has_both, f"{name} needs a running mean and variance in evaluation", error=ArgumentError)
        return x.batch_norm(mean, variance, weight, bias, eps=eps)
    require_floating(name, x)
    require_parameter_dtypes(name, x, weight, bias, *((mean, variance) if batch_axes else ()))
    axes = [*batch_axes, *range(2, x.ndim)]
    if batch_axes:
        result = in_floats(x, lambda x: _over_batch(x, tuple(axes), eps, weight, bias))
    else:
        result = in_floats(x, lambda x: _per_channel(name, Standardise.operator(x, axes, eps), weight, bias))
    _update_running(name, x, axes, mean, variance, momentum)
    return result


TRANSLATIONS["batch_norm"] = partial(_channel_norm, "batch_norm", [0])
TRANSLATIONS["instance_norm"] = partial(_channel_norm, "instance_norm", [])


def _in_groups(x: Tensor, groups: Any) -> Tensor:
    groups = size_of(groups)
    message = "group_norm cannot make {} groups of the channels of shape {}"
    require(x.ndim >= 2 and gt(groups, 0), message, groups, x.sizes)
    require(eq(mod(x.sizes[1], groups), 0), message, groups, x.sizes)
    return x.reshape(x.sizes[0], groups, floor_div(x.sizes[1], groups) * product(x.sizes[2:]))


@translates("group_norm")
def _group_norm(x: Tensor, groups: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: bool) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        standard = Standardise.operator(_in_groups(x, groups), [2], eps).view(x.sizes)
        return _per_channel("group_norm", standard, weight, bias)

    require_floating("group_norm", x)
    require_parameter_dtypes("group_norm", x, weight, bias)
    return in_floats(x, formula)


def _statistics(x: Tensor, axes: list[int], eps: float, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Returns the mean and 1 / std. Half precision is declined, since there their dtype depends on the device."""
    if x.dtype is not x.dtype.arithmetic:
        raise NotTranslated
    x, is_empty = x.detach(), ~greater(product([x.sizes[axis] for axis in axes]), 0)
    return where(is_empty, 0, x.mean(axes, keepdim)), (x.var(axes, correction=0, keepdim=keepdim) + eps).rsqrt()


@translates("native_layer_norm")
def _layer_norm_and_statistics(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    return x.layer_norm(shape, weight, bias, eps), *_statistics(x, [*range(x.ndim - len(shape), x.ndim)], eps, True)


@translates("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """As in PyTorch, a `dim` of -1 stands for the whole tensor."""
    require_floating("weight_norm", direction)
    others = [axis for axis in range(direction.ndim) if dim == -1 or axis != axis_of(dim, direction.ndim)]
    return in_floats(direction, lambda x: x * (length / (x.norm(2, others, True) if others else abs(x))))
