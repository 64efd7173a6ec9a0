"""Counts the registrations that may have made a trace stale."""

from __future__ import annotations

from anyshape.system.forking import process_lock

# Held by whatever changes the registry or a table. Calls take no lock.
registration_lock = process_lock()
_revision = 0


def revision() -> int:
    """A trace holds for as long as this stays the same."""
    return _revision


def invalidate_traces() -> None:
    global _revision
    with registration_lock:
        _revision += 1
