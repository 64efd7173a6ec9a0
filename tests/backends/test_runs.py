"""The loops along a row: wide steps, overlapped ends, segments between borders, and sums in blocks."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_matches_eager
from torch import nn

import anyshape
from anyshape.passes import optimise
from anyshape.schedule import schedule

LENGTHS = (7, 4, 5, 8, 9, 15, 16, 17, 31, 32, 33, 40, 63, 64, 65, 130, 515, 1100)


def test_every_element_is_stored_and_counted_once_at_any_length(target):
    def function(x):
        return x + 1, x.flip(1), x.sigmoid(), ~(x > 0), (x * x).sum(1), x.log_softmax(1), F.gelu(x), x.T * 2

    assert_matches_eager(function, [(torch.randint(-4, 5, (3, length)).float(),) for length in LENGTHS])


def test_borders_may_lie_anywhere_in_a_row(target):
    def function(x, y):
        joined = torch.cat([x, y, x], 2)
        return joined, F.pad(x, (2, 9, 1, 0), value=5), torch.cat([y, x], 2).exp().softmax(2), x.roll(3, 2)

    pairs = [*zip(LENGTHS, LENGTHS[::-1], strict=True), (1, 0), (0, 1), (0, 0)]
    assert_matches_eager(function, [(torch.randn(2, 3, a) / 2, torch.randn(2, 3, b) / 2) for a, b in pairs])


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_with_own_elements(mode):
    def function(x):
        return F.pad(x, (3, 2, 1, 2), mode), F.pad(x[0], (0, 3), mode), F.pad(x, (-1, 2, 0, 0), mode)

    assert_matches_eager(function, [(torch.randn(2, 3, 4, length),) for length in LENGTHS])


@pytest.mark.parametrize("shape", [(300, 200), (20, 5000), (2, 300_000)], ids=str)
def test_sums_in_blocks_are_as_accurate_as_eager_or_one_rounding(shape):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 1
    turned = x.T.contiguous()
    along, across = anyshape.compile(lambda x, turned: (x.sum(1), turned.sum(0)))(x, turned)
    exact = x.double().sum(1)
    for ours, eager in (along, x.sum(1)), (across, turned.sum(0)):
        assert (ours - exact).norm() <= max((eager - exact).norm(), exact.norm() * 2.0**-24)


def test_softmax_keeps_denormal_weights_and_special_values(target):
    x = torch.linspace(-110, 0, 999).repeat(4, 1)
    x[1, 5], x[2, 5], x[3, :-1] = math.nan, math.inf, -math.inf
    torch.testing.assert_close(
        anyshape.compile(lambda x: x.softmax(1))(x), x.softmax(1), rtol=1e-6, atol=3e-45, equal_nan=True
    )


def test_sigmoid_and_gelu_at_the_ends_of_their_range(target):
    x = torch.cat([torch.linspace(-87, 100, 9999), torch.tensor([-1e30, 1e30, -math.inf, math.inf, math.nan, 0])])
    sigmoid, gelu = anyshape.compile(lambda x: (x.sigmoid(), F.gelu(x)))(x)
    torch.testing.assert_close(sigmoid, x.double().sigmoid().float(), rtol=3e-7, atol=0, equal_nan=True)
    torch.testing.assert_close(gelu, F.gelu(x.double()).float(), rtol=3e-7, atol=3e-7, equal_nan=True)


def test_float64_functions_stay_within_a_few_units_in_the_last_place(target):
    x = np.concatenate([np.linspace(-746, 709.7, 20_001), np.linspace(-2, 2, 20_001), np.logspace(-320, 2, 2001)])
    y = np.concatenate([np.logspace(-323, 308, 20_001), np.linspace(0.5, 2, 20_001)])
    results = anyshape.compile(lambda x, y: (np.exp(x), np.tanh(x), np.log(y)))(x, y)
    for actual, exact, given, ulps in zip(results, (math.exp, math.tanh, math.log), (x, x, y), (1, 3, 1), strict=True):
        np.testing.assert_array_max_ulp(actual, np.array([*map(exact, given.tolist())]), ulps)


@pytest.mark.parametrize(("groups", "channels"), [(4, 24), (1, 8), (5, 5)])
def test_group_norm_in_either_layout(groups, channels):
    norm, convolution = nn.GroupNorm(groups, channels), nn.Conv2d(channels, channels, 1)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)

    @torch.no_grad()
    def function(x):
        return F.silu(norm(x)), norm(norm(convolution(x) + 3))

    shapes = (2, 3, 5), (1, 40, 37), (0, 2, 2), (3, 1, 9)
    assert_matches_eager(function, [(torch.randn(batch, channels, *sides),) for batch, *sides in shapes])


def test_group_norm_and_its_activation_are_one_kernel():
    fast = anyshape.compile(nn.Sequential(nn.GroupNorm(32, 64), nn.SiLU()).requires_grad_(False))
    fast(torch.randn(2, 64, 5, 5))
    assert len(schedule(optimise(fast.programs[0].graph)).launches) == 1


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_of_equal_length_and_their_gradient(mode):
    bag = nn.EmbeddingBag(50, 40, mode=mode)
    fast = anyshape.compile(bag)
    for shape in (3, 20), (1, 1), (0, 4), (9, 3):
        indices = torch.randint(50, shape)
        results = [(out := call(indices), *torch.autograd.grad(out.square().sum(), bag.weight)) for call in (fast, bag)]
        assert_close(*results)
    assert not fast.eager_calls
    with pytest.raises(IndexError):
        fast(torch.tensor([[0, 50]]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"include_last_offset": True}, {"padding_idx": 2}], ids=str)
def test_ragged_and_empty_bags_and_their_gradient(mode, options):
    bag = nn.EmbeddingBag(6, 40, mode=mode, **options)
    fast = anyshape.compile(bag)
    for lengths in [3, 0, 20, 1, 0], [1], [0, 0, 5]:
        indices, edges = torch.randint(6, (sum(lengths),)), torch.tensor([0, *lengths]).cumsum(0)
        offsets = edges if bag.include_last_offset else edges[:-1]
        results = [call(indices, offsets) for call in (fast, bag)]
        assert_close(*[(out, *torch.autograd.grad(out.square().sum(), bag.weight)) for out in results])
    assert not fast.eager_calls
