"""Settings that come from environment variables and from the process's CPU limits."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

from anyshape.errors import SettingError

MAX_THREADS = 1024
DEFAULT_CACHE_MEGABYTES = 512


def thread_count() -> int:
    """Returns `ANYSHAPE_NUM_THREADS` if set, else the CPUs this process may use, capped by `OMP_NUM_THREADS`."""
    text = os.environ.get("ANYSHAPE_NUM_THREADS", "").strip()
    if text:
        if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
            raise SettingError(f"ANYSHAPE_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
        return int(text)
    allowed = len(allowed_cpus()) or os.cpu_count() or 1
    # Ray, torchrun and joblib set this to each worker's share. A value that OpenMP would ignore is ignored.
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    allowed = min(allowed, int(share) or allowed) if share.isdecimal() else allowed
    # Rounded down: threads that spin past the quota get the whole group throttled.
    return max(1, int(min(allowed, cpu_quota(), MAX_THREADS)))


def allowed_cpus() -> set[int]:
    """Returns no CPUs where the system has no affinity.

    Under `OMP_PROC_BIND` or `GOMP_CPU_AFFINITY`, OpenMP binds a thread to one place, though all of them are allowed.
    """
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    places = list(_openmp_places())
    return own.union(*places) if own in places[:1] else own


def _openmp_places() -> Iterator[set[int]]:
    process = ctypes.CDLL(None)
    if hasattr(process, "omp_get_place_proc_ids") and process.omp_get_proc_bind():
        for place in range(process.omp_get_num_places()):
            process.omp_get_place_proc_ids(place, cpus := (ctypes.c_int * process.omp_get_place_num_procs(place))())
            yield set(cpus)


def cpu_target() -> str | None:
    """Returns the instruction set that `ANYSHAPE_CPU_TARGET` asks for in place of the host's best."""
    return os.environ.get("ANYSHAPE_CPU_TARGET", "").strip().lower() or None


def cache_folder() -> Path:
    """Returns `ANYSHAPE_CACHE_DIR` if set, else the user's cache folder."""
    if text := os.environ.get("ANYSHAPE_CACHE_DIR"):
        return Path(os.path.expanduser(text))
    import platformdirs

    return platformdirs.user_cache_path("anyshape")


def cache_bytes() -> int:
    """Returns the size limit of the disk cache. Zero turns the cache off."""
    text = os.environ.get("ANYSHAPE_CACHE_MB", "").strip() or str(DEFAULT_CACHE_MEGABYTES)
    if not text.isdecimal():
        raise SettingError(f"ANYSHAPE_CACHE_MB must be a whole number of megabytes, or 0 for no cache, not {text!r}")
    return int(text) * 10**6


def cpu_quota(mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """Returns the tightest CPU limit, in cores, on this process's control group or any group above it."""
    return min(map(_quota_of, _control_groups(mount, membership)), default=math.inf)


def _control_groups(mount: Path, membership: Path) -> Iterator[Path]:
    for line in _read(membership).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        group = Path(path.lstrip("/"))
        if not path or ".." in group.parts:  # A group outside this container's view has no files in it.
            continue
        # Version 2 names no controllers. Version 1 may order them differently here and in the directory's name.
        roots = [controllers, "cpu"] if "cpu" in controllers.split(",") else [] if controllers else [""]
        yield from (mount / root / level for root in roots for level in (group, *group.parents))


def _quota_of(group: Path) -> float:
    fields = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
        return int(fields[0]) / int(fields[1])
    return math.inf  # No file, "max" or -1.


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
