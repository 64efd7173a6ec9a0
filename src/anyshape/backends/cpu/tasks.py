"""What the program needs to know of a kernel in order to launch it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.llvm.elements import memory_type
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.shapes import Size, round_up
from anyshape.tensor import DType

if TYPE_CHECKING:
    from anyshape.backends.cpu.emitter import Emitter

CHUNKS_PER_THREAD = 4  # Enough for a thread that starts late, or runs slowly, to be made up for.


class Tasks:
    """A kernel as `count` independent tasks. `work` is a rough count of vector instructions in all of them."""

    count: Size
    work: Size

    def __init__(self) -> None:
        self.scratch_bytes: Size = 0

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        raise NotImplementedError

    def reserve(self, count: Size, dtype: DType) -> Scratch:
        """Reserves scratch memory for `count` elements on each thread."""
        start = self.scratch_bytes
        self.scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return Scratch(start, dtype)


class Scratch:
    def __init__(self, start: Size, dtype: DType) -> None:
        self._start, self._dtype = start, dtype

    def within(self, scratch: Pointer, emitter: Emitter) -> Pointer:
        return (scratch + emitter.size(self._start)).of(memory_type(self._dtype))
