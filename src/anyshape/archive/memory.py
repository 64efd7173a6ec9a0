"""Memory for the tensors of a file. As one mapping it gets huge pages, which fill much faster than small ones."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from anyshape.backends.host.abi import CACHE_LINE
from anyshape.tensor import Array


class WeightMemory:
    """`parts` are aligned arrays of bytes. Each gives back its pages when the last view of it has gone.

    `spans` are the same bytes in the same order, joined wherever the alignment leaves no gap.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        starts, bounds, end = [], [[0, 0]], 0
        for length in lengths:
            if end % CACHE_LINE:
                bounds.append([end := end + -end % CACHE_LINE, end])
            starts.append(end)
            bounds[-1][1] = end = end + length
        mapping = mmap.mmap(-1, end + CACHE_LINE, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # Only some kernels have them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.spans = [memoryview(mapping)[start:stop] for start, stop in bounds]
        self.parts = [_part(mapping, start, length) for start, length in zip(starts, lengths, strict=True)]


def _part(mapping: mmap.mmap, start: int, length: int) -> Array:
    part = np.frombuffer(mapping, np.uint8, length, start)
    first, end = start + -start % mmap.PAGESIZE, (start + length) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        weakref.finalize(part, _give_back, mapping, first, end - first).atexit = False
    return part


def _give_back(mapping: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # The process may have locked its memory.
        with suppress(AttributeError, OSError):  # Or the kernel would fill the gaps, to make huge pages again.
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
        mapping.madvise(mmap.MADV_DONTNEED, start, length)
