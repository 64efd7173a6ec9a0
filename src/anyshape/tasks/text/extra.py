"""The `text` extra, which a process that passes only arrays does without."""

from __future__ import annotations

import importlib.util

from anyshape.errors import Error


class _MissingExtraError(Error, ImportError):
    pass


def require_package(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        fix = 'install the `text` extra: run `pip install ".[text]"` in a clone of anyshape'
        raise _MissingExtraError(f"{purpose} needs the package {package}", fix=fix)
