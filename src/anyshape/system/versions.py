"""The releases of Python and of libraries whose insides anyshape relies on, and what it says of any other."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The oldest, and the newest if each later one has to be checked. pyproject.toml asks for the same.
SUPPORTED: dict[str, tuple[str, str | None]] = {
    "Python": ("3.11", "3.14"),
    "torch": ("2.11", "2.14"),
    "llvmlite": ("0.45", None),
}


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@contextmanager
def relying_on(name: str, version: str) -> Iterator[None]:
    """Around the code that takes its private names. An unsupported release that has them all only gets a warning."""
    oldest, newest = SUPPORTED[name]
    supported = f"anyshape supports {name} {oldest} {f'to {newest}' if newest else 'and later'}"
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ImportError(f"{supported}, and cannot work with this one, {version}: {error}") from error
    if not release_of(oldest) <= release_of(version) <= release_of(newest or version):
        warnings.warn(f"{supported}, and has not been tested with this one, {version}", RuntimeWarning, stacklevel=3)
