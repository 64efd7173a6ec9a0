"""Code that sets a seed, or passes a generator, gets eager's very numbers and leaves the generators as eager does."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from behaviour.comparing import like_eager
from torch import nn

import anyshape


def _thrice(function):
    """Returns the results of three calls, and what the generator gives after each."""
    return [(function(torch.ones(rows, 8)), torch.rand(2)) for rows in (3, 3, 5)]


def _projected(x):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        weight, order = torch.randn(8, 20).div_(3), torch.randperm(20)
        with torch.random.fork_rng():
            peeked = torch.rand(20, dtype=torch.float64)
        return (x @ weight)[:, order] + peeked + torch.rand(20) + torch.randint(2, 9, (20,)) + torch.normal(1, 2, (20,))


@like_eager
def test_draws_of_a_fixed_shape_from_a_fixed_seed(compile):
    return _thrice(compile(_projected))


def test_such_draws_are_constants_that_a_file_can_hold(tmp_path):
    fast, x = anyshape.compile(_projected), torch.randn(4, 8)
    fast(x)
    anyshape.save(fast, tmp_path / "file")
    torch.testing.assert_close(anyshape.load(tmp_path / "file")(x[:2]), _projected(x[:2]), rtol=1e-5, atol=1e-5)


def _forked(draw):
    def function(x):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return draw(x)

    return function


def _restored(x):
    with torch.random.fork_rng():
        return torch.rand_like(x)


@pytest.mark.parametrize(
    "function",
    [
        _forked(torch.randn_like),
        _forked(lambda x: F.dropout(x) + torch.rand(8)),
        _forked(lambda x: x + torch.empty(8).normal_()),
        _forked(lambda x: torch.poisson(x * 5)),
        _forked(lambda x: anyshape.scan(lambda total, row: (total, row + torch.rand(8)), x[0], x)[1]),
        _restored,
        lambda x: (x + 1, torch.get_rng_state()),
        lambda x: x + torch.rand(8, generator=torch.manual_seed(4)),
        lambda x: x + torch.rand(8, generator=torch.Generator().manual_seed(4)),
        lambda x: x + torch.from_numpy(np.random.default_rng(0).normal(size=8)),
        lambda x: x + torch.from_numpy(np.random.RandomState(0).rand(8)),
        lambda x: (np.random.seed(1), x * np.random.rand())[1],
        lambda x: x * random.Random(2).random(),
    ],
)
def test_other_seeded_draws(function):
    like_eager(lambda compile: _thrice(compile(function)))()


@pytest.mark.parametrize("seed", [0, 5])
@pytest.mark.parametrize("owner", ["torch", "generator"])
def test_the_modules_of_a_split_call_draw_from_its_seed(owner, seed):
    def case(compile):
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())

        def function(x):
            (torch if owner == "torch" else torch.default_generator).manual_seed(seed)
            return model(x)

        return _thrice(compile(function))

    like_eager(case)()


@like_eager
def test_a_method_of_a_compiled_module_seeds(compile):
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout())

        def forward(self, x):
            return self.layers(x)

        def sample(self, x):
            torch.manual_seed(0)
            return self(x) + self.layers(x)

    with torch.no_grad():
        return _thrice(compile(Sampler()).sample)
