"""The file: a safetensors file whose metadata holds the document, under a checksum of every byte.

It is written and read here, a tensor at a time, so that neither needs a second copy of the weights. They are read and
not mapped: a file that is overwritten later must not change or crash a running program.
"""

from __future__ import annotations

import json
import math
import os
import re
import reprlib
import stat
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from anyshape.archive import limits
from anyshape.archive.fields import malformed, parse_json, record, too_new, typed
from anyshape.archive.memory import WeightMemory
from anyshape.errors import ArchiveError
from anyshape.runtime.adapter import dense_array
from anyshape.system.files import replacing
from anyshape.tensor import Array, DType, TensorType
from anyshape.tensor.dtype import from_numpy_dtype

_CHECKSUM, _DOCUMENT = "anyshape.checksum", "anyshape.document"
_ATTACHMENT = "anyshape.attachment."
_BLANK = b"0" * 32
START = b'{"__metadata__":{"anyshape.checksum":"'
_DIGITS = slice(8 + len(START), 8 + len(START) + len(_BLANK))
_ALIGNMENT = 64
_CHUNK = 1 << 18
_LONGEST_READ = 1 << 30
_DTYPE_NAMES = {dtype: dtype.short.upper() for dtype in DType}
_DTYPES = {dtype_name: dtype for dtype, dtype_name in _DTYPE_NAMES.items()}
DATA_FILES = {
    rb"PK\x03\x04": ("a zip archive, such as a PyTorch checkpoint or an .npz file", None),
    rb"\x80[\x02-\x05][^\0]": ("a pickle, such as an old PyTorch checkpoint", None),
    rb"\x93NUMPY": ("a NumPy array", None),
    rb"GGUF": ("a GGUF model", None),
    rb"\x1f\x8b\x08": ("compressed with gzip", "decompress it"),
}
_FOREIGN = {
    rb"version https://git-lfs": ("a Git LFS pointer, and not the file that it stands for", "run `git lfs pull`"),
    **DATA_FILES,
    rb"(?i)\s*<(!doctype|html)": ("a web page", "download the file again"),
}
_MAKE_ONE = "make one with anyshape.save() or `anyshape export`"
FUNCTION = "function."  # An attachment whose name begins so is the document of one more function.

Meanwhile: TypeAlias = Callable[[str, dict[str, TensorType], Mapping[str, str]], None]


class Container(NamedTuple):
    document: str
    tensors: dict[str, Array]
    attachments: Mapping[str, str] = {}  # These texts, such as a tokenizer, do not change what a direct call does.

    @property
    def types(self) -> dict[str, TensorType]:
        return {name: TensorType(x.shape, from_numpy_dtype(x.dtype)) for name, x in self.tensors.items()}


def write_container(path: str | os.PathLike[str], container: Container) -> None:
    attached = {_ATTACHMENT + name: text for name, text in container.attachments.items()}
    table: dict[str, Any] = {"__metadata__": {_CHECKSUM: _BLANK.decode(), _DOCUMENT: container.document, **attached}}
    # Widest first, so that each is aligned although the format allows no gaps.
    tensors, offset = sorted(container.tensors.items(), key=lambda pair: -pair[1].itemsize), 0
    for name, x in tensors:
        dtype_name = _DTYPE_NAMES[from_numpy_dtype(x.dtype)]
        table[name] = {"dtype": dtype_name, "shape": x.shape, "data_offsets": [offset, offset := offset + x.nbytes]}
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    limits.HEADER_BYTES.check(len(header))
    digest = xxhash.xxh3_128(front := len(header).to_bytes(8, "little") + header)
    with replacing(path) as file:
        file.write(front)
        for _, x in tensors:
            data: Any = dense_array(x).reshape(-1).view(np.uint8)
            for start in range(0, len(data), _CHUNK):
                digest.update(chunk := data[start : start + _CHUNK].tobytes())  # Another thread may be training.
                file.write(chunk)
        file.seek(_DIGITS.start)
        file.write(digest.hexdigest().encode())


class ContainerFile:
    """A file that stays open, so it can be read again after its path has been removed or given to another file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not make us wait.
        weakref.finalize(self, os.close, self._descriptor)
        self._first_checksum: bytes | None = None

    def read(self, meanwhile: Meanwhile = lambda *_: None) -> Container:
        """`meanwhile` gets the texts and the tensors' types while their bytes arrive, before any is verified."""
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ArchiveError(f"it is {'a folder' if stat.S_ISDIR(status.st_mode) else 'not a regular file'}")
        front = self._read_front(size := status.st_size)
        if self._first_checksum not in (None, front[_DIGITS]):
            raise ArchiveError("it has been overwritten since it was loaded", fix="load it again")
        try:
            document, attachments, places = _parse_header(front[8:])
        except ArchiveError:
            scrap: Any = np.empty(_CHUNK, np.uint8)  # Damage is the likelier cause.
            pieces = ((scrap[: size - at], at) for at in range(len(front), size, _CHUNK))
            _verify(front, (piece[: os.preadv(self._descriptor, [piece], at)] for piece, at in pieces))
            raise
        expected = len(front) + max((place.stop for place in places.values()), default=0)
        if size != expected:
            state = "truncated" if size < expected else "damaged"
            raise ArchiveError(f"it is {state}: it has {size:,} bytes, and should have {expected:,}")
        try:
            memory = WeightMemory([place.stop - place.start for place in places.values()])
        except (OSError, OverflowError):
            raise ArchiveError(f"its {size:,} bytes do not fit in memory") from None
        data = dict(zip(places, memory.parts, strict=True))
        with self._filling(memory.spans, front):
            types = {name: TensorType(tuple(place.shape), place.dtype) for name, place in places.items()}
            meanwhile(document, types, attachments)
        if any(place.dtype is DType.bool and data[name].max(initial=0) > 1 for name, place in places.items()):
            raise malformed("a bool tensor holds something other than 0 and 1")
        self._first_checksum = front[_DIGITS]
        tensors = {name: data[name].view(at.dtype.numpy).reshape(at.shape) for name, at in places.items()}
        return Container(document, tensors, attachments)

    def _read_front(self, size: int) -> bytes:
        """Returns the start of the file: the length of the header, then the header."""
        start = os.pread(self._descriptor, 256, 0)
        if not start:
            raise ArchiveError("it is empty")
        length = int.from_bytes(start[:8], "little")
        if not start[8:].startswith(START):
            raise _what_else(start, length)
        if 8 + length > size:
            raise ArchiveError(f"it is truncated or damaged: it has {size:,} bytes, and its header claims {length:,}")
        if 8 + length < _DIGITS.stop:
            raise _damaged()
        limits.HEADER_BYTES.check(length)
        return os.pread(self._descriptor, 8 + length, 0)

    @contextmanager
    def _filling(self, spans: list[memoryview], front: bytes) -> Iterator[None]:
        """Damage is reported in place of whatever the block raises."""
        failures: list[Exception] = []

        def filled() -> Iterator[memoryview]:
            offset = len(front)
            for span in spans:  # They are long, since this thread has to wait for the GIL after each.
                for start in range(0, len(span), _LONGEST_READ):
                    offset += os.preadv(self._descriptor, [piece := span[start : start + _LONGEST_READ]], offset)
                    yield piece

        def fill() -> None:
            try:
                _verify(front, filled())
            except Exception as failure:
                failures.append(failure)

        reader = threading.Thread(target=fill)
        reader.start()
        try:
            yield
        finally:
            reader.join()
            if failures:
                raise failures[0] from None


def _verify(front: bytes, chunks: Iterable[Any]) -> None:
    digest = xxhash.xxh3_128(front[: _DIGITS.start] + _BLANK + front[_DIGITS.stop :])
    for chunk in chunks:
        digest.update(chunk)
    if digest.hexdigest().encode() != front[_DIGITS]:
        raise _damaged() from None


class _Place(NamedTuple):
    start: int
    stop: int
    dtype: DType
    shape: list[int]


def _what_else(start: bytes, length: int) -> ArchiveError:
    is_safetensors = start[8:9] == b"{" and length <= limits.HEADER_BYTES.most
    if START.startswith(start[8:]) and length <= limits.HEADER_BYTES.most and not length % 8:
        return ArchiveError(f"it is truncated: it has only {len(start)} bytes")
    if _DOCUMENT.encode() in start or _CHECKSUM.encode() in start:
        return ArchiveError("it is damaged, or another program has rewritten its header")
    if is_safetensors:
        return ArchiveError("it is a plain safetensors checkpoint, with weights but no program", fix=_MAKE_ONE)
    for pattern, (kind, fix) in _FOREIGN.items():
        if re.match(pattern, start):
            return ArchiveError(f"it is {kind}", fix=fix or _MAKE_ONE)
    return ArchiveError("it is not an anyshape file", fix=_MAKE_ONE)


def _damaged() -> ArchiveError:
    return ArchiveError("it is damaged: its contents do not match its checksum", fix="copy or download it again")


def _parse_header(header: bytes) -> tuple[str, dict[str, str], dict[str, _Place]]:
    table = typed(parse_json(header), dict, "the header")
    metadata = typed(table.pop("__metadata__"), dict, "the metadata")
    if not isinstance(document := metadata.get(_DOCUMENT), str):
        raise malformed("it has no document")
    attachments = {key.removeprefix(_ATTACHMENT): x for key, x in metadata.items() if key.startswith(_ATTACHMENT)}
    if not all(isinstance(text, str) for text in attachments.values()):
        raise malformed("an attachment must be text")
    places, end = dict(sorted(((name, _place(entry)) for name, entry in table.items()), key=lambda x: x[1][:2])), 0
    for start, stop, *_ in places.values():
        if start != end:
            raise malformed("its tensors overlap, or have gaps between them")
        end = stop
    return document, attachments, places


def _place(entry: object) -> _Place:
    fields = record(entry, "a tensor", ("dtype", "shape", "data_offsets"))
    if (dtype := _DTYPES.get(typed(fields["dtype"], str, "a dtype"))) is None:
        raise too_new(f"it holds a tensor of the dtype {reprlib.repr(fields['dtype'])}")
    shape, offsets = ([typed(n, int, key) for n in typed(fields[key], list, key)] for key in ("shape", "data_offsets"))
    limits.RANK.check(len(shape))
    limits.ELEMENTS.check(math.prod(max(size, 1) for size in shape))
    if len(offsets) != 2 or min(*offsets, *shape) < 0 or offsets[1] - offsets[0] != math.prod(shape) * dtype.itemsize:
        raise malformed("the bytes of a tensor do not match its shape")
    return _Place(offsets[0], offsets[1], dtype, shape)
