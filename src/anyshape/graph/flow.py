"""Records where gradients do not follow a graph's nodes. The graph itself is the same as without gradients."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeAlias

from anyshape.errors import UnsupportedError
from anyshape.graph.ir import Node, Value
from anyshape.introspect.frames import user_line
from anyshape.ops.views import Detach
from anyshape.tensor import Tensor

Gradients: TypeAlias = Sequence[Tensor | None]


@dataclass(eq=False)
class Derivative:
    """Takes the place of the derivatives of the nodes that lead from `inputs` to `outputs`."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    # Maps the outputs' gradients to the inputs'. It runs in a later trace, so it holds values and not tensors.
    backward: Callable[[Gradients], Gradients]
    reads: Sequence[Value] = ()  # All that `backward` may read.
    code: Sequence[object] = ()  # The user's objects whose state it depends on.
    is_refusal: bool = False
    zero_for: Sequence[Value] = ()  # These inputs get a gradient of zeros, where `backward` gives None.


@dataclass
class Flow:
    derivatives: dict[Value, Derivative] = field(default_factory=dict)
    regions: dict[Node, Hashable] = field(default_factory=dict)  # Activation checkpoints: recomputed, and not saved.
    refusal: Callable[[], NoReturn] | None = None  # Raises, if no gradient of this function can be trusted.
    custom_depth: int = 0  # The trace is inside the forwards of this many custom functions.
    # These lie inside an operator that eager differentiates from its operands alone, so eager does not save them.
    unsaved: set[Value] = field(default_factory=set)
    # The rest is for derivatives that the code takes itself.
    leaves: set[Value] = field(default_factory=set)  # The code has made these require grad.
    gradients: set[Value] = field(default_factory=set)  # It has made these with `create_graph`.
    freed: set[Value] = field(default_factory=set)  # It has passed through these without `retain_graph`.
    piecewise_linear: set[Value] = field(default_factory=set)  # Eager gives these a second derivative of zeros.
    unrecorded_writes: dict[Value, Value] = field(default_factory=dict)  # It maps each new value to the old one.

    def add(self, derivative: Derivative) -> None:
        self.derivatives.update(dict.fromkeys(derivative.outputs, derivative))

    def stop(self, value: Value) -> None:
        self.pass_on(value)

    def pass_on(self, value: Value, *to: Value) -> None:
        self.add(Derivative(to, [value], lambda gradients: gradients))

    def reached_from(self, outputs: Sequence[Value]) -> set[Value]:
        """Returns every value that a gradient of these outputs may reach."""
        reached, pending = set[Value](), list(outputs)
        while pending:
            if (value := pending.pop()) in reached or not value.dtype.is_floating_point:
                continue
            reached.add(value)
            if value in self.derivatives:
                pending += self.derivatives[value].inputs
            elif value.node and not isinstance(value.node.primitive, Detach):
                pending += value.node.operands
        return reached

    def refuse(self, inputs: Sequence[Value], outputs: Sequence[Value], cause: str, fix: str) -> None:
        """Marks a step as not differentiable. Only a backward that passes through it raises."""
        self.add(Derivative(inputs, outputs, refusal(cause, fix), is_refusal=True))


def refusal(cause: str, fix: str) -> Callable[..., NoReturn]:
    """Returns a function that raises `UnsupportedError`, naming the user's line that is running at this call."""
    at = user_line()

    def refuse(*_: object) -> NoReturn:
        raise UnsupportedError(cause, at=at, fix=fix)

    return refuse
