"""The tape: each tensor that requires grad points to the step that made it, and each step to those before."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyshape.errors import GradientError
from anyshape.tensor import Tensor, TensorType

_serial_numbers = itertools.count()


class Step:
    name = "step"

    def __init__(self, inputs: Sequence[Edge], result_count: int = 1) -> None:
        self.inputs = inputs
        self.result_count = result_count
        self.serial = next(_serial_numbers)  # Always greater than the serial numbers of its inputs.

    def backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        """Maps the results' gradients, of which at least one is given, to the gradients of the wanted inputs."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def release(self) -> None:
        """Frees the tensors that were saved for `backward`."""


class Leaf(Step):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(())
        self.tensor = weakref.ref(tensor)


class Edge(NamedTuple):
    """One result of a step."""

    step: Step
    result: int
    type: TensorType
    device: str

    @property
    def is_leaf(self) -> bool:
        return isinstance(self.step, Leaf)


def edge_of(tensor: Tensor) -> Edge:
    """Returns the edge of a tensor that requires grad, and creates it on a leaf's first use."""
    if tensor._history is None:
        attach(tensor, Leaf(tensor))
    return tensor._history


def attach(tensor: Tensor, step: Step, result: int = 0) -> Tensor:
    tensor._set_history(Edge(step, result, TensorType(tensor.sizes, tensor.dtype), tensor.device))
    return tensor


class Saved:
    """A tensor that a step saved for backward, with its write count at that time."""

    __slots__ = ("_history", "_tensor", "_writes")

    def __init__(self, tensor: Tensor, keeps_values: bool) -> None:
        self._tensor = tensor._untracked_alias() if keeps_values else Unreadable(tensor, "its values were not saved")
        self._writes = self._tensor._memory.writes
        self._history = tensor._history if keeps_values else None

    def restore(self, operator: str) -> Tensor:
        """Returns the tensor. If it was overwritten, the error comes only when the derivative reads it."""
        if isinstance(self._tensor, Unreadable):
            return self._tensor
        if self._tensor._memory.writes != self._writes:
            return Unreadable(self._tensor, f"the gradient of {operator} needs a tensor that was overwritten in place")
        tensor = self._tensor._untracked_alias()
        if self._history is not None:
            tensor._set_history(self._history)
        return tensor


class Unreadable(Tensor):
    """A saved tensor whose values are gone. It has a shape and a dtype, and any operator on it raises."""

    __slots__ = ("_cause",)

    def __init__(self, like: Tensor, cause: str) -> None:
        super().__init__()
        self.sizes, self.dtype, self._cause = like.sizes, like.dtype, cause

    @property
    def _keys(self) -> int:
        cause = f"{self._cause} ({TensorType(self.sizes, self.dtype)})"
        raise GradientError(cause, fix="clone() it before the write, or use the operator that is not in place")

    @_keys.setter
    def _keys(self, keys: Any) -> None:
        pass
