"""The running totals of one reduction."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from anyshape.backends.llvm import elements
from anyshape.backends.llvm.ir import Function, Value, Variable
from anyshape.kernel.build import neutral_number
from anyshape.kernel.scalar import Apply, Reduce
from anyshape.shapes import Size
from anyshape.tensor import DType

_LONGEST_PLAIN_SUM = 128  # Terms that one lane adds in a row, if it is known to have no more.
STEPS_IN_BLOCK = 16  # As in the first level of PyTorch's cascade.


class Totals:
    """A running total for each of `lanes`. They are the results if those are side by side, and else parts of one.

    A long sum of floats is flushed after each short block, into a total that loses nothing: it is in float64, or if
    the terms are too, its roundings are summed beside it.
    """

    def __init__(self, function: Function, reduction: Reduce, steps: Size, lanes: int, is_side_by_side: bool) -> None:
        self._function, self._name, self._dtype = function, reduction.function, reduction.dtype
        self._lanes, self._is_side_by_side = lanes, is_side_by_side
        self._running = Variable(self._identity(lanes))
        (body,), is_short = reduction.operands, isinstance(steps, int) and steps <= _LONGEST_PLAIN_SUM
        self.has_blocks = self._name == "add" and body.dtype.is_floating_point and not is_short
        is_widened = isinstance(body, Apply) and body.function == "cast" and body.operands[0].dtype.is_floating_point
        zero = function.constant(0, "double", lanes if is_side_by_side else 0)
        self._flushed = Variable(zero) if self.has_blocks else None
        self._lost = Variable(zero) if self.has_blocks and body.dtype is DType.float64 and not is_widened else None

    def add(self, term: Value, mask: Value | None) -> None:
        if mask:
            term = mask.select(term, self._identity(self._lanes))
        self._running.set(self._combine(self._running.get(), term.splat(self._lanes)))

    @contextmanager
    def widened(self, lanes: int) -> Iterator[None]:
        """Takes wider terms for a while."""
        if lanes == self._lanes:
            yield
            return
        narrow = self._running, self._lanes
        self._running, self._lanes = Variable(self._identity(lanes)), lanes
        yield
        part, (self._running, self._lanes) = self._running.get(), narrow
        while part.lanes > self._lanes:
            half = part.lanes // 2
            part = self._combine(part.shuffle(range(half)), part.shuffle(range(half, 2 * half)))
        self.add(part, None)

    def flush(self) -> None:
        if self._flushed is None:
            return
        earlier, part = self._flushed.get(), self._of_running()
        part = part if self._dtype is DType.float64 else part.cast("fpext", "double")
        self._running.set(self._identity(self._lanes))
        self._flushed.set(combined := earlier + part)
        if self._lost:
            added = combined - earlier
            self._lost.set(self._lost.get() + ((earlier - (combined - added)) + (part - added)))

    def result(self) -> Value:
        if self._flushed is None:
            return self._of_running()
        total = self._flushed.get()
        if self._lost:  # Beside an infinity it is NaN.
            total += (self._lost.get().intrinsic("fabs") < math.inf).select(self._lost.get(), 0.0)
        return total if self._dtype is DType.float64 else total.cast("fptrunc", "float")

    def _of_running(self) -> Value:
        return self._running.get() if self._is_side_by_side else self._running.get().across(self._combine)

    def _identity(self, lanes: int) -> Value:
        number = neutral_number(self._name, self._dtype)
        return self._function.constant(number, elements.register_type(self._dtype), lanes)

    def _combine(self, total: Value, term: Value) -> Value:
        if self._name not in ("maximum", "minimum") or not total.is_float:
            return elements.apply(self._name, self._dtype, total, term)
        # A NaN in the total stays. One in the term sets every bit, which is quicker than a blend.
        extreme = total.at_least(term) if self._name == "maximum" else total.at_most(term)
        bits = f"i{8 * self._dtype.itemsize}"
        return (extreme.cast("bitcast", bits) | term.differs(term).cast("sext", bits)).cast("bitcast", total.element)
