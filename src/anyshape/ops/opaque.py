"""A user's operator that has only a CPU kernel. A graph records it whole, and a program calls back into Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.dispatch import Key, Operator, adjust_keys
from anyshape.errors import UnsupportedError
from anyshape.ops.definition import Pattern, Primitive
from anyshape.support.pytree import instances_in, map_instances, unnested
from anyshape.tensor import Tensor, TensorType
from anyshape.tensor.modes import no_grad


class Opaque(Primitive):
    """A call of such an operator. Its node is pure: the new values of the written arguments follow the results."""

    pattern = Pattern.OPAQUE
    is_fallback = False  # True for another library's operator that anyshape lacks, which that library runs.

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        returns = operator.schema.returns
        if any(result.type.alias and not result.type.is_written for result in returns):
            raise UnsupportedError(f"the operator {self} cannot be compiled: it returns a view of an argument")
        if any(result.type.base != "Tensor" for result in returns):
            raise UnsupportedError(f"the operator {self} cannot be compiled: it returns something other than tensors")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.operator is self.operator

    def __hash__(self) -> int:
        return hash(self.operator)

    def __repr__(self) -> str:
        return self.operator.schema.full_name

    @property
    def has_shape_rule(self) -> bool:
        return not self.operator.schema.returns or self.operator.has_kernel(Key.Meta)

    def written(self, arguments: Sequence[Any]) -> list[Tensor]:
        pairs = zip(self.operator.schema.arguments, arguments, strict=True)
        return instances_in([given for argument, given in pairs if argument.type.is_written], Tensor)

    def results_without_data(self, arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        """Behaves as `results`, but runs the Meta kernel, so the tensors' sizes may be symbolic."""
        empty = map_instances(
            arguments, Tensor, lambda x: Tensor._without_data(TensorType(x.sizes, x.dtype), Key.Meta.bit)
        )
        with adjust_keys(include=Key.Meta.bit, exclude=Key.Tracer.bit):
            return self.operator.call_bound(empty) if self.operator.schema.returns else None, self.written(empty)

    def results(self, arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        """Calls the operator on copies, as it may keep or change them. Returns its results and written arguments."""
        copies = map_instances(arguments, Tensor, lambda x: Tensor(x.numpy().copy()))
        with no_grad():
            return self.operator.call_bound(copies), self.written(copies)

    def results_in_dead_code(self, arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        """Gives a trace something to go on with in a branch that the call does not take, if possible with no effect."""
        if not self.has_shape_rule:
            return self.results(arguments)
        returned, written = self.results_without_data(arguments)
        zeros = {id(x): Tensor(np.zeros(x.shape, x.dtype.numpy)) for x in instances_in((returned, written), Tensor)}
        return map_instances((returned, written), Tensor, lambda x: zeros[id(x)])


def results_in(returned: Any) -> list[Any]:
    return [result for result in unnested(returned) if result is not None]
