"""The disk cache of machine code. Whatever goes wrong with it only makes a compilation slower.

An entry is a file named by its key, which appears whole or not at all, so processes need no lock. Each of sixteen
shards keeps to its share of the limit, so that eviction never reads a long list.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from anyshape import settings
from anyshape.system.files import replacing

logger = logging.getLogger(__name__)

_SHARDS = "0123456789abcdef"
_MOST_ENTRIES_IN_A_SHARD = 256
_OUR_FILE = re.compile(r"[0-9a-f]{64}|(?P<unfinished>\.[0-9a-f]{48}\.[0-9a-f]{12}\.partial)")
_SECONDS_TO_FINISH = 600  # After these, the writer of an unfinished entry is taken to be dead.
_CHECKSUM_BYTES = 16


def _digest_of_our_code() -> str | None:
    """Hashes the whole package, since a version number would stay the same in a checkout that is being edited."""
    digest, found = xxhash.xxh3_128(), False
    try:
        for folder, folders, names in os.walk(os.path.dirname(settings.__file__)):
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            for name in sorted(name for name in names if name.endswith((".py", ".pyc"))):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
                found = True
    except OSError:
        return None
    return digest.hexdigest() if found else None


_OUR_CODE = _digest_of_our_code()  # At import, since an upgrade may replace the files while this process runs.


class Entry(NamedTuple):
    last_used: float
    size: int
    path: str


def key_of(*parts: str) -> str | None:
    """Returns the key for these parts and this build of anyshape, or None when nothing is to be cached."""
    if _OUR_CODE is None or not settings.cache_bytes():
        return None
    return hashlib.blake2b(ascii([_OUR_CODE, *parts]).encode(), digest_size=32).hexdigest()


def folder() -> Path:
    return settings.cache_folder() / "code"


def get(key: str | None) -> bytes | None:
    if key is None:
        return None
    try:
        with open(folder() / key[0] / key, "rb", opener=lambda path, mode: os.open(path, mode | os.O_NONBLOCK)) as file:
            if not _is_trusted(os.fstat(file.fileno())):
                logger.warning("ignoring %s, which another user could have written", file.name)
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            with suppress(OSError):
                os.utime(file.fileno())
    except OSError:
        logger.info("miss %s", key)
        return None
    is_whole = checksum == _checksum(key, data)
    logger.info("%s %s", "hit" if is_whole else "damaged", key)
    return data if is_whole else None


def put(key: str | None, data: bytes) -> None:
    share = settings.cache_bytes() // len(_SHARDS)
    if key is None or _CHECKSUM_BYTES + len(data) > share:
        return
    shard = folder() / key[0]
    try:
        for level in (shard.parents[1], shard.parent, shard):
            level.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(shard / key, is_private=True) as file:
            file.write(_checksum(key, data) + data)
    except OSError as error:
        logger.warning("cannot store an entry: %s", error)
    kept = sorted(_entries_in(shard), reverse=True)
    total = sum(entry.size for entry in kept)
    while total > share or len(kept) > _MOST_ENTRIES_IN_A_SHARD:
        total -= kept[-1].size
        with suppress(OSError):
            os.unlink(kept.pop().path)


def get_record(key: str | None) -> list[Any] | None:
    line, _, code = (get(key) or b"").partition(b"\n")
    return [code, *json.loads(line)] if line else None


def put_record(key: str | None, record: tuple[Any, ...]) -> None:
    """Stores machine code, which is the first field, with the other fields as JSON."""
    put(key, json.dumps(record[1:]).encode() + b"\n" + record[0])


def entries() -> list[Entry]:
    return [entry for shard in _SHARDS for entry in _entries_in(folder() / shard)]


def clear() -> None:
    """Removes only what the cache wrote."""
    for entry in entries():
        with suppress(FileNotFoundError):
            os.unlink(entry.path)


def _checksum(key: str, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key.encode() + data)


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is code that will run. Root's files are trusted too, as in an image that was built with a warm cache."""
    is_private = status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return is_private and stat.S_ISREG(status.st_mode)


def _entries_in(shard: Path) -> Iterator[Entry]:
    with suppress(OSError), os.scandir(shard) as files:
        for file in files:
            with suppress(OSError):  # Another process may be evicting too.
                ours, status = _OUR_FILE.fullmatch(file.name), file.stat(follow_symlinks=False)
                if ours and not (ours["unfinished"] and time.time() - status.st_mtime < _SECONDS_TO_FINISH):
                    yield Entry(status.st_mtime, status.st_size, file.path)
