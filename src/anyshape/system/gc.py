"""Pauses Python's cycle collector, which finds nothing while thousands of long-lived objects are being defined."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()  # The id of the thread that paused the collector.


@contextmanager
def collector_paused(makes_all_old: bool = True) -> Iterator[None]:
    """Pauses collection. `makes_all_old` then ages every object, which keeps any garbage until a full collection."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Only the caller that will enable it again may disable it.
            _pausing.add(threading.get_ident())
            gc.disable()
        yield
    finally:
        if makes_all_old and not gc.get_freeze_count():  # Aged objects leave the collector nothing to catch up on.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
            _pausing.discard(threading.get_ident())


def _resume_in_child() -> None:
    if _pausing - {threading.get_ident()}:
        _pausing.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
