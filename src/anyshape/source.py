"""Finds the line of the user's code that an operation came from."""

from __future__ import annotations

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

# Frames of these packages are machinery: an error points past them, at their caller.
_MACHINERY = frozenset({"anyshape", "torch", "numpy", "contextlib", "functools"})


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def short(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def user_line() -> SourceLine | None:
    """The innermost frame of the running stack that is not machinery."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _MACHINERY:
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
