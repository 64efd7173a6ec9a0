"""The primitives that no public operator calls. Passes, overlapping arguments and PyTorch's operators make them."""

import numpy as np
import pytest
import torch
from support import assert_close

import anyshape
from anyshape.ops.attention_training import DroppedAttention, attention_gradients, swap_heads_and_rows
from anyshape.ops.bits import random_bits, shift_left, shift_right
from anyshape.ops.convolution import ConvolvePanels
from anyshape.ops.direct_convolution import directly
from anyshape.ops.matmul import MatmulPanels, PackPanels
from anyshape.ops.strided import Strided
from anyshape.ops.unpadding import RaggedAttention


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 5, 19), (0, 3, 1), (1, 1, 16), (7, 0, 3), (2, 3, 0)])
def test_a_product_with_packed_panels_is_the_plain_product(dtype, rows, depth, columns):
    left, right = torch.randn(rows, depth, dtype=dtype), torch.randn(columns, depth, dtype=dtype).T
    x, weight = anyshape.from_dlpack(left), anyshape.from_dlpack(right)

    def product(x, weight):
        return MatmulPanels.operator(x, PackPanels.operator(weight, 16), columns)

    assert_close(product(x, weight), left @ right)
    predicted = product(x.to("meta"), weight.to("meta"))
    assert (predicted.shape, predicted.dtype) == ((rows, columns), x.dtype)
    assert_close(
        anyshape.compile(lambda weight: PackPanels.operator(weight, 16))(weight), PackPanels.operator(weight, 16)
    )
    assert_close(anyshape.compile(lambda x: x @ weight)(x), left @ right)


def test_a_convolution_with_packed_panels_is_the_plain_one():
    image, weight = torch.randn(2, 6, 7, 8), torch.randn(10, 3, 2, 3)
    panels = PackPanels.operator(anyshape.tensor(weight.view(2, 5, 3, 6).permute(0, 3, 2, 1).reshape(2, 18, 5)), 16)
    result = ConvolvePanels.operator(anyshape.tensor(image), panels, 10, (2, 3), (2, 1), (1, 2), (1, 0), (4, 4))
    assert_close(result, torch.conv2d(image, weight, None, (2, 1), (1, 0), (1, 2), 2))


@pytest.mark.parametrize("kernel", [(2, 3), (6, 7)])
def test_a_direct_convolution_is_the_plain_one(kernel):
    image, weight = torch.randn(2, 6, 7, 8), torch.randn(10, 3, *kernel)
    expected = torch.conv2d(image, weight, None, (2, 1), (1, 0), 1, 2)
    result = directly(*map(anyshape.tensor, (image, weight)), 2, (2, 1), (1, 1), (1, 0), tuple(expected.shape[2:]))
    assert_close(result, expected)


def test_ragged_attention_is_attention_within_each_sequence():
    operands, bias, starts, lengths = torch.randn(3, 1, 2, 9, 4), torch.randn(3, 1, 6, 6), [0, 6, 6], [6, 0, 3]
    expected = [
        torch.nn.functional.scaled_dot_product_attention(*operands[..., at : at + n, :], own[:, :n, :n], scale=0.3)
        for at, n, own in zip(starts, lengths, bias, strict=True)
    ]
    arguments = *map(anyshape.tensor, (*operands, bias, starts, lengths)), 0.3
    assert_close(RaggedAttention.operator(*arguments), torch.cat(expected, -2))


@pytest.mark.parametrize("shape", [(3, 5), (1, 1), (0, 3)])
@pytest.mark.parametrize("position", [0, -1])
def test_a_subscript_with_a_single_position_is_a_view(shape, position):
    theirs = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    x, index = anyshape.tensor(theirs.detach()), anyshape.tensor(position)
    expected = theirs[:, torch.tensor(position)]
    assert_close([x[:, index], anyshape.compile(lambda x, index: x[:, index])(x, index)], [expected, expected])
    assert x.to("meta")[:, index].shape == expected.shape
    assert np.shares_memory(x[:, index].numpy(), x.numpy()) == (x.numel() > 0)
    assert_close(
        [anyshape.grad(lambda x: x[:, index].sin().sum())(x)], torch.autograd.grad(expected.sin().sum(), theirs)
    )


@pytest.mark.parametrize("layout", [(1, (2, 3), (1, 4)), (0, (3, 3), (1, 1)), (5, (0, 2), (2, 1)), (11, (), ())])
def test_a_strided_view_is_pytorchs(layout):
    offset, sizes, strides = layout
    theirs = torch.randn(12, dtype=torch.float64, requires_grad=True)
    flat, expected = anyshape.tensor(theirs.detach()), theirs.as_strided(sizes, strides, offset)
    assert_close([Strided.operator(flat, *layout), anyshape.compile(Strided.operator)(flat, *layout)], [expected] * 2)
    gradient = anyshape.grad(lambda flat: Strided.operator(flat, *layout).sin().sum())(flat)
    assert_close([gradient], torch.autograd.grad(expected.sin().sum(), theirs))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_shifts_by_any_count_are_pytorchs(dtype):
    x, count = torch.tensor([[0], [1], [-1], [77], [-100]]).to(dtype), torch.arange(-2, 67).to(dtype)

    def shifts(x, count):
        return shift_left(x, count), shift_right(x, count)

    for function in shifts, anyshape.compile(shifts):
        assert_close(function(anyshape.from_dlpack(x), anyshape.from_dlpack(count)), (x << count, x >> count))


def test_random_bits_are_splitmix64():
    """Checks the generator's first three outputs from the seed 1234567."""
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423 - 2**64]
    for function in random_bits, anyshape.compile(random_bits):
        assert function(anyshape.tensor(1234567), anyshape.arange(1, 4)).tolist() == published


def test_attention_with_factors_on_its_weights_and_its_gradients():
    q, k, v = (torch.randn(2, 3, rows, 4, requires_grad=True) for rows in (5, 6, 6))
    bias, factors, gradient = torch.randn(5, 6), torch.rand(2, 3, 5, 6), torch.randn(2, 3, 5, 4)
    expected = ((q @ k.mT / 2 + bias).softmax(-1) * factors) @ v
    ours = [anyshape.tensor(x.detach()) for x in (gradient, q, k, v, bias, factors)]

    def both(gradient, *operands):
        arguments = (*operands[:4], None, False, operands[4])
        return swap_heads_and_rows(DroppedAttention.operator(*arguments)), attention_gradients(gradient, *arguments)

    for function in both, anyshape.compile(both):
        assert_close(function(*ours), (expected, torch.autograd.grad(expected, (q, k, v), gradient, retain_graph=True)))
