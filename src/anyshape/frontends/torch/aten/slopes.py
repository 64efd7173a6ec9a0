"""Gives a translation PyTorch's own derivative, where that of its formula differs at a tie or a singular point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anyshape.graph.differentiation import tensors_for
from anyshape.graph.flow import Derivative, Gradients
from anyshape.graph.tracer import running_tracer
from anyshape.tensor import Tensor


def with_gradients(result: Tensor, inputs: Sequence[Tensor], gradients_of: Callable[..., Any], *others: Any) -> Tensor:
    """`gradients_of(gradient, *inputs, *others)` returns one for each input. It must close over no tensor."""
    tracer = running_tracer()
    values, more = tracer.values(inputs), tracer.values(others)

    def backward(gradients: Gradients) -> Gradients:
        return gradients_of(*gradients, *tensors_for((*values, *more), running_tracer().tensor_of))

    if result.dtype.is_floating_point:
        reads = [tracer.value_of(x) for x in (*inputs, *others) if isinstance(x, Tensor)]
        tracer.flow.add(Derivative(values, [tracer.value_of(result)], backward, reads))
    return result


def with_slopes(formula: Callable[..., Tensor], *slopes: Callable[..., Any]) -> Callable[..., Tensor]:
    """Wraps a pointwise formula. It has a slope for each leading argument, and each slope takes all of them."""

    def gradients_of(gradient: Tensor, *args: Any) -> list[Tensor]:
        return [gradient * slope(*args) for slope in slopes]

    return lambda *args: with_gradients(formula(*args), args[: len(slopes)], gradients_of, *args[len(slopes) :])
