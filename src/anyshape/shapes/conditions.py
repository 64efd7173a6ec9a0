"""Conditions on sizes. A condition that the sizes' declared ranges decide is a plain `bool`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias

from anyshape.shapes.bounds import Narrowed, is_at_least
from anyshape.shapes.expr import (
    Atom,
    Call,
    Expr,
    Size,
    Symbol,
    evaluate,
    from_terms,
    symbols_of,
    terms_of,
    with_remainders,
)
from anyshape.shapes.floats import as_int64, float_of, holds_float

Relation: TypeAlias = Literal["==", "!=", ">="]
_TESTS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


class _Undecided:
    def __bool__(self) -> bool:
        raise TypeError(f"`{self}` is undecided: ask with known(), assume(), guard() or require()")


@dataclass(frozen=True)
class Comparison(_Undecided):
    """The condition `difference <relation> 0`."""

    difference: Expr
    relation: Relation

    def __str__(self) -> str:
        if isinstance(test := self.difference, Call) and test.ends == (0, 1) and self.relation != ">=":
            return f"not {test}" if self.relation == "==" else str(test)
        number = self.difference.terms[0][0][0]
        if holds_float(number) and isinstance(bits := number - self.difference, int) and self.relation != ">=":
            return f"{number} {self.relation} {float_of(as_int64(bits))}"
        difference = with_remainders(self.difference)
        left = from_terms(term for term in terms_of(difference) if term[1] > 0)
        right = left - difference
        if isinstance(left, int):
            return f"{right} {'<=' if self.relation == '>=' else self.relation} {left}"
        return f"{left} {self.relation} {right}"


@dataclass(frozen=True)
class Junction(_Undecided):
    needs_all: bool
    parts: tuple[Comparison | Junction, ...]

    def __str__(self) -> str:
        texts = (f"({part})" if isinstance(part, Junction) else str(part) for part in self.parts)
        return (" and " if self.needs_all else " or ").join(texts)


Condition: TypeAlias = bool | Comparison | Junction


def eq(left: Size, right: Size) -> Condition:
    return left is right or compare(left - right, "==")


def ne(left: Size, right: Size) -> Condition:
    return compare(left - right, "!=")


def ge(left: Size, right: Size) -> Condition:
    return compare(left - right, ">=")


def gt(left: Size, right: Size) -> Condition:
    return compare(left - right - 1, ">=")


def le(left: Size, right: Size) -> Condition:
    return ge(right, left)


def lt(left: Size, right: Size) -> Condition:
    return gt(right, left)


@lru_cache(maxsize=1 << 12)
def compare(difference: Size, relation: Relation, narrowed: Narrowed = frozenset()) -> Condition:
    if isinstance(difference, int):
        return _TESTS[relation](difference, 0)
    scale = math.gcd(*(c for monomial, c in difference.terms if monomial))
    if relation != ">=":
        if any(c % scale for _, c in difference.terms):
            return relation == "!="
        scale = scale if difference.terms[0][1] > 0 else -scale
    reduced = difference if scale == 1 else from_terms((monomial, c // scale) for monomial, c in difference.terms)
    assert isinstance(reduced, Expr)
    if relation == ">=" and is_at_least(reduced, 0, narrowed):
        return True
    if is_at_least(-reduced, 1, narrowed):
        return relation == "!="
    if relation != ">=" and is_at_least(reduced, 0, narrowed):
        if is_at_least(reduced, 1, narrowed):
            return relation == "!="
        if is_at_least(-reduced, 0, narrowed):
            return relation == "=="
    return Comparison(reduced, relation)


def all_of(*conditions: Condition) -> Condition:
    return _join(True, conditions)


def any_of(*conditions: Condition) -> Condition:
    return _join(False, conditions)


def negate(condition: Condition) -> Condition:
    if isinstance(condition, bool):
        return not condition
    if isinstance(condition, Junction):
        return _join(not condition.needs_all, tuple(map(negate, condition.parts)))
    if condition.relation == ">=":
        return lt(condition.difference, 0)
    return Comparison(condition.difference, "!=" if condition.relation == "==" else "==")


def map_comparisons(condition: Condition, replace: Callable[[Comparison], Condition]) -> Condition:
    if isinstance(condition, Junction):
        return _join(condition.needs_all, tuple(map_comparisons(part, replace) for part in condition.parts))
    return condition if isinstance(condition, bool) else replace(condition)


def comparisons_of(condition: Condition) -> Iterator[Comparison]:
    if isinstance(condition, Junction):
        for part in condition.parts:
            yield from comparisons_of(part)
    elif isinstance(condition, Comparison):
        yield condition


def symbols_in(condition: Condition) -> frozenset[Symbol]:
    if isinstance(condition, Comparison):
        return condition.difference.symbols
    return symbols_of(*(comparison.difference for comparison in comparisons_of(condition)))


def holds(condition: Condition, values: Mapping[Symbol, int], found: dict[Atom, int] | None = None) -> bool:
    return map_comparisons(condition, lambda c: _TESTS[c.relation](evaluate(c.difference, values, found), 0)) is True


def _join(needs_all: bool, conditions: tuple[Condition, ...]) -> Condition:
    if any(condition is (not needs_all) for condition in conditions):
        return not needs_all
    undecided = [condition for condition in conditions if not isinstance(condition, bool)]
    groups = (c.parts if isinstance(c, Junction) and c.needs_all == needs_all else (c,) for c in undecided)
    parts = tuple(dict.fromkeys(part for group in groups for part in group))
    if not parts:
        return needs_all
    return parts[0] if len(parts) == 1 else Junction(needs_all, parts)
