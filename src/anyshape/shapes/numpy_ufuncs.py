"""NumPy's ufuncs on one symbolic element. Where NumPy would wrap around or warn, they raise `NotSymbolic`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anyshape.shapes.conditions import Condition, all_of, any_of, ge, ne, negate
from anyshape.shapes.expr import Size
from anyshape.shapes.floats import bits_of, call, is_never_negative
from anyshape.shapes.numbers import (
    bits_of_number,
    compare_floats,
    compare_numbers,
    condition_of,
    extremum,
    size_of_number,
    to_user_bool,
    to_user_float,
)
from anyshape.shapes.numpy_scalars import COMPARISONS, NotSymbolic, converted, insist, insist_below

Rule = Callable[..., Any]

_FROM_THE_C_LIBRARY = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh")


def _compared(name: str, left: Any, right: Any) -> Any:
    if (condition := compare_numbers(name, left, right)) is None:
        raise NotSymbolic
    return to_user_bool(condition)


def _logical(join: Callable[..., Condition]) -> Rule:
    return lambda *operands: to_user_bool(join(*map(condition_of, operands)))


def _if_right_side(compare: Callable[[Any, int], Condition], apply: Rule) -> Rule:
    def rule(left: Any, right: Any) -> Any:
        insist(compare(size_of_number(right), 0))
        return apply(left, right)

    return rule


def _power(base: Any, exponent: Any) -> Any:
    if (exponent := operator.index(exponent)) >= 64:  # Python would compute every digit.
        raise NotSymbolic
    return base**exponent


def _finite(name: str, *operands: Size) -> Size:
    result = call(name, *operands)
    is_by_constant = name == "div" and isinstance(operands[1], int) and operands[1] not in (0, bits_of(-0.0))
    if not (is_by_constant or (name == "sqrt" and is_never_negative(operands[0]))):
        insist_below(result, math.inf)
    return result


def _rounded(name: str, bits: Size) -> Size:
    insist_below(bits, 2.0**62)
    whole = call("float", call(name, bits))
    if is_never_negative(bits):
        return whole
    # An integer has no negative zero, so that result needs its sign from the operand.
    is_positive = compare_floats("lt", 0, call("div", bits_of(1.0), bits))
    insist(any_of(ne(call(name, bits), 0), is_positive))
    return whole


def _extreme(name: str, *operands: Size) -> Size:
    insist(all_of(*(compare_floats("eq", bits, bits) for bits in operands)))  # NumPy propagates NaN.
    return call(name, *operands)


_ON_ANY: dict[np.ufunc, Rule] = {
    **{ufunc: partial(_compared, name) for name, ufunc in COMPARISONS.items()},
    np.logical_and: _logical(all_of), np.logical_or: _logical(any_of), np.logical_not: _logical(negate),
}  # fmt: skip
_ON_BOOLS: dict[np.ufunc, Rule] = {
    np.bitwise_and: _logical(all_of), np.bitwise_or: _logical(any_of), np.invert: _logical(negate),
}  # fmt: skip
_ON_INTEGERS: dict[np.ufunc, Rule] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.negative: operator.neg,
    np.absolute: abs, np.square: lambda x: x * x, np.power: _if_right_side(ge, _power),
    np.floor_divide: _if_right_side(ne, operator.floordiv), np.remainder: _if_right_side(ne, operator.mod),
    np.maximum: partial(extremum, True), np.minimum: partial(extremum, False),
    **dict.fromkeys([np.positive, np.floor, np.ceil, np.trunc], operator.pos),
}  # fmt: skip
_ON_BITS: dict[np.ufunc, Rule] = {
    np.add: partial(call, "add"), np.subtract: partial(call, "sub"), np.multiply: partial(call, "mul"),
    np.negative: partial(call, "neg"), np.absolute: partial(call, "abs"), np.square: lambda x: call("mul", x, x),
    np.divide: partial(_finite, "div"), np.power: partial(_finite, "pow"), np.rint: partial(_rounded, "round"),
    np.maximum: partial(_extreme, "max"), np.minimum: partial(_extreme, "min"),
    **{getattr(np, name): partial(_rounded, name) for name in ("floor", "ceil", "trunc")},
    **{getattr(np, name): partial(_finite, name) for name in _FROM_THE_C_LIBRARY},
}  # fmt: skip


def element_rule(ufunc: np.ufunc, kinds: list[Any]) -> tuple[Rule, np.dtype[Any]]:
    """Returns the ufunc as a function of Python numbers, and its dtype. A kind is a dtype, or `int` or `float`."""
    if not any(ufunc in table for table in (_ON_ANY, _ON_BOOLS, _ON_INTEGERS, _ON_BITS)):
        raise NotSymbolic
    try:
        *inputs, output = ufunc.resolve_dtypes((*kinds, None))
    except TypeError:
        raise NotSymbolic from None
    tables = {"b": _ON_BOOLS, "i": _ON_INTEGERS, "f": _ON_BITS}
    found = _ON_ANY.get(ufunc) or tables.get(output.kind, {}).get(ufunc)
    if found is None:
        raise NotSymbolic

    def rule(*numbers: Any) -> Any:
        given = zip(numbers, kinds, inputs, strict=True)
        operands = [x if kind is dtype else converted(x, dtype) for x, kind, dtype in given]
        if output.kind == "f":
            return converted(to_user_float(found(*map(bits_of_number, operands))), output)
        return converted(found(*operands), output)

    return rule, output
