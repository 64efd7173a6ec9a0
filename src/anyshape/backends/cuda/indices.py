"""Code for sizes and indices: which lanes of a tile an index runs along, and which lanes are in use."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from itertools import groupby
from operator import attrgetter, or_
from typing import NamedTuple

from anyshape.backends.cuda.writer import COLUMNS, INDEX, ROWS, Term, Writer
from anyshape.shapes import Size, Symbol, extent_of, floor_div, is_nonnegative, mod, product
from anyshape.shapes.bounds import bounds
from anyshape.shapes.expr import Atom, Extremum, Monomial, atoms_of, terms_of
from anyshape.shapes.floats import as_int64

WIDE_READ = 8  # The half-precision elements in 16 bytes.
_ZERO = Term("0")
_order = attrgetter("depth", "span", "text")  # Terms are sorted by it, so that equal sums give equal code.


class Mask(NamedTuple):
    term: Term
    # An edge cuts a tile short along one axis, and leaves its first lane. What is the same in all lanes can ignore it.
    is_edge: bool = False


class Lanes(NamedTuple):
    """The values from `start` on that an index takes along an axis. With no axis, it takes only that one."""

    loop: Symbol
    axis: int
    width: int = 1
    start: Term = _ZERO


def is_uniform(size: Size) -> bool:
    """Returns whether a size is the same throughout a launch, so that the host can compute it."""
    return not any(isinstance(atom, Symbol) and atom.extent is not None for atom in atoms_of(size))


class IndexEmitter:
    def __init__(self, fitting: Collection[Size] = (), multiples: Sequence[Monomial] = ()) -> None:
        """The host has found that the `fitting` extents need only one tile, and that `WIDE_READ` divides the others."""
        self.writer = Writer()
        self.numbers: dict[Size, Term] = {}  # The parameters that the host computes.
        self.evaluated: dict[Size, None] = {}  # All that must fit in the type of indices.
        self.widths = {ROWS: 1, COLUMNS: 1}
        self.masks: tuple[Mask, ...] = ()
        self.known: ChainMap[Hashable, Term] = ChainMap()
        self._summands: dict[Symbol, tuple[Term, ...]] = {}  # The terms that add up to each bound index.
        self._fitting, self._multiples = fitting, multiples

    def task(self) -> Term:
        return self.writer.let(f"tl.program_id(0).to({INDEX})")

    def number(self, size: Size) -> Term:
        """Returns a uniform size as an int64 parameter of the kernel."""
        return self.numbers.setdefault(size, Term(f"n{len(self.numbers)}"))

    def size(self, size: Size) -> Term:
        """Returns a size in the type of indices, except that a small constant stays a literal."""
        self.evaluated[size] = None
        if isinstance(size, int):
            return self._literal(size)
        if size not in self.known:
            if isinstance(size, Atom) and (size,) not in self._multiples:
                self.known[size] = self._atom(size)
            else:
                self.known[size] = self._sum(self._products(size))
        return self.known[size]

    def typed(self, size: Size) -> Term:
        term = self.size(size)
        return self.writer.let(f"tl.cast({{}}, {INDEX})", term) if isinstance(size, int) else term

    def address(self, base: Term, offset: Size) -> Term:
        """What changes least is added first, so that a loop adds only its own part."""
        self.evaluated[offset] = None
        for _, parts in groupby(self._products(offset), key=lambda term: term.depth):
            base = self.writer.let("{} + {}", base, self._sum(list(parts)))
        return base

    def divided(self, number: Term, divisor: Term) -> tuple[Term, Term]:
        """Returns the quotient and the remainder of a number that is not negative by one that is positive."""
        return self.writer.let("{} // {}", number, divisor), self.writer.let("{} % {}", number, divisor)

    def shape(self, span: int) -> list[int]:
        return [self.widths[axis] if span & axis else 1 for axis in (ROWS, COLUMNS)] if span else []

    def spread(self, term: Term, span: int) -> Term:
        span |= term.span
        if span == term.span:
            return term
        return self.writer.let(f"tl.broadcast_to({{}}, {self.shape(span)})", term, span=span)

    def span_of(self, symbols: Collection[Symbol]) -> int:
        return reduce(or_, (term.span for symbol in symbols for term in self._summands.get(symbol, ())), 0)

    def all_of(self, masks: Sequence[Mask]) -> Term | None:
        terms = sorted({mask.term for mask in masks}, key=_order)
        return reduce(lambda left, right: self.writer.let("{} & {}", left, right), terms) if terms else None

    def masks_for(self, span: int) -> list[Mask]:
        """Returns the masks that matter to a value which varies along these axes."""
        span = reduce(or_, (mask.term.span for mask in self.masks if not mask.is_edge), span)
        return [mask for mask in self.masks if not mask.is_edge or mask.term.span & span]

    @contextmanager
    def scope(self, *masks: Mask) -> Iterator[None]:
        outer = self.known, self.masks, self.widths, self._summands
        self.known, self.masks = self.known.new_child(), (*self.masks, *masks)
        self.widths, self._summands = dict(self.widths), dict(self._summands)
        yield
        self.known, self.masks, self.widths, self._summands = outer

    @contextmanager
    def bound(self, values: Mapping[Symbol, Term]) -> Iterator[None]:
        with self.scope():
            self._summands |= {index: (term,) for index, term in values.items()}
            yield

    @contextmanager
    def tile(self, *all_lanes: Lanes) -> Iterator[None]:
        """Binds indices to lanes. Each start must be a multiple of its width, and lie below the extent."""
        with self.scope():
            for index, axis, width, start in all_lanes:
                extent = extent_of(index)
                if not axis:
                    self._summands[index] = (self.writer.let(f"tl.cast({{}}, {INDEX})", start),)
                    continue
                self.widths[axis] = width
                place = "[:, None]" if axis == ROWS else "[None, :]"
                lane = self.writer.let(f"tl.arange(0, {width}){place}.to({INDEX})", span=axis)
                self._summands[index] = (lane,) if start is _ZERO else (lane, start)
                self.known.maps[0][index] = position = self._sum(self._summands[index])
                if (limit := self.size(extent)).span or mod(extent, width) != 0:
                    self.masks += (Mask(self.writer.let("{} < {}", position, limit), is_edge=not limit.span),)
            yield

    @contextmanager
    def across(self, index: Symbol, axis: int, width: int) -> Iterator[None]:
        """Visits every value of the index: a tile at a time, or one at a time if there is no axis."""
        extent = extent_of(index)
        limit, width = self.size(extent), width if axis else 1
        with ExitStack() as stack:
            if axis and (extent in self._fitting or bounds(extent)[1] <= width):
                start = _ZERO
            else:
                start = stack.enter_context(self.writer.loop(0, self._greatest(limit), width))
            if limit.span or (start is _ZERO and not is_nonnegative(extent - 1)):
                stack.enter_context(self.scope(Mask(self.writer.let("{} < {}", start, limit))))
            stack.enter_context(self.tile(Lanes(index, axis, width, start)))
            yield

    @contextmanager
    def nest(self, loops: Sequence[Symbol], axis: int, width: int) -> Iterator[None]:
        """Emits a loop nest, whose last loop runs along the axis."""
        with ExitStack() as stack:
            for index in loops:
                stack.enter_context(self.across(index, axis if index is loops[-1] else 0, width))
            yield

    def _greatest(self, limit: Term) -> Term:
        """Returns the greatest limit among the lanes in use."""
        if limit.span and (mask := self.all_of(self.masks_for(limit.span))):
            limit = self.writer.let("tl.where({}, {}, 0)", mask, limit)
        return self.writer.let("tl.max({})", limit, span=0) if limit.span else limit

    def _literal(self, number: int) -> Term:
        if abs(number) < 2**31:
            return Term(str(number) if number >= 0 else f"({number})")
        return self.writer.let(f"tl.full([], {as_int64(number)}, tl.int64).to({INDEX})")

    def _sum(self, terms: Sequence[Term]) -> Term:
        return reduce(lambda left, right: self.writer.let("{} + {}", left, right), terms)

    def _products(self, size: Size) -> list[Term]:
        """Returns the terms of a sum, with each tile's start apart from its lanes."""
        products = []
        for monomial, c in map(self._showing_multiples, terms_of(size)):
            tiled = next((atom for atom in monomial if isinstance(atom, Symbol) and atom in self._summands), None)
            factors = [
                self.size(atom) for at, atom in enumerate(monomial) if atom is not tiled or tiled in monomial[:at]
            ]
            factors += [self._literal(c)] * (c != 1 or not monomial)
            for summand in [[term] for term in self._summands[tiled]] if tiled is not None else [[]]:
                ordered = sorted([*factors, *summand], key=_order)
                products.append(reduce(lambda left, right: self.writer.let("{} * {}", left, right), ordered))
        return sorted(products, key=_order)

    def _showing_multiples(self, term: tuple[Monomial, int]) -> tuple[Monomial, int]:
        """Triton sees that a number is a multiple only if it was multiplied."""
        monomial, c = term
        for multiple in self._multiples:
            if Counter(multiple) <= Counter(monomial):
                ((quotient, factor),) = terms_of(floor_div(product(multiple), WIDE_READ))
                return (*(Counter(monomial) - Counter(multiple)).elements(), *quotient), c * factor * WIDE_READ
        return term

    def _atom(self, atom: Atom) -> Term:
        writer = self.writer
        if is_uniform(atom):
            return writer.let(f"{{}}.to({INDEX})", self.number(atom))
        if isinstance(atom, Symbol):
            return self._sum(self._summands[atom])
        left, right = map(self.size, atom.operands)
        if isinstance(atom, Extremum):
            return writer.let(f"tl.{'maximum' if atom.is_max else 'minimum'}({{}}, {{}})", left, right)
        numerator, divisor = atom.operands
        if not is_nonnegative(divisor):
            left = writer.let("tl.where({0} < 0, -{1}, {1})", self.typed(divisor), self.typed(numerator))
            right = writer.let("tl.abs({})", self.typed(divisor))
        if not isinstance(divisor, int):  # It is zero only where the result is not used.
            right = writer.let("tl.maximum({}, 1)", right)
        if is_nonnegative(numerator) and is_nonnegative(divisor):
            return writer.let("{} // {}", left, right)
        # The floor of a negative quotient is the complement of that of the numerator's complement.
        flip = writer.let(f"tl.where({{}} < 0, -1, 0).to({INDEX})", left)
        return writer.let("(({0} ^ {2}) // {1}) ^ {2}", left, right, flip)


def power_of_two(count: float, least: int, most: int) -> int:
    """Returns the least power of two that holds the count, within these limits."""
    return most if count >= most else max(least, 1 << math.ceil(math.log2(max(count, 1))))


def width_for(extent: Size, least: int, most: int) -> int:
    return power_of_two(bounds(extent)[1], least, most)
