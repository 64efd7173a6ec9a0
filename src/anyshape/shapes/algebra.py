"""Floor division, modulo, min and max of sizes. Each rewrite fires only where its condition is proved."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from anyshape.shapes.bounds import is_nonnegative, lies_below
from anyshape.shapes.expr import (
    Atom,
    Call,
    Extremum,
    FloorDiv,
    Size,
    Symbol,
    factors_of,
    from_terms,
    innermost_first,
    map_factors,
    split_linear,
    terms_of,
)
from anyshape.shapes.floats import call
from anyshape.shapes.polynomial_division import divide, without
from anyshape.support.interning import intern

_LARGEST_COEFFICIENT = 1 << 62  # Generated code computes in 64 bits.


def floor_div(numerator: Size, divisor: Size) -> Size:
    if isinstance(numerator, int) and isinstance(divisor, int):
        return numerator // divisor
    if divisor == 0:
        raise ZeroDivisionError(f"{numerator} // 0")
    return _symbolic_floor_div(numerator, divisor)


def ceil_div(numerator: Size, divisor: Size) -> Size:
    """Divides and rounds up. The divisor must be positive."""
    return floor_div(numerator + divisor - 1, divisor)


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def mod(numerator: Size, divisor: Size) -> Size:
    return numerator - divisor * floor_div(numerator, divisor)


def minimum(left: Size, right: Size) -> Size:
    return _extremum(False, left, right)


def maximum(left: Size, right: Size) -> Size:
    return _extremum(True, left, right)


def largest_of(sizes: Sequence[Size]) -> Size:
    """Returns the maximum of sizes that are not known to be in any order. It tries no proof, so it is quick."""
    half = len(sizes) // 2
    if not half:
        return sizes[0]
    left, right = largest_of(sizes[:half]), largest_of(sizes[half:])
    return intern(Extremum, True, *sorted((left, right), key=_operand_order))


def is_negative(size: Size) -> Size:
    """Returns 1 if the size is negative and 0 if not, as a size, so that code can choose without a guard."""
    return minimum(maximum(size * -1, 0), 1)


def substitute(size: Size, replacements: Mapping[Atom, Size]) -> Size:
    if not replacements or isinstance(size, int):
        return size
    if isinstance(size, Symbol):
        return replacements.get(size, size)
    return rewrite(size, lambda atom: replacements.get(atom, atom))


def rewrite(size: Size, replace: Callable[[Atom], Size], done: dict[Atom, Size] | None = None) -> Size:
    """Applies `replace` to every atom, innermost first, and simplifies what that changes.

    `done` keeps what each atom became, for later calls with the same `replace`.
    """
    done = {} if done is None else done

    def rebuild(atom: Atom) -> Size:
        operands = tuple([map_factors(operand, done.__getitem__) for operand in atom.operands])
        if operands == atom.operands:
            return replace(atom)
        if isinstance(atom, Extremum):
            return map_factors(_extremum(atom.is_max, *operands), replace)
        if isinstance(atom, Call):
            return map_factors(call(atom.function, *operands), replace)
        # A divisor can become zero only in code that never runs, such as the body of an empty loop.
        return map_factors(floor_div(*operands), replace) if operands[1] != 0 else 0

    for atom in innermost_first(size, done):
        done[atom] = rebuild(atom)
    return map_factors(size, done.__getitem__)


def _extremum(is_max: bool, left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right) if is_max else min(left, right)
    if is_nonnegative(left - right):
        return left if is_max else right
    if is_nonnegative(right - left):
        return right if is_max else left
    return intern(Extremum, is_max, *sorted((left, right), key=_operand_order))


def _operand_order(size: Size) -> tuple[bool, list[tuple[list[str], int]]]:
    return isinstance(size, int), [([atom.order for atom in monomial], c) for monomial, c in terms_of(size)]


@lru_cache(maxsize=1 << 13)
def _symbolic_floor_div(numerator: Size, divisor: Size) -> Size:
    for rule in DIVISION_RULES:
        result = rule(numerator, divisor)
        if result is not None:
            return result
    return intern(FloorDiv, numerator, divisor)


def make_divisor_positive(numerator: Size, divisor: Size) -> Size | None:
    """a // -d == -a // d"""
    is_below_zero = not is_nonnegative(divisor) and is_nonnegative(divisor * -1)
    return floor_div(numerator * -1, divisor * -1) if is_below_zero else None


def vanish_below_divisor(numerator: Size, divisor: Size) -> Size | None:
    """a // d == 0 when 0 <= a < d"""
    return 0 if numerator == 0 or lies_below(numerator, divisor) else None


def extract_multiples(numerator: Size, divisor: Size) -> Size | None:
    """(q*d + r) // d == q + r // d"""
    quotient, remainder = divide(numerator, divisor)
    if quotient == 0 or len(terms_of(remainder)) >= len(terms_of(numerator)):
        return None
    return quotient + floor_div(remainder, divisor)


def cancel_common_factor(numerator: Size, divisor: Size) -> Size | None:
    """(g*a + r) // (g*b) == a // b when r == 0, or 0 <= r < g and b > 0"""
    if len(terms_of(divisor)) != 1:
        return None
    ((factors, scale),) = terms_of(divisor)
    for monomial, c in terms_of(numerator):
        shared: tuple[Atom, ...] = ()
        for atom in factors:
            if without(monomial, (*shared, atom)) is not None:
                shared = (*shared, atom)
        common = from_terms([(shared, math.gcd(c, scale))])
        if common != 1:
            quotient, remainder = divide(numerator, common)
            if remainder == 0 or (is_nonnegative(divisor) and lies_below(remainder, common)):
                return floor_div(quotient, divide(divisor, common)[0])
    return None


def merge_nested_divisions(numerator: Size, divisor: Size) -> Size | None:
    """(a // b + r) // d == (a + r*b) // (b*d) when d > 0; used where r is a constant"""
    if not is_nonnegative(divisor):
        return None
    for atom in factors_of(numerator):
        parts = split_linear(numerator, atom) if isinstance(atom, FloorDiv) else None
        if parts and parts[0] == 1 and isinstance(parts[1], int):
            inner, first_divisor = atom.operands
            merged = inner + parts[1] * first_divisor, first_divisor * divisor
            if all(abs(c) < _LARGEST_COEFFICIENT for size in merged for _, c in terms_of(size)):
                return floor_div(*merged)
    return None


DIVISION_RULES = (
    make_divisor_positive,
    vanish_below_divisor,
    extract_multiples,
    cancel_common_factor,
    merge_nested_divisions,
)
