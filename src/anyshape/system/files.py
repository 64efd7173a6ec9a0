"""Atomic file writes."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str], is_private: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` only if the block succeeds. The old file survives even a power cut.

    A private file is readable only by its owner and can be made again, so it follows no symlink and skips fsync.
    """
    target = os.path.abspath(path) if is_private else os.path.realpath(path)
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        before = os.stat(target).st_mode if os.path.exists(target) and not is_private else None
        if before is not None and not stat.S_ISREG(before):
            raise OSError(errno.EISDIR if stat.S_ISDIR(before) else errno.EINVAL, "Not a regular file")
        if before is not None and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with open(temporary, "xb", opener=partial(os.open, mode=0o600 if is_private else 0o666)) as file:
            if before is not None:
                os.chmod(temporary, stat.S_IMODE(before))
            yield file
            if not is_private:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno is not None:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
