"""What the program needs to know of a kernel in order to launch it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.elements import memory_type
from anyshape.backends.llvm.ir import Pointer, Value
from anyshape.shapes import Size, is_negative, minimum, round_up, total
from anyshape.tensor import DType

CHUNKS_PER_THREAD = 4  # Enough for a thread that starts late, or runs slowly, to be made up for.


class Tasks:
    """A kernel as `count` independent tasks. `work` is a rough count of vector instructions in all of them."""

    count: Size
    work: Size
    scratch_bytes: Size = 0
    remembers = False  # If so, the first word of each thread's scratch memory is zero when a launch begins.

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        raise NotImplementedError

    def reserve(self, count: Size, dtype: DType) -> Scratch:
        """Reserves scratch memory for `count` elements on each thread."""
        start = self.scratch_bytes
        self.scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return Scratch(start, dtype)


class Alternatives(Tasks):
    """Several forms of one kernel. Each has a size that is 1 if it runs, and otherwise 0."""

    def __init__(self, forms: list[tuple[Size, Tasks]]) -> None:
        self._forms = forms
        self.count = total(runs * form.count for runs, form in forms)
        self.work = total(runs * form.work for runs, form in forms)
        self.scratch_bytes = total(runs * form.scratch_bytes for runs, form in forms)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        for runs, form in self._forms:
            with emitter.function.when(emitter.size(runs) > 0), emitter.scope():
                form.emit(emitter, first, end, scratch)


def first_that_suits(*options: tuple[Size, Callable[[], Tasks]]) -> Tasks:
    """Chooses at run time the first option whose size is 1 and not 0. Those that cannot be chosen are not compiled."""
    forms: list[tuple[Size, Tasks]] = []
    is_open: Size = 1
    for suits, make in options:
        if is_open != 0 and suits != 0:
            forms.append((minimum(is_open, suits), make()))
            is_open = 0 if suits == 1 else minimum(is_open, 1 - suits)
    return Alternatives(forms) if forms[1:] else forms[0][1]


def at_most(size: Size, limit: int) -> Size:
    """Returns 1 if the size is at most the limit, and otherwise 0."""
    return is_negative(size - limit - 1)


class Scratch(NamedTuple):
    start: Size
    dtype: DType

    def within(self, scratch: Pointer, emitter: SizeEmitter) -> Pointer:
        return (scratch + emitter.size(self.start)).of(memory_type(self.dtype))
