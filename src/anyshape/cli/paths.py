"""What the commands may write over, and what they take for a model's folder."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from anyshape.archive.kinds import SAVED, kind_of_file
from anyshape.errors import ArgumentError

REPORT, ARRAYS = "a report of anyshape's", "a file of arrays"
_READ_FROM_A_MODEL = (".safetensors", ".bin", ".json", ".txt", ".model")
_LONGEST_HEADER = 1 << 24


def expanded(path: Path) -> Path:
    """A shell leaves the `~` in `--output=~/file` and in quotes."""
    return Path(os.path.expanduser(path))


def model_named(name: str) -> str:
    """Returns a model's folder or its id, which is a name or `owner/name`."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if not (any(Path(path).glob("*config.json")) or Path(path, "modules.json").exists()):
            cause = f"cannot load the model {name!r}: that folder holds no config.json"
            raise ArgumentError(cause, fix="give one that save_pretrained wrote")
    elif os.path.exists(path):
        raise ArgumentError(f"{path} is a file", fix="give the model's folder, or its id")
    elif name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1:
        raise ArgumentError(f"the folder {path} does not exist")
    return path


def require_replaceable(output: Path, kind: str, inputs: Iterable[Path]) -> None:
    """Raises unless the output is new, empty or of this kind, and is none of the inputs, which may be folders."""
    target = Path(os.path.realpath(output))
    if target.is_dir() or not target.parent.is_dir():
        cause = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise ArgumentError(f"cannot write {output}: {cause}")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise ArgumentError(f"cannot write {output}: permission is denied")
    fix = "choose another name"
    for given in inputs:
        read = [x for x in given.iterdir() if x.suffix in _READ_FROM_A_MODEL] if given.is_dir() else [given]
        if target.exists() and any(x.exists() and target.samefile(x) for x in read):
            raise ArgumentError(f"writing to {output} would destroy what this command reads", fix=fix)
        if given.is_dir() and target.parent.samefile(given) and target.suffix in _READ_FROM_A_MODEL:
            raise ArgumentError(f"{output} could be taken for a part of the model in that folder", fix=fix)
    if target.exists() and not (target.is_file() and (not target.stat().st_size or _is_of_kind(target, kind))):
        found = kind_of_file(target)
        cause = f"cannot write {output}: it exists, and is {f'{found}, and ' if found else ''}not {kind}"
        raise ArgumentError(cause, fix=f"{fix}, or delete it first")


def _is_of_kind(path: Path, kind: str) -> bool:
    if kind == SAVED:
        return kind_of_file(path) == SAVED
    with path.open("rb") as file, suppress(ValueError, zipfile.BadZipFile):
        start = file.read(4096)
        if kind == REPORT:
            return start.startswith(b"<!doctype html>") and b" - anyshape</title>" in start
        if start.startswith(b"PK"):
            return all(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())
        # A checkpoint and a saved program have metadata, and results have none.
        file.seek(8)
        header = json.loads(file.read(min(int.from_bytes(start[:8], "little"), _LONGEST_HEADER)))
        return isinstance(header, dict) and "__metadata__" not in header
    return False
