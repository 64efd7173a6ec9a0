"""Whether the operands of a product can be read 16 bytes at a time. Only then are halves fetched ahead of their use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anyshape.backends.cuda.indices import WIDE_READ, is_uniform
from anyshape.kernel.scalar import Load, Scalar
from anyshape.shapes import Symbol, extent_of, stride_of
from anyshape.shapes.expr import Monomial, terms_of


def multiples_needed(operands: Iterable[tuple[Scalar, Sequence[Symbol]]]) -> list[Monomial] | None:
    """The products of sizes that must be multiples of `WIDE_READ`, or None if no sizes would do.

    Each operand comes with the indices that run along its tile.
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
