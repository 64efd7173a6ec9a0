"""A traced size must give what an int gives, on every call that passes the trace's checks."""

import copy
import math
import operator
from fractions import Fraction

import pytest

from anyshape.shapes import ShapeEnvironment, Symbolic, SymInt, symbol
from anyshape.shapes.conditions import holds

BINARY = [
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv, operator.pow, divmod,
    operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift, operator.eq, operator.ne, operator.lt,
    operator.le, operator.gt, operator.ge, min, max,
]  # fmt: skip
UNARY = [
    operator.neg, operator.pos, operator.invert, operator.index, operator.not_, abs, bool, int, float, complex, str,
    hash, round, math.floor, math.ceil, math.trunc, math.exp, range, hex, copy.copy, copy.deepcopy,
    lambda n: round(n, -1), lambda n: round(n, 2), lambda n: pow(n, 3, 5), lambda n: f"{n:03d}",
    lambda n: n.bit_length(), lambda n: n.numerator, lambda n: [1, 2, 3, 4][:n], lambda n: {2: "two"}.get(n),
]  # fmt: skip
OTHERS = [0, 2, -3, 7, True, 2.5, Fraction(1, 2), None, (1, 2), [1]]


def outcome(function, *args):
    try:
        return function(*args)
    except (ZeroDivisionError, TypeError, ValueError) as error:
        return next(kind for kind in (ZeroDivisionError, TypeError, ValueError) if isinstance(error, kind))


def trace(function, example):
    environment = ShapeEnvironment()
    size = environment.new_symbol(symbol("n"), example)
    with environment.active():
        return environment, size, outcome(function, SymInt(size))


def concrete(result, values):
    if isinstance(result, tuple):
        return tuple(concrete(part, values) for part in result)
    return result.value_at(values) if isinstance(result, Symbolic) else result


def assert_acts_as_int(function):
    for example in (0, 3, 5):
        # Shifted, so that negative values and zero are met.
        environment, size, result = trace(lambda n: function(n - 3), example)
        served = [n for n in range(9) if all(holds(check.condition, {size: n}) for check in environment.checks)]
        assert example in served
        for n in served:
            assert repr(concrete(result, {size: n})) == repr(outcome(function, n - 3)), (example, n)


@pytest.mark.parametrize("function", BINARY, ids=lambda function: function.__name__)
def test_binary_operators_act_as_on_ints(function):
    for other in OTHERS:
        assert_acts_as_int(lambda n, other=other: function(n, other))
        if (function, type(other)) != (operator.pow, Fraction):  # Fraction turns to floats for any foreign exponent.
            assert_acts_as_int(lambda n, other=other: function(other, n))
    assert_acts_as_int(lambda n: function(2 * n + 1, n))


@pytest.mark.parametrize("function", UNARY, ids=lambda function: function.__name__)
def test_functions_of_one_size_act_as_on_ints(function):
    assert_acts_as_int(function)


def test_integer_arithmetic_needs_no_guard_but_against_overflow():
    def arithmetic(n):
        return (*divmod(n, 3), ~n, n << 2, n >> 1, n**2, abs(5 - n), round(n, 1), n == (1,))

    environment, size, result = trace(arithmetic, 4)
    assert [str(check.condition) for check in environment.checks] == ["fits(n*n)"]
    assert concrete(result, {size: 11}) == arithmetic(11)


def test_a_divisor_of_zero_is_an_error_on_the_call_that_has_it():
    environment, size, _ = trace(lambda n: 12 // n, 4)
    (check,) = environment.checks
    assert not holds(check.condition, {size: 0})
    assert isinstance(check.error_template.to_error({size: 0}), ZeroDivisionError)


def test_a_constant_beyond_64_bits_never_enters_a_size():
    def huge(n):
        return n // 2**64, n >> 70, n << 70, min(n, 2**64) % 2**65

    environment, size, result = trace(huge, 4)
    assert result == huge(4) and {str(check.condition) for check in environment.checks} == {f"{size} == 4"}
