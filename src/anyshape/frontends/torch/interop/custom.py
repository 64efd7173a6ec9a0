"""Lets an operator from `anyshape.define` take torch tensors, and give torch tensors back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyshape.dispatch import Operator
from anyshape.frontends.torch.autograd.gradients import refuse_backward
from anyshape.frontends.torch.modes import current_dispatch_mode
from anyshape.frontends.torch.tensors import tensor_of, tensors_in
from anyshape.frontends.torch.tracing.proxy import our_dtype, readable_dtype
from anyshape.support.pytree import map_leaves, unnested
from anyshape.tensor import Tensor, from_dlpack
from anyshape.tensor.options import CPU


def call_with_torch_tensors(operator: Operator, values: Sequence[Any]) -> Any:
    """Calls the operator, or returns NotImplemented if none of the values is a torch tensor."""
    tensors = tensors_in(values)
    if not tensors:
        return NotImplemented
    if dispatch_mode := current_dispatch_mode():
        returned = dispatch_mode.run(operator.name, lambda *ours: operator.call_bound(ours), values, {})
        return tuple(returned) if len(operator.schema.returns) > 1 else returned
    # A call that bails out, or is profiled, runs the same code on real tensors.
    originals: dict[int, torch.Tensor] = {}

    def to_ours(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return our_dtype(value) if isinstance(value, torch.dtype) else value
        readable_dtype(value)
        ours = from_dlpack(value.detach().resolve_neg())
        originals[id(ours)] = value
        return ours

    def to_torch(value: Any) -> Any:
        if not isinstance(value, Tensor) or id(value) in originals:
            return originals[id(value)] if isinstance(value, Tensor) else value
        result = [tensor_of(value.numpy()) if value.device == CPU else torch.utils.dlpack.from_dlpack(value.detach())]
        if value.dtype.is_floating_point and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            cause = f"backward through {operator.full_name} on torch tensors is not supported outside compiled code"
            refuse_backward(result, [0], tensors, (cause, "compile the function that calls it"))
        return result[0]

    arguments = map_leaves(list(values), to_ours)
    returned = operator.call_bound(arguments)
    for argument, value in zip(operator.schema.arguments, values, strict=True):
        for written in unnested(value) if argument.type.is_written else ():
            if isinstance(written, torch.Tensor) and not written.is_inference():
                torch.autograd.graph.increment_version(written)
    return map_leaves(returned, to_torch)
