"""Finds the size that a tensor holds, where code does its arithmetic on sizes in tensors, as in `torch.div(n, 8)`."""

from __future__ import annotations

import operator
from collections.abc import Callable

from anyshape.graph.ir import Value
from anyshape.ops import pointwise
from anyshape.ops.creation import Full
from anyshape.shapes import Expr, Size, floor_div, ge, known, maximum, minimum, product
from anyshape.tensor import DType

_DEEPEST = 12


def _quotient(numerator: Size, divisor: Size) -> Size | None:
    return floor_div(numerator, divisor) if known(ge(divisor, 1)) else None


_ARITHMETIC: dict[object, Callable[[Size, Size], Size | None]] = {
    pointwise.add: operator.add,
    pointwise.sub: operator.sub,
    pointwise.mul: operator.mul,
    pointwise.maximum: maximum,
    pointwise.minimum: minimum,
    pointwise.floored_quotient: _quotient,
    pointwise.truncated_quotient: lambda n, divisor: _quotient(n, divisor) if known(ge(n, 0)) else None,
}


def size_held_by(value: object, depth: int = 0) -> Size | None:
    if not isinstance(value, Value):
        return value if isinstance(value, Expr) or (type(value) is int and abs(value) < 2**31) else None
    node = value.node
    is_one_integer = value.dtype is DType.int64 and product(value.sizes) == 1
    if node is None or node.has_effect or not is_one_integer or depth > _DEEPEST:
        return None
    if isinstance(node.primitive, Full) or node.primitive.aliases != "never":
        return size_held_by(node.arg("value") if isinstance(node.primitive, Full) else node.source, depth + 1)
    if node.primitive.operator not in _ARITHMETIC:
        return None
    left, right = (size_held_by(operand, depth + 1) for operand in node.args)
    return None if left is None or right is None else _ARITHMETIC[node.primitive.operator](left, right)
