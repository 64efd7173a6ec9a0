"""The releases of Python and of libraries whose internals anyshape relies on, and the warning for any other release."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The oldest supported release, and the newest if each later one has to be checked. pyproject.toml asks for the same.
SUPPORTED: dict[str, tuple[str, str | None]] = {
    "Python": ("3.11", "3.14"),
    "torch": ("2.11", "2.14"),
    "transformers": ("5.0", "5.x"),
    "llvmlite": ("0.45", None),
    "triton": ("3.6", None),
}


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_between(version: str, oldest: str, newest: str | None) -> bool:
    last = release_of(newest or version)
    return release_of(oldest) <= release_of(version) and release_of(version)[: len(last)] <= last


def _supported(name: str) -> str:
    oldest, newest = SUPPORTED[name]
    return f"anyshape supports {name} {oldest} {f'to {newest}' if newest else 'and later'}"


def check_version(name: str, version: str) -> None:
    if not is_between(version, *SUPPORTED[name]):
        message = f"{_supported(name)}, and has not been tested with this one, {version}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


@contextmanager
def relying_on(name: str, version: str) -> Iterator[None]:
    """Wraps code that reads a library's private names. An unsupported release that has them all only gets a warning."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ImportError(f"{_supported(name)}, and cannot work with this one, {version}: {error}") from error
    check_version(name, version)
