"""The error for a program that a file cannot hold."""

from __future__ import annotations

from anyshape.errors import UnsupportedError


def cannot_save(cause: str, fix: str | None = None, *because: str) -> UnsupportedError:
    return UnsupportedError(f"this program cannot be saved, because {cause}", because=because, fix=fix)
