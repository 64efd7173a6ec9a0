"""The truth value of a condition: a guard, or a runtime check if the code asserts something about data."""

from __future__ import annotations

import sys
from types import FrameType

from anyshape.errors import ArgumentError, CheckError, Error, OutOfRangeError, UnsupportedError
from anyshape.introspect.assertions import Assertion, running_assertion
from anyshape.shapes.conditions import Comparison, Condition, negate
from anyshape.shapes.environment import can_guard, guard, require
from anyshape.shapes.messages import as_template

# Each of these errors can be caught as the exception that the code names.
_ERRORS: dict[str, type[Error]] = {
    **dict.fromkeys(["AssertionError", "ValueError", "RuntimeError", "Exception"], CheckError),
    "IndexError": OutOfRangeError,
    "TypeError": ArgumentError,
    "NotImplementedError": UnsupportedError,
}


def truth_of(condition: Condition) -> bool:
    """Implements `__bool__` for the symbolic numbers, which must call it directly."""
    assertion = None if can_guard(condition) else _assertion_of(condition, sys._getframe(2))
    if assertion is None:
        return guard(condition)
    template, details = as_template(assertion.message or "an assertion about the data failed")
    required = condition if assertion.outcome else negate(condition)
    require(required, template, *details, error=_ERRORS[assertion.exception])
    return assertion.outcome


def _assertion_of(condition: Condition, asker: FrameType) -> Assertion | None:
    """Returns the running assertion, if it decides this very condition."""
    tester = asker  # The frame may be PyTorch's, as where a distribution validates its parameters.
    while tester.f_back and str(tester.f_globals.get("__name__")).startswith("anyshape."):
        tester = tester.f_back
    assertion = running_assertion(tester, _ERRORS)
    if assertion is None or assertion.comparison is None:
        return assertion
    if asker is not tester:  # The condition arose inside a comparison method, such as a tensor's.
        return assertion if assertion.is_bool_ordering else None
    relation = condition.relation if isinstance(condition, Comparison) else None
    if assertion.is_bool_ordering and relation != "==":  # Tuples first compare their items with `==`.
        return assertion
    # The code may be comparing two shapes, a pair of sizes at a time. Only their equality constrains each pair.
    if relation in ("==", "!=") and assertion.comparison == ("==" if assertion.outcome else "!="):
        return assertion._replace(outcome=relation == "==")
    return None
