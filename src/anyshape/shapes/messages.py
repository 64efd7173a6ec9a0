"""Messages that are formatted while tracing, and shown by a later call with that call's numbers filled in."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from weakref import WeakKeyDictionary

from anyshape.introspect.callers import is_in_check_arguments
from anyshape.shapes.environment import ShapeEnvironment, current_environment

_quoted: WeakKeyDictionary[ShapeEnvironment, list[object]] = WeakKeyDictionary()
_is_composing: ContextVar[bool] = ContextVar("anyshape_is_composing", default=False)
_PLACEHOLDER = re.compile("\0([0-9]+):([^\0]*)\0")


def placeholder(number: object, specification: str, writer: FrameType) -> str | None:
    """Returns a placeholder for the number if `writer` is formatting a check's message, else None."""
    if not (_is_composing.get() or is_in_check_arguments(writer)):
        return None
    numbers = _quoted.setdefault(current_environment(), [])
    numbers.append(number)
    return f"\0{len(numbers) - 1}:{specification}\0"


def compose(write: Callable[[], object]) -> str:
    token = _is_composing.set(True)
    try:
        return str(write())
    finally:
        _is_composing.reset(token)


def as_template(text: str) -> tuple[str, list[object]]:
    """Converts text with placeholders to a format string and the numbers for its fields."""
    details: list[object] = []

    def field(match: re.Match[str]) -> str:
        details.append(_quoted[current_environment()][int(match[1])])
        return f"{{:{match[2]}}}"

    return _PLACEHOLDER.sub(field, text.replace("{", "{{").replace("}", "}}")), details
