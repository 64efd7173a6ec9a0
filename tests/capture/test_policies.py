"""The four shape policies, bail-out, and the cap on programs."""

import logging
import threading
import warnings

import numpy as np
import pytest
import torch
from support import assert_close

import anyshape


def counts(function, calls, **options):
    """The number of programs and of uncompiled calls, after each call."""
    fast, seen = anyshape.compile(function, **options), []
    for call in calls:
        args = [torch.randn(one) if isinstance(one, tuple) else one for one in call]
        assert_close(fast(*args), function(*args))
        seen.append((len(fast.programs), fast.eager_calls))
    return seen


def programs(function, calls, **options):
    return [count for count, _ in counts(function, calls, **options)]


def messages(caplog, level):
    return [record.getMessage() for record in caplog.records if record.levelno == level]


def test_auto_frees_each_axis_once_it_has_changed(caplog):
    caplog.set_level(logging.DEBUG, "anyshape.jit.frame_state")
    shapes = [(2, 4), (3, 4), (5, 4), (5, 6), (2, 3, 4), (7, 8, 9)]
    assert programs(lambda x: x * 2, [[shape] for shape in shapes], shapes="auto") == [1, 2, 2, 3, 4, 4]
    assert messages(caplog, logging.DEBUG) == [
        "frame_state[x] = [2, 4] (new)",
        "frame_state[x] = [?, 4] (size(0) 3 != 2)",
        "frame_state[x] = [?, ?] (size(1) 6 != 4)",
        "frame_state[x] = ? (rank 3 != 2)",
    ]


@pytest.mark.parametrize("values", [(2, 3, 4, -1), (0.5, 1.5, 2.5, -0.0)])
def test_numbers_behave_like_sizes(values):
    calls = [[(5,), value] for value in values]
    assert programs(lambda x, k: x * k, calls, shapes="auto") == [1, 2, 2, 2]
    assert programs(lambda x, k: x * k, calls, shapes="static") == [1, 2, 3, 4]
    assert programs(lambda x, k: x * k, calls) == [1, 1, 1, 1]


def test_auto_ties_the_sizes_that_have_always_been_equal():
    calls = [[(n, n)] for n in (4, 6, 7)] + [[(3, 5)], [(2, 2)]]
    assert programs(lambda x: x.sum(0), calls, shapes="auto") == [1, 2, 2, 3, 3]


def test_static_never_generalises_and_hands_python_real_ints():
    def is_real(x):  # A symbolic size passes `type` and `isinstance` too.
        return object.__repr__(x.shape[0]).startswith("<int ")

    for policy in "static", "dynamic":
        assert anyshape.compile(is_real, shapes=policy)(torch.ones(2)) == (policy == "static")
    assert programs(lambda x: x + 1, [[(2,)], [(3,)], [(2,)], [(4,)]], shapes="static") == [1, 2, 2, 3]
    fast = anyshape.compile(lambda x: x + 1, shapes="static")
    fast(torch.ones(2, 3))
    assert "x: f32[2, 3]" in str(fast.programs[0].graph)


def test_a_call_that_fails_teaches_nothing():
    fast = anyshape.compile(torch.nn.Linear(4, 2).requires_grad_(False), shapes="auto")
    with pytest.raises(anyshape.ShapeError):
        fast(torch.ones(9, 5))
    fast(torch.ones(3, 4))
    assert "input: f32[3, 4]" in str(fast.programs[0].graph)


def test_reset_forgets_what_was_learned():
    fast = anyshape.compile(lambda x: x + 1, shapes="auto")
    fast(torch.ones(2)), fast(torch.ones(3)), fast.reset(), fast(torch.ones(4))
    assert "x: f32[4]" in str(fast.programs[0].graph)


def test_profile_learns_then_bails_out_and_refines():
    calls = [[(n, k), (k, 8)] for n, k in [(4, 4), (6, 6), (5, 5), (7, 7), (3, 5), (2, 9), (4, 4), (8, 1)]]
    seen = counts(lambda x, y: x @ y, calls, shapes="profile", profile_runs=2)
    assert seen == [(0, 1), (0, 2), (1, 2), (1, 2), (1, 3), (2, 3), (2, 3), (2, 3)]


def test_profile_compiles_nothing_for_a_call_that_breaks_what_it_learned():
    assert counts(lambda x: x + 1, [[(2,)], [(2,)], [(3,)], [(4,)]], shapes="profile", profile_runs=2)[2:] == [
        (0, 3),
        (1, 3),
    ]


def test_under_profile_a_failed_python_guard_bails_out_too():
    calls = [[(n,)] for n in (2, 3, 4, 9, 10, 11)]
    seen = counts(lambda x: x + 1 if len(x) < 8 else x - 1, calls, shapes="profile", profile_runs=2)
    assert seen[2:] == [(1, 2), (1, 3), (2, 3), (2, 3)]


@pytest.mark.parametrize("convert", [torch.tensor, anyshape.tensor], ids=["torch", "anyshape"])
def test_profiled_counts_become_hints_and_never_guards(convert):
    def function(x):
        kept = x[x > 0]
        return kept * 2, anyshape.optimization_hint(kept.shape[0], 999)

    fast = anyshape.compile(function, shapes="profile")
    for count in 3, 5, 4:
        fast(convert([1.0] * count + [-1.0] * (8 - count)))
    for count in 0, 8:
        doubled, hint = fast(convert([1.0] * count + [-1.0] * (8 - count)))
        assert (doubled.tolist(), hint) == ([2.0] * count, 4)
    assert (len(fast.programs), fast.eager_calls, list(fast.programs[0].graph.hints.values())) == (1, 3, [4])


def test_each_call_binds_its_own_symbols_across_threads_and_recursion():
    def power(x, n):
        return x if n == 1 else x @ fast(x, n - 1)

    fast, results = anyshape.compile(power, shapes="profile", profile_runs=2), {}

    def call(n):
        results[n] = [fast(torch.eye(n) * 2, 3) for _ in range(20)]

    threads = [threading.Thread(target=call, args=(n,)) for n in (2, 5, 9)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close(dict(sorted(results.items())), {n: [torch.eye(n) * 8] * 20 for n in (2, 5, 9)})
    assert fast.programs


def test_beyond_max_programs_calls_run_uncompiled_with_one_warning():
    def function(x):
        return sum(x[row] for row in range(len(x)))

    with pytest.warns(RuntimeWarning) as caught:
        seen = counts(function, [[(n, 2)] for n in (1, 2, 3, 4, 2)], max_programs=2)
    assert seen[-1] == (2, 2) and len(caught) == 1
    line = function.__code__.co_firstlineno + 1
    assert "`x.shape[0] == " in str(caught[0].message) and f"test_policies.py:{line}" in str(caught[0].message)


@pytest.mark.parametrize("options", [{"shapes": "fixed"}, {"profile_runs": 0}, {"max_programs": 1.5}], ids=str)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        anyshape.compile(abs, **options)


def run_with_writes(function, counts_of_positives, **options):
    """Each call must give eager's result, and add to its arguments exactly once."""
    fast, seen = anyshape.compile(function, **options), []
    for count in counts_of_positives:
        values = [1.0] * count + [-9.0] * (6 - count)
        ours, theirs = ([anyshape.tensor(values), anyshape.zeros(1)] for _ in range(2))
        assert_close([fast(*ours), ours], [function(*theirs), theirs])
        seen.append((len(fast.programs), fast.eager_calls))
    return seen


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("dynamic", [(1, 0), (1, 0), (1, 0), (1, 0), (1, 0)]),
        ("auto", [(1, 0), (1, 0), (1, 1), (2, 1), (2, 1)]),
        ("profile", [(0, 1), (1, 1), (1, 2), (2, 2), (2, 2)]),
        ("static", [(1, 0), (1, 0), (1, 1), (2, 1), (2, 2)]),
    ],
)
def test_an_opaque_result_that_changes_size_bails_out_with_no_write_repeated(positives, policy, expected):
    def function(x, tally):
        tally += 1
        x[0] += 0.5
        return positives(x * 2).cumsum(0) + tally

    assert run_with_writes(function, [2, 2, 4, 5, 0], shapes=policy, profile_runs=1) == expected


def test_a_branch_on_an_opaque_size_is_an_inner_guard(positives):
    def function(x, tally):
        tally += 1
        kept = positives(x)
        return kept.view(-1, 2) if kept.shape[0] % 2 == 0 else kept

    assert run_with_writes(function, [2, 4, 3, 5, 1]) == [(1, 0), (1, 0), (1, 1), (2, 1), (2, 1)]


def test_a_requirement_behind_an_inner_guard_does_not_raise_for_the_other_branch(positives):
    def function(x):
        return x.view(-1, 3) if positives(x).shape[0] > 1 else x

    fast = anyshape.compile(function)
    for values in [1.0, 1.0, 1.0], [1.0, -1.0, -1.0, -1.0]:
        assert_close(fast(anyshape.tensor(values)), function(anyshape.tensor(values)))


def test_bail_outs_are_bounded_by_max_programs(positives):
    with pytest.warns(RuntimeWarning, match=r"guard `positives\(\).shape\[0\] == ") as caught:
        seen = run_with_writes(lambda x, _: positives(x), [1, 2, 3, 4, 5, 3], shapes="static", max_programs=2)
    assert (seen[-1], len(caught)) == ((2, 3), 1)


@pytest.mark.parametrize("change", [lambda y: y[None], lambda y: y.double()], ids=["rank", "dtype"])
def test_an_opaque_result_may_change_its_rank_or_dtype(positives, change):
    kernel = positives.kernels()[anyshape.dispatch.Key.CPU]
    positives.register("CPU", lambda x: change(kernel(x)) if x[3] > 0 else kernel(x))
    assert run_with_writes(lambda x, _: positives(x) * 2, [2, 4, 5])[-1] == (2, 1)


def test_a_meta_kernel_that_is_wrong_costs_speed_and_never_the_answer(positives):
    positives.register("Meta", lambda x: x.new_empty(x.shape))
    with pytest.warns(RuntimeWarning, match=r"returned f32\[3\], and not .* its Meta kernel says"):
        assert run_with_writes(lambda x, tally: positives(x) + tally.add_(1), [6, 3, 6])[-1] == (1, 1)


def test_an_opaque_operator_may_write_to_its_argument(define):
    bump = define("policies::bump_(Tensor(a!) x, int by) -> Tensor(a!)")
    bump.register("CPU", lambda x, by: x.add_(by))
    assert run_with_writes(lambda x, tally: bump(x[1:], 2) * bump(tally, 1), [1, 3])[-1] == (1, 0)


def test_an_opaque_kernel_may_use_pytorch_while_a_torch_trace_runs(positives):
    positives.register("CPU", lambda x: anyshape.from_dlpack(torch.from_dlpack(x).relu().unique()))
    weight = torch.ones(1)

    def function(x):
        return positives(x) + 1 if weight is not None else None  # Reaching a weight brings in PyTorch's front end.

    with warnings.catch_warnings(action="error"):
        fast = anyshape.compile(function)
        assert fast(np.array([3.0, -1.0, 3.0])).tolist() == [1.0, 4.0]
        assert fast(np.array([5.0, 6.0, 7.0])).tolist() == [6.0, 7.0, 8.0]
