"""Symbolic sizes: integer polynomials over atoms, in one canonical, interned form.

A constant is always a plain `int`, so code written for sizes runs on concrete ones at no cost.
`==` on an `Expr` asks whether two expressions are the same one; to ask about their values, use `conditions`.
There is no modulo atom: `a % b` is `a - b*(a//b)`, so a split index recombines by plain cancellation.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TypeAlias

from anyshape.support.interning import intern

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

_LONGEST_TEXT = 2000  # A clamped slice names its size twice, so nesting doubles the text.
_serials = itertools.count()
_order, _symbols, _depth = map(operator.attrgetter, ("order", "symbols", "depth"))
_NO_SYMBOLS: frozenset[Symbol] = frozenset()


class Expr:
    """A sum of terms that is not a constant."""

    __slots__ = ("__weakref__", "factors", "symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.factors: tuple[Atom, ...] = tuple({atom: None for monomial, _ in terms for atom in monomial})
        self.symbols: frozenset[Symbol] = _NO_SYMBOLS.union(*map(_symbols, self.factors))

    def __add__(self, other: Size) -> Size:
        if type(other) not in _PLAIN_TYPES:
            _require_size(other)
        return _sum_of(self, other) if other != 0 else self

    def __mul__(self, other: Size) -> Size:
        if type(other) not in _PLAIN_TYPES:
            _require_size(other)
        return _product_of(self, other) if other != 1 else self

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __deepcopy__(self, memo: object = None) -> Expr:
        return self  # Sizes compare by identity, so a copy would be a different size.

    __copy__ = __deepcopy__

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} has no truth value: compare it through anyshape.shapes")

    def __repr__(self) -> str:
        text = ""
        for monomial, c in sorted(terms_of(with_remainders(self)), key=lambda term: term[1] < 0):
            is_scaled = c != 1 or len(monomial) > 1
            factors = [f"({a})" if isinstance(a, FloorDiv | _Remainder) and is_scaled else a.text for a in monomial]
            if abs(c) != 1 or not monomial:
                factors.insert(0, str(abs(c)))
            text += (" - " if c < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]


_PLAIN_TYPES = frozenset({int, Expr})


def _require_size(other: object) -> None:
    """Rejects a `SymInt`, which passes `isinstance(x, int)` and would be interned as a coefficient."""
    if not issubclass(type(other), (int, Expr)):
        raise TypeError(f"a size cannot be combined with a {type(other).__name__}")


# These are cached because a model's layers repeat the same arithmetic.
@lru_cache(maxsize=1 << 13)
def _sum_of(left: Expr, right: Size) -> Size:
    if not isinstance(right, int):
        return from_terms(left.terms + right.terms)
    monomial, c = left.terms[-1]  # The constant comes last, so the order is kept.
    terms, constant = (left.terms, right) if monomial else (left.terms[:-1], right + c)
    return _from_sorted(terms + terms_of(int(constant)))


@lru_cache(maxsize=1 << 13)
def _product_of(left: Expr, right: Size) -> Size:
    if isinstance(right, int):
        return _from_sorted(tuple([(monomial, c * right) for monomial, c in left.terms])) if right else 0
    return from_terms((tuple(sorted(m + n, key=_order)), c * d) for m, c in left.terms for n, d in right.terms)


class Atom(Expr):
    """A factor that polynomial arithmetic cannot look into."""

    __slots__ = ("depth", "operands", "order", "text")

    def __init__(self, text: str, *operands: Size) -> None:
        if len(text) > _LONGEST_TEXT:
            text = f"<size {hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}>"
        self.text = text
        self.order = f"{text}\0{next(_serials)}"  # Different atoms may have the same text.
        self.depth: int = _depth_above(*operands)
        self.operands = operands
        self.terms = (((self,), 1),)
        self.factors = (self,)
        self.symbols = symbols_of(*operands)

    def __repr__(self) -> str:
        return self.text

    def compute(self, *operands: int) -> int:
        raise NotImplementedError


class Symbol(Atom):
    """An unknown in `[low, high]`, or the bits of a float. A loop index also lies below its `extent`."""

    __slots__ = ("extent", "high", "is_float", "low")

    def __init__(self, name: str, low: float, high: float, extent: Size | None, is_float: bool = False) -> None:
        super().__init__(name)
        self.low, self.high, self.extent, self.is_float = low, high, extent, is_float
        self.symbols = frozenset({self})
        self.depth = 0 if extent is None else _depth_above(extent)


class FloorDiv(Atom):
    """Python's `//`. The code that builds one must make sure that the divisor is not zero."""

    __slots__ = ()

    def __init__(self, numerator: Size, divisor: Size) -> None:
        super().__init__(f"{_grouped(numerator)}//{_grouped(divisor)}", numerator, divisor)

    def compute(self, *operands: int) -> int:
        return operator.floordiv(*operands)


class _Remainder(Atom):
    """`a % b`, which exists only for printing."""

    __slots__ = ()

    def __init__(self, numerator: Size, divisor: Size) -> None:
        super().__init__(f"{_grouped(numerator)} % {_grouped(divisor)}", numerator, divisor)


def with_remainders(size: Size) -> Size:
    """Rewrites `a - b*(a//b)` as `a % b` wherever that is shorter. The result is only for printing."""
    for atom in factors_of(size):
        if isinstance(atom, FloorDiv) and len(terms_of(atom.operands[1])) == 1 and (parts := split_linear(size, atom)):
            numerator, divisor = atom.operands
            for multiple in {c // terms_of(divisor)[0][1] for _, c in terms_of(parts[0])}:
                rest = parts[1] + numerator * multiple
                if parts[0] == divisor * multiple and len(terms_of(rest)) < len(terms_of(parts[1])):
                    return with_remainders(rest) - intern(_Remainder, numerator, divisor) * multiple
    return size


class Extremum(Atom):
    __slots__ = ("is_max",)

    def __init__(self, is_max: bool, left: Size, right: Size) -> None:
        super().__init__(f"{'max' if is_max else 'min'}({left}, {right})", left, right)
        self.is_max = is_max

    def compute(self, *operands: int) -> int:
        return max(operands) if self.is_max else min(operands)


class Call(Atom):
    """A call of a function in `floats`. The algebra knows only the `ends` of its range."""

    __slots__ = ("_compute", "ends", "function")

    def __init__(
        self, text: str, function: str, compute: Callable[..., int], ends: tuple[float, float], *operands: Size
    ) -> None:
        super().__init__(text, *operands)
        self.function, self._compute, self.ends = function, compute, ends

    def compute(self, *operands: int) -> int:
        return self._compute(*operands)


def symbol(name: str, low: float = 0, high: float = math.inf, is_float: bool = False) -> Symbol:
    # Finite ends are ints, since bounds that were summed as floats would be rounded.
    low, high = low if low == -math.inf else math.ceil(low), high if high == math.inf else math.floor(high)
    return intern(Symbol, name, low, high, None, is_float)


def float_symbol(name: str) -> Symbol:
    return symbol(name, -math.inf, math.inf, is_float=True)


def loop_index(name: str, extent: Size) -> Symbol:
    return intern(Symbol, name, 0, max(extent - 1, 0) if isinstance(extent, int) else math.inf, extent)


def extent_of(index: Symbol) -> Size:
    assert index.extent is not None, f"{index} is not a loop index"
    return index.extent


def terms_of(size: Size) -> Terms:
    if isinstance(size, int):
        return (((), size),) if size else ()
    return size.terms


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """Returns the canonical sum of terms whose monomials are already sorted."""
    sums: dict[Monomial, int] = {}
    for monomial, c in terms:
        sums[monomial] = sums.get(monomial, 0) + c
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), *map(_order, term[0])))
    return _from_sorted(tuple(kept))


def _from_sorted(terms: Terms) -> Size:
    if not terms:
        return 0
    if len(terms) == 1:
        monomial, c = terms[0]
        if not monomial:
            return c
        if c == 1 and len(monomial) == 1:
            return monomial[0]
    return intern(Expr, terms)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def total(sizes: Iterable[Size]) -> Size:
    return from_terms(term for size in sizes for term in terms_of(size))


def symbols_of(*sizes: Size) -> frozenset[Symbol]:
    return _NO_SYMBOLS.union(*[size.symbols for size in sizes if isinstance(size, Expr)])


def factors_of(size: Size) -> tuple[Atom, ...]:
    """Returns the distinct atoms that the terms multiply, without looking inside them."""
    return () if isinstance(size, int) else size.factors


def atoms_of(size: Size, without: Container[Hashable] = ()) -> Iterator[Atom]:
    """Yields every distinct atom, including nested ones. It neither yields nor enters those in `without`."""
    seen: set[Atom] = set()
    pending = list(factors_of(size)[::-1])
    while pending:
        atom = pending.pop()
        if atom not in seen and atom not in without:
            seen.add(atom)
            yield atom
            for operand in atom.operands[::-1]:
                pending += factors_of(operand)[::-1]


def innermost_first(size: Size, without: Container[Hashable] = ()) -> list[Atom]:
    return sorted(atoms_of(size, without), key=_depth)


@lru_cache(maxsize=1 << 13)
def split_linear(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """Returns `(a, b)` with `size == a*atom + b` and `atom` a factor of neither, or None if `atom` is squared."""
    scaled, rest = [], []
    for monomial, c in terms_of(size):
        if atom not in monomial:
            rest.append((monomial, c))
        elif monomial.count(atom) == 1:
            scaled.append((tuple(factor for factor in monomial if factor is not atom), c))
        else:
            return None
    return from_terms(scaled), _from_sorted(tuple(rest))


def stride_of(size: Size, index: Symbol) -> Size | None:
    """Returns how far `size` moves when `index` grows by one, or None if that depends on `index`."""
    if isinstance(size, int) or index not in size.symbols:
        return 0
    parts = split_linear(size, index)
    return None if parts is None or index in symbols_of(*parts) else parts[0]


def map_factors(size: Size, replace: Callable[[Atom], Size]) -> Size:
    if isinstance(size, int):
        return size
    replaced = {atom: new for atom in size.factors if (new := replace(atom)) is not atom}
    if not replaced:
        return size
    terms: list[tuple[Monomial, int]] = []
    for monomial, c in size.terms:
        if replaced.keys().isdisjoint(monomial):
            terms.append((monomial, c))
        else:
            terms += [(m, c * d) for m, d in terms_of(product([replaced.get(atom, atom) for atom in monomial]))]
    return from_terms(terms)


def evaluate(size: Size, values: Mapping[Symbol, int], found: dict[Atom, int] | None = None) -> int:
    """`found` keeps the values of atoms, for later calls with the same `values`."""
    if isinstance(size, int):
        return size
    if isinstance(size, Symbol):
        return values[size]
    found = {} if found is None else found

    def value_of(part: Size) -> int:
        return sum([c * math.prod(map(found.__getitem__, monomial)) for monomial, c in terms_of(part)])

    for atom in innermost_first(size, found):
        found[atom] = values[atom] if isinstance(atom, Symbol) else atom.compute(*map(value_of, atom.operands))
    return value_of(size)


def _depth_above(*sizes: Size) -> int:
    """Returns an atom's depth: one more than that of any atom in its operands or its extent."""
    return 1 + max((atom.depth for size in sizes for atom in factors_of(size)), default=0)


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int | Symbol | Extremum | Call) else f"({size})"
