"""Our sizes behind `torch.SymInt`, which accepts any object with the right methods as its node."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anyshape import shapes
from anyshape.shapes import Condition, Size, guard, known, simplify, specialise
from anyshape.shapes.symint import checked_floor_div, checked_mod


def to_torch_size(size: Size) -> int | torch.SymInt:
    size = simplify(size)
    return size if isinstance(size, int) else torch.SymInt(SizeNode(size))


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: torch.SymInt, other: Any) -> Any:
        return (
            function(int(self), _value_of(other)) if isinstance(other, int | float | torch.SymInt) else NotImplemented
        )

    return method


def _value_of(value: Any) -> Any:
    return int(value) if isinstance(value, torch.SymInt) else value


class _UserSize(torch.SymInt):
    """Where PyTorch's own would fail, print a symbol's name or give a symbolic float, ours gives its value."""

    __truediv__ = _on_numbers(operator.truediv)
    __rtruediv__ = _on_numbers(lambda size, other: other / size)

    def __sym_float__(self) -> float:
        return float(int(self))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_value_of, inputs), **options)


def _new_size(kind: type[torch.SymInt], node: object = None, *args: Any, **kwargs: Any) -> torch.SymInt:
    return object.__new__(_UserSize if isinstance(node, SizeNode) else kind)


# PyTorch wraps a node anew whenever it hands out a size, always in this class. Other nodes are left as they were.
torch.SymInt.__new__ = staticmethod(_new_size)  # type: ignore[method-assign, assignment]


class _Node:
    def is_int(self) -> bool:
        return isinstance(self, SizeNode)

    def is_bool(self) -> bool:
        return isinstance(self, ConditionNode)

    def is_float(self) -> bool:
        return isinstance(self, FloatNode)

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def is_constant(self) -> bool:
        """Only Python asks, and then takes the plain value. So `length > 1` in model code is a guard and a bool."""
        return not self.is_float()  # PyTorch has no way to take a float's.

    def clone(self) -> _Node:
        return self

    def wrap_int(self, number: int) -> SizeNode:
        return SizeNode(number)

    def wrap_float(self, number: float) -> FloatNode:
        return FloatNode(number)

    def wrap_bool(self, truth: bool) -> ConditionNode:
        return ConditionNode(truth)

    def _graph_repr(self) -> str:
        return repr(self)

    str = _graph_repr


def _operands(*nodes: SizeNode) -> list[Size]:
    """Generated code counts in 64 bits, so arithmetic with a larger number is left to Python."""
    sizes = [simplify(node.size) for node in nodes]
    fits = all(size.bit_length() < 64 for size in sizes if isinstance(size, int))
    return sizes if fits else list(map(specialise, sizes))


def _size_method(function: Callable[[Size, Size], Size]) -> Callable[[SizeNode, SizeNode], SizeNode]:
    return lambda self, other: SizeNode(function(*_operands(self, other)))


def _comparison(function: Callable[[Size, Size], Condition]) -> Callable[[SizeNode, SizeNode], ConditionNode]:
    return lambda self, other: ConditionNode(function(*_operands(self, other)))


def _on_values(function: Callable[..., Any]) -> Callable[..., _Node]:
    """For what has no symbolic form: the sizes are fixed by guards, and Python does the arithmetic."""

    def method(*nodes: SizeNode | FloatNode) -> _Node:
        result = function(*(node.guard_int() if isinstance(node, SizeNode) else node.number for node in nodes))
        return {bool: ConditionNode, int: SizeNode, float: FloatNode}[type(result)](result)

    return method


class SizeNode(_Node):
    def __init__(self, size: Size) -> None:
        self.size = size

    def __repr__(self) -> str:
        return repr(self.size)

    add = _size_method(operator.add)
    sub = _size_method(operator.sub)
    mul = _size_method(operator.mul)
    floordiv = int_floordiv = _size_method(checked_floor_div)
    mod = _size_method(checked_mod)
    sym_min = _size_method(shapes.minimum)
    sym_max = _size_method(shapes.maximum)
    eq, ne, lt = _comparison(shapes.eq), _comparison(shapes.ne), _comparison(shapes.lt)
    le, gt, ge = _comparison(shapes.le), _comparison(shapes.gt), _comparison(shapes.ge)
    sym_float = _on_values(float)
    truediv = int_truediv = _on_values(operator.truediv)
    pow_by_natural = _on_values(operator.pow)
    lshift, rshift = _on_values(operator.lshift), _on_values(operator.rshift)
    bitwise_and, bitwise_or, bitwise_xor = _on_values(operator.and_), _on_values(operator.or_), _on_values(operator.xor)

    def neg(self) -> SizeNode:
        return SizeNode(self.size * -1)

    def abs(self) -> SizeNode:
        return self.sym_max(self.neg())

    def pos(self) -> SizeNode:
        return self

    floor = ceil = trunc = pos

    def sym_sum(self, nodes: list[SizeNode]) -> SizeNode:
        return SizeNode(shapes.total(node.size for node in nodes))

    def maybe_as_int(self) -> int | None:
        size = simplify(self.size)
        return size if isinstance(size, int) else None

    def is_constant(self) -> bool:
        return self.maybe_as_int() is not None

    def guard_int(self, *place: object) -> int:
        return specialise(self.size)

    int_ = guard_int


class FloatNode(_Node):
    """A float that was made from sizes. They have been fixed, so it is a constant."""

    def __init__(self, number: float) -> None:
        self.number = number

    def __repr__(self) -> str:
        return repr(self.number)

    add, sub, mul = _on_values(operator.add), _on_values(operator.sub), _on_values(operator.mul)
    truediv = float_truediv = _on_values(operator.truediv)
    pow = float_pow = _on_values(operator.pow)
    eq, ne, lt = _on_values(operator.eq), _on_values(operator.ne), _on_values(operator.lt)
    le, gt, ge = _on_values(operator.le), _on_values(operator.gt), _on_values(operator.ge)
    sym_min, sym_max, neg = _on_values(min), _on_values(max), _on_values(operator.neg)
    floor, ceil, trunc = _on_values(math.floor), _on_values(math.ceil), _on_values(math.trunc)
    sym_float = _on_values(float)

    def guard_float(self, *place: object) -> float:
        return self.number


class ConditionNode(_Node):
    def __init__(self, condition: Condition) -> None:
        self.condition = condition

    def __repr__(self) -> str:
        return f"{self.condition}"

    def sym_not(self) -> ConditionNode:
        return ConditionNode(shapes.negate(self.condition))

    def sym_and(self, other: ConditionNode) -> ConditionNode:
        return ConditionNode(shapes.all_of(self.condition, other.condition))

    def sym_or(self, other: ConditionNode) -> ConditionNode:
        return ConditionNode(shapes.any_of(self.condition, other.condition))

    def guard_bool(self, *place: object) -> bool:
        return guard(self.condition)

    bool_ = guard_size_oblivious = expect_true = guard_bool

    # PyTorch asks these where either answer leads to right results.
    def guard_or_false(self, *place: object) -> bool:
        return known(self.condition)

    def guard_or_true(self, *place: object) -> bool:
        return not known(shapes.negate(self.condition))

    statically_known_true = guard_or_false
