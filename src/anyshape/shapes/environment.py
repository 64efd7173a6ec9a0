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

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from anyshape.errors import Error, ShapeError, UnsupportedError
from anyshape.shapes.conditions import Condition, comparisons_of, eq, holds, negate
from anyshape.shapes.expr import Expr, Size, Symbol, evaluate, symbol, symbols_of
from anyshape.shapes.knowledge import Knowledge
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
            if isinstance(detail, Expr) and detail.symbols <= values.keys():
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
        self._knowledge = Knowledge(self.examples)

    def new_size(self, name: str, example: int) -> Symbol:
        while symbol(name) in self.examples:
            name += "'"
        self.examples[symbol(name)] = example
        return symbol(name)

    def simplify(self, size: Size) -> Size:
        return self._knowledge.simplify(size)

    def reduce(self, condition: Condition) -> Condition:
        """The condition in the light of the facts."""
        return self._knowledge.reduce(condition)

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
        self._knowledge.learn(condition)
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
