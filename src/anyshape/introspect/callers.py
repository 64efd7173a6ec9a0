"""Tells whether the running code is passing a value to `check` or a similar function, or to a print or a log."""

from __future__ import annotations

import dis
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from types import FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Span = tuple[tuple[int, int], tuple[int, int]]

_PRINT_AND_LOG_NAMES = frozenset(
    {"print", "warn", "warning", "warning_once", "warning_advice", "info", "info_once", "debug"}
)
_CATCH_ERRORS = frozenset({"RuntimeError", "Exception"})
_condition_functions: dict[int, object] = {}
_names: set[str] = set()


def takes_conditions(function: F) -> F:
    """Marks a function, such as `check`, whose callers should get symbolic comparisons and not guarded bools."""
    _condition_functions[id(function)] = function
    _names.add(function.__name__)
    return function


def may_pass_conditions(frame: FrameType) -> bool:
    """Returns whether the frame's code names or holds a function that `takes_conditions` marked."""
    names = frame.f_code.co_names
    if not _names.isdisjoint(names):
        return True
    return any(
        id(value) in _condition_functions for value in (*map(frame.f_globals.get, names), *frame.f_locals.values())
    )


def is_in_check_arguments(frame: FrameType) -> bool:
    """Returns whether the running instruction computes an argument of a call of `check`."""
    return any(first < start and end < last for (first, last), (start, end), _ in _calls_of({"check"}, frame))


def is_in_print_or_log(frame: FrameType) -> bool:
    """Returns whether the running instruction is part of a statement that prints, logs or warns."""
    calls = _calls_of(_PRINT_AND_LOG_NAMES, frame)
    return any(first <= start and end <= last and is_unused for (first, last), (start, end), is_unused in calls)


def is_under_except(frame: FrameType) -> bool:
    """Returns whether the running instruction is directly in a `try` that has an `except` clause."""
    code = frame.f_code
    if not code.co_exceptiontable or _CATCH_ERRORS.isdisjoint(code.co_names):
        return False
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    targets = (entry.target for entry in entries if entry.start <= frame.f_lasti < entry.end)
    return any(dis.opname[code.co_code[target + 2]] == "LOAD_GLOBAL" for target in targets)


def _calls_of(names: Collection[str], frame: FrameType) -> Iterator[tuple[Span, Span, bool]]:
    """For each call of `names`, yields its span, the running instruction's span, and whether its result is unused."""
    if not any(name in names for name in frame.f_code.co_names):
        return
    steps = [(step, _span(step.positions)) for step in dis.get_instructions(frame.f_code)]
    running = [span for step, span in steps if step.offset <= frame.f_lasti][-1]
    callees = {span[0] for step, span in steps if step.opcode in dis.hasname and step.argval in names}
    for (step, span), (following, _) in pairwise(steps):
        if step.opname.startswith("CALL") and span[0] in callees:
            yield span, running, following.opname == "POP_TOP"


def _span(positions: dis.Positions | None) -> Span:
    line, last_line, column, last_column = (number or 0 for number in positions or (0, 0, 0, 0))
    return (line, column), (last_line, last_column)
