"""What one trace knows about its sizes, and the four ways to ask about them.

| Question  | Answers from the example | If a later call disagrees | The graph may rely on it |
|-----------|--------------------------|---------------------------|--------------------------|
| `known`   | never                    | cannot happen             | yes                      |
| `guard`   | yes                      | another trace             | no                       |
| `assume`  | yes                      | another trace             | yes                      |
| `require` | yes                      | an error                  | yes                      |

A guard teaches the environment nothing, so two traces that differ only in their guards can share a program.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from anyshape.errors import Error, ShapeError, UnsupportedError
from anyshape.shapes.algebra import substitute
from anyshape.shapes.bounds import Range, lower_bound
from anyshape.shapes.conditions import (
    Comparison,
    Condition,
    Junction,
    compare,
    comparisons_of,
    eq,
    holds,
    map_comparisons,
    negate,
)
from anyshape.shapes.expr import (
    Atom,
    Expr,
    Extremum,
    Size,
    Symbol,
    atoms_of,
    evaluate,
    factors_of,
    split_linear,
    symbol,
    symbols_of,
)
from anyshape.source import SourceLine, user_line


@dataclass(frozen=True)
class Complaint:
    """An error whose message waits for the sizes of the call that fails."""

    error: type[Error]
    template: str
    details: tuple[Any, ...]
    at: SourceLine | None = None

    def to_error(self, values: Mapping[Symbol, int], **named: object) -> Error:
        involved: set[Symbol] = set()

        def concrete(detail: Any) -> Any:
            if isinstance(detail, tuple | list):
                return [concrete(item) for item in detail]
            if isinstance(detail, Expr):
                involved.update(detail.symbols)
                return evaluate(detail, values)
            return detail

        cause = self.template.format(*map(concrete, self.details), **named)
        sizes = ", ".join(f"{size} is {value}" for size, value in values.items() if size in involved)
        return self.error(cause, at=self.at, because=[sizes] if sizes else [])


@dataclass(frozen=True)
class EntryCheck:
    """A condition that every call must meet. With a complaint, failing it is an error and not a miss."""

    condition: Condition
    at: SourceLine | None
    complaint: Complaint | None = None


class ShapeEnvironment:
    def __init__(self) -> None:
        self.examples: dict[Symbol, int] = {}
        # In the order they were met: each is meaningful only where all before it hold.
        self.checks: list[EntryCheck] = []
        self.facts: list[Condition] = []
        self._guarded: set[Condition] = set()
        self._proved: set[Condition] = set()
        self._replacements: dict[Atom, Size] = {}
        self._ranges: dict[Symbol, Range] = {}

    def new_size(self, name: str, example: int) -> Symbol:
        while symbol(name) in self.examples:
            name += "'"
        self.examples[symbol(name)] = example
        return symbol(name)

    def simplify(self, size: Size) -> Size:
        return substitute(size, self._replacements)

    def reduce(self, condition: Condition) -> Condition:
        """The condition in the light of the facts."""

        def visit(comparison: Comparison) -> Condition:
            reduced = compare(
                self.simplify(comparison.difference), comparison.relation, frozenset(self._ranges.items())
            )
            if comparison in self._proved or reduced in self._proved:
                return True
            return False if negate(reduced) in self._proved else reduced

        reduced = map_comparisons(condition, visit)
        return reduced in self._proved or reduced

    def guard(self, condition: Condition) -> bool:
        condition = self.reduce(condition)
        if isinstance(condition, bool):
            return condition
        outcome = self._example_meets(condition)
        taken = condition if outcome else negate(condition)
        if taken not in self._guarded:
            self._guarded.add(taken)
            self.checks.append(EntryCheck(taken, user_line()))
        return outcome

    def assume(self, condition: Condition, complaint: Complaint | None = None) -> bool:
        condition = self.reduce(condition)
        if isinstance(condition, bool):
            return condition
        if not self._example_meets(condition):
            return False
        self.checks.append(EntryCheck(condition, user_line(), complaint))
        self.facts.append(condition)
        self._learn(condition)
        return True

    def specialise(self, size: Size) -> int:
        self._check_is_ours(size)
        value = evaluate(size, self.examples)
        self.guard(eq(size, value))
        return value

    def _example_meets(self, condition: Condition) -> bool:
        self._check_is_ours(*(comparison.difference for comparison in comparisons_of(condition)))
        return holds(condition, self.examples)

    def _check_is_ours(self, *sizes: Size) -> None:
        if not symbols_of(*sizes) <= self.examples.keys():
            raise _escaped()

    def _learn(self, condition: Condition) -> None:
        self._proved.add(condition)
        if isinstance(condition, Junction) and condition.needs_all:
            for part in condition.parts:
                self._learn(self.reduce(part))
        elif isinstance(condition, Comparison) and condition.relation == "==":
            self._learn_equality(condition.difference)
        elif isinstance(condition, Comparison) and condition.relation == ">=":
            self._narrow(condition.difference)

    def _learn_equality(self, difference: Expr) -> None:
        """Solve for one atom: a compound one if possible, else the symbol that was bound last."""
        order: list[Atom] = list(self.examples)
        for atom in sorted(factors_of(difference), key=lambda a: -order.index(a) if a in order else -math.inf):
            parts = split_linear(difference, atom)
            if parts is None or not isinstance(parts[0], int):
                continue
            scale, rest = parts[0], parts[1]
            if abs(scale) != 1 or atom in atoms_of(rest):
                continue
            value = rest * -scale
            if isinstance(atom, Symbol) and lower_bound(value) < atom.low:
                continue  # The replacement would forget that a size is not negative.
            self._replacements = {old: substitute(new, {atom: value}) for old, new in self._replacements.items()}
            self._replacements[atom] = value
            if isinstance(atom, Extremum):
                for operand in atom.operands:
                    self._narrow(value - operand if atom.is_max else operand - value)
            return

    def _narrow(self, nonnegative: Size) -> None:
        atoms = factors_of(nonnegative)
        if len(atoms) == 1 and isinstance(size := atoms[0], Symbol) and (parts := split_linear(nonnegative, size)):
            scale, rest = parts
            assert isinstance(scale, int) and isinstance(rest, int)
            low, high = self._ranges.get(size, (size.low, size.high))
            self._ranges[size] = (max(low, -(rest // scale)), high) if scale > 0 else (low, min(high, rest // -scale))

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[ShapeEnvironment | None] = ContextVar("anyshape_shape_environment", default=None)


def current_environment() -> ShapeEnvironment:
    environment = _current.get()
    if environment is None:
        raise _escaped()
    return environment


def _escaped() -> Error:
    return UnsupportedError(
        "a symbolic size was used outside the trace that made it",
        fix="return the size from the compiled function instead of storing it",
    )


def simplify(size: Size) -> Size:
    environment = None if isinstance(size, int) else _current.get()
    return environment.simplify(size) if environment else size


def known(condition: Condition) -> bool:
    """Whether the condition is certain. False means "not proved", so the other path must be right regardless."""
    if isinstance(condition, bool):
        return condition
    environment = _current.get()
    return environment is not None and environment.reduce(condition) is True


def guard(condition: Condition) -> bool:
    return condition if isinstance(condition, bool) else current_environment().guard(condition)


def assume(condition: Condition) -> bool:
    """Rely on the condition if the example meets it. False records nothing, and promises nothing."""
    return condition if isinstance(condition, bool) else current_environment().assume(condition)


def decide(condition: Condition) -> bool:
    """Rely on the condition or on its opposite, whichever the example meets."""
    return assume(condition) or not assume(negate(condition))


def specialise(size: Size) -> int:
    return size if isinstance(size, int) else current_environment().specialise(size)


def require(condition: Condition, template: str, *details: Any, error: type[Error] = ShapeError) -> None:
    """Raise where eager would. `template.format(*details)` is the message; sizes in it show their values."""
    if condition is True:
        return
    complaint = Complaint(error, template, details, user_line())
    environment = _current.get() if condition is False else current_environment()
    if environment is None:
        raise complaint.to_error({})
    if not environment.assume(condition, complaint):
        environment.guard(condition)  # The caller may catch the error and go on.
        raise complaint.to_error(environment.examples)
