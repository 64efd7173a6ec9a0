"""Prefetches of operands and results that lie in many short runs."""

from __future__ import annotations

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.host.abi import CACHE_LINE
from anyshape.backends.llvm.ir import Value, Variable
from anyshape.kernel import Scalar
from anyshape.kernel.loops import Store, loads_of
from anyshape.kernel.scalar import indirect_values
from anyshape.shapes import Symbol, stride_of, symbols_of

Span = tuple[Value, Value]


class Prefetcher:
    """Brings a rectangle of what an expression reads or stores into the second-level cache, in several parts."""

    def __init__(self, emitter: Emitter, user: Scalar | Store, spans: dict[Symbol, Span], parts: Value | int) -> None:
        self._emitter, self._spans = emitter, spans
        places = [(load.buffer, load.offset) for load in loads_of(user)]
        places += [(user.buffer, user.offset)] if isinstance(user, Store) else []
        places = [
            (buffer, at) for buffer, at in places if spans.keys() <= symbols_of(at) and not any(indirect_values(at))
        ]
        self._along, self._across = sorted(spans, key=lambda index: -sum(stride_of(at, index) == 1 for _, at in places))
        self._places = [(buffer, at) for buffer, at in places if stride_of(at, self._along) == 1]
        first, self._end = spans[self._across]
        self._next, self._pace = Variable(first), (self._end - first + parts - 1) // parts

    def fetch_part(self) -> None:
        emitter, function, (start, stop) = self._emitter, self._emitter.function, self._spans[self._along]
        if not self._places:
            return
        first = self._next.get()
        self._next.set(end := (first + self._pace).at_most(self._end))
        with function.loop(first, end) as across, emitter.scope({self._across: across, self._along: start}):
            runs = [emitter.buffers[buffer] + emitter.size(offset) for buffer, offset in self._places]
            line = CACHE_LINE // max(buffer.dtype.itemsize for buffer, _ in self._places)
            with function.loop(0, stop - start, line) as along:
                for run in runs:
                    (run + along).prefetch()
