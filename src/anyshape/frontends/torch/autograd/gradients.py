"""Joins the results of a compiled call to PyTorch's autograd."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from anyshape.call.library import Autograd, Backward
from anyshape.errors import GradientError, UnsupportedError
from anyshape.frontends.torch import private

# Counts optimiser steps by parameter id, since a fused optimiser writes without raising the version counter.
optimiser_steps: Counter[int] = Counter()


def count_step(optimiser: Any, args: object, kwargs: object) -> None:
    optimiser_steps.update(id(parameter) for group in optimiser.param_groups for parameter in group["params"])


class TorchAutograd(Autograd):
    def link(self, results: list[Any], sources: Sequence[Any], kept: Sequence[Any], backward: Backward) -> Any:
        kept = [self.copy(tensor) if tensor.is_inference() else tensor for tensor in kept]
        with torch.enable_grad():
            return CompiledProgram.apply((results, kept, backward), *sources)[:-1]

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def versions(self, tensors: Sequence[torch.Tensor]) -> list[Hashable]:
        return [(x.is_inference() or private.version_of(x), optimiser_steps.get(id(x)), _kind_of(x)) for x in tensors]

    def intercepts_saving(self) -> bool:
        return private.saved_tensor_hooks(True) is not None


def _kind_of(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device


class CompiledProgram(torch.autograd.Function):
    """The autograd node of a compiled call. Its `forward` only attaches results that the program has computed."""

    @staticmethod
    def forward(context: Any, call: Any, *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, kept, context.run_backward = call
        # This extra output leads to every source in the autograd graph, and keeps the data of none alive.
        anchor = torch.empty(0, device="cpu")
        context.save_for_backward(*kept, anchor)
        context.kinds = list(map(_kind_of, kept))
        context.set_materialize_grads(False)
        return *results, anchor

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        (*kept, anchor), is_recorded = context.saved_tensors, torch.is_grad_enabled()
        if list(map(_kind_of, kept)) != context.kinds:
            raise GradientError("a tensor that the compiled forward saved has another shape, dtype or device now")
        with torch.no_grad():
            given = [x if x is None or x.layout is torch.strided else x.to_dense() for x in gradients[:-1]]
            found = context.run_backward(kept, given, private.backward_keeps_graph())
        if is_recorded and (positions := [at for at, gradient in enumerate(found) if gradient is not None]):
            refuse_backward(found, positions, [*gradients, anchor], _DOUBLE_BACKWARD)
        return None, *found


_DOUBLE_BACKWARD = (
    "a double backward through a compiled function is not supported",
    "call the original model or function where you pass create_graph=True",
)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, results: list[torch.Tensor], why: Any, *sources: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        context.why = why
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise UnsupportedError(context.why[0], fix=context.why[1])


def refuse_backward(results: list[Any], positions: Sequence[int], sources: Sequence[Any], why: tuple[str, str]) -> None:
    """Makes backward through these results raise `why`, a cause and a fix. All sources are linked, so none skips it."""
    linked = [source for source in sources if isinstance(source, torch.Tensor) and source.requires_grad]
    with torch.enable_grad():
        marked = _NoBackward.apply([results[position] for position in positions], why, *linked)
    for position, result in zip(positions, marked, strict=True):
        results[position] = result
