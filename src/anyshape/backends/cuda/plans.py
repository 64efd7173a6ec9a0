"""What the code for one kernel is planned with."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from anyshape.backends.cuda.alignment import multiples_needed
from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import WIDE_READ
from anyshape.backends.cuda.routines import Option, Target, reachable
from anyshape.kernel import Buffer, Scalar
from anyshape.shapes import Condition, Size, Symbol, mod, product
from anyshape.shapes.expr import Monomial

T = TypeVar("T")


class Planner(NamedTuple):
    target: Target
    buffers: Sequence[Buffer]
    hints: Mapping[Symbol, int]
    multiples: Sequence[Monomial] = ()
    reads_wide: bool = True

    def emitter(self, fitting: Collection[Size] = ()) -> Emitter:
        return Emitter(self.target, self.buffers, fitting, self.multiples)

    def choose(self, options: Sequence[Option[T]]) -> Iterator[tuple[Condition, T]]:
        return reachable(options, self.hints)

    def by_alignment(self, *operands: tuple[Scalar, Sequence[Symbol]]) -> Iterator[tuple[Condition, Planner]]:
        """One for the sizes at which the operands can be read wide, and one for the rest."""
        options = [Option(self._replace(reads_wide=False))]
        if (multiples := multiples_needed(operands)) is not None:
            limits = [(mod(product(multiple), WIDE_READ), 0) for multiple in multiples]
            options.insert(0, Option(self._replace(multiples=multiples), limits, needs_limits=True))
        return self.choose(options)

    def stages(self, wanted: int, bytes_each: int, reserved: int = 0) -> int:
        """As many of a pipeline's stages as the shared memory holds."""
        return max(1, min(wanted, (self.target.shared_bytes - reserved) // bytes_each))
