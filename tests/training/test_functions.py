"""Custom autograd functions and checkpoints, inside compiled code and around it."""

import inspect
import types

import pytest
import torch
from support import raises_saying
from torch import nn
from torch.utils.checkpoint import checkpoint
from training.comparing import assert_same_gradients, saved_bytes, variable

import anyshape

SETTINGS = types.SimpleNamespace(strength=1.0, calls=0)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.5, 0.5)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * -SETTINGS.strength


class Several(torch.autograd.Function):
    @staticmethod
    def forward(x, weight, scale):
        return x * weight, x.exp(), x.sin(), x.argmax(), "a note"

    @staticmethod
    def setup_context(context, inputs, outputs):
        x, weight, context.scale = inputs
        context.save_for_backward(x, weight, outputs[1])
        context.mark_non_differentiable(outputs[2])
        context.rows, context.extra = x.shape[0], {"signs": x.sign()}

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, first, second, *_):
        x, weight, exponential = context.saved_tensors
        of_x = first * weight * context.scale + (second + 1) * exponential * context.extra["signs"]
        return of_x / context.rows, first * x if context.needs_input_grad[1] else None, None


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return gradient * 5


class BySize(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x + 1

    @staticmethod
    def backward(context, gradient):
        return gradient * (2 if len(gradient) > 3 else 3)


bound_early = StraightThrough.apply


@pytest.mark.xfail(inspect.isbuiltin(bound_early), reason="it is C++ from 2.14 on", raises=anyshape.UnsupportedError)
def test_apply_may_have_been_bound_to_a_name_before_anything_was_compiled():
    assert_same_gradients(lambda x: bound_early(x) * x, (variable(2, 3),))


def test_a_function_that_cannot_be_seen_is_refused_even_if_its_result_comes_from_a_mask():
    from anyshape.frontends.torch.private import native_apply  # Not before `bound_early` is.

    fast = anyshape.compile(lambda x: native_apply(StraightThrough, x) * x, strict=True)
    with pytest.raises(anyshape.UnsupportedError, match="written in C"):
        fast(variable(2, 3)).sum().backward()


def test_custom_functions_keep_their_own_backward():
    weight = variable(3)

    def function(x, scale):
        product, exponential, constant, place, _ = Several.apply(x, weight, scale)
        hidden = x * 3
        InPlace.apply(hidden)
        only_first = Several.apply(x.cos(), weight.detach(), 2)[0]
        rounded, reversal = StraightThrough.apply(x), Reversal.apply(x)
        return rounded * x, reversal.sin(), product + exponential, constant, place, hidden, only_first

    fast = assert_same_gradients(function, (variable(2, 3), 0.5), (variable(5, 3), 4.0), parameters=[weight])
    assert len(fast.programs) == 1


def test_a_backward_may_branch_on_sizes():
    assert_same_gradients(BySize.apply, (variable(2),), (variable(5),), (variable(3),))


def test_a_backward_reads_state_as_it_is_when_it_runs(monkeypatch):
    fast, x = anyshape.compile(lambda x: Reversal.apply(x)), variable(2)
    for strength in 1.0, 3.0:
        result = fast(x).sum()
        monkeypatch.setattr(SETTINGS, "strength", strength)
        assert torch.autograd.grad(result, x)[0].tolist() == [-strength] * 2


def test_a_backward_with_a_side_effect_is_refused():
    class Counting(BySize):
        @staticmethod
        def backward(context, gradient):
            SETTINGS.calls += 1
            return gradient

    with raises_saying(anyshape.UnsupportedError, "calls"):
        anyshape.compile(Counting.apply, strict=True)(variable(2)).sum().backward()
    assert SETTINGS.calls == 0


@pytest.mark.parametrize(("answer", "cause"), [(lambda g: (g, g), "1 gradients"), (lambda g: g[:1], "does not fit")])
def test_a_wrong_gradient_is_reported(answer, cause):
    class Wrong(BySize):
        backward = staticmethod(lambda context, gradient: answer(gradient))

    with raises_saying(RuntimeError, cause):
        anyshape.compile(Wrong.apply)(variable(3)).sum().backward()


def blocks():
    return [nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 256), nn.Linear(256, 8)).double() for _ in "ab"]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_inside_saves_only_its_arguments(is_reentrant):
    first, second = blocks()
    parameters = [*first.parameters(), *second.parameters()]
    fast = anyshape.compile(
        lambda x: checkpoint(second, checkpoint(first, x, use_reentrant=is_reentrant), use_reentrant=is_reentrant)
    )
    calls = (variable(3, 8),), (variable(10, 8),)
    assert_same_gradients(lambda x: second(first(x)), *calls, parameters=parameters, fast=fast)
    assert saved_bytes(fast, *calls[1]) == 2 * calls[1][0].nbytes


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_draws_the_same_mask_again(is_reentrant):
    fast, plain = anyshape.compile(nn.Sequential(nn.Tanh(), nn.Dropout())), anyshape.compile(torch.exp)
    x, found = variable(50), []
    for run in (
        lambda x: checkpoint(lambda x: plain(fast(x)).sin(), x, use_reentrant=is_reentrant),
        lambda x: plain(fast(x)).sin(),
    ):
        torch.manual_seed(3)
        run(x).sum().backward()
        found.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*found)
