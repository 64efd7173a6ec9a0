"""Ints, floats and bools as the user's code sees them while it is traced. They guard only where they must.

Each gives the built-in type as its `__class__`, so that `isinstance(size, int)` is true in any code.
"""

from __future__ import annotations

import builtins
import math
import numbers
import operator
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from anyshape.errors import DivisionByZeroError, NumberError
from anyshape.introspect.callers import may_pass_conditions
from anyshape.introspect.frames import user_line
from anyshape.introspect.observation import current_observation
from anyshape.shapes import conditions
from anyshape.shapes.algebra import floor_div, is_negative, maximum, minimum, mod
from anyshape.shapes.checks import ErrorTemplate
from anyshape.shapes.conditions import Condition, Junction, all_of, any_of, negate
from anyshape.shapes.environment import can_guard, current_environment, guard, known, require, simplify, specialise
from anyshape.shapes.expr import Atom, Call, Extremum, Size, Symbol, evaluate, product, terms_of
from anyshape.shapes.floats import LARGEST, Real, bits_of, call, float_of
from anyshape.shapes.messages import placeholder
from anyshape.shapes.truth import truth_of
from anyshape.support.interning import intern
from anyshape.system.cpython import without_events

Method = Callable[[Any, Any], Any]

_LONGEST_AXIS = 2**40
_EXACT_IN_A_FLOAT = 2**53
_MOST_TERMS = 256
_LONGEST_CHECKED_SUM = 16


class Symbolic:
    """The base of the symbolic numbers. An operation with no symbolic form runs on the value, under a guard."""

    __slots__ = ()
    builtin: type

    def value(self) -> Any:
        raise NotImplementedError

    def value_at(self, values: Mapping[Symbol, int]) -> Any:
        raise NotImplementedError

    @property
    def expression(self) -> Size | Real | None:
        return Real(self.bits) if isinstance(self, SymFloat) else size_of_number(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.builtin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.builtin, name):
            raise AttributeError(f"{self.builtin.__name__!r} object has no attribute {name!r}")
        return getattr(self.value(), name)

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __pos__ = __deepcopy__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.builtin, (self.value(),)

    def __int__(self) -> int:
        return int(self.value())

    def __float__(self) -> float:
        return float(self.value())

    def __hash__(self) -> int:
        if current_observation().refuses_hash(sys._getframe(1)):
            raise TypeError("unhashable type: a symbolic number")
        return hash(self.value())

    def __format__(self, specification: str) -> str:
        return self._text(specification)

    def __repr__(self) -> str:
        return self._text("")

    def _text(self, specification: str) -> str:
        if text := placeholder(self.expression, specification, sys._getframe(2)):
            return text
        if current_observation().is_logged(
            sys._getframe(2)
        ):  # A log is written only while tracing, so it needs no guard.
            try:
                return format(self.value_at(current_environment().examples), specification)
            except KeyError:
                return "?"
        return format(self.value(), specification)

    __str__ = __repr__


class SymInt(Symbolic):
    __slots__ = ("size",)
    builtin = int

    def __init__(self, size: Size) -> None:
        self.size = size

    def value(self) -> int:
        return specialise(self.size)

    def value_at(self, values: Mapping[Symbol, int]) -> int:
        return evaluate(self.size, values)

    __index__ = value

    def __bool__(self) -> bool:
        return truth_of(conditions.ne(self.size, 0))

    def __neg__(self) -> Any:
        return to_user(self.size * -1)

    def __invert__(self) -> Any:
        return to_user(-1 - self.size)

    def __abs__(self) -> Any:
        return to_user(maximum(self.size, self.size * -1))

    __floor__ = __ceil__ = __trunc__ = Symbolic.__pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None or digits >= 0 else round(self.value(), digits)


class SymFloat(Symbolic):
    __slots__ = ("bits",)
    builtin = float

    def __init__(self, bits: Size) -> None:
        self.bits = bits

    def value(self) -> float:
        return float_of(specialise(self.bits, is_float=True))

    def value_at(self, values: Mapping[Symbol, int]) -> float:
        return float_of(evaluate(self.bits, values))

    def __bool__(self) -> bool:
        return not guard(compare_floats("eq", self.bits, 0))

    def __neg__(self) -> Any:
        return to_user_float(call("neg", self.bits))

    def __abs__(self) -> Any:
        return to_user_float(call("abs", self.bits))

    def is_integer(self) -> bool:
        return self.value().is_integer()

    def __floor__(self) -> Any:
        return self._rounded("floor", math.floor)

    def __ceil__(self) -> Any:
        return self._rounded("ceil", math.ceil)

    def __trunc__(self) -> Any:
        return self._rounded("trunc", math.trunc)

    def __round__(self, digits: int | None = None) -> Any:
        return self._rounded("round", round) if digits is None else round(self.value(), digits)

    def _rounded(self, name: str, concrete: Callable[[float], int]) -> Any:
        is_small = compare_floats("lt", call("abs", self.bits), bits_of(2.0**62))
        if _expect(is_small, "cannot convert the float {} to a 64-bit integer", Real(self.bits)):
            return to_user(call(name, self.bits))
        return concrete(self.value())


class SymBool(Symbolic):
    __slots__ = ("condition",)
    builtin = bool

    def __init__(self, condition: Condition) -> None:
        self.condition = condition

    def value(self) -> bool:
        return guard(self.condition)

    def value_at(self, values: Mapping[Symbol, int]) -> bool:
        return conditions.holds(self.condition, values)

    def __bool__(self) -> bool:
        return truth_of(self.condition)

    def __index__(self) -> int:
        return int(self.value())

    def __pos__(self) -> Any:  # type: ignore[override]
        return to_user(_indicator(self.condition))

    __abs__ = __pos__

    def __neg__(self) -> Any:
        return -(+self)

    def __invert__(self) -> Any:
        return ~(+self)


# While tracing, a front end whose library accepts only its own number classes puts subclasses of both here.
number_classes: ContextVar[tuple[Callable[[Any], Any], ...]] = ContextVar(
    "anyshape_number_classes", default=(SymInt, SymFloat, SymBool)
)


def to_user(size: Size) -> Any:
    size = simplify(size)
    return size if isinstance(size, int) else number_classes.get()[0](size)


def to_user_float(bits: Size) -> Any:
    bits = simplify(bits)
    return float_of(bits) if isinstance(bits, int) else number_classes.get()[1](bits)


def to_user_bool(condition: Condition) -> Any:
    condition = condition if isinstance(condition, bool) else current_environment().reduce(condition)
    return condition if isinstance(condition, bool) else number_classes.get()[2](condition)


def size_of_number(number: Any) -> Size | None:
    """Converts an int or a bool to a size. Returns None for anything else, or if 64 bits do not hold it."""
    if isinstance(number, Symbolic):
        if isinstance(number, SymBool):
            return _indicator(number.condition)
        return number.size if isinstance(number, SymInt) else None
    return int(number) if isinstance(number, numbers.Integral) and abs(int(number)) <= LARGEST else None


def bits_of_number(number: Any) -> Size | None:
    """Returns the bits of `float(number)`, or None if it has no symbolic form."""
    if isinstance(number, SymFloat):
        return number.bits
    if type(number) is float:  # NumPy's floats have other rules.
        return bits_of(number)
    size = size_of_number(number)
    return None if size is None else call("float", size)


def condition_of(truth: Any) -> Condition:
    if isinstance(truth, SymFloat):
        return negate(compare_floats("eq", truth.bits, 0))
    if isinstance(truth, SymBool):
        return truth.condition
    return conditions.ne(truth.size, 0) if isinstance(truth, SymInt) else bool(truth)


def value_of(number: Any) -> Any:
    return number.value() if isinstance(number, Symbolic) else number


def checked_floor_div(numerator: Size, divisor: Size) -> Size:
    require(conditions.ne(divisor, 0), "integer division of {} by zero", numerator, error=DivisionByZeroError)
    return floor_div(numerator, divisor)


def checked_mod(numerator: Size, divisor: Size) -> Size:
    require(conditions.ne(divisor, 0), "integer modulo of {} by zero", numerator, error=DivisionByZeroError)
    return mod(numerator, divisor)


def library_function(name: str, *operands: Any) -> Any:
    """Returns `math.name(*operands)` symbolically, or None where Python must see the values in order to raise."""
    bits = [one for one in map(bits_of_number, operands) if one is not None]
    if len(bits) < len(operands):
        return None
    result = call(name, *bits)
    # Python raises if it gets a NaN from operands that are not NaN, or an infinity from finite operands.
    is_defined = any_of(compare_floats("eq", result, result), *(negate(compare_floats("eq", one, one)) for one in bits))
    is_in_range = any_of(negate(is_infinite(result)), *map(is_infinite, bits))
    shown = [float_of(one) if isinstance(one, int) else Real(one) for one in bits]
    has_value = _expect(all_of(is_defined, is_in_range), name + " has no value at {}", shown)
    return to_user_float(result) if has_value else None


def is_infinite(bits: Size) -> Condition:
    return compare_floats("eq", call("abs", bits), bits_of(math.inf))


def extremum(is_max: bool, left: Any, right: Any) -> Any:
    """Returns the built-in `max` or `min` of two numbers, symbolically where possible."""
    if all(isinstance(x, int) and not isinstance(x, bool) for x in (left, right)):
        one, other = size_of_number(left), size_of_number(right)
        if one is not None and other is not None:
            return to_user((maximum if is_max else minimum)(one, other))
    if all(type(x) is float or isinstance(x, SymFloat) for x in (left, right)):
        operands = (x.bits if isinstance(x, SymFloat) else bits_of(x) for x in (left, right))
        return to_user_float(call("max" if is_max else "min", *operands))
    return max(left, right) if is_max else min(left, right)


def compare_floats(name: str, *operands: Size) -> Condition:
    return conditions.ne(call(name, *operands), 0)


def _indicator(condition: Condition) -> Size:
    if isinstance(condition, bool):
        return int(condition)
    if isinstance(condition, Junction):
        if condition.needs_all:
            return product(map(_indicator, condition.parts))
        return 1 - _indicator(negate(condition))
    if condition.relation == ">=":
        return 1 - is_negative(condition.difference)
    differs = is_negative(condition.difference) + is_negative(-condition.difference)
    return differs if condition.relation == "!=" else 1 - differs


def _expect(condition: Condition, template: str, *details: Any) -> bool:
    environment, fix = current_environment(), "compute it on tensors, where it gives NaN, infinity or wraps"
    return environment.reduce(condition) is True or environment.expect(
        condition, ErrorTemplate(NumberError, template, details, user_line(), False, fix, environment.origins)
    )


@without_events
def _fits(size: Size) -> bool:
    """Returns whether the size fits 64 bits. Python's ints do not wrap, but those of generated code do."""
    if (is_small := _magnitude(size) <= LARGEST) or isinstance(size, int):
        return is_small
    if any(abs(c) > LARGEST for _, c in size.terms):
        return False
    return _expect(conditions.ne(call("fits", size), 0), "the integer {} needs more than 64 bits", size)


@lru_cache(maxsize=1 << 12)
def _magnitude(size: Size) -> int:
    """Returns an upper bound of `abs(size)`, given that each of its atoms fits 64 bits."""

    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return _LONGEST_AXIS if atom.low >= 0 else int(min(max(-atom.low, atom.high), LARGEST))
        if isinstance(atom, Call):
            return 1 if atom.ends == (0, 1) else 2**62
        return min(max(map(_magnitude, atom.operands)), LARGEST) if atom.depth < 4 else LARGEST

    return sum(abs(c) * math.prod(map(of_atom, monomial)) for monomial, c in terms_of(size))


def _is_exact_as_float(number: Any) -> bool:
    size = size_of_number(number)
    return size is None or _fits(size * (2**63 // _EXACT_IN_A_FLOAT))


def _sealed(size: Size) -> Size:
    """Hides a long sum that fits 64 bits in a `min` that changes nothing, so that later checks do not repeat it."""
    terms = terms_of(size)
    # A product of sizes stays as it is, since it must cancel against a tensor's.
    is_long_sum = len(terms) > _LONGEST_CHECKED_SUM and all(len(monomial) <= 1 for monomial, _ in terms)
    return intern(Extremum, False, size, LARGEST) if is_long_sum and _magnitude(size) > LARGEST else size


def _on_integers(function: Callable[[Size, Size], Size]) -> Method:
    @without_events
    def on_sizes(one: Size, other: Size) -> Any:
        result = function(one, other)
        if function is checked_mod:  # A remainder always fits.
            return to_user(result)
        return to_user(_sealed(result)) if _fits(result) else None

    def symbolic(left: Any, right: Any) -> Any:
        one, other = size_of_number(left), size_of_number(right)
        return None if one is None or other is None else on_sizes(one, other)

    return symbolic


def _on_numbers(name: str) -> Method:
    on_integers = _on_integers(getattr(operator, name))

    def symbolic(left: Any, right: Any) -> Any:
        if not isinstance(left, float) and not isinstance(right, float):
            return on_integers(left, right)
        one, other = bits_of_number(left), bits_of_number(right)
        return None if one is None or other is None else to_user_float(call(name, one, other))

    return symbolic


def _true_divide(left: Any, right: Any) -> Any:
    one, other = bits_of_number(left), bits_of_number(right)
    if one is None or other is None:
        return None
    # Python divides two ints before it rounds either.
    if not (isinstance(left, float) or isinstance(right, float) or all(map(_is_exact_as_float, (left, right)))):
        return None
    require(condition_of(right), "division by zero", error=DivisionByZeroError)
    return to_user_float(call("div", one, other))


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, float) or isinstance(exponent, float):
        return library_function("pow", base, exponent)
    count = size_of_number(exponent)
    if count is not None and known(conditions.lt(count, 0)):
        return library_function("pow", base, exponent)
    size = size_of_number(base)
    # Any base above 1 overflows at a power of 64, and a power of a long sum has too many terms.
    if size is None or not isinstance(count, int) or count >= 64:
        return None
    if count > 4 and math.comb(len(terms_of(size)) + count - 1, count) > _MOST_TERMS:
        return None
    return _on_integers(lambda size, _: product([size] * count))(base, count)


def _shift(scale: Method) -> Method:
    return lambda left, right: (
        scale(left, 1 << int(right)) if isinstance(left, int) and isinstance(right, int) else None
    )


def _logical(join: Callable[[Condition, Condition], Condition]) -> Method:
    def symbolic(left: Any, right: Any) -> Any:
        both = isinstance(left, bool) and isinstance(right, bool)
        return to_user_bool(join(condition_of(left), condition_of(right))) if both else None

    return symbolic


@without_events
def _compare_sizes(name: str, one: Size, other: Size) -> Condition | None:
    return getattr(conditions, name)(one, other) if _fits(one - other) else None


def compare_numbers(name: str, left: Any, right: Any) -> Condition | None:
    """Returns the condition `left <name> right` without a guard on it, or None if it has no symbolic form."""
    one, other = size_of_number(left), size_of_number(right)
    if one is not None and other is not None:
        return _compare_sizes(name, one, other)
    one, other = bits_of_number(left), bits_of_number(right)
    if one is None or other is None or not all(map(_is_exact_as_float, (left, right))):
        return None
    if name in ("gt", "ge"):
        return compare_floats("l" + name[1], other, one)
    return negate(compare_floats("eq", one, other)) if name == "ne" else compare_floats(name, one, other)


def _comparison(name: str) -> Method:
    def symbolic(left: Any, right: Any) -> Any:
        found = compare_numbers(name, left, right)
        if found is None or isinstance(found, bool):
            return found
        # Prefer a real bool, since only that passes `is True` and every library's bindings.
        return guard(found) if can_guard(found) and not may_pass_conditions(sys._getframe(2)) else to_user_bool(found)

    return symbolic


def _define(name: str, symbolic: Method | None = None, has_reflection: bool = True) -> None:
    """Defines an operator on `Symbolic`. Where `symbolic` returns None, it runs on the concrete values."""
    concrete = getattr(builtins, name) if name in ("divmod", "pow") else getattr(operator, f"__{name}__")

    def define_method(method_name: str, is_reflected: bool) -> None:
        def method(self: Symbolic, other: Any, *modulus: Any) -> Any:
            operands = (other, self) if is_reflected else (self, other)
            is_repeated = name == "mul" and isinstance(other, list | tuple | str | bytes)
            if not is_repeated and not isinstance(other, numbers.Number):
                return NotImplemented
            if other.__class__.__module__ == "numpy":  # Its scalars have their own rules, and decide the result's type.
                return NotImplemented
            result = None if is_repeated or modulus or symbolic is None else symbolic(*operands)
            return concrete(*map(value_of, (*operands, *modulus))) if result is None else result

        setattr(Symbolic, method_name, method)

    define_method(f"__{name}__", False)
    if has_reflection:
        define_method(f"__r{name}__", True)


for _name in ("add", "sub", "mul"):
    _define(_name, _on_numbers(_name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, _comparison(_name), has_reflection=False)
_define("truediv", _true_divide)
_define("floordiv", _on_integers(checked_floor_div))
_define("mod", _on_integers(checked_mod))
_define("divmod", lambda left, right: (left // right, left % right))
_define("pow", _power)
_define("lshift", _shift(operator.mul))
_define("rshift", _shift(operator.floordiv))
_define("and", _logical(all_of))
_define("or", _logical(any_of))
_define("xor", _logical(lambda one, other: any_of(all_of(one, negate(other)), all_of(negate(one), other))))
