"""Joins the results of a compiled call to PyTorch's autograd."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from traceback import walk_stack
from typing import Any

import torch

from anyshape.call.library import Autograd, Backward, BackwardPass, Watcher
from anyshape.errors import GradientError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.tensors import as_pairs

# Counts optimiser steps by parameter id, since a fused optimiser writes without raising the version counter.
optimiser_steps: Counter[int] = Counter()

with torch.inference_mode(False):
    # It is the source of a node that has no other.
    _ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


def count_step(optimiser: Any, args: object, kwargs: object) -> None:
    optimiser_steps.update(id(parameter) for group in optimiser.param_groups for parameter in group["params"])


class TorchAutograd(Autograd):
    def link(self, result: Any, sources: Sequence[Any], kept: Sequence[Any] | None, backward: Backward) -> Any:
        result = _ANCHOR.detach() if result is None else result
        kept = None if kept is None else [self.copy(tensor) if tensor.is_inference() else tensor for tensor in kept]
        # A backward gives a complex source's gradient as pairs, which PyTorch's own derivative of the view joins.
        if torch.is_grad_enabled():
            return private.native_apply(CompiledProgram, (result, kept, backward), *map(as_pairs, sources or [_ANCHOR]))
        with torch.enable_grad():
            return self.link(result, sources, kept, backward)

    def history_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is None:
            return tensor if tensor.requires_grad else _ANCHOR.detach()
        with nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            tensor = as_pairs(tensor)
        return self.link(tensor.new_empty(()).expand(tensor.shape).detach(), [tensor], None, _passed_on)

    def in_backward(self, is_recorded: bool) -> AbstractContextManager[object]:
        return torch.set_grad_enabled(is_recorded)

    def kept_by(self, result: torch.Tensor) -> Sequence[Any]:
        return _kept_by(result.grad_fn)

    def current_pass(self) -> BackwardPass:
        return BackwardPass(private.current_backward(), private.backward_keeps_graph(), torch.is_grad_enabled())

    def after_pass(self, action: Callable[[], Any]) -> None:
        private.after_backward(action)

    def asked_for(self) -> Collection[Any] | None:
        """The engine does not tell, so this reads the arguments of the calls that have started it, on any thread."""
        frames = (frame for top in sys._current_frames().values() for frame, _ in walk_stack(top))
        calls = [frame.f_locals for frame in frames if frame.f_code is private.RUN_BACKWARD]
        inputs = [call["kwargs"].get("inputs") or (call["args"][3:4] or [()])[0] for call in calls]
        return [getattr(x, "grad_fn", getattr(x, "node", None)) for each in inputs for x in each] if calls else None

    def watcher(self, result: torch.Tensor) -> Watcher:
        # Our own node learns of hooks. Those of a view are found on it, which has no memory of its own to hold.
        return partial(_is_watched, result.grad_fn, weakref.ref(result) if self.is_linked(result) else lambda: result)

    def is_linked(self, result: torch.Tensor) -> bool:
        return isinstance(result.grad_fn, _node_class)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def versions(self, tensors: Sequence[torch.Tensor]) -> list[Hashable]:
        return [(x.is_inference() or private.version_of(x), optimiser_steps.get(id(x)), _kind_of(x)) for x in tensors]

    def intercepts_saving(self) -> bool:
        return private.saved_tensor_hooks(True) is not None


def _passed_on(kept: object, gradient: torch.Tensor | None) -> list[Any]:
    return [gradient]


def _is_watched(node: Any, find: Callable[[], torch.Tensor | None], asked_for: Collection[Any] | None) -> bool:
    if asked_for is None or getattr(node, "is_hooked", False) or any(node is other for other in asked_for):
        return True
    return (tensor := find()) is not None and (tensor.retains_grad or bool(private.tensor_hooks(tensor)))


def _kind_of(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device


def _kept_by(context: Any) -> Sequence[torch.Tensor]:
    if not hasattr(context, "kinds"):
        return ()
    *kept, _ = context.saved_tensors
    if list(map(_kind_of, kept)) != context.kinds:
        raise GradientError("a tensor that the compiled forward saved has another shape, dtype or device now")
    return kept


class CompiledProgram(torch.autograd.Function):
    """An autograd node of a compiled call. Its `forward` only attaches a result that the program has computed."""

    @staticmethod
    def forward(context: Any, call: Any, *sources: torch.Tensor) -> torch.Tensor:
        result, kept, context.run_backward = call
        if kept is not None:
            context.save_for_backward(*kept, _ANCHOR.new_empty(0))  # A second backward raises even if none is kept.
            context.kinds = list(map(_kind_of, kept))
        context.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        dense = gradient if gradient is None or gradient.layout is torch.strided else gradient.to_dense()
        found = zip(context.run_backward(partial(_kept_by, context), dense), context.needs_input_grad[1:], strict=False)
        return None, *([gradient if is_needed else None for gradient, is_needed in found] or [None])


def _noting_hook(register: Callable[..., Any]) -> Callable[..., Any]:
    def noted(node: Any, hook: Any) -> Any:
        node.is_hooked = True
        return register(node, hook)

    return noted


_node_class = private.node_class_of(CompiledProgram)
_node_class.is_hooked = False
for _name in private.REGISTER_HOOKS:
    setattr(_node_class, _name, _noting_hook(getattr(_node_class, _name)))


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
