import math

import numpy as np
import pytest
import torch

import anyshape

# The most that each may be off, in units in the last place of the exact result.
BOUNDS = {"exp": 1.5, "log": 3.0, "tanh": 2.5, "erf": 3.0, "expm1": 2.5, "log1p": 3.5}
BOUNDS |= {"sin": 3.0, "cos": 3.0, "tan": 6.0, "asin": 3.0, "acos": 2.0, "atan": 2.5}


def functions(x):
    return {name: getattr(torch, name)(x) for name in BOUNDS}


def assert_within_bounds(fast, patterns):
    x = patterns.to(torch.int32).view(torch.float32)
    results = fast(x)
    for name, exact in functions(x.double()).items():
        actual, rounded = results[name], exact.float()
        assert torch.equal(actual.isnan(), exact.isnan()), name
        assert torch.equal(actual.isinf(), rounded.isinf()), name
        assert torch.equal(actual.signbit() | exact.isnan(), exact.signbit() | exact.isnan()), name
        unit = (exact.abs().clamp(min=2.0**-126).view(torch.int64) & 0x7FF << 52).view(torch.float64) * 2.0**-23
        error = ((actual - exact).abs() / unit).where(rounded.isfinite(), 0)
        assert error.max() <= BOUNDS[name], f"{name}({x[error.argmax()].item()!r}) is off by {error.max():.2f}"


def test_errors_stay_within_a_few_units_in_the_last_place(target):
    # Where a formula changes, a result leaves the range, or the input does.
    edges = torch.tensor([0, 2.0**-126, 0.5**0.5, 0.625, 0.75, 1, 2**0.5, 4, 9, 87.3365, 88.72284, 103.972, torch.inf])
    edges = torch.cat([edges, torch.tensor([2.0**-24, 0.5, 2.0**24, 2.0**28]), torch.arange(1, 9) * torch.pi / 4])
    near_edges = torch.cat([edges, -edges]).view(torch.int32)[:, None] + torch.arange(-2000, 2000)
    patterns = torch.cat([torch.arange(-(2**31), 2**31, 4099), near_edges.flatten()])
    assert_within_bounds(anyshape.compile(functions), patterns)


@pytest.mark.slow
def test_errors_stay_within_bounds_on_a_dense_sweep(target):
    fast = anyshape.compile(functions)
    for start in range(-(2**31), 2**31, 2**25):
        assert_within_bounds(fast, torch.arange(start, start + 2**25, 31))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_values_are_exact(target, dtype):
    x = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    results = anyshape.compile(functions)(x)
    for name, expected in functions(x).items():
        assert list(map(repr, results[name].tolist())) == list(map(repr, expected.tolist())), name


def test_angles_near_a_multiple_of_a_quarter_turn_keep_their_precision(target):
    quarters = torch.cat([torch.arange(50_000), torch.randint(2**28, (50_000,))]).double()
    assert_within_bounds(anyshape.compile(functions), (quarters * torch.pi / 2).float().view(torch.int32))


@pytest.mark.parametrize(("function", "ulps"), [(torch.pow, 1), (torch.atan2, 3)])
def test_functions_of_two_numbers(target, function, ulps):
    edges = torch.tensor([0, 1e-45, 1e-38, 0.5, 1, 1.5, 2, 3, 10, 2**23 + 1, 2**24, 1e10, 3e38, torch.inf, torch.nan])
    edges = torch.cat([edges, -edges])
    any_floats = torch.randint(-(2**31), 2**31, (2, 20_000)).int().view(torch.float32)
    near_one = torch.stack([1 + torch.randn(20_000) / 8, torch.randn(20_000) * 300])
    x, y = torch.cat([torch.cartesian_prod(edges, edges).T, any_floats, near_one, torch.randn(2, 20_000) * 9], 1)
    actual, exact = anyshape.compile(lambda x, y: function(x, y))(x, y), function(x.double(), y.double()).float()
    assert torch.equal(actual.isnan(), exact.isnan())
    apart = actual.view(torch.int32).long() - exact.view(torch.int32)
    assert apart[~exact.isnan()].abs().max() <= ulps


def test_float32_remainders_are_exact(target):
    divisors = torch.randn(4096) * 2.0 ** torch.randint(-140, 100, (4096,))
    multiples = divisors * torch.randint(-(2**23), 2**23, (4096,))
    special = torch.tensor([0.0, -0.0, 1.5, -3e38, 1e-45, math.inf, -math.inf, math.nan])
    pairs = [(multiples, divisors), (multiples.nextafter(0 * divisors), divisors), (divisors.flip(0), divisors)]
    fast = anyshape.compile(torch.fmod)
    for x, y in (*pairs, (special.repeat(8), special.repeat_interleave(8))):
        with np.errstate(invalid="ignore"):
            expected = np.fmod(x.numpy(), y.numpy())
        np.testing.assert_array_equal(result := fast(x, y).numpy(), expected)
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()


def test_powers_that_a_float_holds_are_exact(target):
    x, y = torch.cartesian_prod(torch.arange(-15.0, 16), torch.arange(7.0)).T
    assert torch.equal(anyshape.compile(lambda x, y: x**y)(x, y), x**y)


def test_float64_sines_stay_within_three_units_in_the_last_place(target):
    near_zeros = torch.randint(2**21, (20_000,)).double() * (torch.pi / 2)
    x = torch.cat([near_zeros, torch.randn(20_000).double() * 5, torch.logspace(-300, 300, 2001, dtype=torch.float64)])
    for actual, exact in zip(anyshape.compile(lambda x: (x.sin(), x.cos()))(x), (math.sin, math.cos), strict=True):
        np.testing.assert_array_max_ulp(actual.numpy(), np.array([*map(exact, x.tolist())]), 3)


def test_numpy_functions_get_every_lane(target):
    def library(x, y):
        return np.sin(x), np.cos(x), np.expm1(x), np.log1p(y), y**x, np.fmod(x, y)

    fast = anyshape.compile(library)
    for length in 37, 0, 1, 16:
        x, y = np.linspace(-9, 9, length, dtype=np.float32), np.linspace(0.1, 3, length, dtype=np.float32)
        np.testing.assert_allclose(fast(x, y), library(x.astype(float), y.astype(float)), rtol=3e-7)
