"""`anyshape.scan` against a Python loop over eager PyTorch tensors."""

import warnings

import numpy as np
import pytest
import torch
from support import assert_close, assert_gives_eagers_result, raises_saying
from torch import nn

import anyshape
from anyshape.support.pytree import map_leaves

KINDS = {"torch": lambda x: x, "numpy": torch.Tensor.numpy, "anyshape": anyshape.from_dlpack}
SHAPES = [(3, 3), (1, 1), (2, 5), (7, 0), (40, 19)]


def loop(step, carried, xs, reverse=False):
    """The oracle. What is collected is one tensor, a tuple of them, or None."""
    length, ys = len(xs[0] if isinstance(xs, tuple) else xs), {}
    for at in reversed(range(length)) if reverse else range(length):
        carried, y = step(carried, tuple(x[at] for x in xs) if isinstance(xs, tuple) else xs[at])
        ys[at] = map_leaves(y, lambda part: None if part is None else part.clone())
    ys = [ys[at] for at in range(length)]
    if isinstance(ys[0], tuple):
        return carried, tuple(map(torch.stack, zip(*ys, strict=True)))
    return carried, None if ys[0] is None else torch.stack(ys)


def forwards(scan, x):
    return scan(lambda total, row: (total / 2 + row, total * row), x[0] * 0, x)


def backwards(scan, x):
    return scan(lambda total, row: (total / 2 + row, total.sum()), x[0], x, reverse=True)


def carries_swap(scan, x):
    return scan(lambda pair, row: ((pair[1], pair[0] - row), pair), (x[0], x[-1]), x)


def carries_repeat_and_rest(scan, x):
    return scan(lambda c, row: ((row, row, c[0], c[3]), c[2] + c[1]), (x[0],) * 4, x)


def carry_is_transposed(scan, x):
    return scan(lambda square, row: (square.T / 2 + row, square[:1]), x.T @ x / 64, x)


def carries_a_dict_and_collects_nothing(scan, x):
    def step(state, rows):
        return {"sum": state["sum"] + rows[0], "hits": state["hits"] + (rows[1] > 0)}, None

    return scan(step, {"sum": x[0], "hits": (x[0] > 0) * 0}, (x, x * -1))


def reads_from_outside(scan, x):
    mixing, gain = x.T @ x / (8 * x.shape[0] * (x.shape[1] + 1)), 1 / len(x)
    return scan(lambda state, row: (state @ mixing + row * gain, x.sum(0)), x.mean(0), x)


def nested(scan, x):
    def outer(total, row):
        last, each = scan(lambda inner, other: (inner / 2 + other * row, inner.sum()), total / 4, x, reverse=True)
        return last, each

    return scan(outer, x[0], x)


def one_after_another(scan, x):
    last, each = forwards(scan, x)
    return scan(lambda total, row: (total / 2 + row, row), last, each, reverse=True), each


def masks_in_the_step(scan, x):
    def step(total, row):
        kept = row[row > 0]
        return total + (kept - 1)[::2].sum() * len(kept) / 16, (kept[:, None] * kept).sum()

    return scan(step, x.sum() * 0, x)


def indexes_by_what_it_carries(scan, x):
    def step(count, row):
        return count + (row > 0).sum(), x[count % len(x)] + row[: count.item() % 3].sum()

    return scan(step, (x > 9).sum(), x)


def length_depends_on_data(scan, x):
    return forwards(scan, x[x.sum(1) >= x.sum(1).min()])


def width_depends_on_data(scan, x):
    return forwards(scan, x[:, x[0] > 0])


def writes_to_its_own_tensors(scan, x):
    def step(total, row):
        new = total + row
        new[::2] *= 0.5
        return new, new[1:]

    return scan(step, x[0], x)


def result_is_written_afterwards(scan, x):
    last, each = scan(lambda total, row: (total + row, row * 2), x[0], x)
    each[0] += last
    return each


PROGRAMS = [
    forwards, backwards, carries_swap, carries_repeat_and_rest, carry_is_transposed,
    carries_a_dict_and_collects_nothing, reads_from_outside, nested, one_after_another, masks_in_the_step,
    indexes_by_what_it_carries, length_depends_on_data, width_depends_on_data, writes_to_its_own_tensors,
    result_is_written_afterwards,
]  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_one_program_serves_every_length_as_uncompiled_code_does(program, kind):
    fast = anyshape.compile(lambda x: program(anyshape.scan, x))
    for shape in SHAPES:
        x = torch.randn(shape, dtype=torch.float64)
        expected = program(loop, x)
        assert_close(fast(KINDS[kind](x)), expected)
        assert_close(program(anyshape.scan, KINDS[kind](x)), expected)
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


@torch.no_grad()
def test_a_step_sees_the_present_weights_of_a_cell():
    cell = nn.GRUCell(4, 6)

    def run(scan, x):
        return scan(lambda hidden, row: (cell(row, hidden),) * 2, x.new_zeros(x.shape[1], 6), x)

    fast = anyshape.compile(lambda x: run(anyshape.scan, x))
    for length, batch in (2, 2), (1, 1), (9, 0), (30, 17):
        x = torch.randn(length, batch, 4)
        assert_close(fast(x), run(loop, x))
        cell.weight_hh.neg_()
    assert len(fast.programs) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_no_steps_and_unequal_lengths_are_refused_and_the_next_call_works(kind):
    def function(x, y):
        return anyshape.scan(lambda total, pair: (total + pair[0] * pair[1], None), x.sum() * 0, (x, y))[0]

    def call(function, *lengths):
        return function(*(KINDS[kind](torch.ones(length)) for length in lengths))

    for one in function, anyshape.compile(function):
        for _ in "before there is a program", "and after":
            with pytest.raises(anyshape.ShapeError, match="at least one step"):
                call(one, 0, 0)
            with pytest.raises(anyshape.ShapeError, match="one length"):
                call(one, 2, 3)
            assert call(one, 4, 4) == 4


@pytest.mark.parametrize(("strict", "writes"), [(True, 0), (False, 1)])
def test_a_failure_in_a_late_step_leaves_eagers_writes_or_none_if_strict(strict, writes):
    def step(total, item):
        anyshape.check(item.item() >= 0, "a count is negative")
        return total + item, total

    @anyshape.compile(strict=strict)
    def function(counts, log):
        log += 1
        return anyshape.scan(step, counts[0] * 0, counts)[1]

    log = torch.zeros(2)
    with raises_saying(anyshape.ShapeError, "a count is negative"):
        function(torch.tensor([1, 2, -3, 4]), log)
    assert log.tolist() == [writes] * 2
    assert function(torch.tensor([1, 2, 3]), log).tolist() == [0, 1, 3] and log.tolist() == [writes + 1] * 2


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda total, row: (torch.cat([total, row]), None), "must keep what it carries"),
        (lambda total, row: (total.double(), None), "must keep what it carries"),
        (lambda total, row: ((total, row), None), "took 1 tensors to carry, and gave 2"),
        (lambda total, row: total + row, "must return a pair"),
        (lambda total, row: (total, 1), "only tensors"),
        (lambda total, row: (total, row[row > 0]), "one shape in every step"),
        (lambda total, row: (total.add_(row), None), "cannot write to what it is given"),
        (lambda total, row: (total, row.zero_()), "cannot write to what it is given"),
    ],
)
def test_a_step_that_cannot_be_one_loop_is_refused_by_name_or_runs_in_python(step, cause):
    def function(x):
        return anyshape.scan(step, x[0] * 0, x)

    x = torch.arange(-2.0, 10).view(3, 4)
    with raises_saying(anyshape.Error, cause):
        anyshape.compile(function, strict=True)(x.clone())
    try:
        function(x.clone())
    except (RuntimeError, TypeError) as error:
        with warnings.catch_warnings(action="ignore"), pytest.raises(type(error)):
            anyshape.compile(function)(x)
    else:
        assert_gives_eagers_result(function, x)


def test_a_tensor_leaves_a_step_by_the_side_only_in_python():
    def function(x):
        seen = []
        anyshape.scan(lambda total, row: (total, seen.append(row * 2)), x[0], x)
        return seen[-1]

    with pytest.raises(anyshape.UnsupportedError, match="made in a step of scan"):
        anyshape.compile(function, strict=True)(np.ones((3, 2)))
    assert_gives_eagers_result(function, np.arange(6.0).reshape(3, 2))


@pytest.mark.parametrize("use", [lambda x, n: x * n, lambda x, n: x[:n], lambda x, n: n])
def test_a_size_leaves_a_step_by_the_side_only_in_python(use):
    def function(x):
        seen = []
        anyshape.scan(lambda total, row: (total, seen.append(len(row[row > 0]))), x[0], x)
        return use(x, seen[0])

    with pytest.raises(anyshape.UnsupportedError, match="in a step of scan"):
        anyshape.compile(function, strict=True)(torch.ones(3, 2))
    assert_gives_eagers_result(function, torch.arange(6.0).view(3, 2))
