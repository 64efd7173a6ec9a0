"""What the program needs to know of a kernel in order to launch it."""

from __future__ import annotations

from typing import NamedTuple

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.elements import memory_type
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.shapes import Size, round_up
from anyshape.tensor import DType

CHUNKS_PER_THREAD = 4  # Enough for a thread that starts late, or runs slowly, to be made up for.


class Tasks:
    """A kernel as `count` independent tasks. `work` is a rough count of vector instructions in all of them."""

    count: Size
    work: Size
    scratch_bytes: Size = 0

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        raise NotImplementedError

    def reserve(self, count: Size, dtype: DType) -> Scratch:
        """Reserves scratch memory for `count` elements on each thread."""
        start = self.scratch_bytes
        self.scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return Scratch(start, dtype)


class Scratch(NamedTuple):
    start: Size
    dtype: DType

    def within(self, scratch: Pointer, emitter: SizeEmitter) -> Pointer:
        return (scratch + emitter.size(self.start)).of(memory_type(self.dtype))
