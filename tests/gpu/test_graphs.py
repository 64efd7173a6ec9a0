"""CUDA graphs: those that a program builds for itself, and a user's capture of a program."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gpu.placing import needs_simulator, placed
from support import assert_close
from torch import nn

import anyshape
from anyshape.backends.cuda import toolchain
from anyshape.gpu import device_at, driver
from anyshape.runtime.gpu import replays

_RELAXED = 2


def graphs_of(fast):
    return list(fast.programs[0]._main._replays._graphs.values())


class Rotations:
    """A chain of products in which any kernel that is lost, repeated or moved changes the result."""

    def __init__(self):
        self._random = np.random.default_rng(0)
        self._matrices = [np.eye(8, dtype=np.float16)[self._random.permutation(8)] for _ in range(14)]
        weights = [anyshape.tensor(matrix, device="cuda") for matrix in self._matrices]
        self.fast = anyshape.compile(lambda x: self._chain(x, weights))

    @staticmethod
    def _chain(x, matrices):
        for matrix in matrices:
            x = x @ matrix + 1
        return x

    def check(self, rows=2):
        x = self._random.integers(-99, 99, (rows, 8)).astype(np.float16)
        assert self.fast(anyshape.tensor(x, device="cuda")).tolist() == self._chain(x, self._matrices).tolist()


def test_a_call_that_comes_again_replays_a_graph_with_its_own_data_and_weights(gpu, monkeypatch):
    monkeypatch.setattr(replays, "MOST_GRAPHS", 2)
    monkeypatch.setattr(replays, "_CALLS_TO_REPLACE", 3)
    launch, replayed = replays.Replays.launch, []
    monkeypatch.setattr(replays.Replays, "launch", lambda *args: replayed.append(launch(*args)) or replayed[-1])
    model = placed(nn.Sequential(*(nn.Linear(4, 4) for _ in range(15))).requires_grad_(False))
    fast = anyshape.compile(model)
    for count, swaps in (1, False), (2, False), (3, False), (3, True), (1, False):
        if swaps:
            model[7].weight.data = placed(torch.randn(4, 4))
        x = placed(torch.zeros(count, 4))
        replayed.clear()
        for _ in range(8):  # PyTorch's allocator may take turns between blocks for the arena.
            x.copy_(torch.randn(count, 4))
            assert_close(fast(x), model(x))
        assert not replayed[0] and any(replayed)
    assert len(fast.programs[0]._main._replays._graphs) == 2


def test_graphs_are_built_while_another_thread_synchronises_the_context(gpu, monkeypatch):
    rotations, is_done = Rotations(), threading.Event()
    rotations.check()

    def keep_synchronising():
        while not is_done.wait(0.001):
            device_at(0).synchronise()

    def synchronise_between_launches(name):
        if name.startswith(("cuLaunch", "cuGraph")):
            others.submit(device_at(0).synchronise).result()

    with ThreadPoolExecutor(2) as callers, ThreadPoolExecutor(2) as others, monkeypatch.context() as patch:
        if gpu:  # The simulator need not leave the meeting to chance.
            patch.setattr(gpu, "before_each_call", synchronise_between_launches)
        waiter = others.submit(keep_synchronising)
        try:
            list(callers.map(rotations.check, [2] * 12))
        finally:
            is_done.set()
        waiter.result()
    assert graphs_of(rotations.fast)


@needs_simulator
@pytest.mark.parametrize(("major", "edge"), [(9, (1, 1)), (8, (0, 0))])
def test_the_nodes_are_a_chain_that_overlaps_only_on_hopper(gpu, major, edge, monkeypatch):
    monkeypatch.setattr(device_at(0), "architecture", 10 * major)
    rotations = Rotations()
    for _ in range(4):
        gpu.launched.clear()
        rotations.check()
    (graph,) = map(gpu.graphs.get, graphs_of(rotations.fast))
    assert (len(graph.nodes), list(graph.edges.values())) == (12, [edge] * 11)
    assert sum(source.name == "matmul" for source in gpu.launched) == 2  # Those of the argument and of the result.


@needs_simulator
@pytest.mark.parametrize("step", ["Create", "AddKernelNode_v2", "AddDependencies_v2", "InstantiateWithFlags", "Launch"])
def test_kernels_are_launched_one_by_one_if_a_graph_fails(gpu, step, monkeypatch, caplog):
    monkeypatch.setitem(gpu.refused, f"cuGraph{step}", 2)
    monkeypatch.setattr(replays, "_CALLS_TO_BUILD", 1)
    caplog.set_level("INFO", "anyshape.backends.cuda")
    rotations, before = Rotations(), set(gpu.graphs)
    for _ in range(3):
        rotations.check()
    assert set(gpu.graphs) <= before and caplog.text.count("builds no more CUDA graphs") == 1


@needs_simulator
def test_a_driver_without_programmatic_edges_gets_no_graph(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "driver_version", 12020)
    monkeypatch.setattr(toolchain, "assembler_release", lambda architecture: "12.8")
    monkeypatch.setattr(replays, "_CALLS_TO_BUILD", 1)
    (rotations := Rotations()).check()
    assert graphs_of(rotations.fast) == []


@needs_simulator
def test_a_users_capture_gets_every_kernel(gpu, monkeypatch):
    def chain(x):
        for _ in range(14):
            x = (x @ x.T).tanh()
        return x

    fast, x = anyshape.compile(chain), anyshape.randn(3, 3, dtype=anyshape.float16, device="cuda")
    monkeypatch.setattr(replays, "_CALLS_TO_BUILD", 1)
    fast(x)
    graph = ctypes.c_uint64()
    with device_at(0):
        driver.call("cuStreamBeginCapture_v2", 0, _RELAXED)
        fast(x)
        driver.call("cuStreamEndCapture", 0, ctypes.addressof(graph))
    assert graphs_of(fast) and len(gpu.graphs[graph.value].nodes) == len(fast.programs[0].schedule.launches)


@needs_simulator
@pytest.mark.parametrize("waits_for_all", [True, False])
def test_the_simulator_refuses_to_wait_for_a_capture(gpu, waits_for_all):
    graph = ctypes.c_uint64()
    with device_at(0):
        stream = driver.query("cuStreamCreate", 1)
        driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
        driver.call("cuStreamSynchronize", 0)
        with pytest.raises(anyshape.DeviceError, match=r"\(900\)"):
            driver.call("cuCtxSynchronize") if waits_for_all else driver.call("cuStreamSynchronize", stream)
        with pytest.raises(anyshape.DeviceError, match=r"\(901\)"):
            driver.call("cuStreamEndCapture", stream, ctypes.addressof(graph))
