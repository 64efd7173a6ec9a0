"""The conditions that a program tests as it runs, and the errors that it raises when one fails."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshape.errors import Error
from anyshape.introspect.frames import SourceLine
from anyshape.shapes.conditions import Condition, symbols_in
from anyshape.shapes.expr import Expr, Symbol, evaluate
from anyshape.shapes.floats import Real, float_of
from anyshape.shapes.wording import fix_for, plain


@dataclass(frozen=True)
class ErrorTemplate:
    """An error whose message is filled in with the sizes of the call that fails."""

    error: type[Error]
    template: str
    details: tuple[Any, ...]
    at: SourceLine | None = None
    condition: Condition = False  # The failed requirement. Its symbols are shown with their values.
    fix: str | None = None  # A template for the fix. If None, the fix is derived from the condition.
    origins: Mapping[Symbol, str] = field(default_factory=dict, compare=False)
    subject: str | None = None  # The name of the tensor that is checked, which is `{x}` in the fix.

    def to_error(self, values: Mapping[Symbol, int], **named: object) -> Error:
        involved = set(symbols_in(self.condition))

        def concrete(detail: Any) -> Any:
            if isinstance(detail, tuple | list):
                return [concrete(item) for item in detail]
            size = detail.bits if isinstance(detail, Real) else detail
            if isinstance(size, Expr) and size.symbols <= values.keys():
                involved.update(size.symbols)
                return evaluate(size, values) if size is detail else float_of(evaluate(size, values))
            return detail

        details = list(map(concrete, self.details))
        given = {size: value for size, value in values.items() if size in involved and size not in self.origins}
        because = [describe_values(given)] if given else []
        for size, origin in self.origins.items():
            if size in involved and size in values:
                because.append(f"{describe_values({size: values[size]})}: {origin}")
        fix = self.fix.format(*details, x=self.subject or "x", **named) if self.fix else fix_for(self.condition)
        return self.error(self.template.format(*details, **named), at=self.at, because=because, fix=fix)


def describe_values(values: Mapping[Symbol, int]) -> str:
    return ", ".join(f"{size} is {float_of(value) if size.is_float else value}" for size, value in values.items())


@dataclass(frozen=True)
class SizeCheck:
    """A condition that a call must meet. Failing it raises the error template, or is a guard miss if it has none."""

    condition: Condition
    at: SourceLine | None
    error_template: ErrorTemplate | None = None
    is_guess: bool = False  # Marks a guard on data, which retracing would only add again.
    is_speculated: bool = field(default=False, compare=False)  # Marks a branch that Python took on a tensor's value.

    def __str__(self) -> str:
        return f"{plain(self.condition)}{f'  # {self.at.short}' if self.at else ''}"

    def failure(self, values: Mapping[Symbol, int]) -> str:
        shown = describe_values({size: value for size, value in values.items() if size in symbols_in(self.condition)})
        return f"the guard `{plain(self.condition)}`{f' from {self.at.short}' if self.at else ''} failed: {shown}"


@dataclass(eq=False)
class BindingPoint:
    """A point in a program where symbols get their values, and where the checks that need those symbols run."""

    symbols: list[Symbol] = field(default_factory=list)
    checks: list[SizeCheck] = field(default_factory=list)
