"""Marks, the two queries on sizes, and violations."""

import gc
import logging

import numpy as np
import pytest
import torch
from support import assert_close, variants_of

import anyshape
from anyshape import ConstraintViolationError, DataDependentError, mark_dynamic, mark_static, mark_unbacked
from anyshape.capture.marks import marks_by_tensor

POLICIES = ["dynamic", "auto", "static"]
any_kind = pytest.mark.parametrize("ones", [torch.ones, np.ones, anyshape.ones], ids=["torch", "numpy", "anyshape"])


def marked(mark, size, dim=0, ones=torch.ones, **options):
    mark(x := ones(size), dim, **options)
    return x


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@any_kind
@pytest.mark.parametrize("mark", [mark_dynamic, mark_unbacked])
@pytest.mark.parametrize("policy", POLICIES)
def test_one_marked_call_frees_the_axis_under_every_policy(policy, mark, ones):
    fast = anyshape.compile(lambda x: x * 2, shapes=policy)
    for x in marked(mark, 6, ones=ones), ones(0), ones(1), ones(2000):
        assert_close(fast(x), x * 2)
    assert len(fast.programs) == 1


@pytest.mark.parametrize("policy", POLICIES)
def test_a_static_axis_is_never_freed(policy):
    fast = anyshape.compile(lambda x: x.sum(0), shapes=policy)
    for x in marked(mark_static, (2, 3), -1), torch.ones(2, 4), torch.ones(2, 5), torch.ones(2, 3):
        assert_close(fast(x), x.sum(0))
    assert [program.graph.inputs[0].sizes[1] for program in fast.programs] == [3, 4, 5]


def test_the_strongest_mark_wins_in_any_order():
    for marks in [mark_unbacked, mark_dynamic, mark_static], [mark_static, mark_dynamic, mark_unbacked]:
        x = torch.ones(3)
        for mark in marks:
            mark(x, 0)
        with pytest.raises(DataDependentError):
            anyshape.compile(lambda x: x if len(x) > 2 else -x)(x)


def test_a_mark_after_the_first_call_is_honoured():
    fast = anyshape.compile(lambda x: x + 1, shapes="static")
    for x in torch.ones(2), marked(mark_dynamic, 2), marked(mark_dynamic, 3), torch.ones(4):
        fast(x)
    assert len(fast.programs) == 2


def test_a_mark_dies_with_its_tensor():
    identity = id(x := marked(mark_dynamic, 3))
    assert identity in marks_by_tensor
    del x
    gc.collect()
    assert identity not in marks_by_tensor


@pytest.mark.parametrize(
    ("arguments", "mention"),
    [
        (([1, 2], 0), "not list"),
        ((torch.ones(2), 1), "dimension 1"),
        ((torch.ones(()), 0), "no dimension"),
        ((torch.ones(2), "rows"), "no dimension"),
        ((torch.ones(2), 0, 5, 4), "more than max"),
        ((torch.ones(2), 0, -1), "min must be"),
        ((torch.ones(2), 0, None, None, 2.5), "hint_override must be"),
    ],
)
def test_a_bad_mark_is_refused(arguments, mention):
    with pytest.raises(anyshape.Error, match=mention):
        mark_dynamic(*arguments)


def answers(function, x):
    """And the guards that asking left behind."""
    fast = anyshape.compile(lambda x: function(x.shape[0]))
    result = fast(x)
    (variant,) = variants_of(fast)
    return result, [str(check.condition) for check in variant.runner.entry.checks]


def test_the_heuristic_query_sees_the_override_and_records_nothing():
    def hints(u):
        return anyshape.optimization_hint(u, 32), anyshape.optimization_hint(2 * u + 1, 32)

    assert answers(hints, marked(mark_unbacked, 6, hint_override=1024)) == ((1024, 2049), [])
    assert answers(hints, marked(mark_unbacked, 6, hint_override=0)) == ((0, 1), [])
    assert answers(hints, marked(mark_unbacked, 6, [0], hint_override=7)) == ((7, 15), [])
    assert answers(hints, marked(mark_unbacked, 6)) == ((32, 65), [])
    assert answers(hints, marked(mark_dynamic, 6, hint_override=1024)) == ((1024, 2049), [])
    assert answers(hints, torch.ones(6)) == ((6, 13), [])
    assert hints(5) == (5, 11)


def test_the_fallback_is_clamped_into_the_known_range():
    def hints(u):
        anyshape.check((u >= 4) & (u <= 10))
        return anyshape.optimization_hint(u, 0), anyshape.optimization_hint(u, 32)

    assert answers(hints, marked(mark_unbacked, 6))[0] == (4, 10)


@pytest.mark.parametrize("ask", [lambda u: 1 if u > 100 else 2, lambda u: range(u), lambda u: f"{u}", hash])
def test_the_guarding_query_raises_even_with_an_override(ask):
    with pytest.raises(DataDependentError, match=r"x.shape\[0\] is marked unbacked"):
        answers(ask, marked(mark_unbacked, 6, hint_override=1024))


@pytest.mark.parametrize("hint", [0, 1, 10**15])
def test_an_override_never_reaches_a_guard(hint):
    assert answers(lambda n: 1 if n > 100 else 2, marked(mark_dynamic, 6, hint_override=hint)) == (
        2,
        ["x.shape[0] <= 100"],
    )


def test_the_three_soft_questions():
    def ask(u):
        return [
            anyshape.guard_or_false(u == 1024),
            anyshape.guard_or_true(u == 1024),
            anyshape.guard_or_false(u >= 0),
            anyshape.guard_or_true(u < 0),
            anyshape.statically_known_true(u > 2),
            anyshape.statically_known_true(u + 1 > 0),
        ]

    unbacked = marked(mark_unbacked, 6, hint_override=1024)
    assert answers(ask, unbacked) == ([False, True, True, False, False, True], [])
    assert answers(ask, torch.ones(6)) == ([False, False, True, False, False, True], ["x.shape[0] != 1024"])
    assert ask(6) == [False, False, True, False, True, True]


def test_a_question_is_recognised_under_any_name():
    ask = anyshape.statically_known_true
    assert answers(lambda n: ask(n > 2), torch.ones(6)) == (False, [])


def is_six(x):
    return x + 1 if x.shape[0] == 6 else x - 1


@pytest.mark.parametrize("policy", ["auto", "dynamic"])
def test_fixing_an_axis_that_was_seen_to_vary_warns_once(caplog, policy):
    def function(x):
        return x * 3 if x.shape[0] == 8 else is_six(x)

    caplog.set_level(logging.DEBUG, "anyshape.capture.violations")
    fast, seen = anyshape.compile(function, shapes=policy), []
    for size in 4, 6, 7, 8:
        assert_close(fast(torch.ones(size)), function(torch.ones(size)))
        seen.append(len(warnings_in(caplog)))
    assert seen == [0, 1, 1, 1] and len(caplog.records) == 2
    assert "fixes 1 " in warnings_in(caplog)[0] and "`x.shape[0] == 6`" in warnings_in(caplog)[0]
    assert len(fast.programs) == (4 if policy == "auto" else 3)


@pytest.mark.parametrize(
    "function",
    [is_six, lambda x: x @ torch.ones(6), lambda x: list(x), lambda x: torch._check(len(x) == 6)],
    ids=["branch", "weight", "iteration", "check"],
)
def test_fixing_a_dynamic_mark_is_an_error_with_no_warning(caplog, function):
    with pytest.raises(ConstraintViolationError, match=r"x.shape\[0\] is marked dynamic, but is fixed by .*test_marks"):
        anyshape.compile(function, shapes="auto")(marked(mark_dynamic, 6))
    assert warnings_in(caplog) == []


def test_fixing_an_unbacked_mark_is_an_error_at_compile_time():
    with pytest.raises(ConstraintViolationError, match="marked unbacked, but is fixed"):
        anyshape.compile(lambda x: x @ torch.ones(6))(marked(mark_unbacked, 6))


def test_all_hard_violations_come_in_one_error_and_silence_the_soft_ones(caplog):
    fast = anyshape.compile(lambda x, y, z: (is_six(x), is_six(y), is_six(z)))
    fast(torch.ones(4), torch.ones(4), torch.ones(4))
    with pytest.raises(ConstraintViolationError, match="breaks 2 marks") as caught:
        fast(marked(mark_dynamic, 6), marked(mark_dynamic, 6), torch.ones(6))
    assert [reason[0] for reason in caught.value.because] == ["x", "y"] and warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("test", "narrows"),
    [
        (lambda n: n > 10, True),
        (lambda n: n % 2, True),
        (lambda n: n >= 2, False),
        (lambda n: n * n != 7 * n - 1, False),
    ],
)
def test_narrowing_an_explicit_range_is_an_error(test, narrows):
    fast, x = anyshape.compile(lambda x: x + 1 if test(len(x)) else x), marked(mark_dynamic, 6, min=2, max=100)
    if narrows:
        with pytest.raises(ConstraintViolationError, match="from 2 to 100, but is narrowed by"):
            fast(x)
    else:
        assert_close(fast(x), x + 1)


def test_a_size_outside_a_range_is_an_error_only_if_its_own_tensor_is_marked():
    fast = anyshape.compile(lambda x: (x + 1, anyshape.statically_known_true(len(x) <= 8)))
    assert fast(marked(mark_dynamic, 6, min=2, max=8))[1]
    assert_close(fast(torch.ones(9)), (torch.full((9,), 2.0), False))
    with pytest.raises(ConstraintViolationError, match="from 2 to 8, but is 9"):
        anyshape.compile(abs)(marked(mark_dynamic, 9, min=2, max=8))
