"""Sizes that only the data can give: one program serves counts of none, one, some and all."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_follows_eager, assert_gives_eagers_result

import anyshape

WEIGHT = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))


def assign(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def add_in_place(x, m):
    x[m] += 1
    return x[m]


MASKS = {
    "one mask, two tensors": lambda x, m: x[m] * x[:, :1][m] + x[m].sum(),
    "equal masks": lambda x, m: x[x[:, 0] > 0] + (x * 2)[x[:, 0] > 0],
    "counts that may broadcast": lambda x, m: x[m] + x[x[:, 0] > 0],
    "against a backed size": lambda x, m: x[m] - x,
    "twice over": lambda x, m: (y := x[m])[y[:, 1] > 0].flatten(),
    "every axis": lambda x, m: (x[x > 0], (x > 0).nonzero(), torch.where(x < 0)),
    "an inner axis": lambda x, m: (x.T[:, m], x[None, m, 1:]),
    "joined": lambda x, m: torch.cat([x[m], x[~m]]) + x,
    "linear and norms": lambda x, m: F.layer_norm(F.linear(x[m], WEIGHT), (5,)).softmax(0),
    "products": lambda x, m: (x[m] @ x[~m].T, x[m].T @ x[m]),
    "attention": lambda x, m: F.scaled_dot_product_attention(x[None], x[m][None], x[m][None]),
    "reductions": lambda x, m: (x[m].mean(0), x[m].sum(), x[m].logsumexp(0), (x[m] > 0).any(), x[m].cumsum(0)),
    "a maximum needs one": lambda x, m: x[m].amax(0),
    "the first needs one": lambda x, m: x[m][0] + x[m][-1],
    "slices": lambda x, m: (x[m][1:] - x[m][:-1], x[m][-2:], x[m][::2], x[m][:3], x[: len(x[m]) - 1]),
    "reshapes": lambda x, m: (x[m].view(-1), x[m].reshape(-1, 3, 1), x[m].T.flatten(), x[m].unsqueeze(0).squeeze(0)),
    "pairs need an even count": lambda x, m: x[m].view(-1, 2, 3),
    "padded back": lambda x, m: F.pad(x[m], (0, 0, 0, len(x) - len(x[m]))) + x,
    "repeated and rolled": lambda x, m: (x[m].repeat(2, 1), x[m].roll(1, 0), x[m].flip(0), x[0:1].expand(len(x[m]), 3)),
    "as a number": lambda x, m: (x * len(x[m]), x / (x[m].numel() + 1), x[m].shape[0], len(x[m]) > 1, len(x[m]) / 2),
    "factories": lambda x, m: (torch.arange(len(x[m])), torch.eye(len(x[m])), torch.tensor([len(x[m]), len(x)])),
    "assigned": lambda x, m: (assign(x, m, -x[m]), assign(x, m, x.sum(0)), assign(x, (m, 1), 5)),
    "assigned from another count": lambda x, m: assign(x, m, x[x[:, 0] > 0]),
    "in place": add_in_place,
    "scattered back": lambda x, m: torch.zeros_like(x).index_add(0, m.nonzero()[:, 0], x[m].tanh()),
    "losses": lambda x, m: F.cross_entropy(x[m], x[m].argmax(1), reduction="sum"),
    "convolved": lambda x, m: F.conv1d(F.pad(x[m].T[None], (1, 1)), WEIGHT[..., None].expand(5, 3, 2)),
}


def masked_calls():
    for rows, hits in (6, 3), (6, 0), (5, 1), (4, 4), (1, 1), (37, 20), (0, 0), (2, 1):
        x, m = torch.randn(rows, 3), torch.randperm(rows) < hits
        yield x, m
        yield torch.where(m[:, None], x.abs(), -x.abs()), m


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_keeps_any_number_of_rows(name):
    assert_follows_eager(MASKS[name], masked_calls())


ITEMS = {
    "slices": lambda x, t: (
        x[: t.item()],
        x[t.item() :],
        x[t.item() : 2 * t.item()],
        x[-t.item() :],
        x[:t],
        x[t - 1 : t],
    ),
    "an index": lambda x, t: (x[t.item()], x[t], x.select(0, int(t))),
    "narrow": lambda x, t: x.narrow(0, t.item(), 2),
    "factories": lambda x, t: (torch.zeros(t.item(), 2), torch.arange(t.item()), torch.ones(t), torch.arange(t)),
    "split": lambda x, t: x.split([t.item(), len(x) - t.item()]),
    "view": lambda x, t: x.view(t.item(), -1),
    "arithmetic": lambda x, t: (
        x * (t.item() // 2) + t.item() % 3,
        abs(t.item()),
        max(t.item(), 1),
        min(len(x), int(t)),
    ),
    "division": lambda x, t: x[: 12 // t.item()],
    "pad and roll": lambda x, t: (F.pad(x.T, (t.item(), 0)), x.roll(t.item(), 0), x.tril(t.item())),
    "floats": lambda x, t: (x / (x.sum().item() + 100), x.clamp(max=float(t) / 2), torch.full((2,), t.item() * 0.5)),
    "rounded": lambda x, t: x[: int(t.item() * 0.7)],
    "a root": lambda x, t: x * t.item() ** 0.5 if anyshape.check(t.item() >= 0) is None else None,
    "bools": lambda x, t: ((t > 0).item(), x * ((t > 0).item() + 1), (t > 0).item() & (t < 3).item()),
    "lists": lambda x, t: (torch.stack([t, t + 1]).view(1, 2).tolist(), sum(torch.stack([t, t]).tolist())),
    "one hot": lambda x, t: F.one_hot(torch.stack([t, t * 0])),
}


@pytest.mark.parametrize("name", ITEMS)
def test_a_value_read_from_a_tensor_may_be_anything(name):
    calls = [
        (torch.randn(n, 3), torch.tensor(t)) for n, t in [(6, 2), (6, 0), (6, 1), (6, -2), (4, 4), (3, 9), (5, -9)]
    ]
    assert_follows_eager(ITEMS[name], calls)


@pytest.mark.parametrize("convert", [np.asarray, anyshape.tensor], ids=["numpy", "anyshape"])
def test_arrays_and_our_own_tensors_do_the_same(convert):
    def function(x, m):
        return x[m] * 2, x[: m.sum().item()], x[x > 0].sum(), m.sum().tolist()

    assert_follows_eager(function, [(convert(x.numpy()), convert(m.numpy())) for x, m in masked_calls()])


@pytest.mark.parametrize("other", [lambda x: x[x > 0], lambda x: x[x == x.max()], lambda x: x.sum()[None]])
def test_gradients_flow_through_masks_and_undecided_broadcasts(other):
    def loss(x):
        return (x[x > 0].sin() * other(x)).sum()

    fast = anyshape.compile(anyshape.grad(loss))
    for size in 7, 1, 30:
        x = torch.randn(size, dtype=torch.float64).requires_grad_()
        assert_close([fast(anyshape.tensor(x.detach()))], torch.autograd.grad(loss(x), x))
    assert len(fast.programs) == 1


def test_a_weight_that_is_read_follows_its_changes():
    length = torch.tensor(2)
    fast = anyshape.compile(lambda x: x[: length.item()])
    assert len(fast(torch.ones(9))) == 2
    length += 3
    assert (len(fast(torch.ones(9))), len(fast.programs)) == (5, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if len(x[x > 0]) else -x,
        lambda x: x[x > 0].tolist(),
        lambda x: (x > 0).nonzero().squeeze(),
        lambda x: [one for one in x[x > 0]],  # noqa: C416
    ],
)
def test_what_python_cannot_know_is_speculated_or_an_error_that_says_where_the_size_came_from(function):
    with pytest.raises(anyshape.DataDependentError, match=r"count\(.*\) is .*test_data_dependent.py:\d+"):
        anyshape.compile(function, strict=True)(torch.ones(3))
    fast = assert_gives_eagers_result(function, torch.ones(3), eager_calls=0)
    for x in torch.tensor([1.0, -2.0, -3.0]), -torch.ones(2):
        assert_close(fast(x), function(x))
    assert fast.eager_calls == 0


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        (lambda x: x if len(x[x > 0]) else -x, "len(x[x > 0])"),
        (lambda x: bool(x.any()) and x, "x.any()"),
        (lambda x: (x > 0).nonzero().squeeze(), "count((x > 0).nonzero()) == 1"),
    ],
)
def test_the_error_quotes_the_condition_and_not_the_call_that_needed_it(function, condition):
    with pytest.raises(anyshape.DataDependentError) as caught:
        anyshape.compile(function, strict=True)(torch.ones(3))
    assert f"cannot decide whether `{condition}`," in caught.value.cause
    assert_gives_eagers_result(function, torch.ones(3), eager_calls=0)


def test_a_check_takes_a_length_as_python_would():
    fast = anyshape.compile(lambda x: anyshape.check(len(x[x > 0])) or (x if len(x[x > 0]) else -x))
    assert fast(torch.ones(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("size", [2**40, 2**62])
def test_a_size_that_cannot_be_allocated_raises_and_the_next_call_works(size):
    fast = anyshape.compile(lambda t: (t + 1, torch.ones(t.item(), 4096).cumsum(0).sum(0), torch.ones(t.item(), 4096)))
    with pytest.raises(MemoryError, match=str(size)):
        fast(torch.tensor(size))
    assert fast(torch.tensor(2))[1][0] == 3


def test_arithmetic_that_64_bits_cannot_hold_runs_in_python_or_raises():
    fast, strict = (anyshape.compile(lambda t: t.item() * t.item(), strict=strict) for strict in (False, True))
    assert fast(torch.tensor(-3)) == strict(torch.tensor(-3)) == 9
    with pytest.raises(OverflowError, match=str(2**80)):
        strict(torch.tensor(2**40))
    with pytest.warns(RuntimeWarning, match=str(2**80)):
        assert fast(torch.tensor(2**40)) == 2**80
    assert (fast(torch.tensor(4)), fast.eager_calls) == (16, 1)


def test_counts_by_class_can_be_listed_and_a_further_class_bails_out():
    def function(x, classes):
        counts = torch.bincount(classes, minlength=3).tolist()
        return [part.sum(0) for part in x[classes.argsort(stable=True)].split(counts)]

    fast = anyshape.compile(function)

    def compare(*classes):
        args = torch.randn(len(classes), 2), torch.tensor(classes, dtype=torch.int64)
        assert_close(fast(*args), function(*args))

    for classes in (1,), (), (2, 0, 2, 1, 0), (0, 0):
        compare(*classes)
    assert fast.eager_calls == 0
    with pytest.warns(RuntimeWarning, match="uncompiled"):
        compare(0, 4)
    compare(2, 2, 1)
    assert (len(fast.programs), fast.eager_calls) == (1, 1)
