"""Gradients as functions, which can be compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from anyshape.autograd.engine import propagate, steps_behind, unit_gradient
from anyshape.autograd.tape import Leaf, edge_of
from anyshape.dispatch.binding import CONVERTERS, Mismatch
from anyshape.errors import ArgumentError, GradientError
from anyshape.support.pytree import map_leaves
from anyshape.tensor import Tensor
from anyshape.tensor.modes import GradMode, enable_grad, is_grad_enabled


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Returns a function that computes the gradient of `function`, whose result has one element.

    It is taken for the positional argument `argnums`, or for each of several, and has that argument's structure:
    a tensor, or nested tuples, lists, dicts and dataclasses of them. With `has_aux`, `function` returns a pair, and
    the second part is passed on: `(gradient, aux)`.
    """
    with_value = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        value, gradient = with_value(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_of


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Behaves as `grad`, but the new function returns `(what the function returned, gradient)`."""
    if not callable(function):
        raise ArgumentError(f"grad takes a function, not {type(function).__name__}", fix="on a tensor, use backward()")
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function, updated=())
    def value_and_gradient_of(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise ArgumentError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
        if len({position % len(args) for position in positions}) < len(positions):
            raise ArgumentError(f"argnums names an argument twice: {argnums}")
        arguments, variables = list(args), _Variables()
        with enable_grad():
            for position in positions:
                arguments[position] = map_leaves(args[position], variables.add)
            # The function gets copies of the containers, since it may take them apart.
            copies = (map_leaves(x, lambda leaf: leaf) if i in positions else x for i, x in enumerate(arguments))
            value = function(*copies, **kwargs)
        if has_aux and not (isinstance(value, tuple) and len(value) == 2):
            raise GradientError("with has_aux, the function must return a pair")
        gradient_for = variables.differentiate(value[0] if has_aux else value)
        gradients = tuple(map_leaves(arguments[position], gradient_for) for position in positions)
        return map_leaves(value, variables.outside), gradients[0] if isinstance(argnums, int) else gradients

    return value_and_gradient_of


class _Variables:
    """Fresh aliases of the arguments, so that a tensor passed twice, or also captured, has a gradient for each use."""

    def __init__(self) -> None:
        self._outer_grad = is_grad_enabled()
        self._tensors: list[Tensor] = []
        self._steps: dict[int, Any] = {}

    def add(self, value: Any) -> Tensor:
        try:
            tensor = CONVERTERS["Tensor"](value)
        except Mismatch:
            raise GradientError(f"a gradient can be taken for tensors, not for a {type(value).__name__}") from None
        is_tracked_outside = tensor.requires_grad and self._outer_grad
        variable = tensor.expand(tensor.sizes) if is_tracked_outside else tensor.detach().requires_grad_()
        self._tensors.append(variable)
        self._steps[id(variable)] = edge_of(variable).step
        return variable

    def differentiate(self, result: Any) -> Callable[[Tensor], Tensor]:
        result = getattr(result, "traced", result)
        if not isinstance(result, Tensor) or not result.dtype.is_floating_point:
            kind = f"{result.dtype} tensor" if isinstance(result, Tensor) else type(result).__name__
            raise GradientError(f"grad needs a function that returns a floating-point tensor, not a {kind}")
        seed, reached = unit_gradient(result, "grad"), {}
        is_recorded = self._is_tracked_outside(result)
        if result.requires_grad:
            with GradMode(is_recorded):
                reached = propagate(edge_of(result), seed, set(self._steps.values()))

        def gradient_for(variable: Tensor) -> Tensor:
            gradient = reached.get(self._steps[id(variable)])
            return variable.new_zeros(variable.sizes) if gradient is None else gradient.clone()

        return gradient_for

    def outside(self, value: Any) -> Any:
        """Detaches a result, unless autograd outside this call can use its history."""
        is_ours_alone = isinstance(value, Tensor) and value.requires_grad and not self._is_tracked_outside(value)
        return value.detach() if is_ours_alone else value

    def _is_tracked_outside(self, tensor: Tensor) -> bool:
        if not (self._outer_grad and tensor.requires_grad):
            return False
        own = set(self._steps.values())
        return any(isinstance(step, Leaf) and step not in own for step in steps_behind(edge_of(tensor)))
