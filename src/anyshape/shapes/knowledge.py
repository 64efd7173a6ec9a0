"""What follows from a set of conditions that are taken to hold: ranges, substitutions and other conditions."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from anyshape.shapes.algebra import rewrite, substitute
from anyshape.shapes.bounds import Narrowed, Range, bounds, lower_bound
from anyshape.shapes.conditions import (
    Comparison,
    Condition,
    Junction,
    all_of,
    any_of,
    compare,
    eq,
    ge,
    gt,
    le,
    lt,
    negate,
    symbols_in,
)
from anyshape.shapes.expr import Atom, Expr, Extremum, Size, Symbol, atoms_of, factors_of, split_linear, symbols_of

F = TypeVar("F", Comparison, Junction)


class _Facts(Generic[F]):
    """Facts by the symbols that they mention, so that a query need not look at the others."""

    def __init__(self) -> None:
        self._ages: dict[F, int] = {}
        self._mentions: defaultdict[Symbol, set[F]] = defaultdict(set)
        self._clock = itertools.count()

    def __contains__(self, fact: F) -> bool:
        return fact in self._ages

    def add(self, fact: F) -> None:
        self._ages[fact] = next(self._clock)
        for symbol in symbols_in(fact):
            self._mentions[symbol].add(fact)

    def about(self, symbols: frozenset[Symbol]) -> list[F]:
        """Returns the facts that mention any of the symbols, oldest first."""
        shared = self._mentions.keys() & symbols if self._ages else ()
        return sorted(set().union(*map(self._mentions.__getitem__, shared)), key=self._ages.__getitem__)

    def take_back(self, facts: list[F]) -> list[F]:
        for fact in facts:
            del self._ages[fact]
            for symbol in symbols_in(fact):
                self._mentions[symbol].remove(fact)
        return facts


class Knowledge:
    """A set of facts. `stages` lists the symbols oldest first, and an equality replaces the younger by the older.

    A symbol's stage says when a program learns its value. A fact is tested at the last stage of its symbols, so what
    it implies for earlier stages is not taken to hold: code of those stages runs before the test.
    """

    def __init__(self, stages: Mapping[Symbol, int]) -> None:
        self._stages = stages
        self._replacements: dict[Atom, Size] = {}
        self._mentions: defaultdict[Symbol, dict[Atom, None]] = defaultdict(dict)  # The replacements using each symbol.
        self._ages: dict[Atom, int] = {}
        self.replaced: list[Atom] = []  # Logs each atom whenever its replacement is set or changed.
        self._ranges: dict[Symbol, Range] = {}
        # These facts are written without the replaced atoms, as every query is.
        self._inequalities: _Facts[Comparison] = _Facts()
        self._equations: _Facts[Comparison] = _Facts()  # Those with `==` or `!=`.
        self._disjunctions: _Facts[Junction] = _Facts()
        self._tightest: dict[tuple[Symbol, bool], Comparison] = {}  # The fact behind each end of a narrowed range.
        # A model's layers ask the same questions, so answers are kept until a new fact may change them.
        self._rewritten: dict[Atom, Size] = {}
        self._simplified: dict[Size, Size] = {}
        self._reduced: dict[Condition, Condition] = {}

    def simplify(self, size: Size) -> Size:
        if isinstance(size, int) or not self._replacements:
            return size
        if (simple := self._simplified.get(size)) is None:
            simple = rewrite(size, lambda atom: self._replacements.get(atom, atom), self._rewritten)
            self._simplified[size] = simple
        return simple

    def reduce(self, condition: Condition) -> Condition:
        """Returns an equivalent condition wherever the facts hold; a bool if they decide it."""
        if isinstance(condition, bool):
            return condition
        if (reduced := self._reduced.get(condition)) is None:
            reduced = self._reduced[condition] = self._reduce(condition)
        return reduced

    def _reduce(self, given: Comparison | Junction) -> Condition:
        if isinstance(given, Junction):
            condition = (all_of if given.needs_all else any_of)(*map(self.reduce, given.parts))
        else:
            difference = self.simplify(given.difference)
            condition = compare(difference, given.relation, self._narrowed(difference))
        if isinstance(condition, bool):
            return condition
        return True if self._follows(condition) else False if self._follows(negate(condition)) else condition

    def range_of(self, size: Size) -> Range:
        return bounds(size := self.simplify(size), self._narrowed(size))

    def _narrowed(self, size: Size) -> Narrowed:
        """Returns the ranges of this size's symbols alone, so that cached proofs outlast facts about others."""
        return frozenset([(symbol, self._ranges[symbol]) for symbol in self._ranges.keys() & symbols_of(size)])

    def stage_of(self, symbols: Iterable[Symbol]) -> int:
        return max(map(self._stages.__getitem__, symbols), default=0)

    def learn(self, condition: Condition) -> list[Condition]:
        """Adds a fact. Returns its consequences for earlier stages, which are not learned here."""
        pending = [condition]
        premature: list[Condition] = []
        while pending:
            given = pending.pop()
            fact = self.reduce(given)
            if isinstance(fact, bool):
                continue
            if (stage := self.stage_of(symbols_in(fact))) < self.stage_of(symbols_in(given)):
                premature.append(fact)
            elif isinstance(fact, Comparison):
                # The new fact may rule out all but one alternative of a disjunction, so learn those again.
                pending += self._disjunctions.take_back(self._disjunctions.about(fact.difference.symbols))
                self._reduced.clear()
                pending += self._learn_comparison(fact)
            elif fact.needs_all:
                for part in reversed(fact.parts):
                    (pending if self.stage_of(symbols_in(part)) == stage else premature).append(part)
            else:
                self._disjunctions.add(fact)
                self._reduced.clear()
        return premature

    def _follows(self, claim: Condition) -> bool:
        if isinstance(claim, bool):
            return claim
        if isinstance(claim, Junction):
            related = () if claim.needs_all else self._disjunctions.about(symbols_in(claim))
            return any(set(fact.parts) <= set(claim.parts) for fact in related)
        if claim in self._equations:
            return True
        asked = claim.difference
        facts = () if claim.relation == "==" else self._inequalities.about(asked.symbols)
        if not (givens := [fact.difference for fact in facts if fact.difference.symbols <= asked.symbols]):
            return False
        margins, narrowed = [asked] if claim.relation == ">=" else [asked - 1, -1 - asked], self._narrowed(asked)
        # Use intervals alone, since every query is tested against every fact about its symbols.
        return any(lower_bound(margin - given, narrowed, 0) >= 0 for given in givens for margin in margins)

    def _learn_comparison(self, fact: Comparison) -> list[Condition]:
        """Adds a comparison, and returns the further facts that are to be learned."""
        difference = fact.difference
        if fact.relation == "==" and (solution := self._solve(difference)):
            return self._replace(*solution)
        (self._inequalities if fact.relation == ">=" else self._equations).add(fact)
        if fact.relation == "==":
            return []
        if fact.relation == ">=":
            self._narrow(fact)
            return [eq(difference, 0)] if self.reduce(le(difference, 0)) is True else []
        # A value that is ruled out at one end of a range moves that end.
        ends = (ge(difference, 0), gt(difference, 0)), (le(difference, 0), lt(difference, 0))
        return [strict for weak, strict in ends if self.reduce(weak) is True]

    def _solve(self, zero: Expr) -> tuple[Atom, Size] | None:
        """Solves `zero == 0` for the outermost compound atom if possible, else for the youngest symbol."""
        if (count := len(self._ages)) != len(self._stages):
            self._ages.update(zip(itertools.islice(self._stages, count, None), itertools.count(count)))
        stage = self.stage_of(zero.symbols)
        for atom in sorted(factors_of(zero), key=lambda atom: (-atom.depth, -self._ages.get(atom, 0))):
            parts = split_linear(zero, atom)
            if parts is None or parts[0] not in (1, -1) or atom in atoms_of(parts[1]):
                continue
            if self.stage_of(atom.symbols) < stage:
                continue
            value = parts[1] * parts[0] * -1
            # Otherwise the replacement would forget that a size is not negative.
            if not isinstance(atom, Symbol) or lower_bound(value) >= atom.low:
                return atom, value
        return None

    def _replace(self, atom: Atom, value: Size) -> list[Condition]:
        """Replaces the atom by the value. Returns the facts that mentioned it, to be learned again without it."""
        again: list[Condition] = []
        for facts in (self._inequalities, self._equations):
            again += facts.take_back([old for old in facts.about(atom.symbols) if atom in atoms_of(old.difference)])
        rarest = min((self._mentions[symbol] for symbol in atom.symbols), key=len, default=self._replacements)
        affected = [old for old in rarest if old in self._replacements]
        for old in affected:  # After substitution, a compound atom's value may be that atom itself.
            if atom in atoms_of(old) or (old.depth and atom in atoms_of(self._replacements[old])):
                again.append(eq(old, self._replacements.pop(old)))
        self._replacements[atom] = value
        for old in [old for old in dict.fromkeys([*affected, atom]) if old in self._replacements]:
            self._replacements[old] = new = substitute(self._replacements[old], self._replacements)
            self.replaced.append(old)
            for symbol in symbols_of(old, new):
                self._mentions[symbol][old] = None
        self._rewritten, self._simplified = {}, {}
        if isinstance(atom, Extremum):
            limits = ((le if atom.is_max else ge)(operand, value) for operand in atom.operands)
            again += [limit for limit in limits if self.stage_of(symbols_in(limit)) == self.stage_of(atom.symbols)]
        return again

    def _narrow(self, fact: Comparison) -> None:
        nonnegative = fact.difference
        atoms = factors_of(nonnegative)
        if len(atoms) == 1 and isinstance(size := atoms[0], Symbol) and (parts := split_linear(nonnegative, size)):
            scale, rest = parts
            assert isinstance(scale, int) and isinstance(rest, int)
            low, high = self._ranges.get(size, (size.low, size.high))
            self._ranges[size] = (max(low, -(rest // scale)), high) if scale > 0 else (low, min(high, rest // -scale))
            # A loop over the rows of a tensor gives a tighter bound at each step, and only the last one matters.
            if (looser := self._tightest.get((size, scale > 0))) is not None and looser != fact:
                self._inequalities.take_back([looser] if looser in self._inequalities else [])
            self._tightest[size, scale > 0] = fact
