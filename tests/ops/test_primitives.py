"""The primitives that no public operator calls: a pass makes the panels, and overlapping arguments make `strided`."""

import numpy as np
import pytest
import torch
from support import assert_close

import anyshape
from anyshape.ops.matmul import MatmulPanels, PackPanels
from anyshape.ops.strided import Strided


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
