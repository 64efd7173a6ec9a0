"""The signals that end a trace, and what the lower layers tell the observer of the code that is being traced."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from types import FrameType

from anyshape.introspect.callers import is_in_print_or_log
from anyshape.introspect.frames import user_line


class Signal(BaseException):
    """Ends a trace. `except Exception` does not catch it, and the trace is spoiled if anything else does."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        current_observation().note_signal(self)


class RunEagerly(Signal):
    """Only the code's own Python gives this call's answer and effects."""

    def __init__(self, reason: str, is_once: bool = False) -> None:
        """`is_once` is for a step that the code takes only at its first call, such as making its weights."""
        self.at, self.is_once = user_line(), is_once
        super().__init__(reason)


class Retrace(Signal):
    """The trace has learned something that it needed to know from its start."""


class Observation:
    """This base class is in force outside a trace, where nothing is observed."""

    def note_signal(self, signal: Signal) -> None:
        pass

    def note_refusal(self, error: Exception) -> None:
        """Notes an error that eager code might not raise, so the traced code must not be left to handle it."""

    def note_attribute(self, owner: object, name: object, stores: bool) -> None:
        """Notes that the code is about to use an attribute by a name that it may have computed."""

    def note_all_attributes(self, owner: object) -> None:
        pass

    def is_logged(self, writer: FrameType) -> bool:
        """Tells whether the text that a frame is formatting goes only to a log or a warning."""
        return is_in_print_or_log(writer)

    def refuses_hash(self, asker: FrameType) -> bool:
        """Tells whether the frame expects a symbolic number to be unhashable, as PyTorch's own are."""
        return False


observation: ContextVar[Observation] = ContextVar("anyshape_observation", default=Observation())  # noqa: B039
current_observation = observation.get


def require_logged_text() -> None:
    """A traced tensor has no values to show, so its text will do only for a log."""
    if (current := observation.get(None)) and not current.is_logged(sys._getframe(2)):
        raise RunEagerly("the code makes text of a tensor's values")
