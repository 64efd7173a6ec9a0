"""Each pass keeps the graph's meaning, judged by the NumPy interpreter, and does its one job."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from interpreting import interpret
from support import assert_close

import anyshape
from anyshape.backends.llvm.target import BASELINES
from anyshape.graph import verify
from anyshape.passes import PIPELINE, optimise, pack_weights, split_off_prepacking


def sample(*shape):
    return anyshape.tensor(torch.randn(shape))


QUERY, KEY, VALUE, GAIN = sample(8, 12) / 8, sample(8, 12) / 8, sample(8, 5), sample(8)


def block(x):
    x = x.layer_norm(8, GAIN.exp())
    unused = x @ sample(8, 3)  # noqa: F841
    scores = (x @ QUERY) @ (x @ KEY).mT * (anyshape.ones(1) + 1).sqrt()
    return (scores.softmax(-1) @ (x @ VALUE)).transpose(0, 1).transpose(0, 1), x.tanh() + x.tanh()


def operators(graph):
    return Counter(str(node.primitive) for node in graph.nodes)


def test_every_pass_keeps_the_results_at_other_shapes(trace):
    graph, weights = trace(block, sample(2, 3, 8))
    for transform in (*PIPELINE, lambda graph: pack_weights(graph, BASELINES["avx2"])):
        graph = transform(graph)
        verify(graph)
        for x in sample(1, 1, 8), sample(3, 7, 8), sample(2, 0, 8):
            assert_close(interpret(graph, [x], weights), block(x))


def test_constants_are_folded_repeats_shared_and_dead_code_removed(trace):
    found = operators(optimise(trace(block, sample(2, 3, 8))[0]))
    assert found["tanh"] == 1
    assert found["sqrt"] == 1  # The norm's own; the root of two is a constant.
    assert found["permute"] == 0  # The two transposes undo each other, and attention takes in `mT`.
    assert found["softmax"] == found["standardise"] == 0


def test_sibling_matmuls_become_one_without_the_dead_one(trace):
    graph = optimise(trace(block, sample(2, 3, 8))[0])
    assert operators(graph)["matmul"] == operators(graph)["written_out_attention"] == 1
    assert [node.result.sizes for node in graph.nodes if str(node.primitive) == "cat"] == [(8, 29)]


def test_work_on_weights_alone_runs_in_the_prepare_step(trace):
    graph, weights = trace(block, sample(2, 3, 8))
    prepare, main = split_off_prepacking(pack_weights(optimise(graph), BASELINES["avx2"]))
    assert operators(prepare) == {"exp": 1, "cat": 1, "pack_panels": 1}
    assert operators(main)["exp"] == 0
    x = sample(2, 5, 8)
    assert_close(interpret(main, [x], [*weights, *interpret(prepare, [], weights)]), block(x))


def test_nothing_is_prepared_from_a_weight_whose_writes_cannot_be_seen(trace):
    shared = anyshape.from_dlpack(np.ones((8, 4), np.float32))
    graph, _ = trace(lambda x: x @ shared.exp(), sample(2, 8))
    assert not split_off_prepacking(pack_weights(optimise(graph), BASELINES["avx2"]))[0].nodes


def test_numbers_that_compare_equal_are_not_confused(trace):
    def function(x):
        return x.long() * 1, x.long() * 1.0, 1 / (x * 0.0), 1 / (x * -0.0)

    x = sample(5)
    assert_close(interpret(optimise(trace(function, x)[0]), [x]), function(x))


def test_a_check_outlives_the_value_that_it_guards():
    fast = anyshape.compile(lambda ids: (anyshape.embedding(QUERY, ids), ids + 1)[1])
    assert fast(anyshape.tensor([7])).tolist() == [8]
    with pytest.raises(IndexError, match="index 8 is out of range"):
        fast(anyshape.tensor([0, 8]))


def test_traces_that_differ_only_in_a_guard_have_one_fingerprint(trace):
    def harmless(x):
        return x + 1 if x.shape[0] > 1 else x + 1  # noqa: RUF034

    def different(x):
        return x + 1 if x.shape[0] > 1 else x + 2

    assert trace(harmless, sample(1))[0].fingerprint() == trace(harmless, sample(4))[0].fingerprint()
    assert trace(different, sample(1))[0].fingerprint() != trace(different, sample(4))[0].fingerprint()


def test_the_verifier_names_the_pass_that_broke_the_order(trace):
    graph, _ = trace(lambda x: x.exp().sin(), sample(3))
    with pytest.raises(AssertionError, match="after shuffle, sin reads a value that is not yet defined"):
        verify(replace(graph, nodes=graph.nodes[::-1], made_by="shuffle"))


def test_a_printed_graph_shows_sizes_assumptions_and_lines(trace):
    lines = str(trace(lambda x, y: (x * y).sum(), sample(3), sample(3))[0]).splitlines()
    assert lines[1] == "def program(x0: f32[x0.shape[0]], x1: f32[x0.shape[0]]):"
    assert "    require(x0.shape[0] == x1.shape[0])" in lines
    assert any("= mul(x0, x1)" in line and "# test_passes.py:" in line for line in lines)
