"""Loading from the Hugging Face hub or a folder, with errors that name the model."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import transformers

from anyshape.errors import ArgumentError


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, the configuration and the weights each have errors of their own.
        cause = first_line(error)
        if isinstance(error, OSError) and not os.path.isdir(name):
            cause = f"no folder has that name, and the hub did not supply it. {cause}"
        raise ArgumentError(f"cannot load the model {name!r}: {cause}") from None


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def file_of(name: str, file: str, subfolder: str = "") -> Path | None:
    """Returns the path of one of a model's files, if it has that file."""
    try:
        found = transformers.utils.cached_file(name, file, subfolder=subfolder)
    except OSError:
        return None
    return Path(found) if found else None


def json_of(name: str, file: str) -> Any:
    try:
        return json.loads(path.read_bytes()) if (path := file_of(name, file)) else None
    except ValueError as error:
        raise ArgumentError(f"cannot load the model {name!r}: its {file} is not JSON: {error}") from None
