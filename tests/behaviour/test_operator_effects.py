"""The Python of a library's or a user's operator runs once for each call, however often the call is started again."""

import itertools

import pytest
import torch
from behaviour.comparing import like_eager
from torch import nn

import anyshape

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
_numbers = itertools.count()


def logged(log, kernel=lambda x: x * 2, mutates=()):
    def operator(x: torch.Tensor) -> torch.Tensor:
        log.append(list(x.shape))
        return kernel(x)

    return torch.library.custom_op(f"effects::logged{next(_numbers)}", operator, mutates_args=mutates)


@like_eager
def test_a_call_that_is_traced_twice_or_takes_another_branch(compile):
    log, state = [], nn.Module()
    double, state.last = logged(log), torch.zeros(())

    def step(x):
        y = double(double(x))
        state.last = state.last + y.sum()
        return double(y + 1) if y.sum() > 0 else y

    fast = compile(step)
    results = [(fast(torch.full((n,), sign)), len(log)) for n, sign in [(2, 1.0), (3, -1.0), (4, 1.0), (2, -1.0)]]
    assert getattr(fast, "eager_calls", 0) == 0
    return results, log, state.last


@like_eager
def test_a_call_that_ends_in_python(compile):
    log = []
    add, double = logged(log, lambda x: x.add_(1) * 2, ["x"]), logged(log)

    class Part(nn.Module):
        def forward(self, x):
            return double(x) + 1

    part = Part()

    def step(x):
        y = part(add(x))
        return y + y.numpy().sum()

    fast = compile(step)
    return [(fast(x), x) for x in (torch.ones(2), torch.ones(3))], log


@like_eager
def test_a_call_that_raises_or_bails_out(compile):
    log, seen = [], []
    checked = logged(log, lambda x: x[: int(x[0])].clone() if x[0] > 0 else int("bad"))
    fast = compile(lambda x, at: checked(x).squeeze()[at])
    for first, at in (-1, 0), (2, 1), (-1, 0), (2, 5), (3, 2):
        try:
            seen.append(fast(torch.full((4,), float(first)), torch.tensor([at])))
        except (ValueError, IndexError) as error:
            seen.append(isinstance(error, IndexError))
        seen.append(len(log))
    return seen


@like_eager
def test_a_backward_does_not_run_the_forward_again(compile):
    log = []
    noisy = logged(log, lambda x: x * torch.rand_like(x))
    noisy.register_autograd(
        lambda ctx, g: (log.append("backward"), g * ctx.saved_tensors[0])[1],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    fast = compile(lambda x: noisy(noisy(x.sin()).exp()).sum())
    gradients = [torch.autograd.grad(fast(x), x) for x in (torch.ones(n, requires_grad=True) for n in (2, 3))]
    assert getattr(fast, "eager_calls", 0) == 0
    return gradients, log, torch.rand(2)


def test_python_takes_no_result_that_came_from_other_random_numbers():
    double = logged([])

    def step(x):
        noise = torch.rand_like(x)
        return double(noise).numpy() - 2 * noise.numpy()

    assert not anyshape.compile(step)(torch.ones(8)).any()


def test_a_branch_that_is_not_taken_has_no_effect():
    double = logged(log := [])
    double.register_fake(torch.empty_like)
    fast = anyshape.compile(lambda x: torch.cond(x.sum() > 0, lambda: double(x).sum(), lambda: x.sum()))
    assert [(fast(torch.full((2,), x)), len(log)) for x in (-1.0, 1.0)] == [(-2, 0), (4, 1)]
    assert fast.eager_calls == 0


@pytest.mark.parametrize("has_meta", [False, True])
def test_an_operator_of_ours(define, has_meta):
    log, add = [], define("effects::add(Tensor(a!) x) -> Tensor")
    add.register("CPU", lambda x: (log.append(1), x.add_(1) * 2)[1])
    if has_meta:
        add.register("Meta", lambda x: x.new_empty(x.shape))
    for step in (lambda x: 1 if add(x).sum() > 0 else 0), (lambda x: add(x).numpy().size // 2):
        fast = anyshape.compile(step)
        for _ in range(2):
            log.clear()
            assert (fast(x := torch.ones(2)), x.tolist(), log) == (1, [2, 2], [1])
