"""Code that evaluates sizes and conditions."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, reduce

from anyshape.backends.llvm import elements
from anyshape.backends.llvm.ir import Function, Pointer, Value
from anyshape.backends.llvm.transcendental import call_math_library
from anyshape.shapes import Condition, Size, Symbol, is_nonnegative
from anyshape.shapes.conditions import Junction
from anyshape.shapes.expr import Atom, Call, Expr, Extremum, Monomial, atoms_of, factors_of, from_terms, innermost_first
from anyshape.shapes.floats import FUNCTIONS, as_int64
from anyshape.tensor import DType

_PREDICATES = {"==": "eq", "!=": "ne", ">=": "sge"}
_DEEPEST_RECURSION = 32


class DerivedSizes:
    """The sizes that depend only on these symbols. A program computes each once, and keeps it in a word of memory."""

    def __init__(self, symbols: Iterable[Symbol] = (), first_word: int = 0) -> None:
        self._symbols, self._first_word = frozenset(symbols), first_word
        self._atoms: set[Atom] = set()  # Those that are known to have no index inside.
        self.words: dict[Expr, int] = {}

    def __contains__(self, size: object) -> bool:
        if not isinstance(size, Expr) or not size.symbols <= self._symbols:
            return False
        # An index that is read from a tensor has the symbols of its place there.
        inside = list(atoms_of(size, self._atoms))
        if any(isinstance(atom, Symbol) and atom not in self._symbols for atom in inside):
            return False
        self._atoms.update(inside)
        return True

    def word_of(self, size: Expr) -> int:
        return self.words.setdefault(size, self._first_word + len(self.words))

    def factored(self, size: Expr) -> list[tuple[Monomial, Size]]:
        """Returns the terms of a size, with all that is derived gathered into their coefficients.

        The constant stays apart, since an address can hold it for nothing.
        """
        derived = {atom for atom in size.factors if atom in self}
        if not derived:
            return list(size.terms)
        groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
        for monomial, c in (term for term in size.terms if term[0]):
            others = tuple([atom for atom in monomial if atom not in derived])
            groups.setdefault(others, []).append((tuple([atom for atom in monomial if atom in derived]), c))
        return [
            *((others, from_terms(terms)) for others, terms in groups.items()),
            *(t for t in size.terms if not t[0]),
        ]


class SizeEmitter:
    """Emits code for sizes, and reuses each result for as long as that code is certain to have run."""

    def __init__(
        self, function: Function, symbols: Mapping[Symbol, Value], word_of: Callable[[Symbol], Pointer] | None = None
    ) -> None:
        """Any other symbol is loaded from `word_of` when it is needed, so that few values are live at once."""
        self.function, self._word_of = function, word_of
        self.known: dict[Hashable, Value] = dict(symbols.items())
        self._depth = dict.fromkeys(symbols, 0)  # How many scopes deep each symbol was bound.
        self._scopes = 1
        self.derived = DerivedSizes()

    def read_derived(self, derived: DerivedSizes, load: Callable[[int], Value]) -> None:
        """From now on these sizes are not computed: `load` gets each from its word."""
        self.derived, self._load_word = derived, load

    @contextmanager
    def scope(self, bindings: Mapping[Symbol, Value] | None = None) -> Iterator[None]:
        """Opens a scope for code that may not run, or that runs with more symbols bound."""
        outer = self.known, self._depth, self._scopes
        self.known, self._depth, self._scopes = self.known.copy(), self._depth.copy(), self._scopes + 1
        for symbol, value in (bindings or {}).items():
            self.bind(symbol, value)
        yield
        self.known, self._depth, self._scopes = outer

    def bind(self, symbol: Symbol, value: Value) -> None:
        """Binds a symbol until the end of the current scope."""
        self.known[symbol], self._depth[symbol] = value, self._scopes

    def is_bound(self, symbols: frozenset[Symbol]) -> bool:
        return symbols <= self._depth.keys()

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.function.integer(as_int64(size))
        if size not in self.known:
            if not isinstance(size, Symbol) and size in self.derived:
                return self.known.setdefault(size, self._load_word(self.derived.word_of(size)))
            if isinstance(size, Atom) and size.depth > _DEEPEST_RECURSION:
                for atom in innermost_first(size, self.known)[:-1]:
                    self.size(atom)
            self.known[size] = self._atom(size) if isinstance(size, Atom) else self._polynomial(size)
        return self.known[size]

    def overflows(self, size: Size) -> Value:
        """Returns whether any step in computing the size goes beyond 63 bits."""
        if (key := ("overflows", size)) not in self.known:
            checked = CheckedSizeEmitter(self.function, {})
            if isinstance(size, Expr) and (unit := _without_scale(size)[1]) is not size:
                checked.known[unit], inner = self.size(unit), [unit]
            else:
                checked.known.update({atom: self.size(atom) for atom in factors_of(size)})
                atoms = (atom for atom in factors_of(size) if not (isinstance(atom, Call) and atom.function == "fits"))
                inner = [x for atom in atoms for x in atom.operands if not isinstance(x, Symbol)]
            checked.size(size)
            self.known[key] = reduce(Value.__or__, map(self.overflows, inner), checked.overflowed)
        return self.known[key]

    def condition(self, condition: Condition) -> Value:
        if isinstance(condition, bool):
            return self.function.constant(condition, "i1")
        if isinstance(condition, Junction):
            return reduce(Value.__and__ if condition.needs_all else Value.__or__, map(self.condition, condition.parts))
        return self.size(condition.difference).compare(_PREDICATES[condition.relation], 0)

    def add(self, left: Value, right: Value) -> Value:
        return left + right

    def _multiply(self, left: Value, right: Value) -> Value:
        return left * right

    def _polynomial(self, size: Expr) -> Value:
        """What changes least is combined first, so that LLVM can move it out of the loops."""

        def depth(atom: Atom) -> int:
            bound = self._depth.keys() & atom.symbols if self._depth else ()
            return max(map(self._depth.__getitem__, bound), default=0)

        scale, unit, constant = (1, size, 0) if self._depth else _without_scale(size)
        if unit is not size:
            scaled = self.size(unit) if scale == 1 else self._multiply(self.size(scale), self.size(unit))
            return self.add(scaled, self.size(constant)) if constant else scaled
        terms = []
        for monomial, c in sorted(self.derived.factored(size), key=lambda term: max(map(depth, term[0]), default=0)):
            factors: list[Size] = [*([c] if c != 1 or not monomial else []), *sorted(monomial, key=depth)]
            terms.append(reduce(self._multiply, map(self.size, factors)))
        return reduce(self.add, terms)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol) and self._word_of:
            return self._word_of(atom).load()
        if isinstance(atom, Call):
            return self._call(atom)
        left, right = map(self.size, atom.operands)
        if isinstance(atom, Extremum):
            return left.at_least(right) if atom.is_max else left.at_most(right)
        numerator, divisor = atom.operands
        is_safe = isinstance(divisor, int) and divisor > 0  # Any other could trap, if hoisted out of an empty loop.
        if is_nonnegative(numerator) and is_nonnegative(divisor):
            return left // (right if is_safe else right.equals(0).select(1, right))
        quotient = left.binary("sdiv", right) if is_safe else elements.apply("div", DType.int64, left, right)
        rest = left - quotient * right
        return quotient - (rest.differs(0) & (rest.binary("xor", right) < 0)).cast("zext", "i64")

    def _call(self, atom: Call) -> Value:
        if atom.function == "fits":
            return (~self.overflows(*atom.operands)).cast("zext", "i64")
        name, operands = atom.function, [self.size(operand) for operand in atom.operands]
        if name == "float":
            return operands[0].cast("sitofp", "double").cast("bitcast", "i64")
        x, other = (operands[position].cast("bitcast", "double") for position in (0, -1))
        if name in ("min", "max"):  # As Python's: the first, unless the second beats it.
            result = x.at_most(other) if name == "min" else x.at_least(other)
        elif name == "float32":
            result = x.cast("fptrunc", "float").cast("fpext", "double")
        elif name in ("sin", "cos", "exp", "log", "tanh"):  # Python's own, to the last bit.
            result = call_math_library(name, x)
        else:
            result = elements.apply(name, DType.float64, *[x, other][: len(operands)])
        if FUNCTIONS[name].result is int:
            return self.function.call("llvm.fptosi.sat.i64.f64", [result], "i64")
        return result.cast("zext" if result.element == "i1" else "bitcast", "i64")


@lru_cache(maxsize=1 << 12)
def _without_scale(size: Expr) -> tuple[int, Size, int]:
    """Returns `(a, x, b)` with `size == a*x + b`. Most of a network's sizes are multiples of a few long sums `x`."""
    terms = [term for term in size.terms if term[0]]
    if len(terms) == 1:
        return 1, size, 0
    scale, constant = math.gcd(*(c for _, c in terms)), sum(c for monomial, c in size.terms if not monomial)
    return scale, from_terms((monomial, c // scale) for monomial, c in terms), constant


class CheckedSizeEmitter(SizeEmitter):
    """Emits byte counts, in straight-line code only. `overflowed` says whether any went beyond 63 bits."""

    def __init__(
        self, function: Function, symbols: Mapping[Symbol, Value], word_of: Callable[[Symbol], Pointer] | None = None
    ) -> None:
        super().__init__(function, symbols, word_of)
        self.overflowed = function.constant(False, "i1")

    def size(self, size: Size) -> Value:
        if isinstance(size, int) and abs(size) >= 2**63:
            self.overflowed = self.function.constant(True, "i1")
        return super().size(size)

    def add(self, left: Value, right: Value) -> Value:
        return self._checked("sadd", left, right)

    def _multiply(self, left: Value, right: Value) -> Value:
        return self._checked("smul", left, right)

    def _checked(self, operation: str, left: Value, right: Value) -> Value:
        pair = self.function.call(f"llvm.{operation}.with.overflow.i64", [left, right], "{i64, i1}")
        self.overflowed |= self.function.emit(f"extractvalue {pair}, 1", "i1")
        return self.function.emit(f"extractvalue {pair}, 0", "i64")
