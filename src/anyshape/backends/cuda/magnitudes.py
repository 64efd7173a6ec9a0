"""Host code that decides whether a kernel's indices fit in 32 bits. It bounds them in floats, which do not wrap."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from anyshape.backends.cuda.indices import is_uniform
from anyshape.backends.host.sizes import SizeEmitter
from anyshape.backends.llvm.ir import Value
from anyshape.shapes import Size, Symbol, extent_of
from anyshape.shapes.expr import Atom, Extremum, terms_of

_LIMIT = 2.0**31 - 2.0**21  # Idle lanes, and the counter of a loop, run a little beyond an extent.


class Magnitudes:
    def __init__(self, sizes: SizeEmitter) -> None:
        self._sizes, self._function = sizes, sizes.function
        self._known: dict[Size, Value] = {}

    def exceed_32_bits(self, evaluated: Iterable[Size]) -> Value:
        return reduce(Value.at_least, map(self._of, evaluated), self._of(0)) > _LIMIT

    def _of(self, size: Size) -> Value:
        if isinstance(size, int):
            return self._function.constant(float(min(abs(size), 2**64)), "double")
        if size not in self._known:
            self._known[size] = self._of_atom(size) if isinstance(size, Atom) else self._of_sum(size)
        return self._known[size]

    def _of_sum(self, size: Size) -> Value:
        products = (reduce(Value.__mul__, map(self._of, monomial), self._of(c)) for monomial, c in terms_of(size))
        return reduce(Value.__add__, products)

    def _of_atom(self, atom: Atom) -> Value:
        if is_uniform(atom):
            return self._exactly(atom)
        if isinstance(atom, Symbol):
            return self._of(extent_of(atom))
        left, right = atom.operands
        if isinstance(atom, Extremum):
            return self._of(left).at_least(self._of(right))
        return (self._of(left) / self._exactly(right).at_least(1.0) if is_uniform(right) else self._of(left)) + 1.0

    def _exactly(self, size: Size) -> Value:
        return self._sizes.size(size).cast("sitofp", "double").intrinsic("fabs")
