"""A call that cannot be compiled runs in Python and gives the right result, so only a count tells the two apart."""

from __future__ import annotations

from typing import Any


def require_native(fast: Any) -> None:
    if fast.eager_calls:
        raise RuntimeError(f"{fast.eager_calls} calls ran in Python, so the times are not ours\n{fast.explain()}")
