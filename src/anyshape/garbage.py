"""Python's cycle collector, which finds nothing while thousands of lasting objects are being defined."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused(makes_all_old: bool = True) -> Iterator[None]:
    """Once a program is running, making objects old would keep its garbage until the next full collection."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if makes_all_old and not gc.get_freeze_count():  # Then there is nothing to catch up on.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
