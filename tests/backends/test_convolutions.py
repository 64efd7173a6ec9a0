"""Each of the CPU's convolution kernels gives eager's result in either layout, at every size, in one program."""

import math

import pytest
import torch
from support import assert_close
from torch import nn

import anyshape
from anyshape.kernel.loops import WinogradKernel

# Batch, height and width. They fall on both sides of a vector, a tile, a box and a block.
SIZES = [(2, 9, 11), (1, 1, 1), (0, 3, 3), (3, 2, 1), (1, 1, 8), (2, 3, 4), (1, 70, 83), (1, 2, 270)]

LAYERS = {
    "blur": (lambda: nn.Conv2d(3, 3, 9, padding=4, groups=3), "DirectConvolution"),
    "depthwise": (lambda: nn.Conv2d(21, 21, 5, padding=(4, 2), dilation=(2, 1), groups=21), "DirectConvolution"),
    "strided depthwise": (lambda: nn.Conv2d(24, 24, 3, 2, 1, groups=24), "DirectConvolution"),
    "wide depthwise": (lambda: nn.Conv2d(40, 40, (2, 5), 1, (1, 4), (1, 2), groups=40).double(), "DirectConvolution"),
    "colours": (lambda: nn.Conv2d(3, 24, 5, 2, 2), "Matmul"),
    "narrow groups": (lambda: nn.Conv2d(15, 20, 3, (1, 2), 1, groups=5), "DirectConvolution"),
    "few outputs": (lambda: nn.Conv2d(19, 3, 3, padding=1).double(), "DirectConvolution"),
    "3x3": (lambda: nn.Conv2d(38, 42, 3, padding=1, groups=2), "Winograd"),
    "deep 3x3": (lambda: nn.Conv2d(136, 16, 3, padding=(2, 1)), "Winograd"),
    "1x1": (lambda: nn.Conv2d(13, 21, 1), "Matmul"),
    "five vectors": (lambda: nn.Conv2d(5, 75, 1), "Matmul"),
    "transposed": (lambda: nn.ConvTranspose2d(10, 9, (4, 3), (2, 3), (1, 0), 1), "Matmul"),
}


def kernels_of(fast):
    (program,) = fast.programs
    return {type(launch.kernel).__name__.removesuffix("Kernel") for launch in program.schedule.launches}


def image_for(layer, batch, *lengths, is_channels_last=False):
    x = torch.randn(batch, layer.in_channels, *lengths, dtype=layer.weight.dtype)
    return x.movedim(1, -1).contiguous() if is_channels_last else x


def in_layout(layer, is_channels_last):
    return (lambda x: layer(x.movedim(-1, 1)).movedim(1, -1) * 2) if is_channels_last else (lambda x: layer(x) * 2)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_one_program_serves_every_size(name, is_channels_last):
    build, kernel = LAYERS[name]
    function = in_layout(layer := build(), is_channels_last)
    fast = anyshape.compile(function)
    for size in SIZES:
        x = image_for(layer, *size, is_channels_last=is_channels_last)
        assert_close(fast(x), function(x))
    assert kernel in kernels_of(fast)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv1d(9, 9, 31, padding=15, groups=9),
        lambda: nn.Conv3d(8, 8, 3, (2, 1, 1), 1, groups=8),
        lambda: nn.Conv3d(16, 16, 3, (2, 1, 1), 1),
    ],
)
@torch.no_grad()
def test_one_and_three_axes(build):
    fast = anyshape.compile(layer := build())
    for lengths in [(5,), (1,), (1100,)] if layer.weight.ndim == 3 else [(4, 5, 6), (1, 1, 1), (5, 19, 18)]:
        x = image_for(layer, 2, *lengths)
        assert_close(fast(x), layer(x))


@pytest.mark.parametrize("name", ["3x3", "deep 3x3"])
@torch.no_grad()
def test_only_a_weight_that_is_prepacked_is_kept_transformed(name):
    layer = LAYERS[name][0]()

    def convolve(x, weight):
        rows, columns = layer.padding  # Only some of eager's kernels multiply an infinite weight by their own padding.
        return torch.conv2d(nn.functional.pad(x, (columns, columns, rows, rows)), weight, groups=layer.groups)

    prepacked, given = anyshape.compile(lambda x: convolve(x, layer.weight)), anyshape.compile(convolve)
    anyshape.mark_static(weight := layer.weight.clone(), range(4))
    for size, tap in zip(SIZES[::3], (0.5, math.inf, -2), strict=True):
        weight[3, 2, 1, 1] = layer.weight[3, 2, 1, 1] = tap
        x = image_for(layer, *size)
        assert_close([prepacked(x), given(x, weight)], [convolve(x, weight)] * 2)
    for fast in prepacked, given:
        kernels = [launch.kernel for launch in fast.programs[0].schedule.launches]
        assert [x.transformed is None for x in kernels if isinstance(x, WinogradKernel)] == [fast is given]


@pytest.mark.parametrize("name", ["3x3", "depthwise", "transposed"])
@torch.no_grad()
def test_nan_and_infinity_reach_only_the_results_whose_windows_hold_them(name):
    fast = anyshape.compile(layer := LAYERS[name][0]())
    x = image_for(layer, 2, 30, 31)
    x[0, 0, 3, 4], x[0, 1, 20, 30], x[1, 2, 9, 9] = math.inf, -math.inf, math.nan
    expected = layer(x)
    assert expected.isinf().any()
    assert_close(fast(x), expected)


@torch.no_grad()
def test_a_huge_element_does_not_disturb_its_neighbours_in_a_square():
    fast = anyshape.compile(layer := nn.Conv2d(16, 16, 3, padding=1))
    x = image_for(layer, 1, 20, 20)
    x[0, 0, 9, 10] = 1e30
    result, expected = fast(x), layer(x)
    result[..., 8:11, 9:12] = expected[..., 8:11, 9:12] = 0
    assert_close(result, expected)


@pytest.mark.parametrize(("name", "is_channels_last"), [("strided depthwise", True), ("narrow groups", False)])
def test_both_gradients(name, is_channels_last):
    function = in_layout(layer := LAYERS[name][0]().double(), is_channels_last)
    fast = anyshape.compile(function)
    for size in [*SIZES[:-1], (1, 37, 40)]:
        x = image_for(layer, *size, is_channels_last=is_channels_last).requires_grad_()
        with torch.enable_grad():
            results = fast(x), function(x)
        given = torch.randn_like(results[1])
        assert_close(*(torch.autograd.grad(result, [x, layer.weight], given) for result in results))
    assert fast.eager_calls == 0
