"""Objects that are passed in, and in which the code keeps state."""

import copy
import dataclasses
import gc
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from support import assert_close
from torch import nn

import anyshape

on_the_cpu = pytest.mark.skipif("config.getoption('--on-gpu')", reason="a GPU copies its caches")


class Layer:
    def __init__(self):
        self.keys = None

    def update(self, new):
        self.keys = new * 1 if self.keys is None else torch.cat([self.keys, new], 1)
        return self.keys


class Window(Layer):
    def update(self, new):
        whole = super().update(new)
        self.keys = whole[:, -5:]
        return whole


class Cache:
    def __init__(self, kind=Layer):
        self.kind, self.layers, self.seen = kind, [], {"tokens": 0}


TABLE = torch.linspace(-1, 1, 40).reshape(10, 4)


def step(tokens, cache):
    x = TABLE[tokens]
    cache.seen["tokens"] += tokens.shape[1]
    for depth in range(2):
        if depth == len(cache.layers):
            cache.layers.append(cache.kind())
        keys = cache.layers[depth].update(x.to(getattr(cache, "dtype", torch.float32))).float()
        x = (x @ keys.mT).softmax(-1) @ keys + depth
    return x, cache


def contents(cache):
    return [layer.keys for layer in cache.layers], cache.seen


def tokens(length=1, batch=2):
    return torch.randint(10, (batch, length))


def advance(fast, ours, theirs, length=1, batch=2):
    given = tokens(length, batch)
    result, returned = fast(given, ours)
    assert returned is ours
    assert_close([result, contents(ours)], [step(given, theirs)[0], contents(theirs)])


def fork(cache):
    """It shares the tensors."""
    other = copy.copy(cache)
    other.layers, other.seen = list(map(copy.copy, cache.layers)), dict(cache.seen)
    return other


@pytest.fixture(scope="module")
def fast():
    return anyshape.compile(step)


@pytest.fixture
def pair(fast):
    ours, theirs = Cache(), Cache()
    for length in 3, 1, 1:
        advance(fast, ours, theirs, length)
    return ours, theirs


def test_each_new_cache_takes_the_same_two_programs():
    fast = anyshape.compile(step)
    for round in range(40):
        ours, theirs = Cache(), Cache()
        for length in round % 4, 1, 0, 2:
            advance(fast, ours, theirs, length, batch=round % 3)
    assert (len(fast.programs), fast.eager_calls) == (2, 0)


@on_the_cpu
@pytest.mark.parametrize(("kind", "dtype"), [(Layer, torch.float32), (Window, torch.bfloat16)])
def test_a_cache_grows_where_it_lies(kind, dtype):
    fast, ours, theirs, moves, end = anyshape.compile(step), Cache(kind), Cache(kind), 0, None
    ours.dtype = theirs.dtype = dtype
    for _ in range(260):
        given = tokens()
        fast(given, ours), step(given, theirs)
        last = ours.layers[0].keys[0, -1].data_ptr()
        moves, end = moves + (last != end), last + 4 * dtype.itemsize
        assert_close(contents(ours), contents(theirs))
    assert moves <= 6


@on_the_cpu
def test_a_cache_that_a_module_holds_grows_where_it_lies():
    class Remembering(nn.Module):
        def forward(self, x):
            self.past = torch.cat([self.past, x, -x], 1)
            return self.past.sum(1)

    model, twin, addresses = Remembering(), Remembering(), set()
    model.past = twin.past = torch.ones(3, 1)
    fast = anyshape.compile(model)
    for _ in range(20):
        x = torch.randn(3, 1)
        assert_close([fast(x), model.past], [twin(x), twin.past])
        addresses.add(model.past.data_ptr())
    assert len(addresses) == 1


def test_forks_go_their_own_ways(fast, pair):
    branches = [pair, *([fork(cache) for cache in pair] for _ in range(2))]
    for turn in range(9):
        advance(fast, *branches[turn % 3], length=1 + turn % 2)
    for ours, theirs in branches:
        assert_close(contents(ours), contents(theirs))


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[:, 1:], torch.Tensor.numpy, np.from_dlpack])
def test_a_tensor_that_the_caller_kept_shares_nothing_with_the_next(fast, pair, keep):
    ours, theirs = pair
    kept, expected = keep(ours.layers[0].keys), keep(theirs.layers[0].keys)
    advance(fast, ours, theirs)
    ours.layers[0].keys.zero_(), theirs.layers[0].keys.zero_()
    assert_close(kept, expected)
    advance(fast, ours, theirs)


@on_the_cpu
def test_a_view_of_a_buffer_cannot_be_resized(pair):
    assert not any(layer.keys.untyped_storage().resizable() for layer in pair[0].layers)


EDITS = {
    "crop": lambda x: x[:, :-2],
    "drop the front": lambda x: x[:, 2:],
    "reorder": lambda x: x[[1, 0]],
    "write": lambda x: x.mul_(2),
    "negate lazily": lambda x: x._neg_view(),
    "expand": lambda x: x[:1].expand(2, -1, -1),
    "copy": copy.deepcopy,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_caller_may_edit_a_cache(fast, pair, edit):
    before = pair[0].layers[0].keys, pair[1].layers[0].keys
    for layer in (*pair[0].layers, *pair[1].layers):
        layer.keys = edit(layer.keys)
    for _ in range(3):
        advance(fast, *pair)
    assert_close(*before)


BAD_TOKENS = torch.full((2, 1), 99), torch.ones(3, 1).long(), torch.ones(2, 1, 1).long()


@pytest.mark.parametrize("bad", BAD_TOKENS)
def test_a_failed_call_leaves_a_cache_as_eager_does(fast, pair, bad):
    for function, cache in zip((fast, step), pair, strict=True):
        with pytest.raises((IndexError, RuntimeError)):
            function(bad, cache)
    assert_close(*map(contents, pair))
    advance(fast, *pair)


@pytest.mark.parametrize("bad", BAD_TOKENS)
def test_a_failed_strict_call_leaves_a_cache_as_it_was(bad):
    fast, ours, theirs = anyshape.compile(step, strict=True), Cache(), Cache()
    for length in 3, 1, 1:
        advance(fast, ours, theirs, length)
    held = [layer.keys for layer in ours.layers]
    with pytest.raises((IndexError, RuntimeError)):
        fast(bad, ours)
    assert all(layer.keys is keys for layer, keys in zip(ours.layers, held, strict=True))
    assert_close(contents(ours), contents(theirs))
    advance(fast, ours, theirs)


def test_threads_may_each_continue_one_cache(fast, pair):
    branches, steps = [[fork(cache) for cache in pair] for _ in range(4)], torch.randint(10, (4, 30, 2, 1))
    threads = [
        threading.Thread(target=lambda own=own, cache=ours: [fast(x, cache) for x in own])
        for own, (ours, _) in zip(steps, branches, strict=True)
    ]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    for own, (ours, theirs) in zip(steps, branches, strict=True):
        for x in own:
            step(x, theirs)
        assert_close(contents(ours), contents(theirs))


@on_the_cpu
def test_nothing_keeps_a_cache_or_its_memory():
    from anyshape.call import kv_cache

    fast, cache = anyshape.compile(step), Cache()
    gc.collect()
    before = len(kv_cache._blocks)
    for _ in range(3):
        fast(tokens(), cache)
    assert len(kv_cache._blocks) == before + 1
    cache = weakref.ref(cache)
    gc.collect()
    assert cache() is None and len(kv_cache._blocks) == before


def test_layers_of_different_lengths_are_not_confused(fast, pair):
    for cache in pair:
        cache.layers[0].keys = cache.layers[0].keys[:, 1:]
    advance(fast, *pair), advance(fast, *pair)


def test_one_layer_in_two_places_is_updated_twice(fast, pair):
    for cache in pair:
        cache.layers[1] = cache.layers[0]
    advance(fast, *pair), advance(fast, *pair)


def test_a_cache_that_the_code_also_reaches_by_name_is_one_object():
    def make(favourite):
        def function(x, layer):
            layer.update(x)
            return favourite.keys.sum() + (layer is favourite)

        return function

    ours, theirs = [Layer(), Layer()], [Layer(), Layer()]
    fast, eager = anyshape.compile(make(ours[0])), make(theirs[0])
    for which in 0, 0, 1, 1, 0, 1:
        x = torch.randn(2, 1)
        assert_close(fast(x, ours[which]), eager(x, theirs[which]))


def test_attributes_may_come_and_go():
    def toggle(x, layer):
        if hasattr(layer, "spare"):
            x = x + layer.spare
            del layer.spare
        else:
            layer.spare = x * 2
        return x

    fast, ours, theirs = anyshape.compile(toggle), Layer(), Layer()
    for _ in range(4):
        x = torch.randn(3)
        assert_close([fast(x, ours), vars(ours)], [toggle(x, theirs), vars(theirs)])


@dataclasses.dataclass
class Pair:
    keys: object
    totals: list


@pytest.mark.parametrize("kind", [Pair, types.SimpleNamespace])
@pytest.mark.parametrize("overwrites_old", [False, True])
def test_a_dataclass_may_be_rebound_and_written_in_place(kind, overwrites_old):
    def function(x, state):
        old, state.keys = state.keys, torch.cat([state.keys, x])
        state.totals[0] += x.sum(0)
        if overwrites_old:
            old.zero_()
        return state.keys.sum(0) + state.totals[0]

    fast = anyshape.compile(function)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            ours, theirs = (kind(keys=torch.ones(1, 2), totals=[torch.zeros(2)]) for _ in range(2))
            for turn in range(5):
                x, kept = torch.randn(2, 2), (ours.keys, theirs.keys) if turn == 3 else (None, None)
                assert_close([fast(x, ours), vars(ours), kept[0]], [function(x, theirs), vars(theirs), kept[1]])
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_dataclasses_may_be_nested():
    def function(x, outer):
        outer.keys.keys, outer.totals = outer.keys.keys + x, [outer.totals[0] + 1, outer.totals[1]]
        outer.totals[1].keys = outer.totals[1].keys * x

    fast = anyshape.compile(function)
    for _ in range(2):
        states = [Pair(Pair(torch.ones(2), []), [0, types.SimpleNamespace(keys=torch.ones(2))]) for _ in range(2)]
        for x in torch.randn(3, 2):
            fast(x, states[0]), function(x, states[1])
        assert_close(*([one.keys.keys, one.totals[0], one.totals[1].keys] for one in states))


def test_a_list_that_is_in_a_record_and_is_passed_too_is_one_list():
    def function(x, layer, same):
        layer.keys[0] = layer.keys[0] + x
        return same[0] * 2

    fast, ours, theirs = anyshape.compile(function), Layer(), Layer()
    ours.keys, theirs.keys = [torch.ones(2)], [torch.ones(2)]
    for _ in range(3):
        x = torch.randn(2)
        assert_close([fast(x, ours, ours.keys), ours.keys], [function(x, theirs, theirs.keys), theirs.keys])


def test_the_weights_of_an_object_with_state_stay_weights():
    class Counting:
        def __init__(self):
            self.weight, self.calls = torch.randn(4, 4), 0

        @anyshape.compile
        def apply(self, x):
            self.calls += 1
            return x @ self.weight

    model, x = Counting(), torch.randn(2, 4)
    assert_close([model.apply(x), model.apply(x), model.calls], [x @ model.weight] * 2 + [2])
    assert [len(program.graph.weights) for program in Counting.apply.programs] == [1]
