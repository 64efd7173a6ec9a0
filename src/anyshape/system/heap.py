"""The C library's heap."""

from __future__ import annotations

import ctypes


def release_free_memory() -> None:
    """glibc keeps what was freed between live blocks until it is asked. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
