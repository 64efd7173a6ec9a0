"""Code that stores to attributes, containers and globals."""

import copy

import pytest
import torch
from support import assert_close, traces_of
from torch import nn

import anyshape

LAST = None


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.step, self.last = step, None

    def forward(self, x):
        return self.step(self, self.linear(x))


def remember(self, y):
    self.last = y
    return y + 1


def accumulate(self, y):
    self.total = self.total + y.sum(0)
    return y * self.total


def grow(self, y):
    self.last = y if self.last is None else torch.cat([self.last, y])
    return self.last.sum(0), self.last.shape[0]


def recur(self, y):
    first, second = self.last or (self.total, self.total)
    self.last = second + y.mean(0), first
    return first * 2


def use_old_size(self, y):
    rows = 0 if self.last is None else self.last.shape[0]
    self.last = y
    return y + rows


def return_old_size(self, y):
    rows = 0 if self.last is None else self.last.shape[0]
    self.last = y
    return y, rows


def branch_on_old_size(self, y):
    was_long = self.last is not None and self.last.shape[0] > 2
    self.last = y
    return -y if was_long else y


def swap(self, y):
    self.total, self.last = y[0] if self.last is None else self.last, self.total
    return y + self.total


def fill_once(self, y):
    if self.last is None:
        self.last = self.linear.weight.t() * 2
    return y @ self.last


def run_both(fast, twin, lengths):
    for length in lengths:
        x = torch.randn(length, 4)
        with torch.no_grad():
            assert_close(fast(x), twin(x))
        assert_close((fast.last, fast.total), (twin.last, twin.total))


def pair(step):
    twin = Stateful(step)
    return anyshape.compile(copy.deepcopy(twin)), twin


@pytest.mark.parametrize(
    "step", [remember, accumulate, grow, recur, use_old_size, return_old_size, branch_on_old_size, swap, fill_once]
)
def test_rebound_attributes_are_replayed_with_no_new_trace(step):
    fast, twin = pair(step)
    run_both(fast, twin, [2, 3, 1, 4, 2])
    traces = traces_of(fast)
    fast.total.add_(1), twin.total.add_(1)
    run_both(fast, twin, [5, 1, 2])
    run_both(fast, twin, [1, 2, 7, 3] * 10)
    assert (traces_of(fast), fast.eager_calls) == (traces, 0)


def test_an_attribute_that_is_only_written_costs_no_second_program():
    fast, twin = pair(remember)
    run_both(fast, twin, [2, 3, 1, 4, 2])
    assert len(fast.programs) == 1


def test_the_caller_may_replace_carried_state():
    fast, twin = pair(grow)
    for value in None, None, torch.ones(7, 4), torch.ones(1, 4, dtype=torch.float16), None:
        fast.last = twin.last = value
        run_both(fast, twin, [2, 3, 1])
    assert fast.eager_calls == 0


def test_other_attributes_are_still_watched_beside_carried_ones():
    fast, twin = pair(remember)
    run_both(fast, twin, [2, 3, 1, 4])
    fast.step = twin.step = accumulate
    run_both(fast, twin, [2, 3, 1, 4])


def test_a_failed_call_leaves_carried_state_as_it_was():
    fast, twin = pair(grow)
    run_both(fast, twin, [2, 3, 1, 4])
    for bad in torch.ones(2, 5), torch.ones(2, 2, 4):
        with torch.no_grad(), pytest.raises(anyshape.ShapeError):
            fast(bad)
        run_both(fast, twin, [2])


@pytest.mark.parametrize("clears", [False, True])
def test_hooks_fill_a_dict_at_every_call(clears):
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), {}
    for position, layer in enumerate(model):
        layer.register_forward_hook(lambda module, args, out, key=position: seen.update({key: out.detach()}))
    fast = anyshape.compile(model)
    for length in range(40):
        x = torch.randn(length, 4)
        if clears:
            seen.clear()
        result = fast(x)
        assert_close(seen, {0: model[0].forward(x), 1: result})
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_a_global_and_a_cell_are_carried():
    total = torch.zeros(2)

    @anyshape.compile
    def function(x):
        global LAST
        nonlocal total
        LAST, total = x * 2, total + x

    for k in range(1, 41):
        function(torch.full((2,), float(k)))
        assert (LAST[0], total[0]) == (2 * k, k * (k + 1) / 2)
    assert function.eager_calls == 0


def test_a_counter_and_a_history_are_replayed():
    class Logging(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.history = 0, []

        def forward(self, x):
            self.calls += 1
            self.history.append(x * 2)
            return x + 1

    fast = anyshape.compile(Logging(), max_programs=1)
    for k in range(8):
        assert_close(fast(torch.tensor(k)), torch.tensor(k + 1))
    assert (traces_of(fast), fast.eager_calls) == (1, 0)
    assert (fast.calls, [int(x) for x in fast.history]) == (8, list(range(0, 16, 2)))


def test_state_that_cannot_be_carried_stays_right_and_warns():
    def function(x, history):
        history.append(x * 2)
        return sum(history)

    ours, theirs = [], []
    fast = anyshape.compile(lambda x: function(x, ours))
    with pytest.warns(RuntimeWarning, match="traced again at every call"):
        for x in torch.randn(12, 3):
            assert_close([fast(x), ours], [function(x, theirs), theirs])
    assert traces_of(fast) + fast.eager_calls == 12 and traces_of(fast) <= 7


def test_an_append_happens_once_at_every_call():
    runs = []
    fast = anyshape.compile(lambda x: runs.append(1) or x.relu())
    for shape in [1], [2, 2], [3], [1, 4], [2]:
        fast(torch.ones(shape))
    assert (len(runs), traces_of(fast), fast.eager_calls) == (5, 2, 0)


def test_a_failed_trace_leaves_the_model_usable():
    def fail_on_matrices(self, y):
        self.last, self.total, self.extra = y, y, y
        return y.numpy() if y.ndim == 2 else y

    model = Stateful(fail_on_matrices)
    fast, total = anyshape.compile(model, strict=True), model.total
    with pytest.raises(anyshape.DataDependentError):
        fast(torch.ones(2, 4))
    assert model.last is None and model.total is total and not hasattr(model, "extra")
    assert "len" not in globals() and torch.is_grad_enabled()
    assert_close(fast(torch.ones(4)), model(torch.ones(4)))
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="numpy"):
        result = anyshape.compile(model)(x := torch.ones(2, 4))
    assert_close([result, model.last, model.total, model.extra], [model.linear(x)] * 4)
