"""PyTorch has no tensors on a simulated GPU. There, its tensors stay on the host and programs copy them."""

import copy

import pytest
import torch
from support import assert_close

import anyshape
from anyshape.containers import map_leaves

HAS_GPU = torch.cuda.is_available()
needs_hardware = pytest.mark.skipif(not HAS_GPU, reason="PyTorch needs a real GPU")
needs_simulator = pytest.mark.skipif(HAS_GPU, reason="only the simulator counts launches and waits")


def placed(value):
    """Tensors keep their strides and what they share."""

    def move(leaf):
        if not HAS_GPU or not isinstance(leaf, torch.Tensor):
            return leaf
        whole = leaf.untyped_storage()
        if whole._cdata not in storages:
            storages[whole._cdata] = whole.cuda()
        if id(leaf) not in tensors:
            layout = leaf.storage_offset(), leaf.shape, leaf.stride()
            tensors[id(leaf)] = torch.empty(0, dtype=leaf.dtype, device="cuda").set_(storages[whole._cdata], *layout)
        return tensors[id(leaf)]

    storages, tensors = {}, {}
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).cuda() if HAS_GPU else value
    return map_leaves(value, move)


def assert_matches_the_cpu(function, *calls, **options):
    fast = anyshape.compile(function, **options)
    with torch.no_grad():
        for args in calls:
            assert_close(fast(*placed(args)), function(*args))
    assert fast.eager_calls == 0 and {program.graph.device for program in fast.programs} == {"cuda:0"}
    return fast
