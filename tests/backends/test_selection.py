"""Sorts, masks and scatters give eager's exact result, however many threads share them."""

import subprocess
import sys

import pytest
import torch

import anyshape


def awkward(length, dtype):
    """Yields lines that take each path of a radix sort: ties, clusters, extremes and runs that are in order."""
    if dtype.is_floating_point:
        spread = torch.randn(length, dtype=torch.float64)
        edges = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-42, 1])
        lines = spread, (spread * 30).exp(), 1 + spread * 1e-6, edges[torch.randint(8, (length,))]
    else:
        edges = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1])
        lines = 1 << torch.randint(63, (length,)), torch.randint(5000, (length,)), edges[torch.randint(4, (length,))]
    lines = [line.to(dtype) for line in lines]
    return torch.stack([*lines, lines[1].sort().values, lines[1].sort().values.flip(0), torch.ones_like(lines[0])])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8], ids=str)
def test_ranks_are_those_of_a_stable_sort(dtype):
    fast = anyshape.compile(lambda x, k: (x.topk(k).indices, x.kthvalue(k).indices, x.T.argsort(dim=0, stable=True)))
    short = (7, [3, 7]), (1, [1]), (9, [4, 5]), (25, [2, 24, 25]), (32, [15, 16, 32]), (33, [24, 33])
    for length, counts in *short, (300, [1, 25, 150]), (5003, [24, 25, 400, 5003]):
        x = awkward(length, dtype)
        rising, falling = (x.argsort(dim=1, descending=down, stable=True) for down in (False, True))
        for k in counts:
            largest, kth, order = fast(x, k)
            assert torch.equal(largest, falling[:, :k]), (length, k)
            assert torch.equal(kth, rising[:, k - 1]), (length, k)
            assert torch.equal(order.T, rising), length


def test_a_median_is_the_first_nan_or_the_middle_of_a_stable_sort(target):
    fast = anyshape.compile(lambda x: x.median(1).indices)
    for length in 9, 1, 2, 48, 50, 3001:
        x = awkward(length, torch.float32)
        middle = x.argsort(dim=1, stable=True)[:, (length - 1) // 2]
        assert torch.equal(fast(x), torch.where(x.isnan().any(1), x.isnan().int().argmax(1), middle))


def shared_work(x, index, rows):
    into = torch.zeros_like(rows)
    return (
        x.argsort(stable=True),
        x.sort(descending=True, stable=True).indices[: x.shape[0] * 2 // 3],
        (x > 0).nonzero(),
        into.index_add(0, index[:, 0], rows),
        into.index_copy(0, index[:, 1], rows),
        into.scatter_add(1, index % rows.shape[1], rows),
        into.index_reduce(0, index[:, 2], rows, "amax", include_self=False),
    )


def check_shared_work():
    torch.set_num_threads(1)  # Then eager, too, stores in order.
    fast = anyshape.compile(shared_work)
    for length, count, width in (70_001, 3000, 40), (0, 0, 64), (1025, 1, 33), (50_000, 2000, 3), (33_000, 900, 64):
        rows, index = torch.randn(count, width), torch.randint(max(count, 1), (count, width))
        for x in awkward(length, torch.float32)[::3]:
            torch.testing.assert_close(fast(x, index, rows), shared_work(x, index, rows), rtol=0, atol=0)
    assert not fast.eager_calls


def test_threads_share_a_sort_a_mask_and_a_scatter(monkeypatch):
    monkeypatch.setenv("ANYSHAPE_NUM_THREADS", "3")
    subprocess.run([sys.executable, __file__], check=True)


if __name__ == "__main__":
    check_shared_work()
