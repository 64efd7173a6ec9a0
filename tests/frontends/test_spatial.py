"""Convolution, pooling, resizing and padding: one program gives eager's result, or its error, at every size."""

import math

import pytest
import torch
from frontends.cases import function_of
from support import assert_close, assert_matches_eager, lines, runs_in_python
from torch import nn
from torch.nn import functional

import anyshape

# Batch, height and width. Everything is 1 first, and some later sizes are too small for most windows.
SIZES = [
    (1, 1, 1), (2, 7, 10), (1, 8, 5), (0, 6, 6), (3, 2, 3), (1, 1, 9), (2, 0, 4), (0, 3, 0), (1, 3, 37), (1, 4, 4),
]  # fmt: skip


def inputs(b, h, w):
    x = torch.randn(b, 4, h, w)
    odd = torch.tensor([math.nan, -math.inf, -math.inf, 0.0, 0.0, 1.0, 1.0, 1.0])
    ties = odd[torch.randint(8, x.shape)]
    return {
        "x": x,
        "row": torch.randn(b, 4, w),
        "cube": torch.randn(b, 2, w, 3, h),
        "ties": ties,
        "kernel": torch.randn(2, 4, 2, h),
    }


NAMESPACE = {
    "torch": torch, "nn": nn, "F": functional, "aten": torch.ops.aten,
    "W": torch.randn(6, 4, 3, 2), "T": torch.randn(4, 3, 2, 3), "D": torch.randn(4, 1, 3, 3),
    "C": torch.randn(2, 2, 2, 3, 2), "B": torch.randn(6),
    "mirrored": nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect").requires_grad_(False),
    "wrapped": nn.Conv1d(4, 2, 4, padding="same", padding_mode="circular").requires_grad_(False),
}  # fmt: skip

CASES = lines("""
    F.conv2d(x, W, B, (2, 3), (1, 2)), F.conv2d(x, W[:, :2], B, 1, 2, 2, groups=2), F.conv2d(x, W, padding="same")
    F.conv2d(F.conv2d(x, W, padding="valid")[:, :4].relu(), W[..., :1, :1], stride=2)
    F.conv2d(x, D, None, 2, 1, groups=4), F.conv2d(x.sum(0), W, B, padding=1)
    F.conv2d(x, D[:1].expand(x.shape[1], 1, 3, 3), padding=1, groups=x.shape[1])
    F.conv2d(x, kernel, padding=(1, kernel.shape[3] // 2))
    F.conv1d(row, W[..., 0], B, 2, 1, 2), F.conv1d(row.double(), W[..., 0].double(), padding="same", dilation=3)
    F.conv3d(cube, C, B[:2], (1, 2, 2), 1)
    F.conv2d((x * 3).long(), (W * 3).long(), padding=1), F.conv2d(x.half(), W.half(), B.half(), padding=1)
    mirrored(x), wrapped(row)
    F.conv_transpose2d(x, T, B[:3], 2, (0, 1), 1), F.conv_transpose2d(x, T, B, (3, 2), 0, 1, 2, (2, 3))
    F.conv_transpose1d(row, T[:, :, 0], None, 2, 2), F.conv_transpose1d(row.sum(0), T[:, :, 0], None, 4)
    F.conv_transpose3d(cube, C, B[:2], 2)
    F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 3, ceil_mode=True)
    F.max_pool2d(x, (2, 3)), F.max_pool2d((x * 9).int().sum(0), 2, 1)
    F.max_pool2d(ties, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool1d(ties[:, 0], 2, 1, 1)
    F.max_pool2d(ties, 2, 1, 1, 2, return_indices=True)
    F.max_pool1d(row, 3, 2, 1, 2, True, True), F.max_pool3d(cube, 2, 2, 1, return_indices=True)
    F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, 3, 1, False, False)
    F.avg_pool2d(x, 2), F.avg_pool2d(x, (1, 3), divisor_override=5), F.avg_pool2d((x * 9).long(), 2)
    F.avg_pool1d(row, 4, 3, 2, True, False), F.avg_pool3d(cube, 2, 2, 1, True)
    F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_avg_pool2d(x, (None, 7)), F.adaptive_avg_pool3d(cube, (2, 1, 3))
    F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool1d(row, 1)
    F.adaptive_avg_pool2d(x, (x.shape[3] // 2, x.shape[2] + 1)), F.adaptive_avg_pool1d(row, 4)
    F.adaptive_max_pool2d(ties, (3, 2), True), F.adaptive_max_pool1d(row, 4), F.adaptive_max_pool3d(cube, 2, True)
    F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 3)), F.interpolate(cube, scale_factor=1.5)
    F.interpolate(x, x.shape[:1:-1], mode="nearest-exact"), F.interpolate((row * 9).abs().byte(), 7)
    F.interpolate(x, scale_factor=2, mode="bilinear"), F.interpolate(x, (4, 1), mode="bilinear", align_corners=True)
    F.interpolate(x, (x.shape[2] * 2 + 1, 6), mode="bicubic"), F.interpolate(x, 5, mode="bicubic", align_corners=True)
    F.interpolate(cube, (2, 4, 3), mode="trilinear"), F.interpolate(row.double(), scale_factor=1.25, mode="linear")
    F.interpolate(x, (3, 4), mode="area"), F.interpolate(x, scale_factor=(0.7, 1.3), mode="area")
    F.interpolate(x, scale_factor=1.1), F.interpolate(x, scale_factor=1.1, mode="bicubic")
    F.interpolate(x, scale_factor=0.7, mode="bilinear", recompute_scale_factor=True)
    F.conv2d(F.interpolate(x, scale_factor=1 / 3, mode="nearest-exact"), W, None, 2, 1)
    F.pad(x, (2, 1, 0, 3), "reflect"), F.pad(row, (-1, 2), "reflect")
    F.pad(x, (2, 0, 1, 3), "replicate"), F.pad(cube, (1, 1, 0, -1, 2, x.shape[2]), "replicate")
    F.pad(x, (1, 2, 1, 0), "circular"), F.pad(row, (-1, 1), "circular")
    F.unfold(x, (2, 3), 1, 1, 2), F.unfold(x.sum(0), 2, 2, 1)
    F.fold(F.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2)
    x.unfold(2, 3, 2), x.unfold(-1, 2, 2).unfold(1, 2, 1).sum(-1), x.sum().unfold(0, 1, 1)
    t = x * 1; w = t.unfold(3, 2, 1); t.add_(1); w * 2
    t = x * 1; t.unfold(2, 2, 2)[..., 0].zero_(); t
    F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, kernel_size=x.shape[2:]), F.avg_pool1d(row, row.shape[2])
    F.max_pool1d(row, x.shape[2], 2, return_indices=True), F.avg_pool2d(x, x.shape[2], ceil_mode=True)
    F.adaptive_avg_pool1d(row, x.shape[2]), F.adaptive_max_pool2d(x, (x.shape[3], None), True)
    F.adaptive_max_pool1d(row, x.shape[2]), x.unfold(3, x.shape[2], 1), F.unfold(x, (x.shape[2], 1))
    F.interpolate(x, scale_factor=(x.shape[2] + 5) / (x.shape[3] + 1), mode="bilinear")
    F.pixel_shuffle(x, 2)
    F.pixel_unshuffle(F.pad(x.sum(0), (0, 2, 0, 2)), 2)
""")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES)
def test_one_program_matches_eager_or_raises_with_it(case):
    function = function_of([case], inputs(*SIZES[0]), NAMESPACE)
    fast = anyshape.compile(function)
    for size in SIZES:
        arguments = inputs(*size)
        try:
            expected = function(**arguments)
        except (RuntimeError, IndexError):
            with pytest.raises(anyshape.ShapeError):
                fast(**arguments)
        else:
            assert_close(fast(**arguments), expected)
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


INVALID = lines("""
    F.conv2d(x, W[:, :3])
    F.conv2d(x, W[:, :1], groups=4)
    F.conv2d(x, W, B[:5])
    F.conv2d(x, W.double())
    F.conv2d(x, W, stride=0)
    F.conv2d(x, W, padding=-1)
    F.conv2d(x, W, stride=2, padding="same")
    F.conv2d(x, W, padding="full")
    F.conv2d(x[0, 0], W)
    F.conv_transpose2d(x, T, output_padding=1)
    F.max_pool2d(x, 2, padding=2)
    F.max_pool2d(x, (2, 2, 2))
    F.max_pool2d(x > 0, 2)
    F.avg_pool2d(x, 2, divisor_override=0)
    F.adaptive_avg_pool2d(x, -1)
    F.interpolate(x, 0)
    F.interpolate(x.long(), 3)
    F.pad(x, (1, 1), "reflect")
    F.pad(row, (1, 1), "replicate", 2)
    F.pad(row, (1, 1), "mirror")
    F.fold(row, 3, 2)
    F.pixel_shuffle(x, 3)
    x.unfold(2, 2, 0)
""")


@pytest.mark.parametrize("case", INVALID)
def test_what_eager_refuses_is_refused(case):
    arguments = inputs(2, 7, 10)
    function = function_of([case], arguments, NAMESPACE)
    with pytest.raises(RuntimeError) as eager:
        function(**arguments)
    with pytest.raises(anyshape.Error) as raised:
        anyshape.compile(function, strict=True)(**arguments)
    assert isinstance(raised.value, RuntimeError) and not isinstance(raised.value, anyshape.UnsupportedError)
    with pytest.raises(eager.type):
        anyshape.compile(function)(**arguments)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("height", [(), (1,), (130,)])
def test_the_nearest_element_is_rounded_as_in_eager(mode, dtype, height):
    def resize(x, like):
        return functional.interpolate(x, (*height, len(like)), mode=mode)

    fast = anyshape.compile(resize)
    for length in range(1, 64):
        x = torch.arange(length, dtype=dtype).expand(1, 1, *height, length).contiguous()
        for size in range(1, 100, 3):
            assert torch.equal(fast(x, torch.empty(size)), resize(x, torch.empty(size))), (length, size)
    assert len(fast.programs) == 1


def test_a_scaled_size_is_rounded_as_a_double():
    calls = [(torch.randn(1, 2, length),) for length in (20, 90, 2, 10)]
    fast = assert_matches_eager(lambda x: functional.interpolate(x, scale_factor=0.7, mode="linear"), calls)
    assert fast(torch.randn(1, 2, 90)).shape[2] == 62


@pytest.mark.parametrize(("size", "step"), [(3, 2), (2, 1)])
def test_a_write_through_windows_that_overlap_is_refused(size, step):
    def write(x):
        y = x.new_ones(6)  # Two windows of three have as many elements as this.
        y.unfold(0, size, step)[0].zero_()
        return y

    with pytest.raises(anyshape.UnsupportedError, match="writing in place"):
        anyshape.compile(write, strict=True)(torch.ones(1))
    with runs_in_python("writing in place"):
        assert_close(anyshape.compile(write)(torch.ones(1)), write(torch.ones(1)))


# These are valid in both libraries. `F` is `anyshape`, or `torch.nn.functional`.
DIFFERENTIABLE = lines("""
    F.conv2d(x, w, w.sum((1, 2, 3)), (2, 1), (1, 2), (1, 2), 2)
    F.conv2d(x, w[:, :1], None, 3, "valid", 1, 4)
    F.conv_transpose2d(x, w, None, (2, 3), 1, (1, 0), 2, (1, 2))
    F.max_pool2d(x.round(), 3, 2, 1, 1, True) + F.max_pool2d(x, 3, 2, 1, 1, True)
    F.max_pool2d(x + (x.round() - x).detach(), 2, 1, 1, 2)
    F.avg_pool2d(x, 3, 2, 1, True, False)
    F.adaptive_avg_pool2d(x, (3, 9))
    F.interpolate(x, (9, 4), mode="bicubic") + F.interpolate(x, (9, 4)) + F.interpolate(x, (9, 4), mode="bilinear")
    x.unfold(2, 3, 2)
    F.pixel_shuffle(x, 2)
""")


@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_our_own_operators_and_their_gradients_match_eager(case):
    ours = anyshape.value_and_grad(eval(f"lambda x, w: ({case}).sin().sum() + w.sum()", {"F": anyshape}), (0, 1))

    fast = anyshape.compile(ours)
    for shape in (2, 4, 7, 6), (1, 4, 3, 9):
        x, w = torch.randn(*shape).double().requires_grad_(), torch.randn(4, 2, 3, 2).double().requires_grad_()
        loss = eval(case, {"F": functional, "x": x, "w": w}).sin().sum() + w.sum()
        expected = loss, torch.autograd.grad(loss, (x, w))
        for function in ours, fast:
            assert_close(function(*(anyshape.tensor(one.detach().numpy()) for one in (x, w))), expected)
    assert len(fast.programs) == 1


def test_a_scale_factor_may_be_computed_from_sizes():
    fast = anyshape.compile(lambda x: anyshape.interpolate(x, scale_factor=7.5 / x.shape[2], mode="linear"))
    for x in torch.randn(1, 2, 1), torch.randn(2, 1, 3), torch.randn(1, 1, 20):
        expected = functional.interpolate(x, scale_factor=7.5 / x.shape[2], mode="linear")
        assert_close(fast(anyshape.from_dlpack(x)), expected)
    assert len(fast.programs) == 1
