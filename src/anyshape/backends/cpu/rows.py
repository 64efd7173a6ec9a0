"""Pointwise and reduction kernels: one task a row."""

from __future__ import annotations

from functools import partial

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.ir import Pointer, Value
from anyshape.backends.cpu.target import Target
from anyshape.backends.cpu.tasks import Tasks
from anyshape.kernel.loops import Nest, RowKernel, scalars_of
from anyshape.kernel.scalar import Apply, Reduce, walk
from anyshape.shapes import Size, extent_of, floor_div, product, substitute, total

_COSTLY = dict.fromkeys(("exp", "log", "tanh", "erf", "div", "sqrt"), 16) | dict.fromkeys(
    ("sin", "cos", "asin", "acos", "atan", "atan2", "pow", "expm1", "log1p", "fmod"), 200
)


class RowTasks(Tasks):
    def __init__(self, kernel: RowKernel, target: Target) -> None:
        super().__init__()
        self._kernel = kernel
        self._locals = {buffer: self.reserve(size, buffer.dtype) for buffer, size in kernel.local_sizes}
        self.count = extent_of(kernel.row)
        first_row = substitute(total(map(_operations, kernel.nests)), {kernel.row: 0})
        self.work = self.count * (floor_div(first_row, target.lanes) + 8)

    def emit(self, emitter: Emitter, first: Value, end: Value, scratch: Pointer) -> None:
        emitter.buffers |= {buffer: place.within(scratch, emitter) for buffer, place in self._locals.items()}
        # Nothing is hoisted out of the row loop: one nest may read what another wrote for the same row.
        with emitter.loop(self._kernel.row, first, end, ()):
            for nest in self._kernel.nests:
                with emitter.scope():
                    emitter.nest(nest.loops, partial(emitter.store, nest.store), [nest.store])


def _operations(nest: Nest) -> Size:
    def cost(scalar: object) -> Size:
        if isinstance(scalar, Reduce):
            return product(map(extent_of, scalar.indices)) * total(map(cost, walk(*scalar.operands)))
        return _COSTLY.get(scalar.function, 1) if isinstance(scalar, Apply) else 1

    return product(map(extent_of, nest.loops)) * total(map(cost, scalars_of(nest)))
