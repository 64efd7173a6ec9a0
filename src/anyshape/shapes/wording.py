"""Simplifies conditions for error messages and reports."""

from __future__ import annotations

import re

from anyshape.shapes.conditions import Comparison, Condition, Junction, all_of, any_of, eq, ge, le, ne, symbols_in
from anyshape.shapes.expr import Extremum, Symbol, factors_of, split_linear
from anyshape.shapes.knowledge import Knowledge

_AXIS = re.compile(r"(.+)\.shape\[(\d+)\]")


def plain(condition: Condition) -> Condition:
    """Returns an equivalent condition without needless `min` and `max`, and without parts that others imply."""
    if isinstance(condition, Comparison):
        return _without_common_factor(_without_extremum(condition))
    if isinstance(condition, bool):
        return condition
    parts = list(dict.fromkeys(map(plain, condition.parts)))
    for part in parts[::-1]:
        pairs = ((other, part) if condition.needs_all else (part, other) for other in parts if other is not part)
        if any(implies(*pair) for pair in pairs):
            parts.remove(part)
    return (all_of if condition.needs_all else any_of)(*parts)


def implies(given: Condition, claim: Condition) -> bool:
    knowledge = Knowledge(dict.fromkeys(sorted(symbols_in(all_of(given, claim)), key=str), 0))
    knowledge.learn(given)
    return knowledge.reduce(claim) is True


def _without_extremum(comparison: Comparison) -> Condition:
    for atom in factors_of(comparison.difference) if comparison.relation == "==" else ():
        parts = split_linear(comparison.difference, atom)
        if isinstance(atom, Extremum) and parts and parts[0] in (1, -1):
            value, wins = parts[1] * parts[0] * -1, ge if atom.is_max else le
            for one, other in atom.operands, atom.operands[::-1]:
                if one == value:
                    return plain(wins(one, other))
                if wins(value, other) is True and ne(value, other) is True:
                    return plain(eq(one, value))
    return comparison


def _without_common_factor(comparison: Condition) -> Condition:
    if isinstance(comparison, Comparison) and comparison.relation == "==":
        for atom in factors_of(comparison.difference):
            parts = split_linear(comparison.difference, atom)
            if parts and parts[1] == 0 and not isinstance(parts[0], int):
                return any_of(plain(eq(parts[0], 0)), eq(atom, 0))
    return comparison


def fix_for(condition: Condition) -> str | None:
    """Suggests how a call could meet a requirement."""
    condition = plain(condition)
    if isinstance(condition, Junction) and not condition.needs_all:
        condition = condition.parts[0]  # The first is the usual case. The others are for sizes 0 and 1.
    if isinstance(condition, bool):
        return None
    if isinstance(condition, Comparison) and condition.relation == ">=":
        size = factors_of(condition.difference)[0]
        most, axis = condition.difference + size, isinstance(size, Symbol) and parse_axis(size)
        if isinstance(most, int) and axis:
            return f"make sure that {condition}, as in `{axis[0]}[{':, ' * axis[1]}:{most}]`"
    return f"make sure that {condition}"


def parse_axis(size: Symbol) -> tuple[str, int] | None:
    """Returns the argument and the axis that a symbol is the size of."""
    axis = _AXIS.fullmatch(size.text)
    return (axis[1], int(axis[2])) if axis else None
