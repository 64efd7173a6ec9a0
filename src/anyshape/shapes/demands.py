"""Tells whether the running test is an `assert`, or an `if` that only raises. On data, such a test is a check."""

from __future__ import annotations

import dis
import sys
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

from anyshape.errors import ArgumentError, CheckError, Error, OutOfRangeError, UnsupportedError
from anyshape.introspect.bytecode import running_instruction
from anyshape.shapes.conditions import Comparison, Condition, negate
from anyshape.shapes.environment import can_guard, guard, require
from anyshape.shapes.messages import as_template

# Ours, each of which can be caught as the exception that the code names.
_ERRORS: dict[str, type[Error]] = {
    **dict.fromkeys(["AssertionError", "ValueError", "RuntimeError", "Exception"], CheckError),
    "IndexError": OutOfRangeError,
    "TypeError": ArgumentError,
    "NotImplementedError": UnsupportedError,
}


class _Demand(NamedTuple):
    outcome: bool  # The one that does not raise.
    error: type[Error]
    message: str


def truth_of(condition: Condition) -> bool:
    """For a `__bool__` to call."""
    demand = None if can_guard(condition) else _running_demand(condition, sys._getframe(2))
    if demand is None:
        return guard(condition)
    template, details = as_template(demand.message)
    require(condition if demand.outcome else negate(condition), template, *details, error=demand.error)
    return demand.outcome


def _running_demand(condition: Condition, asker: FrameType) -> _Demand | None:
    tester = asker  # It may be PyTorch's, as where a distribution validates its parameters.
    while tester.f_back and str(tester.f_globals.get("__name__")).startswith("anyshape."):
        tester = tester.f_back
    _, steps, position = running_instruction(tester)
    running = steps[position]
    position += running.opname in ("TO_BOOL", "COMPARE_OP")
    position += steps[position].opname == "EXTENDED_ARG"
    jump = steps[position]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return None
    jumps_on = jump.opname.endswith("IF_TRUE")
    target = next(number for number, step in enumerate(steps) if step.offset == jump.argval)
    demand = _raise_at(steps[position + 1 :], jumps_on) or _raise_at(steps[target:], not jumps_on)
    if demand is None or running.opname != "COMPARE_OP":
        return demand
    # From Python 3.13 on, a comparison takes the truth of its own result. Tuples first compare their items with `==`.
    is_equality = asker is tester and isinstance(condition, Comparison) and condition.relation == "=="
    if running.argrepr.startswith(("bool(<", "bool(>")) and not is_equality:
        return demand
    if asker is not tester:  # It is the inner workings of `==`, such as a tensor's.
        return None
    # It may be comparing two shapes, a pair of sizes at a time. Only their equality says something about each pair.
    demands_equality = running.argval == ("==" if demand.outcome else "!=")
    if demands_equality and isinstance(condition, Comparison) and condition.relation != ">=":
        return demand._replace(outcome=condition.relation == "==")
    return None


def _raise_at(steps: list[dis.Instruction], other_outcome: bool) -> _Demand | None:
    """If these start with a `raise` statement."""
    statement = list(takewhile(lambda step: not step.opname.startswith(("RAISE", "RETURN", "STORE", "POP_")), steps))
    ends_in_raise = steps[len(statement) :] and steps[len(statement)].opname == "RAISE_VARARGS"
    if not statement or not ends_in_raise or any("JUMP" in step.opname for step in statement):
        return None
    first = statement[0]
    name = first.argrepr.removeprefix("NULL + ").removesuffix(" + NULL")  # Python 3.13 changed the order.
    error = CheckError if first.opname == "LOAD_ASSERTION_ERROR" else _ERRORS.get(name)
    words = [step.argval for step in statement if step.opname == "LOAD_CONST" and isinstance(step.argval, str)]
    message = "...".join(words) or "an assertion about the data failed"
    return _Demand(other_outcome, error, message) if error else None
