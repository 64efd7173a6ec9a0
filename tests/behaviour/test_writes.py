"""Writes to arguments, buffers, results and the containers that the caller passed."""

import torch
from behaviour.comparing import like_eager
from behaviour.models import fixed, rows, small_mlp
from torch import nn


@like_eager
def test_result_resize(compile):
    """The caller uses a result as an out= buffer of a larger size."""
    y = compile(lambda x: x + 1)(rows())
    return y.resize_(8, 16)[:4]


@like_eager
def test_appends_to_passed_list(compile):
    """The function appends its features to a list that it was passed."""

    def f(x, features):
        features.append(x.relu())
        return x + 1

    features = []
    return compile(f)(rows(), features), features


@like_eager
def test_fills_passed_dict(compile):
    """The function adds its prediction to the batch dict that it was passed, as sentence-transformers' modules do."""

    def f(batch):
        batch["out"] = batch["x"].relu()
        return batch

    return compile(f)({"x": rows()})


@like_eager
def test_shape_inplace_arg(compile):
    """The code calls unsqueeze_ on its argument."""
    x = rows()
    return compile(lambda x: x.unsqueeze_(0) * 2)(x), x


@like_eager
def test_slot_of_a_buffer_chosen_outside(compile):
    """An attribute is pointed at another row of a buffer before each call, and the call writes to it."""

    class Slots(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(4, 3))
            self.row = self.table[0]

        def forward(self, x):
            self.row.add_(x.sum(0))
            return self.table.sum(0)

    model, seen = Slots(), []
    fast = compile(model)
    for slot, n in (0, 2), (2, 5), (1, 1), (2, 3):
        model.row = model.table[slot]
        seen.append(fast(fixed(n, 3)))
    return seen, model.table


@like_eager
def test_window_of_a_written_argument(compile):
    """One argument is a shifted window of another, which is written first."""

    def step(whole, window):
        whole.mul_(3)
        window.sub_(1)
        return window[-1], whole.sum(0)

    fast, seen = compile(step), []
    for n, start in (4, 1), (7, 3), (7, 0), (5, 4):
        whole = fixed(n, 3)
        seen.append(([t.clone() for t in fast(whole, whole[start:])], whole))
    return seen


@like_eager
def test_optimiser_step_under_a_schedule(compile):
    """AdamW's own step is compiled, while a scheduler moves its rate and its first beta."""
    model = small_mlp()
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=8)
    step = compile(lambda: optimiser.step())
    for n in range(1, 6):
        model(fixed(n, 6)).square().mean().backward()
        step()
        schedule.step()
        optimiser.zero_grad()
    return dict(model.state_dict())


@like_eager
def test_custom_operator_writes_to_a_column(compile):
    """A library operator changes a strided view of an argument, between two reads of it."""

    @torch.library.custom_op("reports::running_total", mutates_args={"x"})
    def running_total(x: torch.Tensor) -> None:
        x.copy_(x.cumsum(0))

    def step(table):
        before = table.sum(0)
        running_total(table[:, 1])
        running_total(table.T[2, 1:])
        return before, table.sum(0)

    fast = compile(step)
    return [(fast(table), table) for table in (fixed(3, 4), fixed(7, 4), fixed(4, 5).T)]
