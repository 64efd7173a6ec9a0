"""A call with gradients on works. Backward through it raises, and never leaves the compiled part out in silence."""

import pytest
import torch
from support import assert_close
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import anyshape


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x > 0).float()

    @staticmethod
    def backward(context, gradient):
        return gradient


def without_grad(x):
    with torch.no_grad():
        return x * 2


def assigned(x):
    out = torch.zeros(2, 3)
    out[0] = x
    return out


def written_through_a_view(x):
    out = torch.zeros(2, 3)
    other_view, detached = out.t(), out.detach()
    out[0].add_(x)
    return out, other_view, detached


CASES = {
    "arithmetic": lambda x: (x * 2, x.sum(), x.view(1, 3)),
    "custom function": StraightThrough.apply,
    "item assignment": assigned,
    "write through a view": written_through_a_view,
    "in place": lambda x: torch.ones(3).mul_(x),
    "checkpoint": lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
    "no_grad": without_grad,
    "detach": lambda x: (x.detach() * 2, x.data + 1, (x * 2).detach_(), x * 3),
    "not differentiable": lambda x: (x.argmax(), (x > 0).float(), torch.zeros_like(x), x.new_ones(2)),
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_backward_raises_exactly_where_eager_has_a_gradient(function):
    x = torch.randn(3, requires_grad=True)
    results, expected = (
        out if isinstance(out, tuple) else (out,) for out in (anyshape.compile(function)(x), function(x))
    )
    assert_close(results, expected)
    assert [result.requires_grad for result in results] == [result.requires_grad for result in expected]
    for result in results:
        if result.requires_grad:
            with pytest.raises(anyshape.UnsupportedError, match="backward"):
                torch.autograd.grad(result.sum() + x.sum(), x, retain_graph=True)


def test_grad_mode_and_frozen_weights_are_followed():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    fast = anyshape.compile(model)
    for trains in False, True, False:
        model.requires_grad_(trains)
        for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
            with mode():
                assert fast(x).requires_grad == model(x).requires_grad
    assert len(fast.programs) == 1


def test_a_head_trains_on_a_frozen_compiled_body():
    body, head, x = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1), torch.randn(2, 3)
    ours, eager = (torch.autograd.grad(head(model(x)).sum(), head.weight) for model in (anyshape.compile(body), body))
    assert_close(ours, eager)


def test_forward_mode_is_refused():
    fast, x = anyshape.compile(torch.sin), torch.randn(3)
    fast(x)
    with forward_ad.dual_level(), pytest.raises(anyshape.UnsupportedError, match="forward-mode"):
        fast(forward_ad.make_dual(x, x))
