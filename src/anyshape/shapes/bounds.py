"""Sound bounds on sizes. An unbounded end is an infinite float; every finite end is an int."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TypeAlias

from anyshape.shapes.expr import (
    Atom,
    Call,
    Expr,
    Extremum,
    FloorDiv,
    Monomial,
    Size,
    Symbol,
    factors_of,
    split_linear,
    terms_of,
)
from anyshape.shapes.polynomial_division import divide

Range: TypeAlias = tuple[float, float]
# Ranges that are tighter than those the symbols were declared with. They are hashable, so answers can be cached.
Narrowed: TypeAlias = frozenset[tuple[Symbol, Range]]
# An index exists only while its loop runs, so an extent such as `n - 2` is positive wherever the index appears.
Extents: TypeAlias = tuple[Expr, ...]

_NONE: Narrowed = frozenset()
_ELIMINATIONS = 8  # Each min or max may double the work.
_EXAMPLES = 1, 1001, 0
_LIKELY_EXAMPLES = 8, 64, 1001
_HUGE_EXAMPLE = 1 << 128
_as_dict = lru_cache(maxsize=16)(dict[Symbol, Range])


def bounds(size: Size, narrowed: Narrowed = _NONE) -> Range:
    return lower_bound(size, narrowed), -lower_bound(size * -1, narrowed)


def is_nonnegative(size: Size) -> bool:
    return size >= 0 if isinstance(size, int) else is_at_least(size, 0, _NONE)


def is_plainly_nonnegative(size: Size) -> bool:
    """Returns whether the ranges of its terms alone prove it."""
    return _interval(size, _NONE)[0] >= 0


@lru_cache(maxsize=1 << 12)
def example_values(size: Size) -> tuple[int, ...]:
    """Evaluates the size at a few examples, for choices that are right at any size."""
    return tuple(_value_in(size, example, _NONE) or 0 for example in _LIKELY_EXAMPLES)


@lru_cache(maxsize=1 << 14)
def is_at_least(size: Size, floor: int, narrowed: Narrowed) -> bool:
    """Returns whether `size >= floor` is proved. Failed proofs are slowest, so it seeks a counterexample first."""
    for example in _EXAMPLES:
        value = _value_in(size, example, narrowed)
        if value is not None and value < floor:
            return False
    return _interval(size, narrowed)[0] >= floor or lower_bound(size, narrowed) >= floor


def _value_in(size: Size, example: int, narrowed: Narrowed) -> int | None:
    """Evaluates the size with each symbol as near to `example` as its range allows. None means undefined there."""
    result = 0
    for monomial, c in terms_of(size):
        for atom in monomial:
            factor = _value_of_atom(atom, example, narrowed)
            if factor is None:
                return None
            c *= factor
        result += c
    return result


@lru_cache(maxsize=1 << 12)
def _value_of_atom(atom: Atom, example: int, narrowed: Narrowed) -> int | None:
    if isinstance(atom, Symbol):
        low, high = _atom_range(atom, narrowed)
        if atom.extent is None:
            return int(min(max(example, low), high))
        extent = _value_in(atom.extent, example, narrowed)
        value = None if extent is None or extent < 1 else extent - 1 if example > 1 else 0
        return value if value is not None and low <= value <= high else None
    if isinstance(atom, Call):
        return None
    left, right = (_value_in(side, example, narrowed) for side in atom.operands)
    is_undefined = isinstance(atom, FloorDiv) and not right
    return None if left is None or right is None or is_undefined else atom.compute(left, right)


def lies_below(size: Size, limit: Size) -> bool:
    """Returns whether `0 <= size < limit` is proved."""
    return is_nonnegative(size) and is_nonnegative(limit - size - 1)


@lru_cache(maxsize=1 << 14)
def lower_bound(size: Size, narrowed: Narrowed = _NONE, fuel: int = _ELIMINATIONS, extents: Extents = ()) -> float:
    """Returns a lower bound. Intervals forget that `n` and `min(n, 4)` move together, so it also eliminates atoms."""
    if isinstance(size, int):
        return size
    best = _interval(size, narrowed)[0]
    related = [atom for atom in factors_of(size) if atom.depth]
    if fuel and related and not _seems_unbounded(size, narrowed):
        for index in related:
            extent = index.extent if isinstance(index, Symbol) else None
            if isinstance(extent, Expr) and extent not in extents and _interval(extent, narrowed)[0] < 0:
                extents = (*extents, extent)
        # Take indices before sizes, and the outermost first: its operands or extent may cancel other terms.
        atom = max(related, key=lambda atom: (any(s.extent is not None for s in atom.symbols), atom.depth))
        if not _is_reached(size, best, narrowed, extents) and (parts := split_linear(size, atom)):
            best = max(best, _eliminate(atom, *parts, narrowed, fuel - 1, extents))
    return best


def _seems_unbounded(size: Size, narrowed: Narrowed) -> bool:
    """Returns whether some example is so far below zero that no lower bound would be of use."""
    return (_value_in(size, _HUGE_EXAMPLE, narrowed) or 0) < -(_HUGE_EXAMPLE >> 32)


def _is_reached(size: Size, bound: float, narrowed: Narrowed, extents: Extents) -> bool:
    """Returns whether some example attains the bound, in which case no tighter bound exists."""
    examples = (x for x in _EXAMPLES if all((_value_in(extent, x, narrowed) or 0) > 0 for extent in extents))
    return bound > -math.inf and any(_value_in(size, example, narrowed) == bound for example in examples)


def _eliminate(atom: Atom, scale: Size, rest: Size, narrowed: Narrowed, fuel: int, extents: Extents) -> float:
    """Returns a lower bound of `scale*atom + rest`, by replacing the atom with bounds made of its operands."""

    def lowest(size: Size) -> float:
        return lower_bound(size, narrowed, fuel, extents)

    def between(factor: Size, low: Size, high: Size, offset: Size) -> list[Size]:
        """Returns the values of `factor*x + offset` at the ends of [low, high] where it may be least."""
        least, most = _interval(_cancel(factor, extents), narrowed)
        return [factor * end + offset for end in ([low] if least >= 0 else [high] if most <= 0 else [low, high])]

    if isinstance(atom, Symbol) and atom.extent is not None:
        return min(map(lowest, between(scale, 0, atom.extent - 1, rest)))
    if isinstance(atom, Extremum):
        least, most = _interval(scale, narrowed)
        above_both = least >= 0 if atom.is_max else most <= 0
        return (max if above_both else min)(lowest(scale * operand + rest) for operand in atom.operands)
    if isinstance(atom, FloorDiv) and lowest(atom.operands[1]) >= 0:
        numerator, divisor = atom.operands
        low = numerator - divisor + 1  # divisor*atom lies in [low, numerator].
        multiple, remainder = divide(scale, divisor)
        if remainder == 0:
            return min(map(lowest, between(multiple, low, numerator, rest)))
        magnified = between(scale, low, numerator, rest * divisor)
        if isinstance(divisor, int):
            return -_floor_divide(-min(map(lowest, magnified)), divisor)
        if all(lowest(end + divisor - 1) >= 0 for end in magnified):
            return 0
    return -math.inf


def _cancel(size: Size, extents: Extents) -> Size:
    """Divides out the loop extents that are factors of the size. They are positive, so the sign is kept."""
    for extent in extents:
        quotient, remainder = divide(size, extent)
        if quotient != 0 and remainder == 0:
            return _cancel(quotient, extents)
    return size


@lru_cache(maxsize=1 << 13)
def _interval(size: Size, narrowed: Narrowed) -> Range:
    if isinstance(size, int):
        return size, size
    low: float = 0
    high: float = 0
    for monomial, c in size.terms:
        least, most = _monomial_range(monomial, narrowed)
        least, most = (least, most) if c > 0 else (most, least)
        low, high = _add(low, _multiply(c, least)), _add(high, _multiply(c, most))
    return low, high


@lru_cache(maxsize=1 << 12)
def _monomial_range(monomial: Monomial, narrowed: Narrowed) -> Range:
    ends: Range = (1, 1)
    for atom in monomial:
        corners = [_multiply(a, b) for b in _atom_range(atom, narrowed) for a in ends]
        ends = min(corners), max(corners)
    return ends


@lru_cache(maxsize=1 << 12)
def _atom_range(atom: Atom, narrowed: Narrowed) -> Range:
    if isinstance(atom, Symbol):
        return _as_dict(narrowed).get(atom, (atom.low, atom.high))
    if isinstance(atom, Call):
        return atom.ends
    (low, high), (other_low, other_high) = (bounds(operand, narrowed) for operand in atom.operands)
    if isinstance(atom, Extremum):
        pick = max if atom.is_max else min
        return pick(low, other_low), pick(high, other_high)
    if other_low < 0:
        magnitude = max(abs(low), abs(high))
        return -magnitude, magnitude
    smallest, largest = max(other_low, 1), max(other_high, 1)
    least = _floor_divide(low, largest if low >= 0 else smallest)
    return least, _floor_divide(high, smallest if high >= 0 else largest)


# Python converts an int to float before combining it with an infinity, which overflows for a huge int.
def _add(left: float, right: float) -> float:
    return left if isinstance(left, float) else right if isinstance(right, float) else left + right


def _multiply(left: float, right: float) -> float:
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    return 0 if left == 0 or right == 0 else math.inf if (left > 0) == (right > 0) else -math.inf


def _floor_divide(numerator: float, divisor: float) -> float:
    if abs(numerator) == math.inf:
        return numerator
    if divisor == math.inf:
        return 0 if numerator >= 0 else -1
    return numerator // divisor
