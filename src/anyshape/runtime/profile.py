"""Time by kernel, which the generated code itself measures when it is asked to."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from contextlib import contextmanager

from anyshape.backends.host import abi
from anyshape.system.forking import process_lock


class Profile:
    def __init__(self, launches: int) -> None:
        self.nanoseconds = [0] * launches
        self.calls = 0
        self._lock = process_lock()

    @contextmanager
    def measuring(self) -> Iterator[int]:
        """Yields the address of one call's own clock, since other threads may be running the program too."""
        words = array("q", bytes(8 * (abi.CLOCK_TOTALS + len(self.nanoseconds))))
        yield words.buffer_info()[0]
        if words[abi.CLOCK_LAST]:  # Or else a guard turned the call away.
            with self._lock:
                self.calls += 1
                self.nanoseconds = [a + b for a, b in zip(self.nanoseconds, words[abi.CLOCK_TOTALS :], strict=True)]
