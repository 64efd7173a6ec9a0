"""Random operators in compiled PyTorch code: eager's distributions, from a seed that each call draws."""

import math

import pytest
import torch
from support import raises_saying
from torch.nn import functional

import anyshape

aten = torch.ops.aten
COUNT = 20000
# The two-sample Kolmogorov-Smirnov distance that equal distributions exceed once in a million.
LIMIT = math.sqrt(-math.log(1e-6 / 2) / COUNT)
WEIGHTS = torch.tensor([0.0, 1, 5, 0, 2, 0.5, 0])

DRAWS = {
    "uniform": lambda x: [
        torch.rand(x.shape), torch.rand_like(x, dtype=torch.float64), torch.rand_like(x, dtype=torch.bfloat16) > 0.25,
        x.clone().uniform_(-3, 2),
    ],
    "normal": lambda x: [
        torch.randn(len(x)), torch.randn_like(x.double()), x.clone().normal_(2, 3), torch.normal(x, x + 1),
        torch.normal(1, x), torch.normal(x), torch.normal(1, 2, x.shape), x.clone().log_normal_(),
    ],
    "waits": lambda x: [x.clone().exponential_(3), x.clone().cauchy_(1, 2), x.long().geometric_(0.2)],
    "integers": lambda x: [
        torch.randint(7, x.shape), torch.randint(-5, len(x), x.shape), torch.randint_like(x, 2, 9), x.long().random_(),
        x.byte().random_(), x.bool().random_(), x.int().random_(-4, 4), torch.randperm(len(x)).diff(append=x[:1]),
    ],
    "bernoulli": lambda x: [
        torch.bernoulli(x * 0.3), x.clone().bernoulli_(), x.bool().bernoulli_(0.9), x.clone().bernoulli_(x * 0.2),
        torch.bernoulli(x, 0.1),
    ],
    "other overloads": lambda x: [
        aten.uniform(x), aten.normal_functional(x), aten.exponential(x), aten.log_normal(x), aten.cauchy(x),
        aten.geometric(x, 0.5), aten.random(x), aten.random(x, 5), aten.random(x, 2, None), aten.bernoulli(x, x / 3),
        torch.randint_like(x, 5), torch.randint_like(x, torch.tensor(5)),
        *(draw(x.shape, generator=None) for draw in (torch.rand, torch.randn)),
        *(draw(x, generator=None) for draw in (torch.rand_like, torch.randn_like)),
        *(torch.randint(*ends, x.shape, generator=None) for ends in ([3], [1, 3])),
        *(torch.randint_like(x, *ends, generator=None) for ends in ([3], [1, 3], [torch.tensor(3)])),
        torch.randperm(len(x), generator=None),
    ],
    "multinomial": lambda x: [
        torch.multinomial(WEIGHTS, len(x), True), torch.multinomial(x[:, None] * WEIGHTS, 1)[:, 0],
        torch.multinomial(x[:, None] * WEIGHTS, 3)[:, 2], functional.gumbel_softmax(x[:, None] * WEIGHTS)[:, 2],
    ],
    "dropout": lambda x: [
        functional.dropout(x, 0.3), functional.dropout(x + 1, 0.5, inplace=True), functional.dropout(x, 1.0),
        functional.alpha_dropout(x, 0.2, True).mul(100).round(), functional.rrelu(-x, training=True),
        functional.dropout1d(x.expand(2, 3, -1).mT).sum((0, 2)), torch.native_dropout(x, 0.2, True)[1],
    ],
    "attention": lambda x: [
        functional.scaled_dot_product_attention(*[x[:, None, None] * WEIGHTS[1:, None] / 3] * 3, **options)[:, 2, 0]
        .mul(100).round()
        for options in ({"dropout_p": 0.4}, {"dropout_p": 0.2, "is_causal": True, "scale": 2},
                        {"dropout_p": 0.3, "attn_mask": WEIGHTS[None, :6] > 0})
    ],
}  # fmt: skip


def distance(one, other):
    one, other = one.double().sort().values, other.double().sort().values
    points = torch.cat([one, other])
    below = [torch.searchsorted(sample, points, right=True) / len(sample) for sample in (one, other)]
    return (below[0] - below[1]).abs().max().item()


@pytest.mark.parametrize("family", DRAWS)
def test_draws_have_eagers_distributions(family):
    fast, x = anyshape.compile(DRAWS[family]), torch.ones(COUNT)
    fast(torch.ones(9))
    for number, (ours, theirs) in enumerate(zip(fast(x), DRAWS[family](x), strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert distance(ours, theirs) < LIMIT, number
    assert (len(fast.programs), fast.fallbacks, fast.eager_calls) == (1, [], 0)


def test_draws_are_independent_and_follow_the_seed():
    def draw(x):
        steps = anyshape.scan(lambda carried, row: (carried, torch.rand_like(row)), x[0], x[:2])[1]
        return torch.cat([torch.rand_like(x), torch.rand_like(x), steps]) * (2 if len(x) > 2 else 1)

    fast, x, runs = anyshape.compile(draw), torch.ones(2, COUNT), []
    fast(torch.ones(3, 5))  # The first call below is turned away by this trace, and must not draw twice for it.
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(torch.cat([fast(x), fast(x)]))
    assert torch.equal(*runs)
    series = torch.cat([runs[0], runs[0].roll(1, 1)])
    assert (torch.corrcoef(series) - torch.eye(len(series))).abs().max() < 5.5 / math.sqrt(COUNT)


def test_code_may_seed_and_restore_the_generator():
    def draw(x):
        with torch.random.fork_rng():
            peeked = torch.rand_like(x)
            torch.manual_seed(5)
            fixed = torch.rand(9)
        return peeked, torch.rand_like(x), fixed

    fast = anyshape.compile(draw)
    first, second = fast(torch.ones(9)), fast(torch.ones(9))
    assert torch.equal(first[0], first[1]) and torch.equal(first[2], second[2]) and not torch.equal(first[1], second[1])
    assert fast.eager_calls == 0


def test_code_that_leaves_the_generator_seeded_runs_uncompiled():
    def draw(x):
        torch.manual_seed(5)
        return x + torch.rand(9)

    with pytest.warns(RuntimeWarning, match="leaves PyTorch's generator seeded"):
        assert torch.equal(anyshape.compile(draw)(torch.ones(9)), draw(torch.ones(9)))


def test_a_branch_draws_afresh():
    fast = anyshape.compile(lambda x: torch.cond(x.sum() > 0, torch.rand_like, torch.randn_like, (x,)))
    assert fast(torch.ones(99)).min() >= 0 > fast(-torch.ones(99)).min()
    assert not torch.equal(fast(torch.ones(9)), fast(torch.ones(9)))


def test_a_permutation_and_a_sample_repeat_nothing():
    fast = anyshape.compile(lambda x: (torch.randperm(len(x)), torch.multinomial(x, len(x))))
    for length in 1, 50:
        for drawn in fast(torch.ones(length)):
            assert sorted(drawn.tolist()) == list(range(length))


def test_a_fallback_may_read_a_draw():
    fast = anyshape.compile(lambda x: (y := torch.rand_like(x) + torch.eye(3), torch.linalg.inv(y)))
    with pytest.warns(match="linalg_inv"):
        drawn, inverse = fast(torch.ones(3, 3))
    assert torch.equal(inverse, torch.linalg.inv(drawn))


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda x: torch.multinomial(x - 2, 1), "negative"),
        (lambda x: torch.multinomial(x * 0, 1), "all zero"),
        (lambda x: torch.multinomial(x, 4), "4 of 3"),
        (lambda x: torch.bernoulli(x * 2), "between 0 and 1"),
        (lambda x: torch.normal(x, -x), "std"),
        (lambda x: torch.randint(3, len(x), [2]), "low below high"),
    ],
)
def test_what_eager_refuses_is_refused(draw, cause):
    with pytest.raises(RuntimeError):
        draw(torch.ones(3))
    with raises_saying(anyshape.Error, cause):
        anyshape.compile(draw)(torch.ones(3))


def test_a_program_that_draws_is_not_saved(tmp_path):
    fast = anyshape.compile(torch.nn.Dropout())
    fast(torch.ones(3))
    with pytest.raises(anyshape.UnsupportedError, match="draws random numbers"):
        anyshape.save(fast, tmp_path / "file")


def test_a_gpu_draws_the_same_bits(request):
    def draw(x, i):
        return functional.dropout(x, 0.3), torch.randint_like(i, 99), i << i, i >> i % 5

    runs, arguments = [], (torch.ones(3, 50), torch.arange(-9, 70))
    for _ in "host", "gpu":
        torch.manual_seed(0)
        runs.append((fast := anyshape.compile(draw))(*arguments))
        request.getfixturevalue("on_gpu")
    assert fast.programs[0].graph.is_on_gpu
    torch.testing.assert_close(*runs, rtol=0, atol=0)
