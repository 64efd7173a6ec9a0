"""Reductions, gathers and joins, at lengths on both sides of every vector width."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_matches_eager

import anyshape
from anyshape.kernel.scalar import Indirect

LENGTHS = (7, 1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 31, 32, 33, 131)
SHAPES = [*zip(LENGTHS, reversed(LENGTHS), strict=True), (1, 1), (257, 300)]
EMPTY = [(0, 5), (5, 0), (0, 0)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.int64], ids=str)
def test_sums_and_products_cover_each_element_once(target, dtype):
    def reductions(x):
        signs = torch.where(x > 0, 1, -1).to(dtype)
        return x.sum(), x.sum(0), x.sum(1), signs.prod(0), signs.prod(1), (x > 3).any(1), (x > -4).all(0)

    assert_matches_eager(reductions, [(torch.randint(-4, 5, shape).to(dtype),) for shape in SHAPES + EMPTY])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16], ids=str)
def test_extremes_ignore_idle_lanes_and_keep_nan(target, dtype):
    def extremes(x):
        return x.amax(), x.amax(0), x.amax(1), (-x).amin(1), x.argmax(1), x.argmin(0)

    inputs = [torch.randint(-50, -1, shape).to(dtype) for shape in SHAPES]
    if dtype.is_floating_point:
        inputs += [x.masked_fill(torch.rand(x.shape) < 0.05, torch.nan) for x in inputs]
    assert_matches_eager(extremes, [(x,) for x in inputs])


def test_normalisations_serve_any_shape(target):
    def normalise(x):
        return x.softmax(1), x.softmax(0), x.log_softmax(1), F.layer_norm(x, x.shape[1:]), x.mean(1)

    assert_matches_eager(normalise, [(torch.randn(shape) * 3,) for shape in SHAPES + EMPTY])


def test_running_totals_of_costly_elements_go_on_from_block_to_block(target):
    calls = [(torch.randn(rows, length),) for rows, length in [(3, 17), (1, 1), (2, 0), (2, 1024), (3, 2051)]]
    assert_matches_eager(lambda x: (x.sigmoid().cumsum(1), x.double().tanh().cummax(1).values), calls)


def test_a_long_sum_loses_no_small_terms(target):
    x = torch.full((3_000_000, 2), 0.1)
    total, columns = anyshape.compile(lambda x: (x.sum(), x.sum(0)))(x)
    assert_close((total, columns), (x.double().sum().float(), x.double().sum(0).float()))


def test_a_long_sum_of_float64_is_off_by_no_more_than_its_last_bits(target):
    x = torch.full((300_001, 3), 0.1, dtype=torch.float64)
    x[5, 2] = math.inf
    total, columns = anyshape.compile(lambda x: (x[:, 0].sum(), x.sum(0)))(x)
    exact = math.fsum(x[:, 0].tolist())
    assert [total.item(), *columns.tolist()] == pytest.approx([exact, exact, exact, math.inf], rel=1e-15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bool], ids=str)
def test_gathers_and_strided_reads_find_their_elements(target, dtype):
    def gathers(x, rows, columns):
        return (
            F.embedding(rows, x),
            x[:, columns - x.shape[1]],
            x.gather(1, columns.expand(x.shape[0], -1)),
            x[rows, columns],
            x.T.contiguous(),
            x[:, ::3].flip(1),
        )

    calls = [
        (torch.randn(m, n).relu().to(dtype), torch.randint(m, (count,)), torch.randint(n, (count,)))
        for m, n in SHAPES
        for count in (19, 0, 1, 32)
    ]
    assert_matches_eager(gathers, calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8], ids=str)
def test_joins_may_change_source_in_any_lane(target, dtype):
    def joins(x, y):
        return torch.cat([x, y, x], 1) + 1, torch.cat([x.T, y.T]), torch.cat([y, x], 1).sum(1), F.pad(x, (3, 2, 1, 0))

    lengths = (0, *LENGTHS)
    calls = [[torch.randint(50, (3, n)).to(dtype) for n in (a, b)] for a in LENGTHS + lengths[:1] for b in lengths]
    assert_matches_eager(joins, calls)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_kernel_gets_its_buffers_in_order_however_its_indices_are_named(device, request, monkeypatch):
    """Indices that are read from tensors sort by their names, and "indirect100" comes before "indirect99"."""
    if device == "gpu":
        request.getfixturevalue("on_gpu")
    table, rows, columns = torch.randn(4, 4), torch.tensor([[0], [2], [1]]), torch.tensor([2, 0, 3])
    monkeypatch.setattr(Indirect, "_serial", itertools.count(10**9 - 1, -1))
    fast = anyshape.compile(lambda x, i, j: (x + 1, table[i, j], table[j, i] * x.sum()))
    assert_close(fast(table, rows, columns)[1:], (table[rows, columns], table[columns, rows] * table.sum()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float32, torch.bool], ids=str)
def test_pairs_are_read_and_interleaved_at_every_length(target, dtype):
    def function(x, row):
        return torch.stack([x[:, 1::2], row.expand(x.shape[0], -1)], -1).flatten(1), x.repeat_interleave(2, 1)

    fast = anyshape.compile(function, strict=True)
    for rows, length in (3, 5), (1, 1), (2, 0), (2, 8), (3, 75), (1, 200):
        x, row = (torch.randint(-3, 3, shape).to(dtype) for shape in ((rows, 2 * length), (length,)))
        assert all(map(torch.equal, fast(x, row), function(x, row)))
