"""Python's cycle collector, which finds nothing while thousands of lasting objects are being defined."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()  # The thread that turned it off.


@contextmanager
def collector_paused(makes_all_old: bool = True) -> Iterator[None]:
    """Once a program is running, making objects old would keep its garbage until the next full collection."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Only whoever will turn it on again may turn it off.
            _pausing.add(threading.get_ident())
            gc.disable()
        yield
    finally:
        if makes_all_old and not gc.get_freeze_count():  # Then there is nothing to catch up on.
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
