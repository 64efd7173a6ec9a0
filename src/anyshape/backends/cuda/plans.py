"""The planner, which chooses the variants of one kernel and makes their emitters."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import WIDE_READ, is_uniform
from anyshape.backends.cuda.routines import Target
from anyshape.kernel import Buffer, Scalar
from anyshape.kernel.scalar import Load
from anyshape.shapes import Condition, Size, Symbol, all_of, extent_of, le, mod, product, stride_of
from anyshape.shapes.expr import Monomial, terms_of
from anyshape.shapes.hints import hinted

T = TypeVar("T")


class Option(NamedTuple, Generic[T]):
    """A tile, for calls in which no size passes its limit."""

    tile: T
    limits: Sequence[tuple[Size, int]] = ()
    needs_limits: bool = False  # Whether it is wrong beyond them, and not merely slow.


class Planner(NamedTuple):
    target: Target
    buffers: Sequence[Buffer]
    hints: Mapping[Symbol, int]
    multiples: Sequence[Monomial] = ()
    reads_wide: bool = True

    def emitter(self, fitting: Collection[Size] = ()) -> Emitter:
        return Emitter(self.target, self.buffers, fitting, self.multiples)

    def choose(self, options: Sequence[Option[T]]) -> Iterator[tuple[Condition, T]]:
        """Yields the options to try in order. The last always holds, and hints drop those that they make unlikely."""
        for option in options:
            condition = all_of(*(le(size, limit) for size, limit in option.limits))
            likely = [(hinted(size, self.hints), limit) for size, limit in option.limits]
            if condition is False or any(size is not None and size > limit for size, limit in likely):
                continue
            is_expected = all(size is not None for size, _ in likely)
            if condition is True or (is_expected and not option.needs_limits):
                yield True, option.tile
                return
            yield condition, option.tile
            if is_expected:
                yield True, options[-1].tile
                return

    def by_alignment(self, *operands: tuple[Scalar, Sequence[Symbol]]) -> Iterator[tuple[Condition, Planner]]:
        """Yields a planner for the sizes at which the operands can be read 16 bytes at a time, and one for the rest."""
        options = [Option(self._replace(reads_wide=False))]
        if (multiples := _multiples_needed(operands)) is not None:
            limits = [(mod(product(multiple), WIDE_READ), 0) for multiple in multiples]
            options.insert(0, Option(self._replace(multiples=multiples), limits, needs_limits=True))
        return self.choose(options)

    def stages(self, wanted: int, bytes_each: int, reserved: int = 0) -> int:
        """Returns as many of the wanted pipeline stages as the shared memory holds."""
        return max(1, min(wanted, (self.target.shared_bytes - reserved) // bytes_each))


def _multiples_needed(operands: Iterable[tuple[Scalar, Sequence[Symbol]]]) -> list[Monomial] | None:
    """Returns the products of sizes that must be multiples of `WIDE_READ`, or None if no sizes would do.

    Each operand comes with the indices that run along its tile. Half-precision operands are prefetched only if they can
    be read 16 bytes at a time.
    """
    needed: set[Monomial] = set()
    for operand, indices in operands:
        if not isinstance(operand, Load):
            return None
        if operand.dtype.itemsize > 2:
            continue
        along = next((index for index in indices if stride_of(operand.offset, index) == 1), None)
        if along is None:
            return None
        for monomial, c in (*terms_of(operand.offset - along), *terms_of(extent_of(along))):
            if c % WIDE_READ:
                needed.add(tuple(filter(is_uniform, monomial)))
    least = [one for one in needed if not any(set(other) < set(one) for other in needed)]
    return None if () in needed else sorted(least, key=repr)
