"""Our symbolic numbers as `torch.SymInt`, `SymFloat` and `SymBool`, whose node may be any object with the methods.

Python code gets our own arithmetic. PyTorch's C++ code calls the nodes, through its private `SymNode` interface.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anyshape import shapes
from anyshape.introspect.callers import takes_conditions
from anyshape.shapes import Condition, Size, Symbolic, SymBool, SymFloat, SymInt, guard, known, simplify, specialise
from anyshape.shapes.floats import LIBRARY_FUNCTIONS, bits_of, call, float_of
from anyshape.shapes.numbers import (
    bits_of_number,
    checked_floor_div,
    checked_mod,
    condition_of,
    extremum,
    library_function,
    to_user_bool,
    to_user_float,
)
from anyshape.shapes.numpy_scalars import NumpyScalar, python_number


class _Number(Symbolic):
    """The methods behind `torch.sym_max` and the like."""

    __slots__ = ()

    def __sym_max__(self, other: Any) -> Any:
        return _promoted_extremum(True, self, other)

    def __sym_min__(self, other: Any) -> Any:
        return _promoted_extremum(False, self, other)

    def __sym_float__(self: Any) -> Any:
        return python_number(self) * 1.0


def _math_method(name: str) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        result = library_function(name, python_number(self))
        return getattr(math, name)(self) if result is None else result

    return method


for _name in LIBRARY_FUNCTIONS:
    setattr(_Number, f"__sym_{_name}__", _math_method(_name))


def _promoted_extremum(is_max: bool, *operands: Any) -> Any:
    numbers = [x.item() if isinstance(x, np.generic) else x for x in operands]
    return extremum(is_max, *(x * 1.0 if any(isinstance(x, float) for x in numbers) else x for x in numbers))


class _NumpyNumber(NumpyScalar, _Number):
    """PyTorch's bindings read the node, and so take it as they take a NumPy scalar: as a Python number."""

    @property
    def node(self) -> _Node:
        return self.number.node


class TorchNumpyInt(_NumpyNumber, torch.SymInt):
    pass


class TorchNumpyFloat(_NumpyNumber, torch.SymFloat):
    pass


class TorchInt(SymInt, _Number, torch.SymInt):
    numpy_class = TorchNumpyInt

    def __init__(self, size: Size | SizeNode) -> None:
        self.node = size if isinstance(size, SizeNode) else SizeNode(size)
        self.size = self.node.size


class TorchFloat(SymFloat, _Number, torch.SymFloat):
    numpy_class = TorchNumpyFloat

    def __init__(self, bits: Size | FloatNode) -> None:
        self.node = bits if isinstance(bits, FloatNode) else FloatNode(bits)
        self.bits = self.node.bits


class TorchBool(SymBool, _Number, torch.SymBool):
    def __init__(self, condition: Condition | ConditionNode) -> None:
        self.node = condition if isinstance(condition, ConditionNode) else ConditionNode(condition)
        self.condition = self.node.condition

    def __sym_not__(self) -> Any:
        return to_user_bool(shapes.negate(self.condition))

    def __sym_ite__(self, if_true: Any, if_false: Any) -> Any:
        if if_true.__class__ is not int:
            return if_true if self else if_false
        return if_false + self * (if_true - if_false)


NUMBER_CLASSES = (TorchInt, TorchFloat, TorchBool)
takes_conditions(torch.sym_ite)


def choose(original: Callable[..., Any], b: Any, t: Any, f: Any) -> Any:
    """Replaces `torch.sym_ite`, which takes a size and a plain int for numbers of different types."""
    if not isinstance(b, bool) or t.__class__ is not f.__class__:
        return original(b, t, f)
    return b.__sym_ite__(t, f) if isinstance(b, TorchBool) else t if b else f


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
        return False

    def clone(self) -> _Node:
        return self

    def wrap_int(self, number: int) -> SizeNode:
        return SizeNode(number)

    def wrap_float(self, number: float) -> FloatNode:
        return FloatNode(bits_of(number))

    def wrap_bool(self, truth: bool) -> ConditionNode:
        return ConditionNode(truth)

    def _graph_repr(self) -> str:
        return repr(self)

    str = _graph_repr


def _on_sizes(function: Callable[[Size, Size], Size]) -> Callable[[SizeNode, SizeNode], SizeNode]:
    return lambda self, other: SizeNode(function(simplify(self.size), simplify(other.size)))


def _comparing_sizes(function: Callable[[Size, Size], Condition]) -> Callable[[SizeNode, SizeNode], ConditionNode]:
    return lambda self, other: ConditionNode(function(self.size, other.size))


def _on_floats(function: Callable[..., Any]) -> Callable[..., _Node]:
    def method(*nodes: FloatNode) -> _Node:
        result = function(*(to_user_float(node.bits) for node in nodes))
        bits = bits_of_number(result)
        return ConditionNode(condition_of(result)) if isinstance(result, bool) or bits is None else FloatNode(bits)

    return method


class SizeNode(_Node):
    def __init__(self, size: Size) -> None:
        self.size = size

    def __repr__(self) -> str:
        return repr(self.size)

    add, sub, mul = _on_sizes(operator.add), _on_sizes(operator.sub), _on_sizes(operator.mul)
    floordiv = int_floordiv = _on_sizes(checked_floor_div)
    mod, sym_min, sym_max = _on_sizes(checked_mod), _on_sizes(shapes.minimum), _on_sizes(shapes.maximum)
    eq, ne, lt = _comparing_sizes(shapes.eq), _comparing_sizes(shapes.ne), _comparing_sizes(shapes.lt)
    le, gt, ge = _comparing_sizes(shapes.le), _comparing_sizes(shapes.gt), _comparing_sizes(shapes.ge)

    def neg(self) -> SizeNode:
        return SizeNode(self.size * -1)

    def sym_float(self) -> FloatNode:
        return FloatNode(call("float", self.size))

    def sym_sum(self, nodes: list[SizeNode]) -> SizeNode:
        return SizeNode(shapes.total(node.size for node in nodes))

    def maybe_as_int(self) -> int | None:
        size = simplify(self.size)
        return size if isinstance(size, int) else None

    def guard_int(self, *place: object) -> int:
        return specialise(self.size)

    int_ = guard_int


class FloatNode(_Node):
    def __init__(self, bits: Size) -> None:
        self.bits = bits

    def __repr__(self) -> str:
        return repr(self.bits)

    add, sub, mul = _on_floats(operator.add), _on_floats(operator.sub), _on_floats(operator.mul)
    truediv = float_truediv = _on_floats(operator.truediv)
    pow = float_pow = _on_floats(operator.pow)
    eq, ne, lt = _on_floats(operator.eq), _on_floats(operator.ne), _on_floats(operator.lt)
    le, gt, ge = _on_floats(operator.le), _on_floats(operator.gt), _on_floats(operator.ge)
    sym_min, sym_max, neg = _on_floats(min), _on_floats(max), _on_floats(operator.neg)

    def guard_float(self, *place: object) -> float:
        return float_of(specialise(self.bits, is_float=True))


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

    bool_ = guard_size_oblivious = guard_bool

    def expect_true(self, *place: object) -> bool:
        """Guards on the condition, or else checks it at run time. PyTorch raises its own error on False."""
        if shapes.can_guard(self.condition):
            return guard(self.condition)
        shapes.require(self.condition, "an operator needs sizes for which {}", str(self.condition))
        return True

    # PyTorch asks these where either answer leads to right results.
    def guard_or_false(self, *place: object) -> bool:
        # Its parser of arguments is the exception: on False, it refuses a tensor of one element as a size.
        if place and "python_arg_parser" in f"{place[0]}":
            return shapes.assume(self.condition)
        return known(self.condition)

    def guard_or_true(self, *place: object) -> bool:
        return not known(shapes.negate(self.condition))

    def statically_known_true(self, *place: object) -> bool:
        return known(self.condition)


def constructor_for(ours: type, original: object) -> Any:
    """Returns a `__new__` that makes an `ours` for our nodes. PyTorch wraps a node anew for each number it returns."""

    def new(kind: type, node: object = None, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(ours if isinstance(node, _Node) else kind)

    return staticmethod(new)
