"""Operators that particular families of models need: experts, deformable attention, linear attention and speech."""

import itertools

import pytest
import torch
from support import assert_close, assert_follows_eager, assert_matches_eager
from torch import nn
from torch.nn import functional

import anyshape


def by_expert(x, weights, ends):
    runs = itertools.pairwise([0, *ends.tolist()])
    return torch.cat([x[start:end] @ matrix for (start, end), matrix in zip(runs, weights, strict=True)])


def grouped_calls(dtype=torch.float32):
    for ends in [2, 2, 7, 9], [0, 0, 0, 1], [40, 40, 41, 80], [0, 0, 0, 0]:
        yield torch.randn(ends[-1], 8, dtype=dtype), torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize(("turned", "dtype"), [(True, torch.float32), (False, torch.float32), (True, torch.bfloat16)])
def test_each_row_meets_only_its_own_expert(turned, dtype, tmp_path):
    stored = torch.randn(4, *(24, 8)[:: 1 if turned else -1], dtype=dtype)
    fast = anyshape.compile(lambda x, ends: torch._grouped_mm(x, stored.mT if turned else stored, offs=ends))
    stored[1] = torch.nan  # No call has a row for it.
    for x, ends in grouped_calls(dtype):
        assert_close(fast(x, ends), by_expert(x, stored.mT if turned else stored, ends))
    assert (len(fast.programs), fast.fallbacks) == (1, [])
    anyshape.save(fast, tmp_path / "experts.anyshape")
    x, ends = next(grouped_calls(dtype))
    assert_close(anyshape.load(tmp_path / "experts.anyshape")(x, ends), fast(x, ends))


def test_experts_have_gradients():
    weights = torch.randn(4, 24, 8, requires_grad=True)
    fast = anyshape.compile(lambda x, ends: torch._grouped_mm(x, weights.mT, offs=ends).sin())
    for x, ends in grouped_calls():
        results = fast(x.requires_grad_(), ends), by_expert(x, weights.mT, ends).sin()
        assert_close(*(torch.autograd.grad(result.sum(), [x, weights]) for result in results))
    assert (fast.fallbacks, fast.eager_calls) == ([], 0)


def test_experts_run_on_a_gpu(on_gpu):
    weights = torch.randn(4, 24, 8)
    fast = anyshape.compile(lambda x, ends: torch._grouped_mm(x, weights.mT, offs=ends))
    for x, ends in itertools.islice(grouped_calls(), 2):
        assert_close(fast(x, ends), by_expert(x, weights.mT, ends))


def test_ends_beyond_the_rows_read_nothing_else():
    weights, x = torch.randn(3, 8, 4), torch.randn(5, 8)
    fast = anyshape.compile(lambda x, ends: torch._grouped_mm(x, weights, offs=ends))
    assert_close(fast(x, torch.tensor([-7, 99, 2**31 - 1], dtype=torch.int32)), x @ weights[1])
    with pytest.raises(anyshape.ShapeError, match="2 groups"):
        fast(x, torch.tensor([1, 5], dtype=torch.int32))


SAMPLINGS = itertools.product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True])
QUICK_SAMPLINGS = [("bilinear", "zeros", False), ("nearest", "reflection", True)]


@pytest.mark.parametrize(
    ("mode", "padding", "aligns"),
    [pytest.param(*x, marks=[pytest.mark.slow] * (x not in QUICK_SAMPLINGS)) for x in SAMPLINGS],
)
def test_grid_sample(mode, padding, aligns):
    def sample(x, grid):
        return functional.grid_sample(x, grid, mode, padding, aligns)

    shapes = [((2, 3, 5, 7), (2, 4, 6, 2)), ((1, 2, 1, 3), (1, 9, 1, 2)), ((2, 3, 4, 4), (3, 4, 6, 2))]
    shapes += [((2, 2, 3, 4, 5), (2, 2, 3, 4, 3))] * (padding == "border")
    assert_follows_eager(sample, [(torch.randn(x), torch.randn(grid) * 1.5) for x, grid in shapes], 2)


@pytest.mark.parametrize(("upper", "left", "unit"), [(False, True, True), (True, True, False), (False, False, False)])
def test_solve_triangular(upper, left, unit):
    def solve(matrix, known):
        return torch.linalg.solve_triangular(
            matrix, known if left else known.mT, upper=upper, left=left, unitriangular=unit
        )

    calls = [
        (torch.randn(b, n, n) / n + torch.eye(n), torch.randn(b, n, k))
        for b, n, k in [(2, 5, 3), (1, 1, 1), (3, 17, 9)]
    ]
    assert_follows_eager(solve, [*calls, (torch.randn(2, 3, 3), torch.randn(2, 4, 3))])


@pytest.mark.parametrize("dim", [0, 2, None])
def test_weight_norm(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 4), dim=dim)
    with torch.no_grad():
        layer.parametrizations.weight.original0.mul_(3)
    assert_follows_eager(layer, [(torch.randn(2, 2, n),) for n in (9, 4)])


def test_complex_numbers_move_to_their_own_device():
    assert_follows_eager(lambda x: torch.view_as_real(torch.polar(x, x).to(x.device)), [(torch.randn(3),)])


def test_a_block_that_is_named_for_the_profiler_compiles():
    def named(x):
        with torch.profiler.record_function("doubling"):
            return x * 2

    assert_matches_eager(named, [(torch.randn(n),) for n in (3, 5)])


def test_a_lazy_module_is_compiled_once_it_has_weights():
    fast, x = anyshape.compile(model := torch.nn.Sequential(torch.nn.LazyLinear(3))), torch.randn(2, 4)
    with pytest.raises(anyshape.UnsupportedError, match="no weights yet"):
        anyshape.compile(model, strict=True)(x)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
    assert (len(fast.programs), fast.eager_calls) == (1, 1)
