"""Tells from its first bytes what a file holds, so that a write does not destroy a checkpoint by mistake."""

from __future__ import annotations

import errno
import os
import re

from anyshape.archive.container import DATA_FILES, START

SAVED = "a saved program"


def kind_of_file(path: str | os.PathLike[str]) -> str | None:
    """Returns None unless it is a well-known kind of file for weights or data."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        start = file.read(64)
    if start[8:].startswith(START):
        return SAVED
    if start[4:10] == b'\0\0\0\0{"':
        return "a safetensors file"
    return next((kind for pattern, (kind, _) in DATA_FILES.items() if re.match(pattern, start)), None)


def refuse_to_destroy_data(path: str | os.PathLike[str], own_kind: str | None = None) -> None:
    if (kind := kind_of_file(path)) not in (None, own_kind):
        raise FileExistsError(errno.EEXIST, f"This would destroy {kind}. Choose another name, or delete it", str(path))
