"""The CPU's kernels for gradients give eager's, at every size, NaN and infinity included."""

import math

import pytest
import torch
from support import assert_close
from torch import nn

import anyshape

# Batch and sides. They fall on both sides of a square, a slice and a part.
SIZES = [(2, 9, 11), (1, 1, 1), (0, 3, 3), (3, 2, 1), (1, 1, 8), (2, 51, 46)]
LAYERS = {
    "3x3 in several blocks": lambda: nn.Conv2d(70, 75, 3, padding=(2, 1)),
    "3x3 in small groups": lambda: nn.Conv2d(88, 99, 3, padding=1, groups=11),
    "stem": lambda: nn.Conv2d(3, 20, (7, 5), (1, 2), (6, 3), (2, 1)),
    "strided 1x1": lambda: nn.Conv2d(13, 21, 1, 2),
}


def gradients(function, leaves, x, given=None):
    result = function(x)
    given = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)) if given is None else given
    return torch.autograd.grad(result, leaves, given.to(result.dtype))


@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_of_a_weight_at_every_size(name):
    fast = anyshape.compile(layer := LAYERS[name]().double())
    for batch, *sides in SIZES:
        x = torch.randn(batch, layer.in_channels, *sides, dtype=torch.float64)
        assert_close(*(gradients(function, [layer.weight], x) for function in (fast, layer)))
    assert fast.eager_calls == 0


def test_nan_and_infinity_reach_only_the_taps_that_read_them():
    fast = anyshape.compile(layer := nn.Conv2d(16, 24, 3, bias=False))
    x, given = torch.randint(-4, 5, (2, 16, 40, 37)).float(), torch.randint(1, 5, (2, 24, 38, 35)).float()
    x[0, 1, 0, 0], x[1, 2, 39, 5], x[1, 3, 20, 20] = math.nan, -math.inf, math.inf
    found, expected = (gradients(function, [layer.weight], x, given)[0] for function in (fast, layer))
    assert expected.isnan().sum() == 24
    assert_close(found, expected)


def test_the_gradient_of_a_weight_can_be_differentiated_again():
    fast = anyshape.compile(layer := nn.Conv2d(8, 9, 3, bias=False).double())
    x = torch.randn(2, 8, 7, 6, dtype=torch.float64, requires_grad=True)

    def second(function):
        (first,) = torch.autograd.grad(function(x).square().sum(), layer.weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, layer.weight])

    assert_close(second(fast), second(layer))


def test_rows_of_zeros_in_the_gradient_of_a_linear_layer():
    fast = anyshape.compile(layer := nn.Linear(133, 530).double())
    for rows, share, is_finite in (700, 0.4, True), (40, 0, True), (30, 0.1, False), (9, 1, True), (420, 0.5, False):
        x = torch.randn(rows, 133, dtype=torch.float64)
        is_live = torch.rand(rows, 1) < share
        given = torch.randn(rows, 530) * is_live
        given[rows // 2] = 0
        given[rows // 2, -1] = share  # Only the last element tells this row from zeros.
        x[1] = 0
        if not is_finite:
            given[:3] = 0
            x[2, -1], given[1, 7], layer.weight.data[5, 6] = math.inf, math.nan, math.inf
        leaves = [x.requires_grad_(), layer.weight]
        assert_close(*(gradients(function, leaves, x, given) for function in (fast, layer)))
        layer.weight.data[5, 6] = 0
    assert fast.eager_calls == 0


def test_batch_norm_and_max_pool_after_a_convolution():
    layers = nn.Conv2d(3, 9, 1, bias=False), nn.BatchNorm2d(9), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    fast = anyshape.compile(model := nn.Sequential(*layers).double())
    for batch, *sides in (2, 9, 12), (0, 3, 3), (3, 2, 1):
        x = torch.randint(0, 2, (batch, 3, *sides)).double().requires_grad_()  # Many windows hold a tie.
        assert_close(*(gradients(function, [x, *model.parameters()], x) for function in (fast, model)))
    assert fast.eager_calls == 0
