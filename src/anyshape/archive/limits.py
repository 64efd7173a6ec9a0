"""What a file may ask of its reader. Each limit is far above real models, and may rise but never fall."""

from __future__ import annotations

from typing import NamedTuple

from anyshape.errors import ArchiveError


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise ArchiveError(f"it is over the limit of {self.most:,} {self.what}")


HEADER_BYTES = Limit(100_000_000, "bytes in the header")  # As in every safetensors file.
TRACES = Limit(1024, "traces")
NODES = Limit(500_000, "nodes")
CHECKS = Limit(10_000, "checks or facts in one place")
NESTING = Limit(64, "levels of nesting")
RANK = Limit(64, "axes in a tensor")
TEXT = Limit(100_000, "characters in a name or a message")
SIZE_DEPTH = Limit(200, "levels in the formula of a size")
TERMS = Limit(4096, "terms in the formula of a size")
DEGREE = Limit(64, "factors in a term of a size")
ELEMENTS = Limit(2**59, "elements in a tensor")
