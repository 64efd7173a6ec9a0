"""Finds the line of the user's code that an operation came from."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Frames of these packages are "machinery": errors skip them and point at their caller.
_MACHINERY = frozenset({"anyshape", "torch", "numpy", "contextlib", "functools"})
_tracing_code: list[CodeType | None] = [None]
_library_files: set[str] = set()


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

    @property
    def is_in_library(self) -> bool:
        return self.file in _library_files


def starts_traces(function: F) -> F:
    """Marks the function at which `user_frame` stops. A trace serves other callers too, so it must not name one."""
    _tracing_code[0] = function.__code__
    return function


def _is_machinery(frame: FrameType) -> bool:
    return _is_in_machinery(str(frame.f_globals.get("__name__")))


@lru_cache(maxsize=1 << 10)
def _is_in_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY


def user_frame() -> FrameType | None:
    """Returns the innermost frame that is not machinery. In a trace with none, it is a library layer's `forward`."""
    frame: FrameType | None = sys._getframe(1)
    layer = None
    while frame is not None and _is_machinery(frame):
        code = frame.f_code
        if layer is None and code.co_name == "forward":
            layer = frame
        if code is _tracing_code[0]:
            _library_files.update([layer.f_code.co_filename] if layer else [])
            return layer
        frame = frame.f_back
    return frame


def user_line() -> SourceLine | None:
    frame = user_frame()
    return frame and SourceLine(frame.f_code.co_filename, frame.f_lineno)


def without_machinery(traceback: TracebackType | None, keeps_innermost: bool) -> TracebackType | None:
    """Drops machinery frames. `keeps_innermost` keeps those below the user's last, since they may hold the fault."""
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        keeps_innermost &= _is_machinery(entry.tb_frame)
        if keeps_innermost or not _is_machinery(entry.tb_frame):
            traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
