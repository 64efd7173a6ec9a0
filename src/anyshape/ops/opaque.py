"""A user's operator that has only a CPU kernel. A graph records it whole, and a program calls back into Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.dispatch import Key, Operator, adjust_keys
from anyshape.errors import UnsupportedError
from anyshape.ops.definition import Pattern, Primitive
from anyshape.tensor import Tensor, TensorType


class Opaque(Primitive):
    pattern = Pattern.OPAQUE

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.operator is self.operator

    def __hash__(self) -> int:
        return hash(self.operator)

    def __repr__(self) -> str:
        return self.operator.schema.full_name

    def results_without_data(self, arguments: Sequence[Any]) -> Any:
        """What its Meta kernel returns, for arguments whose tensors have sizes of any kind."""
        schema = self.operator.schema
        if any(argument.type.is_written or argument.type.alias for argument in (*schema.arguments, *schema.returns)):
            raise UnsupportedError(f"the operator {self} cannot be compiled: it writes to an argument, or aliases one")
        if any(result.type.base != "Tensor" for result in schema.returns):
            raise UnsupportedError(f"the operator {self} cannot be compiled: it returns something other than tensors")
        if schema.returns and not self.operator.has_kernel(Key.Meta):
            raise UnsupportedError(
                f"the operator {self} cannot be compiled: nothing says what shape it returns",
                fix='register a "Meta" kernel that returns an empty tensor of that shape',
            )
        with adjust_keys(include=Key.Meta.bit, exclude=Key.Tracer.bit):
            return self.operator.call_bound(map(_without_data, arguments)) if schema.returns else None


def _without_data(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_without_data, argument))
    if isinstance(argument, Tensor):
        return Tensor._without_data(TensorType(argument.sizes, argument.dtype), Key.Meta.bit)
    return argument


def tensors_returned(returned: Any) -> list[Tensor]:
    if isinstance(returned, tuple | list):
        return [tensor for item in returned for tensor in tensors_returned(item)]
    return [] if returned is None else [returned]
