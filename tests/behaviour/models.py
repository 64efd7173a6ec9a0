"""The small models, inputs and routines that the cases share."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))


def rows(count=4):
    return torch.randn(count, 16)


def around(compile, model, change, x=None):
    """The results of a call before a change to the model, and of one after it."""
    fast, x = compile(model), rows() if x is None else x
    with torch.no_grad():
        before = fast(x)
    change(model)
    with torch.no_grad():
        return before, fast(x)


def raised(call, *args):
    """The result, or a note that the call raised."""
    try:
        return call(*args)
    except Exception:
        return "raised"


def grads(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def train(compile, model, x=None, steps=3, **options):
    """The losses and the final state after a few steps of SGD."""
    fast, x, losses = compile(model), rows() if x is None else x, []
    optimiser = torch.optim.SGD(model.parameters(), 0.05, **options)
    for _ in range(steps):
        loss = fast(x).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    with torch.no_grad():
        return losses, fast(x), dict(model.state_dict())


def fixed(*shape, grad=False):
    """The same numbers for the same shape, whatever was drawn before."""
    generator = torch.Generator().manual_seed(sum((i + 3) * n for i, n in enumerate(shape)))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


def small_mlp(width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 12), nn.Tanh(), nn.Linear(12, 3))


def thrice(function, *args):
    return [function(*(args or [rows()])) for _ in range(3)]
