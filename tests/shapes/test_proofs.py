"""Z3 proves what the real rules return, for every value of the symbols in their ranges."""

import itertools
import math
import operator

import pytest
import z3
from shapes.random_sizes import RELATIONS

from anyshape.shapes import algebra, all_of, any_of, eq, floor_div, ge, loop_index, lt, maximum, minimum, negate, symbol
from anyshape.shapes.conditions import Junction
from anyshape.shapes.expr import Extremum, Symbol, terms_of

n, m = symbol("n"), symbol("m")
a, b = symbol("a", -math.inf), symbol("b", -math.inf)
i, lane = loop_index("i", n), loop_index("lane", 4)
# Z3 cannot decide products of unbounded unknowns, so symbolic divisors are tried one value at a time.
width, signed, negative = symbol("width", 0, 6), symbol("signed", -4, 4), symbol("negative", -5, 0)
column = loop_index("column", width)
DIVISOR_SYMBOLS = (width, signed, negative)


class Prover:
    def __init__(self, fixed=None):
        self.fixed = fixed or {}
        self.solver = z3.Solver()
        self.solver.set(rlimit=20_000_000)

    def divide(self, numerator, divisor):
        self.solver.add(divisor != 0)
        # Z3 rounds so that the remainder is positive; Python gives it the divisor's sign.
        return z3.simplify(z3.If(divisor > 0, numerator / divisor, -numerator / -divisor))

    def size(self, size):
        return z3.simplify(
            sum((c * math.prod(map(self.atom, monomial)) for monomial, c in terms_of(size)), z3.IntVal(0))
        )

    def atom(self, atom):
        if isinstance(atom, Symbol):
            value = z3.IntVal(self.fixed[atom]) if atom in self.fixed else z3.Int(atom.text)
            self.solver.add(atom.low == -math.inf or value >= atom.low, atom.high == math.inf or value <= atom.high)
            self.solver.add(atom.extent is None or value < self.size(atom.extent))
            return value
        left, right = map(self.size, atom.operands)
        if isinstance(atom, Extremum):
            return z3.If((left > right) == atom.is_max, left, right)
        return self.divide(left, right)

    def condition(self, condition):
        if isinstance(condition, bool):
            return z3.BoolVal(condition)
        if isinstance(condition, Junction):
            return (z3.And if condition.needs_all else z3.Or)(*map(self.condition, condition.parts))
        test = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}[condition.relation]
        return test(self.size(condition.difference), 0)

    def prove(self, claim, about):
        outcome = self.solver.check(z3.Not(claim))
        assert outcome == z3.unsat, (about, self.fixed, self.solver.model() if outcome == z3.sat else outcome)


def prove_quotient(numerator, divisor, result):
    mentioned = {s for size in (numerator, divisor) for s in getattr(size, "symbols", ())}
    small = [s for s in DIVISOR_SYMBOLS if s in mentioned or (s is width and column in mentioned)]
    for values in itertools.product(*(range(s.low, s.high + 1) for s in small)):
        prover = Prover(dict(zip(small, values, strict=True)))
        expected = prover.divide(prover.size(numerator), prover.size(divisor))
        prover.prove(prover.size(result) == expected, f"({numerator}) // ({divisor}) became {result}")


# Divisions on which each rule must fire.
CASES = {
    "make_divisor_positive": [(a, -1), (a + 1, -3), (a, negative), (a - n, -width)],
    "vanish_below_divisor": [(lane, 4), (0, signed), (column, width), (column * 4 + lane, width * 4)],
    "extract_multiples": [(4 * a + b, 4), (a * signed + b, signed), (a * (width + 1) + b, width + 1), (a + 6, 3)],
    "cancel_common_factor": [
        (4 * a + lane, 8), (6 * a, 4 * signed), (a * width + column, 3 * width), (a * signed, 2 * signed),
        (2 * a + 1, 2 * width),
    ],
    "merge_nested_divisions": [
        (floor_div(a, 2), 3), (floor_div(a, 2) - 5, width), (floor_div(a, signed) + 1, 2), (floor_div(a, width), 4),
    ],
}  # fmt: skip
# Each just misses the condition of some rule, which must decline it or still be right.
NEAR_MISSES = [
    (a, signed), (lane, 3), (lane - 1, 4), (column + 1, width), (lane, signed), (2 * a + 1, 2 * signed),
    (4 * a + lane + 1, 8), (4 * a - lane, 8), (4 * a + lane, -8), (a * signed + 1, 2 * signed), (2 * a + 1, -2 * width),
    (floor_div(a, 2), signed), (floor_div(a, 2), -3), (2 * floor_div(a, 3), 5), (1 - floor_div(a, 2), 3),
]  # fmt: skip


def test_every_division_rule_has_cases():
    assert sorted(rule.__name__ for rule in algebra.DIVISION_RULES) == sorted(CASES)


@pytest.mark.parametrize("rule", algebra.DIVISION_RULES, ids=lambda rule: rule.__name__)
def test_a_division_rule_gives_pythons_quotient(rule):
    for numerator, divisor in CASES[rule.__name__]:
        assert rule(numerator, divisor) is not None, (numerator, divisor)
    for numerator, divisor in itertools.chain(*CASES.values(), NEAR_MISSES):
        if (result := rule(numerator, divisor)) is not None:
            prove_quotient(numerator, divisor, result)


def test_the_rules_together_give_pythons_quotient():
    for numerator, divisor in itertools.chain(*CASES.values(), NEAR_MISSES):
        prove_quotient(numerator, divisor, floor_div(numerator, divisor))


def test_the_prover_rejects_a_wrong_quotient():
    with pytest.raises(AssertionError, match="became"):
        prove_quotient(2 * a + 1, 2 * signed, floor_div(a, signed))


SIZES = [
    0, 3, n, n - 1, a, i, lane, n + m, minimum(n, 4), maximum(n - 2, 0), n - minimum(n, 1), floor_div(n + 1, 2),
    floor_div(a, 3), a - 4 * floor_div(a, 4), maximum(a, -a),
]  # fmt: skip


def test_min_and_max_drop_only_an_operand_that_cannot_win():
    dropped = 0
    for left, right in itertools.combinations(SIZES, 2):
        prover = Prover()
        x, y = prover.size(left), prover.size(right)
        least, most = minimum(left, right), maximum(left, right)
        claim = z3.And(prover.size(least) == z3.If(x < y, x, y), prover.size(most) == z3.If(x < y, y, x))
        prover.prove(claim, (left, right))
        dropped += least in (left, right)
    assert dropped > 25


@pytest.mark.parametrize("relation", RELATIONS, ids=lambda relation: relation.__name__)
def test_a_comparison_and_its_negation_keep_their_meaning(relation):
    sides = [4 * a, -6 * a + 2 * b, 3 * n, -2 * n, n - i, 2 * minimum(n, 4), n - 2 * floor_div(n, 2)]
    for left, right in itertools.product(sides, (-3, 0, 1, 8, 2 * m + 1)):
        prover = Prover()
        truth = relation(prover.size(left), prover.size(right))
        condition = RELATIONS[relation](left, right)
        claim = z3.And(prover.condition(condition) == truth, prover.condition(negate(condition)) != truth)
        prover.prove(claim, (left, right, condition))


def test_junctions_and_their_negations_keep_their_meaning():
    parts = [True, False, eq(a, b), any_of(lt(a, 0), eq(n, 1)), all_of(ge(a, n), lt(b, 3))]
    for (join, oracle), pair in itertools.product([(all_of, z3.And), (any_of, z3.Or)], itertools.product(parts, parts)):
        prover = Prover()
        truth = oracle(*map(prover.condition, pair))
        claim = z3.And(prover.condition(join(*pair)) == truth, prover.condition(negate(join(*pair))) != truth)
        prover.prove(claim, pair)
