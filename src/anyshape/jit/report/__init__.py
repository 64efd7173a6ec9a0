"""The result of `explain()`: each program, what it serves and why it was compiled, as text or as a page."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from anyshape.archive.kinds import refuse_to_destroy_data
from anyshape.jit.history import History
from anyshape.jit.report.findings import Findings, gather
from anyshape.jit.report.text import as_text
from anyshape.runtime import Program
from anyshape.system.files import replacing

__all__ = ["Report", "build_report"]


class Report:
    """A snapshot of a compiled function's programs and calls, taken when `explain()` is called."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def __repr__(self) -> str:
        return as_text(self._findings)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Writes one page that needs no other file. It holds no weights and no tensor's values."""
        from anyshape.jit.report.page import as_page

        refuse_to_destroy_data(target := Path(path).expanduser())
        is_stream = target.exists() and not target.is_file()
        with target.open("wb") if is_stream else replacing(target) as file:
            file.write(as_page(self._findings).encode(errors="backslashreplace"))
        return target


def build_report(history: History, programs: Sequence[Program], policy: str, fallbacks: Sequence[str]) -> Report:
    return Report(gather(history, programs, policy, fallbacks))
