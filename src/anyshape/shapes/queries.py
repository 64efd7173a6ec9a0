"""The public functions that check and query sizes in compiled code. They accept plain numbers too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyshape.errors import ArgumentError, CheckError, Error
from anyshape.introspect.callers import takes_conditions
from anyshape.shapes.conditions import Condition
from anyshape.shapes.environment import can_guard, guard, known, require
from anyshape.shapes.messages import as_template, compose
from anyshape.shapes.numbers import condition_of
from anyshape.shapes.wording import plain

Message = str | Callable[[], object] | None


@takes_conditions
def check(condition: Any, message: Message = None) -> None:
    """Makes the condition a fact. Unless it is proved, every call tests it, and raises if it fails."""
    check_with(CheckError, condition, message)


def check_with(error: type[Error], truth: Any, message: Message) -> None:
    condition = _condition(truth)
    if known(condition):
        return
    text = compose(message) if callable(message) else str(message or "")
    statement = "a check failed" if condition is False else f"the check `{plain(condition)}` failed"
    template, details = as_template(f"{statement}: {text}" if text else statement)
    require(condition, template, *details, error=error)


@takes_conditions
def guard_or_false(condition: Any) -> bool:
    """Returns the condition under a guard, or False if it depends on data. That path must be right regardless."""
    return can_guard(_condition(condition)) and guard(_condition(condition))


@takes_conditions
def guard_or_true(condition: Any) -> bool:
    """Behaves as `guard_or_false`, but returns True if the condition depends on data."""
    return not can_guard(_condition(condition)) or guard(_condition(condition))


@takes_conditions
def statically_known_true(condition: Any) -> bool:
    """Returns whether the condition is proved for every call. It never adds a guard."""
    return known(_condition(condition))


def _condition(truth: Any) -> Condition:
    if getattr(truth, "ndim", None) == 0 or getattr(truth, "shape", None) == (1,):
        truth = truth.item()
    if not isinstance(truth, int):
        raise ArgumentError(f"a condition must be a bool, not {type(truth).__name__}", fix="reduce it with all()")
    return condition_of(truth)
