"""Threads lose no update, and calls that change different things do not wait for each other."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from behaviour.comparing import like_eager
from torch import nn

import anyshape
from anyshape.jit import claims

pytestmark = pytest.mark.filterwarnings("ignore:anyshape (runs|lets)")

CALLS = 120
WEIGHT, ROWS = torch.ones(192, 192) / 192, torch.ones(192, 192)


def in_threads(*calls):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: calls[number % len(calls)](), range(CALLS)))


@pytest.mark.parametrize("library", [torch, np])
def test_an_argument_that_threads_add_to(library):
    weight, rows, total = library.ones((192, 192)) / 192, library.ones((192, 192)), library.zeros(4)

    @anyshape.compile
    def add(total, x):
        total += (x @ weight).mean().round()

    in_threads(lambda: add(total, rows), lambda: add(total[1:], rows))
    assert (total.tolist(), add.eager_calls) == ([CALLS / 2, CALLS, CALLS, CALLS], 0)


def test_an_argument_that_a_loaded_function_adds_to(tmp_path):
    fast, total = anyshape.compile(lambda total, x: total.add_((x @ WEIGHT).mean().round()).sum()), torch.zeros(4)
    fast(total, ROWS)
    anyshape.save(fast, tmp_path / "add.anyshape")
    loaded = anyshape.load(tmp_path / "add.anyshape")
    in_threads(lambda: loaded(total, ROWS), lambda: loaded(total, ROWS), lambda: fast(total, ROWS))
    assert total.tolist() == [CALLS + 1] * 4


def test_state_that_two_functions_share():
    state = SimpleNamespace(count=0, total=torch.zeros(()), log=[])

    def step(x):
        state.count += 1
        state.total.add_((x @ WEIGHT).mean().round())
        state.log.append(1)

    first, second = anyshape.compile(step), anyshape.compile(lambda x: step(x))
    third = anyshape.compile(lambda total, x: total.add_((x @ WEIGHT).mean().round()).clone())
    in_threads(lambda: first(ROWS), lambda: second(ROWS), lambda: third(state.total, ROWS))
    assert (state.count, len(state.log), state.total) == (CALLS * 2 // 3, CALLS * 2 // 3, CALLS)


def test_a_stateful_argument_that_threads_share():
    @anyshape.compile
    def step(totals, x):
        totals["count"] += 1
        totals["sum"] = totals["sum"] + (x @ WEIGHT).mean().round()

    step(totals := {"count": 0, "sum": torch.zeros(())}, ROWS)
    in_threads(lambda: step(totals, ROWS), lambda: step(x=ROWS, totals=totals))
    assert totals == {"count": CALLS + 1, "sum": CALLS + 1}


@like_eager
def test_a_counter_that_a_split_call_shares_with_its_part(compile):
    counts = SimpleNamespace(calls=0)

    class Part(nn.Module):
        def forward(self, x):
            counts.calls += 1
            return x @ WEIGHT

    part = Part()

    @compile
    def whole(x):
        time.time()
        counts.calls += 1
        return part(x)

    whole(ROWS), whole(ROWS)
    in_threads(lambda: whole(ROWS))
    return counts.calls


def test_training_calls_that_update_running_statistics():
    norm = nn.BatchNorm1d(192, momentum=0.01)
    first, second = anyshape.compile(norm), anyshape.compile(lambda x: norm(x @ WEIGHT))
    in_threads(lambda: first(ROWS), lambda: second(ROWS))
    assert norm.num_batches_tracked == CALLS
    torch.testing.assert_close(norm.running_mean, torch.full([192], 1 - 0.99**CALLS))


_inside = threading.local()


@torch.library.custom_op("anyshape_tests::called_back", mutates_args=())
def called_back(x: torch.Tensor) -> torch.Tensor:
    vars(_inside).pop("action", lambda: None)()
    return x.clone()


called_back.register_fake(torch.empty_like)


def with_callback(action, fast, *args):
    _inside.action = action
    fast(*args)


@pytest.fixture(scope="module")
def add():
    fast = anyshape.compile(lambda total, x: total.add_(called_back(x)).sum())
    fast(torch.zeros(2), torch.ones(2))
    return fast


def test_calls_that_write_to_different_arguments_overlap(add, monkeypatch):
    monkeypatch.setattr("anyshape.jit.variant.CALLBACK_PATIENCE", 60)
    both, totals = threading.Barrier(2, timeout=30), torch.zeros(2, 2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda total: with_callback(both.wait, add, total, torch.ones(2)), totals))
    assert (totals.tolist(), add.eager_calls) == ([[1, 1], [1, 1]], 0)


def test_a_callback_may_wait_for_a_call_on_another_thread(add, monkeypatch):
    monkeypatch.setattr("anyshape.jit.variant.CALLBACK_PATIENCE", 0.05)
    total, ones, answers = torch.zeros(2), torch.ones(2), []
    with ThreadPoolExecutor(1) as pool:
        with_callback(lambda: answers.append(pool.submit(add, total, ones).result(30)), add, total, ones)
    assert (answers, total.tolist()) == ([2], [2, 2])


@pytest.mark.parametrize("size", [2, 1 << 15])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_by_uncompiled_code_in_mid_call(add, size, mode):
    with mode(), ThreadPoolExecutor(1) as pool:
        total, ones = torch.zeros(size), torch.ones(size)
        add(total, ones), pool.submit(int).result()
        with_callback(lambda: pool.submit(mode()(total.add_), 10).result(), add, total, ones)
    assert total.tolist() == [12] * size


def test_state_that_uncompiled_code_resets_in_mid_call():
    state = SimpleNamespace(count=0, seen=torch.zeros(2))

    @anyshape.compile
    def step(x):
        x = called_back(x)
        state.count += 1
        state.seen.add_(x)

    with ThreadPoolExecutor(1) as pool:
        for reset in int, int, int, lambda: setattr(state, "count", 0), int, lambda: state.seen.data.fill_(10):
            pool.submit(int).result()
            with_callback(lambda reset=reset: pool.submit(reset).result(), step, torch.ones(2))
    assert (state.count, state.seen.tolist(), step.eager_calls) == (3, [11, 11], 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_wait_for_its_parents_threads():
    with ThreadPoolExecutor(1) as pool:
        claim = pool.submit(claims.Claim, [1]).result()
        pool.submit(claim.__enter__).result()
        if not (child := os.fork()):
            os._exit(len(claims._held))
        claim.__exit__()
    assert os.waitpid(child, 0)[1] == 0
