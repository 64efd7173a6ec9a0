"""The memory that a file's tensors are read into."""

import mmap
import sys

import numpy as np
import pytest

from anyshape.archive.memory import WeightMemory

LENGTHS = [0, 3, 64, 5 * mmap.PAGESIZE + 1, 0, 3 * mmap.PAGESIZE, 128, 7, 0]


def test_the_parts_are_aligned_and_hold_the_bytes_of_the_spans_in_order():
    memory, data = WeightMemory(LENGTHS), np.random.default_rng(0).bytes(sum(LENGTHS))
    rest = data
    for span in memory.spans:
        span[:], rest = rest[: len(span)], rest[len(span) :]
    assert [len(part) for part in memory.parts] == LENGTHS and b"".join(memory.parts) == data
    assert not any(part.ctypes.data % 64 for part in memory.parts)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, pages that are given back may keep their contents")
def test_a_part_is_given_back_with_its_last_view_and_spares_its_neighbours():
    memory = WeightMemory(LENGTHS)
    for span in memory.spans:
        span[:] = b"\1" * len(span)
    view = memory.parts.pop(5).view(np.int32).reshape(3, -1).T
    assert all(b"".join(memory.spans))
    del view
    assert b"".join(memory.spans).count(0) == 2 * mmap.PAGESIZE
    assert all(part.all() for part in memory.parts)
