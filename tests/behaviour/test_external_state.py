"""State in iterators, the environment, the clock, random generators and patched libraries."""

import itertools
import math
import multiprocessing
import os
import random
import threading
import time
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from behaviour.comparing import like_eager
from behaviour.models import fixed, rows
from torch import nn


@like_eager
def test_iterator_schedule(compile):
    """A module takes its next temperature from an itertools iterator."""

    class Cooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperatures = itertools.cycle([1.0, 0.5, 0.25])

        def forward(self, x):
            return (x / next(self.temperatures)).softmax(-1)

    fast, x = compile(Cooled()), rows()
    return [fast(x) for _ in range(3)]


@like_eager
def test_next_batch_inside(compile):
    """A step function draws its own batch from a DataLoader's iterator."""
    batches = iter(torch.utils.data.DataLoader(rows(12), batch_size=4))
    fast = compile(lambda w: next(batches) @ w)
    return [fast(torch.ones(16)) for _ in range(3)]


@like_eager
def test_next_tensor_inside(compile):
    """A step function draws its own batch from an iterator over tensors."""
    batches = iter([rows() for _ in range(3)])
    fast = compile(lambda w: next(batches) @ w)
    return [fast(torch.ones(16)) for _ in range(3)]


@like_eager
def test_environment_switch(compile):
    """A scale is read from os.environ at each call."""
    fast, x, results = compile(lambda x: x * float(os.environ["STRESS_SCALE"])), rows(), []
    for value in ("1", "2"):
        os.environ["STRESS_SCALE"] = value
        results.append(fast(x))
    del os.environ["STRESS_SCALE"]
    return results


@like_eager
def test_clock_time_decay(compile):
    """Scores decay by their age, taken from the clock."""
    start = time.monotonic()
    fast, x = compile(lambda x: x * math.exp(start - time.monotonic())), torch.ones(2)
    first = fast(x)
    time.sleep(0.05)
    return bool((fast(x) < first).all())


@like_eager
def test_event_switch(compile):
    """A threading.Event switches a server to a cheaper path."""
    degraded = threading.Event()
    fast, x = compile(lambda x: x if degraded.is_set() else x.tanh()), rows()
    first = fast(x)
    degraded.set()
    return first, fast(x)


@like_eager
def test_shared_value_schedule(compile):
    """An exploration rate is kept in a multiprocessing.Value."""
    epsilon = multiprocessing.Value("d", 1.0)
    fast, x = compile(lambda x: x * epsilon.value), rows()
    first = fast(x)
    epsilon.value = 0.1
    return first, fast(x)


@like_eager
def test_computed_global_name(compile):
    """An activation is looked up in globals() by a computed name."""
    scope = {"act_a": torch.relu, "kind": "a"}
    exec("def f(x): return globals()['act_' + kind](x)", scope)
    fast, x = compile(scope["f"]), rows()
    first = fast(x)
    scope["act_a"] = torch.tanh
    return first, fast(x)


@like_eager
def test_patched_functional(compile):
    """F.gelu is monkeypatched after the first call, as kernel libraries and mock.patch do."""
    fast, x = compile(nn.GELU()), rows()
    first = fast(x)
    with mock.patch.object(F, "gelu", lambda x, **options: x.relu()):
        return first, fast(x)


@like_eager
def test_patch_undone(compile):
    """The first call is made under mock.patch of F.gelu, and later ones after the patch has been undone."""
    fast, x = compile(nn.GELU()), rows()
    with mock.patch.object(F, "gelu", lambda x, **options: x.relu()):
        first = fast(x)
    return first, fast(x)


@like_eager
def test_patched_library_method(compile):
    """nn.Conv2d._conv_forward is patched after the first call."""
    fast, x = compile(nn.Conv2d(1, 2, 3)), torch.randn(1, 1, 5, 5)
    first = fast(x)
    with mock.patch.object(nn.Conv2d, "_conv_forward", lambda self, x, w, b: F.conv2d(x, w.sign(), b)):
        return first, fast(x)


@like_eager
def test_backends_flag(compile):
    """The code asks whether deterministic algorithms are on, and they are switched on later."""
    fast, x = compile(lambda x: x * 2 if torch.are_deterministic_algorithms_enabled() else x + 0), rows()
    a = fast(x)
    torch.use_deterministic_algorithms(True)
    try:
        return a, fast(x)
    finally:
        torch.use_deterministic_algorithms(False)


@like_eager
def test_python_layer_drop(compile):
    """LayerDrop by random.random()."""
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def f(x):
        for layer in layers:
            if random.random() > 0.5:
                x = layer(x)
        return x

    fast, x = compile(f), rows()
    return [fast(x) for _ in range(4)]


@like_eager
def test_numpy_mixup(compile):
    """Mixup's weight comes from np.random.beta."""

    def f(x):
        share = np.random.beta(1.0, 1.0)
        return share * x + (1 - share) * x.flip(0)

    fast, x = compile(f), rows()
    return [fast(x) for _ in range(3)]


@like_eager
def test_switch_in_the_environment(compile):
    """An environment variable chooses the formula."""
    fast = compile(lambda x: x * 2 if os.environ.get("REPORTS_DOUBLE") else x + 1)
    first = fast(fixed(3))
    os.environ["REPORTS_DOUBLE"] = "1"
    try:
        return first, fast(fixed(4))
    finally:
        del os.environ["REPORTS_DOUBLE"]


@like_eager
def test_generator_argument_keeps_tensors(compile):
    """The code advances a generator that it was given, and the caller goes on with it."""

    def doubling(x):
        while True:
            x = x * 2
            yield x

    stream = doubling(fixed(3))
    fast = compile(lambda x, source: x + next(source))
    return fast(fixed(2, 3), stream), fast(fixed(4, 3), stream), next(stream)
