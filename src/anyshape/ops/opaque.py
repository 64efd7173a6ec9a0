"""A user's operator that has only a CPU kernel. A graph records it whole, and a program calls back into Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.dispatch import Key, Operator, adjust_keys
from anyshape.errors import UnsupportedError
from anyshape.ops.definition import Pattern, Primitive
from anyshape.support.pytree import instances_in, map_instances, unnested
from anyshape.tensor import Tensor, TensorType
from anyshape.tensor.modes import no_grad


class Opaque(Primitive):
    """Its node is pure: after the results come the new values of the arguments that it writes to."""

    pattern = Pattern.OPAQUE
    is_fallback = False  # Whether it is another library's operator, which that library runs because we lack it.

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
        """As `results`, from its Meta kernel, for arguments whose tensors have sizes of any kind."""
        empty = map_instances(
            arguments, Tensor, lambda x: Tensor._without_data(TensorType(x.sizes, x.dtype), Key.Meta.bit)
        )
        with adjust_keys(include=Key.Meta.bit, exclude=Key.Tracer.bit):
            return self.operator.call_bound(empty) if self.operator.schema.returns else None, self.written(empty)

    def results(self, arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        """What it returns, and the arguments that it wrote to. It gets copies, since it may keep or change them."""
        copies = map_instances(arguments, Tensor, lambda x: Tensor(x.numpy().copy()))
        with no_grad():
            return self.operator.call_bound(copies), self.written(copies)


def results_in(returned: Any) -> list[Any]:
    return [result for result in unnested(returned) if result is not None]
