"""Named arrays in .npz and .safetensors files, for `anyshape run`."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from anyshape.call.library import frontend_of
from anyshape.errors import ArgumentError
from anyshape.system.files import replacing
from anyshape.tensor import Array, DType
from anyshape.tensor.dtype import is_bfloat16


def require_known_suffix(path: Path) -> None:
    if path.suffix not in (".npz", ".safetensors"):
        raise ArgumentError(f"{path} must end in .npz or .safetensors")


def read_arrays(path: Path) -> dict[str, Array]:
    require_known_suffix(path)
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                DType.bfloat16.numpy  # noqa: B018  (NumPy learns the dtype's name from this.)
                return safetensors.numpy.load_file(path)
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not what numpy.savez writes")
            file.seek(0)
            return dict(np.load(file, allow_pickle=False))
        except Exception as error:
            raise ArgumentError(f"cannot read {path}: {error}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    with replacing(path) as file:
        if path.suffix == ".safetensors":
            file.write(safetensors.numpy.save(dict(arrays)))
            return
        with zipfile.ZipFile(file, "w") as archive:  # numpy.savez keeps some names for its own arguments.
            for name, x in arrays.items():
                if is_bfloat16(x.dtype):
                    raise ArgumentError(f"{name} is bfloat16, which .npz cannot hold", fix="write to .safetensors")
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, x)


def flattened(result: Any) -> dict[str, Array]:
    """Maps each path in a result to its tensor or number. Paths start with `output` unless the result is a dict."""
    pairs = list(_leaves("" if isinstance(result, Mapping) else ".output", result))
    if len(arrays := dict(pairs)) < len(pairs):
        raise ArgumentError("two parts of the result would have the same name", fix="use anyshape.load() from Python")
    return arrays


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Mapping | tuple | list):
        names = getattr(value, "_fields", None) or range(len(value))
        for key, item in value.items() if isinstance(value, Mapping) else zip(names, value, strict=True):
            yield from _leaves(f"{path}.{key}", item)
    elif value is not None and not isinstance(value, str):
        frontend = None if isinstance(value, np.ndarray | np.generic) else frontend_of(type(value))
        yield path[1:], np.asarray(frontend.copy_as_array(value) if frontend else value, order="C")
