"""Writes between a forward and its backward, slices of one file, views, and infinite elements."""

import itertools
import math

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from behaviour.comparing import like_eager
from torch import nn

import anyshape
from anyshape.frontends.torch import weight_guards


@like_eager
def test_a_write_to_an_argument_reaches_only_what_eager_does_not_save(compile):
    weight = torch.rand(4, requires_grad=True)
    steps = [
        lambda x: (x.sin() + x.cos() + x * x * x) * weight,
        lambda x: F.gelu(x) * weight,
        lambda x: F.rms_norm(x, [4], weight),
        lambda x: x.relu() + x.tan() + x.reciprocal() + x.rsqrt() + x * x,
        lambda x: F.max_pool1d(x, 2),
    ]
    fast, found = compile(lambda xs: sum(step(x).sum() for step, x in zip(steps, xs, strict=True))), []
    for rows in 3, 5:  # The first backward repeats its forward.
        xs = [(torch.rand(rows, 4) + 0.2).requires_grad_() for _ in steps]
        loss = fast(xs)
        for x in xs:
            x.data.mul_(-2)
        found.append(torch.autograd.grad(loss, [*xs, weight]))
    return found


@pytest.mark.parametrize("when", ["before", "after", "each time"])
def test_a_write_through_another_slice_of_a_mapped_file_is_seen(when, tmp_path, monkeypatch):
    model, x = nn.Linear(48, 48).requires_grad_(False), torch.ones(2, 48)
    safetensors.torch.save_file(model.state_dict() | {"unused": torch.ones(3)}, tmp_path / "weights")
    with safetensors.safe_open(tmp_path / "weights", "pt") as file:
        model.weight.data, _unused = file.get_tensor("weight"), file.get_tensor("unused")
        held = [file.get_tensor("weight")] if when == "before" else []
        fast = anyshape.compile(model)
        fast(x)
        held += [file.get_tensor("weight")] if when == "after" else []
        for _ in range(2):
            fast(x)
            (held[0] if held else file.get_tensor("weight"))[5, 7] += 1
            torch.testing.assert_close(fast(x), model(x))
        held.clear()
        fast(x)
        monkeypatch.setattr(weight_guards, "digest_of_memory", None)  # Now nothing is hashed.
        torch.testing.assert_close(fast(x), model(x))
        assert fast.eager_calls == 0


@like_eager
def test_a_lazy_clone_of_a_packed_weight(compile):
    model, x, found = nn.Linear(48, 48).requires_grad_(False), torch.ones(2, 48), []
    fast = compile(model)
    for clone in torch._lazy_clone, torch.Tensor._lazy_clone:
        fast(x)
        before = clone(model.weight)
        fast(x)
        model.weight.data[5, 7] += 1
        found += [before, fast(x)]
    return found


@like_eager
def test_a_view_made_under_no_grad_requires_grad_and_passes_none(compile):
    weight = torch.ones(3, 2, requires_grad=True)

    def step(x):
        hidden = x * 2
        with torch.no_grad():
            views = [x[0], weight.T, hidden.reshape(-1), hidden[1].detach(), x.T.reshape(-1), x.detach().T]
        return views, [view.requires_grad for view in views], views[0][1:], views[2] * 3, views[1].sum() + x.sum()

    fast, x = compile(step), torch.rand(2, 3, requires_grad=True)
    results = fast(x)
    gradients = torch.autograd.grad(sum(y.sum() for y in results[2:]), [x, weight], allow_unused=True)
    with torch.no_grad():
        flags = [(fast(x)[1], weight.requires_grad_(False))[0] for _ in range(2)]
    assert getattr(fast, "eager_calls", 0) == 0
    return results[1], [y.requires_grad for y in (*results[0], *results[2:])], gradients, flags


VIEWS = [
    lambda x: (x * 2).transpose(0, 1).view(-1),
    lambda x: (x.transpose(0, 1) * 2).view(-1, 4),
    lambda x: F.linear(x, torch.ones(4, 4))[:, :, :2].view(len(x), -1),
    lambda x: (x + 1).unflatten(2, (2, 2)).transpose(1, 2).view(len(x), -1, 2),
    lambda x: (x + 1)[:, None].expand(-1, 3, -1, -1).view(-1),
]


@like_eager
def test_view_raises_where_eagers_strides_forbid_it(compile):
    def outcome(fast, x):
        try:
            return fast(x)
        except RuntimeError as error:
            return str(error)

    inputs = torch.rand(1, 1, 4), torch.rand(2, 3, 4)
    found = [[outcome(fast, x) for x in inputs] for fast in map(compile, VIEWS[:2])]
    found += [outcome(compile(view), inputs[1]) for view in VIEWS[2:]]
    return found, compile(VIEWS[1])(torch.rand(3, 2, 4).transpose(0, 1))


def test_a_view_that_eager_allows_costs_no_guard():
    fast = anyshape.compile(
        lambda x: ((x * 2)[:, 1:].view(len(x), -1), (x.mT * 2).mT.view(-1), x[..., :2].view(-1, 2)), strict=True
    )
    for shape in (2, 3, 4), (1, 2, 4):
        fast(torch.ones(shape))
    assert len(fast.programs) == 1


@like_eager
def test_gradients_at_infinite_elements(compile):
    rows = torch.tensor(list(itertools.product([0, -1.5, 2, math.inf, -math.inf, math.nan], repeat=4)))
    without_zeros = rows[(rows != 0).all(1)]
    fast, found = compile(lambda a, b, c: (a.prod(1), b.cumprod(1), c.logcumsumexp(1))), []
    for x in rows, without_zeros:
        leaves = [x.clone().requires_grad_() for _ in range(3)]
        results = fast(*leaves)
        found.append(torch.autograd.grad(results, leaves, [torch.rand_like(y) - 0.3 for y in results]))
    return found
