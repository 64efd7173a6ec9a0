"""Autograd as a dispatch key: one fallback records every operator that has no composite kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anyshape.autograd.tape import Saved, Step, attach, edge_of
from anyshape.dispatch import Key, Operator, local_keys
from anyshape.dispatch.keys import keys_of
from anyshape.errors import ArgumentError, GradientError
from anyshape.ops import PRIMITIVES, Primitive
from anyshape.ops.placement import placed_if_on_gpu
from anyshape.ops.rules import require_broadcasts_to
from anyshape.ops.views import Detach
from anyshape.shapes import Expr, to_user
from anyshape.support.pytree import map_instances, map_leaves
from anyshape.tensor import Tensor
from anyshape.tensor.modes import no_grad


def register_derivative(operator: Operator, derivative: Callable[..., Any]) -> None:
    """`derivative(gradient, result, *arguments)` returns the gradient of each tensor argument, or None for one.

    For an operator with several results, `gradient` and `result` are tuples.
    """
    if not isinstance(operator, Operator) or operator in PRIMITIVES or not callable(derivative):
        raise ArgumentError("register_derivative takes an operator made by anyshape.define, and a function")

    def recorded(*arguments: Any) -> Any:
        included, allowed = local_keys.get()
        return _record_custom(operator, (included | keys_of(arguments)) & allowed, list(arguments))

    if operator.derivative is None:
        # A composite kernel would outrank the fallback.
        for key in (Key.AutogradCPU, Key.AutogradCUDA, Key.AutogradMeta):
            operator.register(key, recorded)
    operator.derivative = derivative


def _tensors_in(arguments: Sequence[Any]) -> Iterator[tuple[int, int | None, Tensor]]:
    """Yields `(argument position, index in the list or None, tensor)` for each tensor argument."""
    for position, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            yield position, None, argument
        elif isinstance(argument, (tuple, list)):
            yield from ((position, item, x) for item, x in enumerate(argument) if isinstance(x, Tensor))


class _OperatorStep(Step):
    def __init__(self, operator: Operator, arguments: Sequence[Any], results: Sequence[Tensor], keeps: bool) -> None:
        tracked = [found for found in _tensors_in(arguments) if found[2].requires_grad]
        super().__init__([edge_of(tensor) for _, _, tensor in tracked], len(results))
        self._operator, self.name = operator, operator.name
        self._places = [(position, item) for position, item, _ in tracked]
        self._keeps_values = keeps
        # The results are saved before they have a history, which would point back here.
        self._saved: Any = map_instances((arguments, results), Tensor, lambda tensor: Saved(tensor, keeps))

    def release(self) -> None:
        if self._keeps_values:
            self._saved = None

    def _restore(self) -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
        if self._saved is None:
            raise GradientError(
                f"the tensors that {self._operator.name} saved were freed by an earlier backward",
                fix="pass retain_graph=True to that one",
            )
        arguments, results = map_instances(self._saved, Saved, lambda saved: saved.restore(self._operator.name))
        for number, result in enumerate(results):
            if type(result) is Tensor and result.dtype.is_floating_point:
                attach(result, self, number)
        return arguments, results


class PrimitiveStep(_OperatorStep):
    def __init__(self, primitive: Primitive, arguments: Sequence[Any], result: Tensor) -> None:
        super().__init__(primitive.operator, arguments, [result], primitive.derivative_reads_values)
        self._primitive, self._device = primitive, result.device

    def backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        arguments, (result,) = self._restore()
        positions = dict.fromkeys(place[0] for place, is_wanted in zip(self._places, wanted, strict=True) if is_wanted)
        with placed_if_on_gpu(self._device):
            found = {at: self._primitive.derivative(at, gradients[0], result, *arguments) for at in positions}
        return [found.get(at) if item is None or at not in found else found[at][item] for at, item in self._places]


class CustomStep(_OperatorStep):
    def backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        operator, schema = self._operator, self._operator.schema
        if operator.derivative is None:
            raise GradientError(f"{schema.full_name} has no derivative", fix="give it one with register_derivative()")
        arguments, results = self._restore()
        some = next(gradient for gradient in gradients if gradient is not None)
        filled = [
            some.new_zeros(y.sizes, dtype=y.dtype) if g is None else g for g, y in zip(gradients, results, strict=True)
        ]
        is_single = len(schema.returns) == 1 and schema.returns[0].type.name == "Tensor"
        given = (filled[0], results[0]) if is_single else (tuple(filled), results)
        answer = operator.derivative(*given, *map_instances(arguments, Expr, to_user))

        positions = [position for position, argument in enumerate(schema.arguments) if argument.type.base == "Tensor"]
        is_bare = len(positions) == 1 and (
            schema.arguments[positions[0]].type.name == "[]" or not isinstance(answer, tuple)
        )
        answers = [answer] if is_bare else answer
        if not isinstance(answers, tuple | list) or len(answers) != len(positions):
            raise GradientError(f"the derivative of {schema.full_name} must return {len(positions)} gradients")
        found = dict(zip(positions, answers, strict=True))
        picked = [found[at] if item is None or found[at] is None else found[at][item] for at, item in self._places]
        for gradient, edge, (position, _) in zip(picked, self.inputs, self._places, strict=True):
            what = f"the derivative of {schema.full_name} for `{schema.arguments[position].name}`"
            if gradient is not None:
                if not isinstance(gradient, Tensor):
                    raise GradientError(f"{what} must be a tensor or None, not {type(gradient).__name__}")
                require_broadcasts_to(edge.type.sizes, gradient.sizes, f"{what} does not fit: an argument")
        return picked


def record(operator: Operator, keys: int, arguments: list[Any]) -> Any:
    primitive = PRIMITIVES.get(operator)
    if primitive is None:
        return _record_custom(operator, keys, arguments)
    result = operator.redispatch(keys, Key.AutogradOther, arguments)
    if result is not None and result.dtype.is_floating_point and not isinstance(primitive, Detach):
        attach(result, PrimitiveStep(primitive, arguments, result))
    return result


def _record_custom(operator: Operator, keys: int, arguments: list[Any]) -> Any:
    if not any(getattr(tensor, "requires_grad", False) for _, _, tensor in _tensors_in(arguments)):
        return operator.redispatch(keys, Key.AutogradOther, arguments)
    if any(argument.type.is_written for argument in operator.schema.arguments):
        raise GradientError(f"{operator.schema.full_name} writes in place, so it takes no tensor that requires grad")
    with no_grad():
        returned = operator.redispatch(keys, Key.AutogradOther, arguments)
        # The kernel may hand back an argument, whose history would miss a write to the result.
        returned = map_leaves(returned, lambda x: x.clone() if isinstance(x, Tensor) else x)
    results = [tensor for _, _, tensor in _tensors_in(returned if isinstance(returned, tuple) else [returned])]
    step = CustomStep(operator, arguments, results, keeps=True)
    for number, result in enumerate(results):
        if result.dtype.is_floating_point:
            attach(result, step, number)
    return returned
