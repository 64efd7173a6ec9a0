"""Putting a test's tensors on the GPU, real or simulated."""

import copy

import pytest
import torch
from support import assert_close

import anyshape
from anyshape.support.pytree import map_leaves

HAS_GPU = torch.cuda.is_available()
CUDA = "cuda" if HAS_GPU else "cuda:0"  # Without CUDA, PyTorch has no current device.
needs_hardware = pytest.mark.skipif(not HAS_GPU, reason="the simulator lacks this")
SLOW_TO_SIMULATE = [] if HAS_GPU else [pytest.mark.slow]
needs_simulator = pytest.mark.skipif(HAS_GPU, reason="only the simulator counts launches and waits")


def placed(value):
    """Tensors keep their strides and what they share."""

    def move(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in tensors:
            memory = leaf.untyped_storage()
            if memory._cdata not in wholes:
                wholes[memory._cdata] = torch.empty(0, dtype=leaf.dtype).set_(memory).cuda()
            tensors[id(leaf)] = wholes[memory._cdata].as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())
        return tensors[id(leaf)]

    wholes, tensors = {}, {}
    return copy.deepcopy(value).cuda() if isinstance(value, torch.nn.Module) else map_leaves(value, move)


def assert_matches_the_cpu(function, *calls, **options):
    fast = anyshape.compile(function, **options)
    with torch.no_grad():
        for args in calls:
            assert_close(fast(*placed(args)), function(*args))
    assert fast.eager_calls == 0 and {program.graph.device for program in fast.programs} == {"cuda:0"}
    return fast
