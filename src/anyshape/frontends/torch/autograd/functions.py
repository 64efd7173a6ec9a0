"""Traces custom `autograd.Function`s and activation checkpoints inside compiled code."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.utils import checkpoint

from anyshape.errors import GradientError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.tracing.flow import needs_grad
from anyshape.frontends.torch.tracing.inner_gradients import has_history
from anyshape.frontends.torch.tracing.proxy import ComplexProxy, Proxy, Translator
from anyshape.graph import Tracer, Value, current_tracer
from anyshape.graph.flow import Derivative, Gradients
from anyshape.graph.tracer import running_tracer
from anyshape.introspect.observation import current_observation
from anyshape.ops.rules import require_broadcasts_to
from anyshape.support.pytree import leaves_of, map_leaves
from anyshape.tensor import Tensor


@contextmanager
def _recomputed(tracer: Tracer) -> Iterator[None]:
    first = len(tracer.graph.nodes)
    yield
    tracer.flow.regions.update(dict.fromkeys(tracer.graph.nodes[first:], first))


@contextmanager
def _in_custom_forward(tracer: Tracer) -> Iterator[None]:
    tracer.flow.custom_depth += 1
    try:
        yield
    finally:
        tracer.flow.custom_depth -= 1


def around_checkpoint(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    with _recomputed(running_tracer()):
        yield


def _reentrant_checkpoint(tracer: Tracer, function: Any, keeps_generator: bool, *args: Any) -> Any:
    """As in PyTorch, no gradient passes unless one of its own arguments needs one."""
    checkpoint.check_backward_validity(args)
    with _recomputed(tracer), torch.set_grad_enabled(torch.is_grad_enabled() and any(map(needs_grad, args))):
        return function(*args)


class _Context(FunctionCtx):
    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


class _Saved:
    """A tensor of the forward trace that is saved for the backward trace."""

    def __init__(self, tensor: torch.Tensor) -> None:
        tracer = running_tracer()
        self.value = tracer.value_of(traced := Translator(tracer, takes_pairs=True).traced(tensor))
        self.is_callers = tracer.alias_of(traced).storage.owner is not None
        self.is_complex, self.device = tensor.is_complex(), tensor.device

    def proxy(self, traced: Tensor | None = None, needs: bool = False) -> Proxy:
        """Returns a proxy for the saved value, or for `traced`, that aliases no other tensor."""
        tracer = running_tracer()
        own = tracer.tensor_of(self.value if traced is None else tracer.value_of(traced))
        return (ComplexProxy if self.is_complex else Proxy)(own, needs, self.device)


class _Backward:
    """Traces a custom function's `backward`, once a gradient has reached its outputs."""

    def __init__(self, kind: Any, context: _Context, inputs: Sequence[_Saved | None], outputs: Sequence[Any]) -> None:
        """`outputs` are pairs: what was returned, if it is a tensor, and whether it has a gradient."""
        self._kind, self._inputs, self._outputs = kind, inputs, outputs
        self.reads: list[Value] = []
        self.returned: dict[Value, Value] = {}  # It maps what `forward` made to the output, which has the history.
        self._with_tensors: dict[str, Any] = {}
        self.plain: dict[str, Any] = {}  # These are not copied, so that a change to one is seen.
        for name, value in vars(context).items():
            before = len(self.reads)
            frozen = map_leaves(value, partial(self._save, torch.Tensor if name == "to_save" else Proxy))
            if len(self.reads) > before:
                self._with_tensors[name] = frozen
            else:
                self.plain[name] = value

    def _save(self, kind: type[torch.Tensor], leaf: Any) -> Any:
        if not isinstance(leaf, kind):
            return leaf
        saved = _Saved(leaf)
        self.reads.append(saved.value)
        return saved

    def __call__(self, gradients: Gradients) -> Gradients:
        context, remaining = _Context(), iter(gradients)
        vars(context).update(self.plain)
        restored = {x: self._given(x) for x in leaves_of(self._with_tensors) if isinstance(x, _Saved)}
        vars(context).update(map_leaves(self._with_tensors, lambda x: restored[x] if isinstance(x, _Saved) else x))
        given = []
        for saved, is_tracked in self._outputs:
            gradient = next(remaining) if is_tracked else None
            if gradient is None and saved and context.materialize_grads:
                gradient = running_tracer().tensor_of(saved.value).new_zeros(saved.value.sizes)
            given.append(None if gradient is None else self._given(saved, gradient))
        kind = self._kind
        backward = kind.backward if kind.vjp is private.SingleLevelFunction.vjp else kind.vjp
        answer = backward(context, given) if getattr(kind, "boxed_grads_call", False) else backward(context, *given)
        if any(
            x.is_callers and running_tracer().alias_of(proxy.traced).storage.written for x, proxy in restored.items()
        ):
            raise UnsupportedError(f"{kind.__name__}.backward writes to an argument or a weight of the compiled code")
        answers = answer if isinstance(answer, tuple) else (answer,)
        if len(answers) < len(self._inputs) or any(extra is not None for extra in answers[len(self._inputs) :]):
            raise GradientError(
                f"{kind.__name__}.backward must return {len(self._inputs)} gradients, not {len(answers)}"
            )
        return [self._checked(x, saved) for x, saved in zip(answers, self._inputs, strict=False) if saved]

    def _given(self, saved: _Saved, gradient: Tensor | None = None) -> Proxy:
        """Under `create_graph`, gradients are on, and what `backward` is given has its history."""
        if not torch.is_grad_enabled():
            return saved.proxy(gradient)
        tracer = running_tracer()
        value = self.returned.get(saved.value, saved.value) if gradient is None else tracer.value_of(gradient)
        return saved.proxy(tracer.tensor_of(value), has_history(value))

    def _checked(self, gradient: Any, of: _Saved) -> Tensor | None:
        who = f"{self._kind.__name__}.backward"
        if gradient is None:
            return None
        if not isinstance(gradient, torch.Tensor) or gradient.is_complex() != of.is_complex:
            raise GradientError(f"{who} must return None or a {'complex' if of.is_complex else 'real'} tensor")
        traced = _Saved(gradient).proxy().traced
        require_broadcasts_to(of.value.sizes, traced.sizes, f"a gradient from {who} does not fit: an argument")
        return traced


def _record_call(tracer: Tracer, kind: Any, args: Sequence[Any]) -> Any:
    if kind is checkpoint.CheckpointFunction:
        return _reentrant_checkpoint(tracer, *args)
    if kind is private.BackwardHookFunction:
        raise UnsupportedError(
            "a module's backward hook is not supported inside compiled code",
            fix="put the hook on a parameter, or on the compiled module itself",
        )
    for name in "forward", "setup_context":
        current_observation().note_attribute(kind, name, stores=False)
    context = _Context()
    # In a loop, a carried tensor may come to need a gradient only in later steps.
    context.needs_input_grad = tuple(needs_grad(x) or (_is_float(x) and bool(tracer.loop)) for x in args)
    records = torch.is_grad_enabled() and any(context.needs_input_grad)
    inputs = [_Saved(x) if records and needs else None for x, needs in zip(args, context.needs_input_grad, strict=True)]
    with torch.no_grad(), _in_custom_forward(tracer):
        if kind.setup_context is private.SingleLevelFunction.setup_context:
            returned = kind.forward(context, *args)
        else:
            returned = kind.forward(*args)
            kind.setup_context(context, tuple(args), returned)
    if not records:
        return returned

    results = list(returned) if isinstance(returned, tuple) else [returned]
    dirty, constant = vars(context).pop("dirty_tensors", ()), vars(context).pop("non_differentiable", ())
    saved = [_Saved(x) if isinstance(x, torch.Tensor) else None for x in results]
    are_tracked = [_is_float(x) and not any(x is one for one in constant) for x in results]
    backward, outputs = _Backward(kind, context, inputs, list(zip(saved, are_tracked, strict=True))), []
    for at, (result, one, is_tracked) in enumerate(zip(results, saved, are_tracked, strict=True)):
        if one and is_tracked:
            marked = one.proxy(tracer.tensor_of(one.value).clone(), needs=True)
            outputs.append(tracer.value_of(marked.traced))
            if not needs_grad(result) or any(result is x for x in dirty):
                backward.returned[one.value] = outputs[-1]
            results[at] = result.copy_(marked) if any(result is x for x in dirty) else marked
        elif needs_grad(result):
            results[at] = result.detach()
    code = kind, *backward.plain.values()
    tracer.flow.add(Derivative([one.value for one in inputs if one], outputs, backward, backward.reads, code))
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Receives every `Function.apply`, and passes it on to PyTorch unless this thread is tracing."""
    tracer = current_tracer()
    if tracer is not None and kind.setup_context is not private.SingleLevelFunction.setup_context:
        (call := inspect.signature(kind.forward).bind(*args, **kwargs)).apply_defaults()
        args, kwargs = call.args, call.kwargs
    if tracer is None or kwargs:
        return private.native_apply(kind, *args, **kwargs)
    return _record_call(tracer, kind, args)


def traced_apply(native: object) -> Any:
    return classmethod(_apply)
