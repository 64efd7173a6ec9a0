"""Counts the registrations that may have made a trace stale."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import cast

from anyshape.system.forking import process_lock

# Every change to the registry or a table holds this lock. Calls take no lock.
registration_lock = process_lock()
_revision = [0]

# It returns a counter, and runs no Python, since each call asks. A trace is valid while the counter stays the same.
revision: Callable[[], int] = partial(cast(Callable[..., int], getitem), _revision, 0)


def invalidate_traces() -> None:
    with registration_lock:
        _revision[0] += 1
