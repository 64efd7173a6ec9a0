"""Memory that runs out or must come back, and small stacks."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from torch import nn

import anyshape
from anyshape.runtime.arenas import ArenaPool

only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@only_on_linux
def test_under_a_limit_on_address_space_a_large_call_raises_and_a_huge_arena_is_given_back(run_python):
    script = """
        import resource, numpy as np, anyshape

        def mapped():
            return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

        def spread(x):
            table = np.exp(x[:, None] * x)
            return (table @ (table @ x[:, None]))[:3]

        fast = anyshape.compile(spread)
        fast(np.zeros(3))
        before = mapped()
        resource.setrlimit(resource.RLIMIT_AS, (before + (300 << 20),) * 2)
        for function in fast, anyshape.compile(spread):
            try:
                function(np.zeros(10_000))
            except MemoryError as error:
                print(type(error).__name__)
        print(fast(np.zeros(4_000)).sum(), mapped() - before < 32 << 20)  # The table takes 128 MB.
    """
    assert run_python(script, threads=1).split() == ["OutOfMemoryError"] * 2 + ["0.0", "True"]


def test_a_large_arena_is_kept_only_while_large_calls_keep_coming():
    pool = ArenaPool()

    def finds_room(size):
        arena = pool.take(1)
        had_room, arena._words[1] = arena.size >= size, max(arena.size, size)
        pool.give_back(arena)
        return had_room

    assert [finds_room(size) for size in (100, 100, 1 << 30, 100)] == [False, True, False, False]
    assert sum(finds_room(1 << 30) for _ in range(1000)) > 980
    assert sum(finds_room(100) for _ in range(100)) > 98
    assert [arena.size for arena in pool.idle] == [100]


def test_an_argument_whose_copy_cannot_be_allocated_raises_a_memory_error():
    fast = anyshape.compile(lambda x: x.sum())
    for _ in range(3):
        with pytest.raises(MemoryError, match="more memory"):
            fast(torch.ones(1, 1).expand(2**28, 2**28))
        assert fast(torch.ones(2, 3)) == 6


@pytest.mark.parametrize("other_size", [lambda x: 1, lambda x: 0, lambda x: x.shape[0]])
def test_constant_sizes_that_overflow_raise_a_memory_error(other_size):
    with pytest.raises(MemoryError, match="overflows"):
        anyshape.compile(lambda x: x.new_zeros(other_size(x), 2**40, 2**40))(torch.ones(3))


@pytest.mark.parametrize("trains", [False, True])
def test_dropping_a_compiled_module_frees_its_programs_and_lets_go_of_the_weights(trains):
    fast = anyshape.compile(nn.Linear(4, 4))
    with torch.set_grad_enabled(trains):
        results = [fast(torch.ones(rows, 4)) for rows in range(1, 4)]
    if trains:
        results[0].sum().backward()
    parts = [weakref.ref(part) for part in (fast.weight, *fast.programs)]
    del fast, results
    gc.collect()
    assert [part() for part in parts] == [None, None]


def assert_matches_on_a_small_stack(function, *arguments):
    usual = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(anyshape.compile(function), *arguments).result()
    finally:
        threading.stack_size(usual)
    assert_close(result, function(*arguments))


def test_a_long_sequence_needs_no_more_stack():
    def along(query, keys):
        row = keys.flatten()
        return F.scaled_dot_product_attention(query, keys, keys), row.softmax(0), row.sort().values

    assert_matches_on_a_small_stack(along, torch.randn(1, 1, 3, 2), torch.randn(1, 1, 100_000, 2))


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_long_chain_of_weights_needs_no_more_stack(count):
    weights = list(torch.randint(9, (count, 4)))
    assert_matches_on_a_small_stack(lambda x: sum(weights, x), torch.arange(4))


@only_on_linux
@pytest.mark.slow
def test_a_short_soak(run_python):
    assert "No wrong answer" in run_python(Path(__file__).parents[2] / "conformance/soak.py", "--calls", 12_000)
