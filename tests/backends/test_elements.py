"""Conversions and integer arithmetic, bit for bit."""

import itertools

import numpy as np
import pytest
import torch

import anyshape

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
DTYPES = [torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64]


def assert_identical(actual, expected):
    """Tells the zeros apart, but not one NaN from another."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def every_pattern(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def edges(dtype):
    if dtype is torch.bool:
        return torch.tensor([True, False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [0.0, 0.4, 0.5, 1, 1.5, 2.5, 100.7, 255, 3e4, 2e9, 1e18, info.max, info.tiny, info.tiny / 4]
        values = torch.tensor([*values, torch.inf, torch.nan], dtype=torch.float64)
        return torch.cat([values, -values]).to(dtype)
    info = torch.iinfo(dtype)
    values = [0, 1, -1, 2, -2, 3, -7, 127, 128, 257, 2049, 65519, 65520, 2**24 + 1, 2**53 + 1]
    return torch.tensor([info.min, info.min + 1, info.max, *(v for v in values if info.min <= v <= info.max)]).to(dtype)


def test_every_dtype_casts_to_every_other(target):
    inputs = [edges(dtype) for dtype in DTYPES]
    results = anyshape.compile(lambda inputs: [[x.to(dtype) for dtype in DTYPES] for x in inputs])(inputs)
    for x, row in zip(inputs, results, strict=True):
        for dtype, actual in zip(DTYPES, row, strict=True):
            defined = torch.ones(x.shape, dtype=torch.bool)
            if x.is_floating_point() and dtype in INTEGERS:  # Out of range, PyTorch's answer depends on the processor.
                defined = (x.double() > torch.iinfo(dtype).min - 1.0) & (x.double() < torch.iinfo(dtype).max + 1.0)
            assert_identical(actual[defined], x.to(dtype)[defined])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_widens_exactly_and_every_tie_rounds_to_even(target, dtype):
    halves = every_pattern(dtype)
    ordered = halves[halves.isfinite()].double().unique()
    beyond = 2 * ordered[-1:] - ordered[-2:-1]  # The tie with it is where overflow starts.
    ordered = torch.cat([-beyond, ordered, beyond])
    ties = ((ordered[1:] + ordered[:-1]) / 2).float().view(torch.int32)
    anything = torch.randint(-(2**31), 2**31, (100_003,)).int()
    floats = torch.cat([halves.float().view(torch.int32), ties - 1, ties, ties + 1, anything]).view(torch.float32)

    fast = anyshape.compile(lambda half, x: (half.float(), x.to(dtype), x.to(dtype).float()))
    widened, narrowed, rounded = fast(halves, floats)
    assert_identical(widened, halves.float())
    assert_identical(narrowed, floats.to(dtype))
    assert_identical(rounded, floats.to(dtype).float())


def test_small_float16_values_survive_when_float32_denormals_are_flushed(target):
    halves = every_pattern(torch.float16)[2**15 :][:1100]
    expected = halves.float()
    fast = anyshape.compile(lambda half, x: (half.float(), x.half()))
    torch.set_flush_denormal(True)
    try:
        widened, narrowed = fast(halves, expected)
    finally:
        torch.set_flush_denormal(False)
    assert_identical(widened, expected)
    assert_identical(narrowed, halves)


def test_rounding_and_extrema_match_at_the_edges(target):
    def functions(x, y):
        return x.floor(), x.ceil(), x.trunc(), x.round(), x.abs(), -x, x.maximum(y) + 0.0, x.minimum(y) + 0.0, x / y

    fast = anyshape.compile(lambda pairs: [functions(*pair) for pair in pairs])
    pairs = [torch.cartesian_prod(edges(dtype), edges(dtype)).T.contiguous().unbind() for dtype in DTYPES[-2:]]
    for results, pair in zip(fast(pairs), pairs, strict=True):
        for actual, expected in zip(results, functions(*pair), strict=True):
            assert_identical(actual, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_division_wraps_or_raises_but_never_traps(target, dtype):
    fast = anyshape.compile(lambda x, y: (x // y, x % y, x.div(y, rounding_mode="trunc"), x.fmod(y)))
    pairs = [(x, y) for x, y in itertools.product(edges(dtype).tolist(), repeat=2) if y]
    info = torch.iinfo(dtype)

    def exact(x, y):
        truncated = abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)
        return [(v - info.min) % 2**info.bits + info.min for v in (x // y, x % y, truncated, x - truncated * y)]

    x, y = torch.tensor(pairs, dtype=dtype).T
    assert torch.stack(fast(x, y), 1).tolist() == [exact(*pair) for pair in pairs]
    with pytest.raises(ZeroDivisionError):
        fast(x, torch.cat([y[1:], y[:1] * 0]))


def test_numpy_integers_divided_by_zero_give_zero(target):
    x, y = np.array([5, -(2**63), 0, -(2**63), 7]), np.array([0, 0, 0, -1, -2])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(anyshape.compile(lambda x, y: (x // y, x % y))(x, y), (x // y, x % y))
