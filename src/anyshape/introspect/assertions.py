"""Tells whether the running truth test is an `assert`, or an `if` with a branch that only raises."""

from __future__ import annotations

import dis
from collections.abc import Collection
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

from anyshape.introspect.bytecode import running_instruction


class Assertion(NamedTuple):
    outcome: bool  # The truth value that does not raise.
    exception: str
    message: str
    comparison: str | None  # The operator, such as "==", if a comparison is still running.
    is_bool_ordering: bool  # From Python 3.13 on, a comparison such as `<` takes the truth of its own result.


def running_assertion(frame: FrameType, exceptions: Collection[str]) -> Assertion | None:
    """Returns the assertion that the frame is testing, if it raises one of the named exceptions."""
    _, steps, position = running_instruction(frame)
    running = steps[position]
    position += running.opname in ("TO_BOOL", "COMPARE_OP")
    position += steps[position].opname == "EXTENDED_ARG"
    jump = steps[position]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return None
    jumps_on = jump.opname.endswith("IF_TRUE")
    target = next(number for number, step in enumerate(steps) if step.offset == jump.argval)
    comparison = running.argval if running.opname == "COMPARE_OP" else None
    for start, outcome in (position + 1, jumps_on), (target, not jumps_on):
        if (raised := _raise_at(steps[start:])) and raised[0] in exceptions:
            return Assertion(outcome, *raised, comparison, running.argrepr.startswith(("bool(<", "bool(>")))
    return None


def _raise_at(steps: list[dis.Instruction]) -> tuple[str, str] | None:
    """Returns the exception's name and its literal text, if the instructions start with a `raise` statement."""
    statement = list(takewhile(lambda step: not step.opname.startswith(("RAISE", "RETURN", "STORE", "POP_")), steps))
    ends_in_raise = steps[len(statement) :] and steps[len(statement)].opname == "RAISE_VARARGS"
    if not statement or not ends_in_raise or any("JUMP" in step.opname for step in statement):
        return None
    first = statement[0]
    name = first.argrepr.removeprefix("NULL + ").removesuffix(" + NULL")  # Python 3.13 changed the order.
    words = [step.argval for step in statement if step.opname == "LOAD_CONST" and isinstance(step.argval, str)]
    return "AssertionError" if first.opname == "LOAD_ASSERTION_ERROR" else name, "...".join(words)
