"""What follows from a set of conditions that are taken to hold: ranges, substitutions and other conditions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from anyshape.shapes.algebra import substitute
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
        self._ranges: Narrowed = frozenset()
        # These facts are written without the replaced atoms, as every query is.
        self._proved: list[Comparison | Junction] = []

    def simplify(self, size: Size) -> Size:
        return substitute(size, self._replacements)

    def reduce(self, condition: Condition) -> Condition:
        """Returns an equivalent condition wherever the facts hold; a bool if they decide it."""
        if isinstance(condition, Junction):
            condition = (all_of if condition.needs_all else any_of)(*map(self.reduce, condition.parts))
        elif isinstance(condition, Comparison):
            condition = compare(self.simplify(condition.difference), condition.relation, self._ranges)
        if isinstance(condition, bool) or not self._proved:
            return condition
        return True if self._follows(condition) else False if self._follows(negate(condition)) else condition

    def range_of(self, size: Size) -> Range:
        return bounds(self.simplify(size), self._ranges)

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
                pending += self._take_back(lambda old: isinstance(old, Junction))
                pending += self._learn_comparison(fact)
            elif fact.needs_all:
                for part in reversed(fact.parts):
                    (pending if self.stage_of(symbols_in(part)) == stage else premature).append(part)
            else:
                self._proved.append(fact)
        return premature

    def _follows(self, condition: Condition) -> bool:
        if isinstance(condition, bool):
            return condition
        return any(self._implies(fact, condition) for fact in self._proved)

    def _implies(self, fact: Comparison | Junction, claim: Comparison | Junction) -> bool:
        if isinstance(fact, Junction):
            return isinstance(claim, Junction) and not claim.needs_all and set(fact.parts) <= set(claim.parts)
        if isinstance(claim, Junction) or fact.relation != ">=" or claim.relation == "==":
            return fact == claim
        given, asked = fact.difference, claim.difference
        margins = [asked] if claim.relation == ">=" else [asked - 1, -1 - asked]
        # Use intervals alone, since every query is tested against every fact.
        return given.symbols <= asked.symbols and any(lower_bound(m - given, self._ranges, 0) >= 0 for m in margins)

    def _learn_comparison(self, fact: Comparison) -> list[Condition]:
        """Adds a comparison, and returns the further facts that are to be learned."""
        difference = fact.difference
        if fact.relation == "==" and (solution := self._solve(difference)):
            return self._replace(*solution)
        self._proved.append(fact)
        if fact.relation == "==":
            return []
        if fact.relation == ">=":
            self._narrow(difference)
            return [eq(difference, 0)] if self.reduce(le(difference, 0)) is True else []
        # A value that is ruled out at one end of a range moves that end.
        ends = (ge(difference, 0), gt(difference, 0)), (le(difference, 0), lt(difference, 0))
        return [strict for weak, strict in ends if self.reduce(weak) is True]

    def _solve(self, zero: Expr) -> tuple[Atom, Size] | None:
        """Solves `zero == 0` for the outermost compound atom if possible, else for the youngest symbol."""
        if len(self._ages) != len(self._stages):
            self._ages = {size: age for age, size in enumerate(self._stages)}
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
        again = self._take_back(lambda old: isinstance(old, Comparison) and atom in atoms_of(old.difference))
        rarest = min((self._mentions[symbol] for symbol in atom.symbols), key=len, default=self._replacements)
        affected = [old for old in rarest if old in self._replacements]
        for old in affected:  # After substitution, a compound atom's value may be that atom itself.
            if atom in atoms_of(old) or (old.depth and atom in atoms_of(self._replacements[old])):
                again.append(eq(old, self._replacements.pop(old)))
        self._replacements[atom] = value
        for old in [old for old in dict.fromkeys([*affected, atom]) if old in self._replacements]:
            self._replacements[old] = new = self.simplify(self._replacements[old])
            self.replaced.append(old)
            for symbol in symbols_of(old, new):
                self._mentions[symbol][old] = None
        if isinstance(atom, Extremum):
            limits = ((le if atom.is_max else ge)(operand, value) for operand in atom.operands)
            again += [limit for limit in limits if self.stage_of(symbols_in(limit)) == self.stage_of(atom.symbols)]
        return again

    def _take_back(self, is_stale: Callable[[Condition], bool]) -> list[Condition]:
        stale: list[Condition] = [fact for fact in self._proved if is_stale(fact)]
        self._proved = [fact for fact in self._proved if fact not in stale]
        return stale

    def _narrow(self, nonnegative: Size) -> None:
        atoms = factors_of(nonnegative)
        if len(atoms) == 1 and isinstance(size := atoms[0], Symbol) and (parts := split_linear(nonnegative, size)):
            scale, rest = parts
            assert isinstance(scale, int) and isinstance(rest, int)
            ranges = dict(self._ranges)
            low, high = ranges.get(size, (size.low, size.high))
            ranges[size] = (max(low, -(rest // scale)), high) if scale > 0 else (low, min(high, rest // -scale))
            self._ranges = frozenset(ranges.items())
