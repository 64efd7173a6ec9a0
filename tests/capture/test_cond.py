"""`torch.cond` against a Python `if`: one program, and a branch that is not taken does nothing."""

import itertools
import threading

import pytest
import torch
from interpreting import interpret
from support import assert_close, assert_gives_eagers_result, raises_saying
from torch import cond, nn

import anyshape

pytestmark = pytest.mark.usefixtures("no_grad")

FIRST, SECOND, TABLE = nn.Linear(4, 6), nn.Linear(4, 6), torch.randn(5, 4)
BAD_ROWS = torch.tensor([9])


def python_if(pred, true_fn, false_fn, operands=()):
    return true_fn(*operands) if pred else false_fn(*operands)


def layers(cond, x, flag):
    """Siblings and repeated work on both sides of a branch must stay apart."""
    chosen = cond(flag, lambda x: FIRST(x).relu() + x.exp().sum(), SECOND, (x,))
    return chosen + SECOND(x) * x.exp().sum()


def nested(cond, x, flag):
    def inner(x):
        return cond(x.sum() > 0, lambda: {"y": x.cos(), "n": 3, "z": None}, lambda: {"y": x, "n": len(x), "z": None})

    return cond(flag, inner, lambda x: {"y": x.softmax(-1), "n": -1, "z": None}, [x])


def in_a_loop(cond, x, flag):
    def step(total, row):
        return cond(flag & (row[0] > 0), lambda: total + row * x.sum(), lambda: total / 2), total

    return anyshape.scan(step, torch.ones(4), torch.cat([x, TABLE]))


def around_a_loop(cond, x, flag):
    return cond(flag & (x.numel() > 0), lambda: anyshape.scan(lambda a, b: (a * b, a), x[0], x)[0], lambda: x.sum(0))


def other_shapes(cond, x, flag):
    return cond(flag, lambda: x[:2] * 2, lambda: x.repeat(2, 3)).cumsum(0)


def reads_only_what_exists(cond, x, flag):
    kept = x[(x > 0) & flag]
    return cond(len(kept) > 2, lambda: kept.max() + kept[2] + torch.ones(len(kept) - 3).sum(), lambda: x.sum())


def checks_only_when_taken(cond, x, flag):
    rows = (x[:, 0] * 0).long() + torch.where(flag, 2, 2**40)
    return cond(flag, lambda: TABLE[rows] + 7 // flag.long(), lambda: x), cond(
        flag & ~flag, lambda: TABLE[BAD_ROWS].sum(), lambda: x.sum()
    )


CASES = [layers, nested, in_a_loop, around_a_loop, other_shapes, reads_only_what_exists, checks_only_when_taken]
CALLS = [(3, True), (5, False), (1, True), (7, True), (6, True), (2, False)]


def assert_follows_an_if(fast, case, calls=CALLS):
    for rows, flag in calls:
        x, flag = torch.randn(rows, 4), torch.tensor(flag)
        assert_close(fast(x, flag), case(python_if, x, flag))


def compiled(case):
    return anyshape.compile(lambda x, flag: case(cond, x, flag))


@pytest.mark.parametrize("case", CASES)
def test_one_program_runs_either_branch_and_is_saved(case, tmp_path):
    fast = compiled(case)
    assert_follows_an_if(fast, case)
    assert (len(fast.programs), fast.eager_calls, fast.fallbacks) == (1, 0, [])
    anyshape.save(fast, tmp_path / "cond.anyshape")
    assert_follows_an_if(anyshape.load(tmp_path / "cond.anyshape"), case)


@pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.slow] * (x is not layers)) for x in CASES])
def test_it_runs_on_a_gpu(case, on_gpu):
    assert_follows_an_if(compiled(case), case, CALLS[:2])


def test_the_interpreter_skips_a_branch_too():
    def function(x, flag):
        return cond(flag, lambda: x[x.long()], lambda: -x)

    fast = anyshape.compile(function)
    fast(torch.zeros(2), torch.tensor(True))
    for x, flag, expected in ([1.0, 0.0], True, [0.0, 1.0]), ([8.0], False, [-8.0]):
        (result,) = interpret(fast.programs[0].graph, [anyshape.tensor(x), anyshape.tensor(flag)])
        assert result.tolist() == expected


@pytest.mark.parametrize("first", [2, 6])
def test_a_branch_may_need_sizes_that_only_its_own_calls_have(first):
    fast = anyshape.compile(lambda x, flag: cond(flag, lambda: x[4] + x.view(2, 3).sum(), lambda: x.sum()))
    for length in first, 3, 6, 0:
        x = torch.randn(length)
        assert_close(fast(x, torch.tensor(False)), x.sum())
    assert_close(fast(x := torch.randn(6), torch.tensor(True)), x[4] + x.sum())
    with raises_saying(IndexError, "index 4 "):
        fast(torch.ones(2), torch.tensor(True))
    assert fast.eager_calls == 0


def test_a_taken_branch_raises_and_a_check_holds_only_inside_it():
    def head(x, n):
        anyshape.check(n > 0, "nothing is asked for")
        return x[:n].sum() if n > 0 else None

    fast = anyshape.compile(lambda x, n, flag: cond(flag, lambda: head(x, n.item()), lambda: x.sum()))
    x, yes, no = torch.ones(3), torch.tensor(True), torch.tensor(False)
    assert [fast(x, torch.tensor(2), yes), fast(x, torch.tensor(0), no)] == [2, 3]
    with raises_saying(anyshape.ShapeError, "nothing is asked for"):
        fast(x, torch.tensor(0), yes)


@pytest.mark.filterwarnings("ignore:.*PyTorch")
def test_a_fallback_runs_only_in_a_branch_that_is_taken():
    calls = itertools.count()
    library = torch.library.Library("cond_tests", "DEF")
    library.define("noted(Tensor x) -> Tensor")
    library.impl("noted", lambda x: (next(calls), x + 1)[1], "CPU")

    def noted(x):
        return torch.ops.cond_tests.noted(x)

    fast = anyshape.compile(lambda x: cond(x.sum() > 0, lambda: noted(x).sum(), lambda: x.sum()) + noted(x).sum())
    assert fast(-torch.ones(3)) == -3
    for x, expected, runs in (-torch.ones(2), -2, 1), (torch.ones(2), 8, 2):
        before = next(calls)
        assert (fast(x), next(calls) - before - 1) == (expected, runs)


REFUSED = {
    "one element": lambda x: cond(x > 0, x.sin, x.cos),
    "one dtype": lambda x: cond(x.any(), x.sin, x.long),
    "one rank": lambda x: cond(x.any(), x.sin, x.sum),
    "as many": lambda x: cond(x.any(), lambda: (x, x), x.cos),
    "alike": lambda x: cond(x.any(), lambda: {"a": x}, lambda: {"b": x}),
    "not in a str": lambda x: cond(x.any(), lambda: (x, "a"), lambda: (x, "b")),
    "finds in the data": lambda x: cond(x.any(), lambda: x[x > 0], x.cos),
    "while_loop is not": lambda x: torch.while_loop(torch.any, lambda x: (x - 1,), (x,)),
    "cannot write": lambda x: cond(x.any(), x.sin_, x.cos),
}


@pytest.mark.parametrize("mention", REFUSED)
def test_what_cannot_be_compiled_is_named(mention):
    with raises_saying(anyshape.Error, mention):
        anyshape.compile(REFUSED[mention], strict=True)(torch.ones(3))


@pytest.mark.parametrize("mention", ["one element", "one dtype", "one rank", "as many", "alike", "not in a str"])
def test_a_mistake_is_named_without_strict_too(mention):
    with raises_saying(anyshape.Error, mention):
        anyshape.compile(REFUSED[mention])(torch.ones(3))


def test_a_while_loop_runs_in_python():
    assert_gives_eagers_result(REFUSED["while_loop is not"], torch.ones(3))


@pytest.mark.parametrize("mention", ["finds in the data", "cannot write"])
def test_what_pytorch_refuses_too_raises_its_error(mention):
    with pytest.raises(RuntimeError) as expected:
        REFUSED[mention](torch.ones(3))
    with pytest.warns(RuntimeWarning, match=mention), pytest.raises(expected.type):
        anyshape.compile(REFUSED[mention])(torch.ones(3))


def test_pytorchs_own_function_is_as_it_was_for_other_threads_and_afterwards():
    code, seen = torch.cond.__code__, []

    def elsewhere():
        seen.append(torch.cond(False, lambda: 1, lambda: 2))

    def function(x):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return torch.cond(len(x) > 1, x.sin, x.cos)

    assert_close(anyshape.compile(function)(x := torch.ones(2)), x.sin())
    assert seen[0] == 2 and torch.cond.__code__ is code
