"""Gradients of compiled code beside eager's."""

import math

import torch

import anyshape


def tensors_in(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def gradients(function, arguments, sources):
    """Its results, and the sources' gradients for a random weighting of them."""
    results, weights = tensors_in(function(*arguments)), torch.Generator().manual_seed(1)
    tracked = [x for x in results if x.requires_grad]
    seeds = [torch.randn(x.shape, dtype=x.dtype, generator=weights) for x in tracked]
    found = torch.autograd.grad(tracked, sources, seeds, allow_unused=True) if tracked else ()
    return results, [x.requires_grad for x in results], found


def assert_same_gradients(function, *calls, parameters=(), fast=None, **tolerances):
    """Each call is a tuple of arguments. A gradient that eager leaves as None must be None."""
    fast = fast or anyshape.compile(function)
    parameters = list(function.parameters() if isinstance(function, torch.nn.Module) else parameters)
    for arguments in calls:
        sources = [x for x in (*arguments, *parameters) if getattr(x, "requires_grad", False)]
        ours, eager = (gradients(one, arguments, sources) for one in (fast, function))
        torch.testing.assert_close(ours, eager, **tolerances)
    assert fast.eager_calls == 0
    return fast


def variable(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def relative_error(ours, eager):
    """Of all the tensors as one vector."""
    errors = [torch.dist(x, y) for x, y in zip(ours, eager, strict=True)]
    return math.hypot(*errors) / math.hypot(*(y.norm() for y in eager))


def saved_bytes(function, *args, **kwargs):
    """What a call keeps for its backward, apart from parameters."""
    storages = {}

    def note(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*args, **kwargs)
    return sum(storage.nbytes() for storage in storages.values())
