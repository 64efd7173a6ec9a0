"""What a trace learns about its sizes must hold on every call that passes its checks."""

import itertools
import operator
import random
from contextlib import contextmanager

import pytest
from shapes.random_sizes import RELATIONS, as_integer, as_size, random_formula

from anyshape.errors import OutOfRangeError, ShapeError, UnsupportedError
from anyshape.shapes import (
    ShapeEnvironment,
    all_of,
    any_of,
    assume,
    decide,
    eq,
    evaluate,
    floor_div,
    ge,
    gt,
    guard,
    known,
    le,
    lt,
    maximum,
    minimum,
    ne,
    negate,
    require,
    simplify,
    specialise,
    symbol,
)
from anyshape.shapes.conditions import holds

a, b, c = map(symbol, "abc")


@contextmanager
def tracing(**examples):
    environment = ShapeEnvironment()
    for name, example in examples.items():
        environment.new_symbol(symbol(name), example)
    with environment.active():
        yield environment


def random_size(rng):
    operations = (operator.add, operator.sub, operator.mul, min, max)
    formula = random_formula(rng, [a, b, c, a, b, c, 0, 1, 2, 3], rng.choice([0, 0, 1, 1, 2]), operations)
    if rng.random() < 0.25:
        return rng.choice([operator.floordiv, operator.mod]), formula, rng.choice([2, 3, (operator.add, b, 1)])
    return formula


def random_question(rng, example):
    """A condition, and a function that answers it from plain integers."""
    if rng.random() < 0.25:
        join, oracle = rng.choice([(all_of, all), (any_of, any)])
        conditions, answers = zip(*(random_question(rng, example) for _ in range(2)), strict=True)
        return join(*conditions), lambda values: oracle(answer(values) for answer in answers)
    left, right, relation = random_size(rng), random_size(rng), rng.choice([*RELATIONS, operator.eq])
    if rng.random() < 0.4:  # Equalities teach the most, and seldom hold by chance.
        right = (operator.add, right, as_integer(left, example) - as_integer(right, example))
    condition = RELATIONS[relation](as_size(left), as_size(right))
    return condition, lambda values: relation(as_integer(left, values), as_integer(right, values))


def required(condition):
    try:
        require(condition, "unmet")
    except ShapeError:
        return False
    return True


def check_random_trace(seed):
    """Returns how many calls, besides the example, the trace serves."""
    rng = random.Random(seed)
    calls = [dict(zip((a, b, c), sizes, strict=True)) for sizes in itertools.product(range(5), repeat=3)]
    example, relying = rng.choice(calls), calls
    with tracing(**{size.text: value for size, value in example.items()}) as environment:
        for _ in range(6):
            condition, oracle = random_question(rng, example)
            ask = rng.choice([guard, assume, assume, assume, decide, required])
            checks, facts = len(environment.checks), len(environment.facts)
            answer = ask(condition)
            calls = [call for call in calls if all(holds(x.condition, call) for x in environment.checks[checks:])]
            relying = [call for call in relying if all(holds(fact, call) for fact in environment.facts[facts:])]
            assert example in calls and answer == oracle(example)
            if answer or ask is not assume:
                assert all(oracle(call) == answer for call in calls), seed

            # The graph is shared by calls that fail the guards, so only facts may stand behind these.
            formula = random_size(rng)
            simplified = simplify(as_size(formula))
            assert all(evaluate(simplified, call) == as_integer(formula, call) for call in relying), seed
            for claim, truth in [(condition, oracle), random_question(rng, example), random_question(rng, example)]:
                assert not known(claim) or all(map(truth, relying)), seed
                assert not known(negate(claim)) or not any(map(truth, relying)), seed
    return len(calls) - 1


def test_every_answer_holds_for_every_call_that_passes_the_checks():
    assert sum(map(check_random_trace, range(150))) > 1200


@pytest.mark.slow
def test_every_answer_holds_in_many_more_traces():
    assert sum(map(check_random_trace, range(150, 2000))) > 15_000


def test_a_guard_teaches_nothing_and_is_recorded_once():
    with tracing(a=3, b=3) as environment:
        assert guard(eq(a, b)) and guard(eq(b, a)) and not guard(lt(a, 2)) and specialise(a) == 3
        assert not known(eq(a, b)) and not known(ge(a, 1)) and simplify(a + b) is a + b
    assert [str(check.condition) for check in environment.checks] == ["a == b", "a >= 2", "a == 3"]
    assert environment.facts == []


def test_an_assumption_that_the_example_fails_records_nothing():
    with tracing(a=3) as environment:
        assert not assume(eq(a, 1)) and not known(ne(a, 1))
    assert environment.checks == []


def test_an_equality_replaces_the_younger_size():
    with tracing(a=4, b=4, c=9):
        assert assume(eq(c, 2 * b + 1)) and assume(eq(a, b))
        assert simplify(b + c) is 3 * a + 1


def test_a_replaced_size_does_not_come_back_through_a_compound_one():
    with tracing(a=6, b=6):
        assume(eq(floor_div(a, 3), floor_div(b, 3)))
        assume(eq(a, b))
        assert simplify(floor_div(a, 3)) == simplify(floor_div(b, 3)) == floor_div(a, 3)


def test_a_replacement_never_forgets_that_a_size_is_not_negative():
    with tracing(a=5, b=3):
        assert assume(eq(b, a - 2))
        assert known(ge(a, 2)) and simplify(a) is b + 2


def test_a_clamp_that_must_not_bite_narrows_its_size():
    with tracing(a=7):
        require(eq(minimum(a, 512), a), "too long")
        assert known(le(a, 512)) and not known(le(a, 511)) and simplify(minimum(a, 512)) is a


# Facts that a = b = 6 and c = 3 meet, and what must be known after them in any order.
CONSEQUENCES = [
    ([ne(b, 0), eq(a, b)], all_of(ne(a, 0), ne(b, 0), ge(a, 1))),
    ([ne(b, 4), eq(a, b)], ne(a, 4)),
    ([ge(b, 4), le(a, 9), eq(a, b)], all_of(ge(a, 4), ge(b, 2), le(b, 9), ne(b, 10))),
    ([ge(b, 5), eq(b, 2 * c)], ge(c, 3)),
    ([ge(b, 5), eq(2 * b, a + 2 * c), eq(a, 2 * c)], ge(a, 6)),
    ([gt(b, c), eq(a, b)], all_of(ge(a, c), ne(a, c))),
    ([ge(a, b), ge(b, a)], eq(a, b)),
    ([eq(floor_div(b, 2), c), eq(a, b)], eq(floor_div(a, 2), c)),
    ([eq(minimum(b, 512), b), eq(a, b)], all_of(le(a, 512), eq(minimum(a, 512), a))),
    ([eq(maximum(b, 4), a)], all_of(ge(a, 4), ge(a, b))),
    ([eq(b, 4 * floor_div(b, 4) + 2), eq(a, b)], eq(a, 4 * floor_div(a, 4) + 2)),
    ([any_of(eq(a, b), eq(a, 1)), ne(a, 1)], eq(a, b)),
    ([any_of(eq(b, 2 * c), eq(b, 1)), eq(a, b)], any_of(eq(a, 1), eq(c, 5), eq(a, 2 * c))),
]


@pytest.mark.parametrize(("facts", "consequence"), CONSEQUENCES)
def test_facts_and_ranges_survive_later_substitutions(facts, consequence):
    for ordered in itertools.permutations(facts):
        with tracing(a=6, b=6, c=3):
            assert all(map(assume, ordered))
            assert known(consequence) and all(map(known, facts)), [str(fact) for fact in ordered]


def test_the_range_of_a_size_passes_to_the_sum_that_replaces_it():
    with tracing(a=2, b=3, c=5):
        assert assume(ge(c, 4)) and assume(eq(c, a + b))
        assert known(ge(c, 2)) and known(ne(a + b, 0)) and not known(ge(c, 5))


def test_a_requirement_with_a_proved_alternative_is_not_recorded():
    with tracing(a=2, b=2, c=7) as environment:
        assert assume(ne(b, c)) and assume(any_of(eq(b, 2), eq(c, 2))) and assume(eq(a, b))
        require(any_of(eq(c, 1), ne(a, c)), "unmet")
        require(any_of(eq(c, 9), any_of(eq(c, 2), eq(a, 2))), "unmet")
    assert len(environment.checks) == len(environment.facts) == 3


def test_a_failed_requirement_leaves_a_guard_for_code_that_catches_it():
    with tracing(a=2, b=3) as environment:
        with pytest.raises(OutOfRangeError, match=r"cannot join \[2, 4\] and 3"):
            require(eq(a, b), "cannot join {} and {}", (a, 4), b, error=OutOfRangeError)
        assert not known(ne(a, b))
    assert [(check.condition, check.error_template) for check in environment.checks] == [(ne(a, b), None)]


def test_an_error_template_shows_the_failing_calls_sizes_and_the_users_line():
    with tracing(a=4, b=4, c=1) as environment:
        require(eq(a, b), "{} is not {}", 2 * a, 2 * b)
    message = str(environment.checks[0].error_template.to_error({a: 5, b: 6, c: 1}))
    assert "test_environment.py" in message and "10 is not 12" in message and "a is 5, b is 6" in message


def test_an_error_template_names_a_size_that_has_no_value():
    with pytest.raises(ShapeError, match=r"bad shape \[a \+ 1, 3\]"):
        require(False, "bad shape {}", (a + 1, 3))


def test_a_size_from_outside_the_trace_is_refused():
    with pytest.raises(UnsupportedError, match="outside the trace"):
        guard(eq(a, 1))
    with tracing(a=1), pytest.raises(UnsupportedError, match="outside the trace"):
        specialise(b)


def test_sizes_with_one_name_stay_apart():
    environment = ShapeEnvironment()
    assert environment.new_symbol(symbol("a"), 1) is not environment.new_symbol(symbol("a"), 1)


def test_thirty_nested_slices_can_each_be_required_to_hold_something():
    with tracing(a=100, b=100):
        size = b
        for _ in range(30):
            size = size - minimum(size, 2)
            require(ge(size, 1), "empty")
        assert assume(eq(a, b)) and known(ge(size, 1))
        assert evaluate(simplify(size), {a: 70}) == 10
