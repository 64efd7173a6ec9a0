import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager

import anyshape
from anyshape.shapes import symbol

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def whole(*shape, dtype=torch.float32):
    """Small whole numbers: every order of summation gives the same bits, so one wrong term shows."""
    return torch.randint(-4, 5, shape).to(dtype)


def around(*edges):
    return sorted({0, 1, 2, *(edge + step for edge in edges for step in (-1, 0, 1))})


def panel_width(target, dtype):
    return target.panel_width(anyshape.float32 if dtype is torch.float32 else anyshape.float64, symbol("columns"))


def tallest(target):
    return max(tile.rows for tile in target.tiles)


@FLOATS
def test_one_program_multiplies_any_sizes(target, dtype):
    width = panel_width(target, dtype)
    rows = [*range(2 * tallest(target) + 2), 97]
    sizes = itertools.product(rows, around(width // 2, width, 2 * width), (0, 1, 3, 17))
    large = [(389, 67, 769), (1, 1031, 257), (1031, 1, 257), (3, 5, 70001), (395, 401, 530)]
    fast = anyshape.compile(lambda x, y: (x @ y, y.T @ x.T))
    for m, n, k in (*sizes, *large):
        x, y = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
        product, transposed = fast(x, y)
        assert torch.equal(product, x @ y) and torch.equal(transposed, (x @ y).T), (m, n, k)
    assert len(fast.programs) == 1


@FLOATS
def test_packed_weights_of_any_size_serve_any_number_of_rows(target, dtype):
    width = panel_width(target, dtype)
    sizes = [(0, 5), (5, 0), (1, 1), (7, width - 1), (16, width), (3, width + 1), (701, 3 * width + 2)]
    sizes += [(9, 3 * width // 4), (701, 1), (130, 8)]
    weights = [whole(k, n, dtype=dtype) for k, n in sizes]
    transposed = whole(width + 3, 701, dtype=dtype)

    def products(x):
        return [*(x[:, : len(weight)] @ weight for weight in weights), F.linear(x, transposed)]

    rows = [*range(2 * tallest(target) + 2), 95, 96, 97, 389]
    assert_matches_eager(products, [(whole(m, 701, dtype=dtype),) for m in rows])


def test_thin_and_small_products_serve_any_layout_and_epilogue(target):
    def products(x, y, bias):
        return x @ y, x.mT.clone().mT @ (y * 2) + bias, (y.mT @ x.mT).mT.relu()

    sizes = [
        (5, 3, 4, 2),
        (70, 3, 3, 3),
        (2, 131, 8, 4),
        (3, 1, 1, 1),
        (2, 1100, 9, 1),
        (2, 3, 1030, 21),
        (1, 8, 20, 1100),
        (3, 140, 128, 32),
        (4, 9, 17, 13),
        (2, 27, 129, 16),
    ]
    assert_matches_eager(products, [(whole(b, m, k), whole(b, k, n), whole(n)) for b, m, k, n in sizes])


def test_batches_broadcast_and_vectors_multiply(target):
    def products(x, y):
        return x @ y, x.sum(0) @ y, x @ y.sum((0, 1)), x @ y.sum((0, 1, 3)), x.sum((0, 1, 2)) @ y

    sizes = [(2, 3, 5, 7, 9), (1, 1, 1, 1, 1), (3, 2, 13, 33, 35), (2, 1, 9, 0, 4), (0, 2, 3, 4, 5), (2, 0, 3, 4, 5)]
    assert_matches_eager(products, [(whole(a, 1, m, k), whole(1, b, k, n)) for a, b, m, k, n in sizes])


@FLOATS
def test_epilogues_see_the_right_row_and_column(target, dtype):
    weight, bias = torch.randn(37, 19, dtype=dtype) / 4, torch.randn(37, dtype=dtype)

    def layers(x, residual, scale):
        return (
            F.gelu(F.linear(x, weight, bias)) * scale + residual,
            (F.linear(x * 2, weight) + residual.flip(1)).relu().transpose(1, 2).contiguous(),
            (F.linear(x.tanh(), weight, bias).to(torch.float64) * scale).softmax(-1).float(),
        )

    sizes = [(2, 7), (1, 1), (0, 3), (3, 0), (3, 67)]
    assert_matches_eager(layers, [[torch.randn(b, n, last, dtype=dtype) for last in (19, 37, 1)] for b, n in sizes])


def test_narrow_floats_and_integers_multiply(target):
    dtypes = torch.float16, torch.bfloat16, torch.int64, torch.int32
    calls = [(whole(m, k), whole(k, n)) for m, k, n in [(5, 7, 9), (1, 1, 1), (13, 15, 35), (3, 0, 2)]]
    assert_matches_eager(lambda x, y: [x.to(dtype) @ y.to(dtype) for dtype in dtypes], calls)


def test_nan_and_infinity_reach_only_their_own_rows_and_columns(target):
    x, y = whole(11, 5), whole(5, 35)
    x[3, 2], x[10, 0], y[1, 34], y[4, 0] = torch.nan, torch.inf, -torch.inf, torch.nan
    assert_matches_eager(lambda x, right: (x @ right, x @ y), [(x, y)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_weights_are_packed_as_halves(target, dtype):
    first, second, filters = whole(50, 400, dtype=dtype), whole(7, 400, dtype=dtype), whole(50, 20, 3, dtype=dtype)

    def layers(x):
        return F.linear(x, first), F.linear(x, second), F.conv1d(x.view(-1, 20, 20), filters)

    fast = anyshape.compile(layers)
    for rows in 1, 3, 8, 41:
        x = whole(rows, 400, dtype=dtype)
        assert all(map(torch.equal, fast(x), layers(x)))
    assert {value.dtype.itemsize for value in fast.programs[0].prepacking.outputs} == {2}


def test_a_transposed_left_side_is_read_where_it_lies(target):
    fast = anyshape.compile(lambda x, y: x.T @ y)
    for m, n, k in (5, 70, 300), (1, 1, 1), (33, 3, 0), (400, 17, 9):
        x, y = whole(k, m), whole(k, n)
        assert torch.equal(fast(x, y), x.T @ y)
    assert len(fast.programs[0].schedule.launches) == 1


def test_a_chain_of_convolutions_serves_any_image(target):
    stem, wide, grouped, depthwise = whole(40, 3, 5, 5), whole(150, 40, 3, 3), whole(6, 75, 3, 1), whole(6, 1, 3, 3)
    deep = whole(4, 150, 3, 3)

    def chain(x, y):
        first = F.conv2d(x, stem, stride=2, padding=2).clamp(-3, 3)
        second = F.conv2d(F.max_pool2d(first, 3, 2, 1), wide, padding=(2, 1), dilation=(2, 1)).clamp(-2, 2)
        third = F.conv2d(second, grouped, groups=2, padding="same").clamp(-9, 9)
        return F.conv2d(third, depthwise, groups=6, padding=1) + third, F.conv2d(y, deep, stride=2, padding=1)

    fast = anyshape.compile(chain)
    for batch, height, width in (2, 19, 30), (1, 1, 1), (0, 4, 4), (3, 50, 41):
        x, y = whole(batch, 3, height, width), whole(batch, 150, width, height)
        assert all(map(torch.equal, fast(x, y), chain(x, y)))
    assert len(fast.programs) == 1
