"""Times the stages of a compilation."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from anyshape.system.gc import collector_paused

logger = logging.getLogger(__name__)

_UNITS = (1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")
_seconds: ContextVar[dict[str, float] | None] = ContextVar("anyshape_stage_seconds", default=None)


@contextmanager
def timed_compilation(name: str, earlier: dict[str, float] | None = None) -> Iterator[dict[str, float]]:
    """Yields a dict of the seconds that each stage inside it takes. On exit they are added to `earlier`."""
    seconds: dict[str, float] = {}
    token = _seconds.set(seconds)
    try:
        with collector_paused(makes_all_old=False):  # Each full collection would walk all of PyTorch, and find little.
            yield seconds
    finally:
        _seconds.reset(token)
    if earlier is not None:
        earlier.update({name: earlier.get(name, 0) + spent for name, spent in seconds.items()})
    logger.info("%s: compiling took %s", name, describe_stages(seconds))


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Times a stage. The time of nested stages counts only for them."""
    seconds = _seconds.get()
    start = time.perf_counter() - sum((seconds or {}).values())
    yield
    if seconds is not None:
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - sum(seconds.values()) - start


def describe_stages(seconds: dict[str, float]) -> str:
    stages = ", ".join(f"{name} {describe_duration(spent)}" for name, spent in seconds.items())
    return f"{describe_duration(sum(seconds.values()))} ({stages})"


def describe_duration(seconds: float) -> str:
    scale, unit = next((pair for pair in _UNITS if seconds >= 0.9995 * pair[0]), _UNITS[-1])
    return f"{float(f'{seconds / scale:.3g}'):g} {unit if seconds else 's'}"
