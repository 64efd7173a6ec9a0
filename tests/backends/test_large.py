"""Tensors with more elements than 32 bits can count. Each test needs up to 7 GB."""

import pytest
import torch

import anyshape

pytestmark = pytest.mark.slow

ROWS, COLUMNS = 32_771, 65_537
COUNT = ROWS * COLUMNS
PERIOD = 251  # A prime, so an offset that wraps at a power of two finds another value.


@pytest.fixture(scope="module")
def x():
    assert COUNT > 2**31
    return torch.arange(PERIOD, dtype=torch.uint8).repeat(COUNT // PERIOD + 1)[:COUNT].view(ROWS, COLUMNS)


def compiled(function, *arguments):
    """Compiles the function at a tiny size, and then calls it."""
    fast = anyshape.compile(function)
    fast(*(torch.zeros([3] * x.dim(), dtype=x.dtype) for x in arguments))
    result = fast(*arguments)
    assert (len(fast.programs), fast.eager_calls) == (1, 0)
    return result


def by_blocks(function, x):
    """Eager would widen the whole tensor to 64 bits before it summed."""
    return [function(block) for block in x.split(512)]


def test_pointwise(x):
    assert torch.equal(compiled(lambda x: x ^ 85, x), x ^ 85)
    assert torch.equal(compiled(lambda x: x + x[0], x), x + x[0])


def test_a_full_reduction(x):
    assert compiled(lambda x: x.sum(), x) == sum(by_blocks(torch.sum, x))


def test_a_reduction_of_each_axis(x):
    assert torch.equal(compiled(lambda x: x.sum(1), x), torch.cat(by_blocks(lambda block: block.sum(1), x)))
    assert torch.equal(compiled(lambda x: x.sum(0), x), sum(by_blocks(lambda block: block.sum(0), x)))


def test_a_position_beyond_32_bits(x):
    marked = x.flatten().clone()
    marked[-5] = 255
    assert compiled(torch.argmax, marked) == COUNT - 5


def test_a_transpose(x):
    assert torch.equal(compiled(lambda x: x.T.contiguous(), x), x.T)


def test_indexing(x):
    places = torch.tensor([0, 2**31 - 1, 2**31, 2**31 + 17, COUNT - 1, -2])
    assert torch.equal(compiled(lambda x, places: x[places], x.flatten(), places), x.flatten()[places])
    rows = torch.tensor([ROWS - 1, 0, -2])
    assert torch.equal(compiled(lambda x, rows: x[rows], x, rows), x[rows])
    assert torch.equal(compiled(lambda x: x[-40:], x.flatten()), x.flatten()[-40:])


def test_a_mask(x):
    mask = torch.ones(COUNT, dtype=torch.bool)
    mask[-7:] = False
    assert compiled(torch.count_nonzero, mask) == COUNT - 7
    mask.logical_not_()
    assert compiled(torch.nonzero, mask).flatten().tolist() == list(range(COUNT - 7, COUNT))
    assert torch.equal(compiled(lambda x, mask: x[mask], x.flatten(), mask), x.flatten()[-7:])
