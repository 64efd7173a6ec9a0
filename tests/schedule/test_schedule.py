"""What is fused, and how much memory the plan takes."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_close, assert_matches_eager

import anyshape
from anyshape.backends.llvm.target import BASELINES
from anyshape.kernel.loops import buffers_of
from anyshape.passes import optimise, pack_weights, split_off_prepacking
from anyshape.schedule import schedule
from anyshape.shapes import evaluate


def sample(*shape):
    return anyshape.tensor(torch.randn(shape) / 4)


WEIGHT, BIAS = sample(32, 32), sample(32)


@pytest.fixture
def plan(trace):
    def plan(function, *examples):
        graph = pack_weights(optimise(trace(function, *examples)[0]), BASELINES["avx2"])
        return schedule(split_off_prepacking(graph)[1])

    return plan


def kinds(planned):
    """Of the kernels that run at ordinary sizes."""
    sizes = dict.fromkeys(planned.symbols, 32)
    kernels = [launch.kernel for launch in planned.launches if evaluate(getattr(launch.kernel, "runs", 1), sizes)]
    return [type(kernel).__name__.removesuffix("Kernel") for kernel in kernels]


def arena_bytes(planned, *sizes):
    values = dict(zip(planned.symbols, sizes, strict=True))
    return sum(evaluate(size, values) for size in planned.memory.slot_bytes)


def gated_chain(x):
    gated = x.silu() * x
    return (gated * (gated.square().mean(-1, True) + 1e-6).rsqrt()).softmax(-1)


def encoder_layer(x):
    batch, length, _ = x.shape
    q, k, v = ((x @ (WEIGHT * scale) + BIAS).view(batch, length, 4, 8).transpose(1, 2) for scale in (1, 2, 3))
    mixed = anyshape.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, length, 32)
    return ((mixed @ WEIGHT + BIAS).gelu() + x).layer_norm(32, BIAS, BIAS)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * x + 1).relu().transpose(0, 1)[1:].exp(), ["Row"]),
        (gated_chain, ["Row"]),
        (lambda x: x.layer_norm(32).log_softmax(-1), ["Row"]),
        (lambda x: anyshape.cat([x.sin(), -x], 1) * 2, ["Row"]),
        (lambda x: (x * x).sum(0).sqrt(), ["Row"]),
        (lambda x: ((x @ WEIGHT + BIAS).gelu() + x).transpose(1, 2), ["Matmul"]),
    ],
)
def test_a_chain_is_one_kernel_with_nothing_in_the_arena(plan, function, expected):
    planned = plan(function, sample(2, 3, 32))
    assert kinds(planned) == expected
    assert arena_bytes(planned, 100, 1000, 32) == 0


def test_an_encoder_layer_is_four_kernels_with_no_copy_between_them(plan):
    assert kinds(plan(encoder_layer, sample(2, 3, 32))) == ["Matmul", "Attention", "Matmul", "Row"]


def test_a_value_is_not_stored_along_an_axis_where_it_does_not_vary(plan):
    def function(x):
        mask = (anyshape.arange(x.shape[1])[:, None] >= 0) & (x[:, None, :, 0] > 0)
        return anyshape.scaled_dot_product_attention(x, x, x, mask)

    assert arena_bytes(plan(function, sample(2, 3, 32)), 2, 1000, 32) == 2 * 1000 * (1 + 4)  # The mask and the bias.


def test_the_arena_does_not_grow_with_the_depth(plan):
    def stack(layers):
        def function(x):
            for _ in range(layers):
                x = encoder_layer(x)
            return x

        return arena_bytes(plan(function, sample(2, 3, 32)), 8, 100, 32)

    assert stack(3) == stack(12) <= 8 * 100 * 32 * 4 * 7


def test_buffers_that_are_alive_together_never_share_a_slot(plan):
    def function(x):
        kept = [x @ (WEIGHT + i) for i in range(3)]
        for _ in range(3):
            x = encoder_layer(x).mT.mT @ x.mT @ x + kept.pop()
        return x

    planned = plan(function, sample(2, 3, 32))
    steps = {}
    for step, launch in enumerate(planned.launches):
        for buffer in buffers_of(launch.kernel):
            steps.setdefault(buffer, []).append(step)
    slots = planned.memory.slot_of
    sharing = [(a, b) for a, b in itertools.combinations(slots, 2) if slots[a] == slots[b]]
    assert sharing
    assert all(steps[a][-1] < steps[b][0] or steps[b][-1] < steps[a][0] for a, b in sharing)


def test_fused_kernels_give_the_eager_results():
    for function in gated_chain, encoder_layer:
        assert_matches_eager(function, [(sample(*shape, 32),) for shape in ((1, 1), (3, 37), (2, 0))])


def test_a_very_long_chain_compiles():
    def function(x):
        for step in range(1500):
            x = (x * 0.999 + 0.001).T if step % 2 else x.abs().T
        return x

    x = sample(3, 5)
    assert_close(anyshape.compile(function)(x), function(x))


def test_a_long_float32_sum_keeps_its_accuracy():
    x = anyshape.full((3_000_001, 2), 0.1)
    whole, columns = anyshape.compile(lambda x: (x.sum(), x.sum(0)))(x)
    np.testing.assert_allclose(
        [whole.item() / 2, *columns.tolist()], 3_000_001 * np.float64(np.float32(0.1)), rtol=1e-6
    )


def test_kernels_that_share_a_short_function_of_an_input_each_compute_it(plan):
    def activation_and_slope(x):
        gate = (x * 0.5).tanh()
        return x * gate, (1 - gate * gate) * (x @ WEIGHT)

    assert kinds(plan(activation_and_slope, sample(4, 32))) == ["Row", "Matmul"]
