"""Python's cycle collector, which finds nothing while thousands of lasting objects are being defined."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # These two make every object old, so that there is nothing to catch up on.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
