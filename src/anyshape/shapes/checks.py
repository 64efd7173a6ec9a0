"""The conditions that a program tests as it runs, and what it says when one fails."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshape.errors import Error
from anyshape.shapes.conditions import Condition
from anyshape.shapes.expr import Expr, Symbol, evaluate
from anyshape.shapes.floats import Real, float_of
from anyshape.source import SourceLine


@dataclass(frozen=True)
class Complaint:
    """An error whose message waits for the sizes of the call that fails."""

    error: type[Error]
    template: str
    details: tuple[Any, ...]
    at: SourceLine | None = None
    involves: frozenset[Symbol] = frozenset()  # Shown with their values, as are those in the details.

    def to_error(self, values: Mapping[Symbol, int], **named: object) -> Error:
        involved = set(self.involves)

        def concrete(detail: Any) -> Any:
            if isinstance(detail, tuple | list):
                return [concrete(item) for item in detail]
            size = detail.bits if isinstance(detail, Real) else detail
            if isinstance(size, Expr) and size.symbols <= values.keys():
                involved.update(size.symbols)
                return evaluate(size, values) if size is detail else float_of(evaluate(size, values))
            return detail

        cause = self.template.format(*map(concrete, self.details), **named)
        sizes = describe_values({size: value for size, value in values.items() if size in involved})
        return self.error(cause, at=self.at, because=[sizes] if sizes else [])


def describe_values(values: Mapping[Symbol, int]) -> str:
    return ", ".join(f"{size} is {float_of(value) if size.is_float else value}" for size, value in values.items())


@dataclass(frozen=True)
class SizeCheck:
    """A condition that every call must meet. With a complaint, failing it is an error and not a miss."""

    condition: Condition
    at: SourceLine | None
    complaint: Complaint | None = None

    @property
    def failure(self) -> str:
        return f"the guard `{self.condition}` from {self.at} failed"


@dataclass(eq=False)
class Checkpoint:
    """A place in mid-program where symbols get their values, and the checks that were waiting for them run."""

    symbols: list[Symbol] = field(default_factory=list)
    checks: list[SizeCheck] = field(default_factory=list)
