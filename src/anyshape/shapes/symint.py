"""Sizes as the user's code sees them while it is traced: they act as ints, and guard where they must."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

from anyshape.errors import DivisionByZeroError
from anyshape.shapes import conditions
from anyshape.shapes.algebra import floor_div, maximum, mod
from anyshape.shapes.environment import guard, require, simplify, specialise
from anyshape.shapes.expr import Size, product


def checked_floor_div(numerator: Size, divisor: Size) -> Size:
    require(conditions.ne(divisor, 0), "integer division of {} by zero", numerator, error=DivisionByZeroError)
    return floor_div(numerator, divisor)


def checked_mod(numerator: Size, divisor: Size) -> Size:
    require(conditions.ne(divisor, 0), "integer modulo of {} by zero", numerator, error=DivisionByZeroError)
    return mod(numerator, divisor)


def to_user(size: Size) -> int | SymInt:
    size = simplify(size)
    return size if isinstance(size, int) else SymInt(size)


def _method(
    concrete: Callable[[Any, Any], Any], symbolic: Callable[[Size, Size], Any] | None = None, reflected: bool = False
) -> Callable[[SymInt, Any], Any]:
    """Stays symbolic between 64-bit integers. Anything else sees the size's value, under a guard."""

    def method(self: SymInt, other: Any) -> Any:
        if symbolic and (
            isinstance(other, SymInt) or (isinstance(other, numbers.Integral) and int(other).bit_length() < 64)
        ):
            size = other.size if isinstance(other, SymInt) else int(other)
            result = symbolic(size, self.size) if reflected else symbolic(self.size, size)
            return guard(result) if isinstance(result, conditions.Condition) else to_user(result)
        is_repeated = concrete is operator.mul and isinstance(other, list | tuple | str | bytes)
        if is_repeated or isinstance(other, SymInt | numbers.Number):
            value = int(other) if isinstance(other, SymInt) else other
            return concrete(value, int(self)) if reflected else concrete(int(self), value)
        return NotImplemented

    return method


def _both_ways(
    concrete: Callable[[Any, Any], Any], symbolic: Callable[[Size, Size], Any] | None = None
) -> tuple[Callable[[SymInt, Any], Any], Callable[[SymInt, Any], Any]]:
    return _method(concrete, symbolic), _method(concrete, symbolic, reflected=True)


class SymInt:
    __slots__ = ("size",)

    def __init__(self, size: Size) -> None:
        self.size = size

    __add__, __radd__ = _both_ways(operator.add, operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub, operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, checked_floor_div)
    __mod__, __rmod__ = _both_ways(operator.mod, checked_mod)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __rlshift__ = _method(operator.lshift, reflected=True)
    __rrshift__ = _method(operator.rshift, reflected=True)
    __rpow__ = _method(operator.pow, reflected=True)
    __eq__ = _method(operator.eq, conditions.eq)
    __ne__ = _method(operator.ne, conditions.ne)
    __lt__ = _method(operator.lt, conditions.lt)
    __le__ = _method(operator.le, conditions.le)
    __gt__ = _method(operator.gt, conditions.gt)
    __ge__ = _method(operator.ge, conditions.ge)

    def __divmod__(self, other: Any) -> Any:
        return (self // other, self % other) if isinstance(other, SymInt | numbers.Number) else NotImplemented

    def __rdivmod__(self, other: Any) -> Any:
        return (other // self, other % self) if isinstance(other, numbers.Number) else NotImplemented

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if modulus is not None:
            return pow(int(self), operator.index(exponent), operator.index(modulus))
        if type(exponent) is int and 0 <= exponent <= 4:
            return to_user(product([self.size] * exponent))
        return _method(operator.pow)(self, exponent)

    def __lshift__(self, bits: Any) -> Any:
        return self * (1 << int(bits)) if isinstance(bits, SymInt | numbers.Integral) else NotImplemented

    def __rshift__(self, bits: Any) -> Any:
        return self // (1 << int(bits)) if isinstance(bits, SymInt | numbers.Integral) else NotImplemented

    def __neg__(self) -> int | SymInt:
        return to_user(self.size * -1)

    def __invert__(self) -> int | SymInt:
        return to_user(-1 - self.size)

    def __abs__(self) -> int | SymInt:
        return to_user(maximum(self.size, self.size * -1))

    def __pos__(self) -> SymInt:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __round__(self, digits: int | None = None) -> int | SymInt:
        return self if digits is None or digits >= 0 else round(int(self), digits)

    def __bool__(self) -> bool:
        return guard(conditions.ne(self.size, 0))

    def __index__(self) -> int:
        return specialise(self.size)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __getattr__(self, name: str) -> Any:
        """`bit_length` and the other methods of an int."""
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        return str(self.size)
