"""Finds the OpenMP runtime that a library such as PyTorch has loaded, if the pool may borrow its threads.

They spin for milliseconds after each of their regions. Workers of our own would share their cores for that long, and a
call that follows an eager operator would take twice its time.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FLAGS_FIELD, _FORKED_WITHOUT_EXEC = 6, 0x40  # In Linux's /proc/self/stat, counted from the field after the name.
_PAUSE_SOFTLY = 1


class OpenMp(NamedTuple):
    """The addresses of its functions."""

    most_threads: int
    start: int
    end: int


def find_openmp() -> OpenMp | None:
    """A forked child may not use its parent's team, whose threads it lacks."""
    process, names = ctypes.CDLL(None), ("omp_get_max_threads", "GOMP_parallel_start", "GOMP_parallel_end")
    is_loaded = all(hasattr(process, name) for name in (*names, "omp_pause_resource_all"))
    if sys.platform != "linux" or not is_loaded or _may_be_forked():
        return None
    return OpenMp(*(ctypes.cast(process[name], ctypes.c_void_p).value or 0 for name in names))


def end_team_before_forks() -> None:
    """A child would wait for ever for a team that only our borrowing had started."""
    pause, process = ctypes.CDLL(None).omp_pause_resource_all, os.getpid()

    def end_team() -> None:
        if os.getpid() == process and threading.current_thread() is threading.main_thread():
            pause(_PAUSE_SOFTLY)

    os.register_at_fork(before=end_team)


def _may_be_forked() -> bool:
    with suppress(OSError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)
    return True
