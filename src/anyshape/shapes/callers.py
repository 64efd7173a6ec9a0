"""Tells whether the running code may be about to hand a comparison, or a message, to `check` or its kin."""

from __future__ import annotations

import dis
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_takers: dict[int, object] = {}
_names: set[str] = set()


def takes_conditions(function: F) -> F:
    _takers[id(function)] = function
    _names.add(function.__name__)
    return function


def wants_conditions(frame: FrameType) -> bool:
    names = frame.f_code.co_names
    if not _names.isdisjoint(names):
        return True
    return any(id(value) in _takers for value in (*map(frame.f_globals.get, names), *frame.f_locals.values()))


def is_writing_a_message(frame: FrameType) -> bool:
    """Whether the running instruction lies between the brackets of a call of `check`."""
    if "check" not in frame.f_code.co_names:
        return False
    spans = {step: _span(step.positions) for step in dis.get_instructions(frame.f_code)}
    start, end = [span for step, span in spans.items() if step.offset <= frame.f_lasti][-1]
    callees = {span[0] for step, span in spans.items() if step.argval == "check" and step.opname != "LOAD_CONST"}
    calls = (span for step, span in spans.items() if step.opname.startswith("CALL") and span[0] in callees)
    return any(first < start and end < last for first, last in calls)


def _span(positions: dis.Positions | None) -> tuple[tuple[int, int], tuple[int, int]]:
    line, last_line, column, last_column = (number or 0 for number in positions or (0, 0, 0, 0))
    return (line, column), (last_line, last_column)
