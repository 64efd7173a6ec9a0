"""Sizes against plain Python integers."""

import copy
import itertools
import math
import operator
import random

import pytest
from shapes.random_sizes import RELATIONS, as_integer, as_size, random_formula

from anyshape.kernel.indexing import flatten, loop_nest, unflatten
from anyshape.shapes import (
    ShapeEnvironment,
    ceil_div,
    evaluate,
    floor_div,
    is_nonnegative,
    lies_below,
    loop_index,
    maximum,
    minimum,
    mod,
    negate,
    product,
    stride_of,
    substitute,
    symbol,
    to_user,
)
from anyshape.shapes.bounds import bounds
from anyshape.shapes.conditions import holds
from anyshape.shapes.expr import FloorDiv, atoms_of, terms_of
from anyshape.shapes.polynomial_division import divide

n, m, k = symbol("n"), symbol("m"), symbol("k")
a, small, below = symbol("a", -math.inf), symbol("small", -3, 5), symbol("below", -math.inf, 0)
i, lane = loop_index("i", n), loop_index("lane", 4)
j = loop_index("j", minimum(n - i, m))
LEAVES = [n, n, m, a, small, below, i, j, lane, -3, -1, 1, 2, 2, 3, 4, 8]
RING = (operator.add, operator.sub, operator.mul)


def random_values(rng, with_loops):
    def magnitude():
        return rng.choice([0, 1, 2, 3, rng.randrange(20), 2**63 - 1 - rng.randrange(3)])

    values = {n: max(magnitude(), with_loops), m: max(magnitude(), with_loops), a: magnitude() * rng.choice([1, -1])}
    values |= {small: rng.randint(-3, 5), below: -magnitude(), lane: rng.randrange(4)}
    if with_loops:
        values[i] = rng.choice([0, values[n] - 1, rng.randrange(values[n])])
        values[j] = rng.choice([0, min(values[n] - values[i], values[m]) - 1])
    return values


def samples(seed, count, depth=3):
    """Sizes, each with some values of the symbols and what Python computes from those."""
    rng = random.Random(seed)
    for _ in range(count):
        with_loops = rng.random() < 0.5  # Without loops, n and m can be zero.
        leaves = rng.sample([leaf for leaf in LEAVES if with_loops or leaf not in (i, j)], 5)
        formula = random_formula(rng, leaves, depth)
        points = []
        for values in (random_values(rng, with_loops) for _ in range(12)):
            try:
                points.append((values, as_integer(formula, values)))
            except ZeroDivisionError:
                continue
        if points:
            yield as_size(formula), points


def check_values_and_bounds(seed, count, depth):
    for size, points in samples(seed, count, depth):
        low, high = bounds(size)
        assert all(isinstance(end, int) or math.isinf(end) for end in (low, high))
        for values, expected in points:
            assert evaluate(size, values) == expected, (size, values)
            assert low <= expected <= high, (size, values)


def test_a_size_has_pythons_value_and_it_lies_within_the_bounds():
    check_values_and_bounds(0, 1500, 3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_deep_sizes_have_pythons_value_and_it_lies_within_the_bounds(seed):
    check_values_and_bounds(seed, 2500, 4)


def test_bounds_hold_within_narrowed_ranges():
    for size, points in samples(1, 300):
        values, expected = points[0]
        low, high = bounds(size, frozenset((s, (max(s.low, values[s] - 1), values[s])) for s in (n, a)))
        assert low <= expected <= high, (size, values)


def test_conditions_hold_exactly_where_pythons_do():
    rng = random.Random(2)
    decided = 0
    for size, points in samples(2, 600):
        relation, other = rng.choice(list(RELATIONS)), rng.choice([0, 1, -1, 4, n, small])
        condition = RELATIONS[relation](size, other)
        decided += isinstance(condition, bool)
        for values, value in points:
            expected = relation(value, values.get(other, other))
            assert holds(condition, values) == expected != holds(negate(condition), values), (size, other, values)
            assert eval(str(condition), {s.text: v for s, v in values.items()}) == expected
    assert decided > 50


def test_a_printed_size_is_python_that_computes_it():
    for size, points in samples(3, 500):
        values, expected = points[0]
        assert eval(repr(size), {s.text: value for s, value in values.items()}) == expected, size


def test_substituting_a_symbol_keeps_the_value():
    shifted = symbol("shifted", -math.inf)
    for size, points in samples(4, 400):
        for values, expected in points[:3]:
            assert substitute(size, values) == expected
            replaced = substitute(size, {a: shifted - 2 * m, small: values[small]})
            assert evaluate(replaced, values | {shifted: values[a] + 2 * values[m]}) == expected


def test_equal_polynomials_are_one_object():
    rng = random.Random(5)
    namesakes = [loop_index("i", m), symbol("n", 1), floor_div(i, 2), floor_div(loop_index("i", m), 2)]
    for _ in range(300):
        x, y, z = (as_size(random_formula(rng, [n, i, a, 2, -3, *namesakes], 2, RING)) + k for _ in range(3))
        assert x * y is y * x and (x * y) * z is x * (y * z)
        assert (x + y) - y is x and x * (y + z) - z * x is x * y
        assert minimum(x, y) is minimum(y, x)
    assert copy.deepcopy(n + m) is m + n and type(n - n) is int


def test_long_division_loses_nothing_and_finds_exact_quotients():
    rng = random.Random(6)
    for _ in range(300):
        x, y = (as_size(random_formula(rng, [n, m, a, i, loop_index("i", m), 2, -3], 3, RING)) for _ in range(2))
        if y != 0:
            quotient, remainder = divide(x, y)
            assert quotient * y + remainder == x
            assert divide(x * y, y) == (x, 0)


def test_a_stride_is_given_only_where_it_is_constant():
    assert [stride_of(size, i) for size in (i * m + lane, lane, i * i, i + floor_div(i, 2))] == [m, 0, None, None]


def test_bounds_are_exact_beyond_the_reach_of_floats():
    wide = symbol("wide", 1.0, 2.0**63)
    assert bounds(wide + 1) == (2, 2**63 + 1)
    assert bounds(product([wide] * 20) + n) == (1, math.inf)
    assert bounds(n * 10**400 - 10**400) == (-(10**400), math.inf)


def test_merged_divisions_stay_within_64_bits():
    size = n
    for _ in range(80):
        size = floor_div(size + 1, 2)
    assert all(abs(c) < 2**63 for atom in atoms_of(size) for part in atom.operands for _, c in terms_of(part))
    assert evaluate(size, {n: 2**62}) == 1


def test_division_by_a_constant_zero_raises():
    with pytest.raises(ZeroDivisionError):
        mod(n, 0)


def test_related_atoms_are_bounded_together():
    block = loop_index("a_block_of_rows", ceil_div(n, 8))
    within = loop_index("i", minimum(n - block * 8, 8))
    assert lies_below(block * 8 + within, n)
    assert lies_below(mod(a, m), m) and bounds(mod(a, 5)) == (0, 4)
    assert is_nonnegative(n - minimum(n, 4)) and not is_nonnegative(minimum(n, 4) - 1)


STEPS = {
    "drop the first": lambda x, m, low, high, div: x - low(x, 1),
    "drop both ends": lambda x, m, low, high, div: high(high(x - 1, 0) - low(x, 1), 0),
    "symbolic slice": lambda x, m, low, high, div: x - low(x, m),
    "strided slice": lambda x, m, low, high, div: div(x - low(x, 1) + 1, 2),
    "convolution": lambda x, m, low, high, div: div(x + 2 - 3, 2) + 1,
    "pool and upsample": lambda x, m, low, high, div: div(x + 1, 2) * 3,
    "pad to a multiple": lambda x, m, low, high, div: div(x + m, m) * m + 1,
    "remainder": lambda x, m, low, high, div: 3 * x + 1 - m * div(3 * x + 1, m),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_thirty_nested_steps_stay_small_and_right(step):
    size, expected = n, 10**12
    for _ in range(30):
        size = step(size, m, minimum, maximum, floor_div)
        expected = step(expected, 7, min, max, operator.floordiv)
    low, high = bounds(size)
    assert low <= evaluate(size, {n: 10**12, m: 7}) == expected <= high
    assert evaluate(substitute(size, {n: k + 1}), {k: 10**12 - 1, m: 7}) == expected
    assert len(list(atoms_of(size))) < 200 and len(repr(size)) < 100_000


SHAPES = [
    *itertools.product([n, 1, 4], [m, n, 1, 6], [k, 1, 3]),
    (n + 1, m + 2, 2 * k),
    (n, m + k, m + k),
    (n, floor_div(m + 1, 2), floor_div(k - 1, 2) + 1),
    (n, minimum(m, 512), 12, 32),
    (n, m - minimum(m, 1), maximum(k - 2, 0)),
    (n, m - 2, k - 2),
    (n, 8, floor_div(m - 3, 2) + 1, floor_div(k - 3, 2) + 1),
    (n - 1, m - 4, m - 4, k - minimum(k, 1)),
    tuple(symbol(f"s{axis}") for axis in range(12)),
    (2,) * 12,
]


@pytest.mark.parametrize("sizes", SHAPES, ids=str)
def test_flattening_and_unflattening_cancel(sizes):
    _, index = loop_nest("i", sizes)
    assert unflatten(flatten(index, sizes), sizes) == index
    (position,) = loop_nest("flat", [product(sizes)])[1]
    assert flatten(unflatten(position, sizes), sizes) == position


@pytest.mark.parametrize("sizes", [(n, m, k, 4), (n, 12, m, 32), (2, 3, 4, 5)], ids=str)
def test_merging_axes_needs_no_division(sizes):
    _, index = loop_nest("i", sizes)
    for cut in range(1, 4):
        merged = unflatten(flatten(index, sizes), (product(sizes[:cut]), product(sizes[cut:])))
        assert merged == (flatten(index[:cut], sizes[:cut]), flatten(index[cut:], sizes[cut:]))
        assert not any(isinstance(atom, FloorDiv) for part in merged for atom in atoms_of(part))


def test_an_extent_counts_as_positive_only_beside_its_index():
    rng = random.Random(7)
    row, column = loop_index("row", m - 2), loop_index("column", k - 3)
    for _ in range(400):
        size = as_size(random_formula(rng, [row, column, m - 2, k - 3, 3 - k, lane, 1], 3, (*RING, min, max)))
        low, high = bounds(size)
        atoms = set(atoms_of(size))
        for rows, columns in itertools.product(
            [1, 3] if row in atoms else [-2, 3], [1, 2] if column in atoms else [-3, 2]
        ):
            values = {m: rows + 2, k: columns + 3, row: rng.choice([0, rows - 1]), column: rng.choice([0, columns - 1])}
            assert low <= evaluate(size, values | {lane: rng.randrange(4)}) <= high, (size, values)


def test_a_size_refuses_the_users_symbolic_number():
    size, environment = symbol("n"), ShapeEnvironment()
    with environment.active():
        number = to_user(environment.new_symbol(symbol("m"), 3))
        for combine in size.__add__, size.__mul__:
            with pytest.raises(TypeError, match="cannot be combined with a SymInt"):
                combine(number)
