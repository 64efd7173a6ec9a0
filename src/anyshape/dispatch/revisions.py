"""Counts the registrations that may have made a trace stale."""

from __future__ import annotations

from anyshape.system.forking import process_lock

# Every change to the registry or a table holds this lock. Calls take no lock.
registration_lock = process_lock()
_revision = 0


def revision() -> int:
    """Returns a counter. A trace is valid for as long as the counter stays the same."""
    return _revision


def invalidate_traces() -> None:
    global _revision
    with registration_lock:
        _revision += 1
