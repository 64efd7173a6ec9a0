"""Records, while an operator is traced, where PyTorch's gradient differs from that of the nodes it adds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from anyshape.capture.observer import current_observer
from anyshape.errors import GradientError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.aten.complex import Pairs
from anyshape.frontends.torch.tensors import tensors_in
from anyshape.frontends.torch.tracing.derivatives import note_fallback
from anyshape.frontends.torch.tracing.fallback import Fallback
from anyshape.frontends.torch.tracing.proxy import Proxy, Translator
from anyshape.frontends.torch.tracing.questions import ask_argument
from anyshape.graph import Tracer, Value
from anyshape.graph.flow import refusal
from anyshape.graph.tracer import running_tracer
from anyshape.introspect.observation import RunEagerly
from anyshape.ops.views import Contiguous
from anyshape.support.pytree import unnested
from anyshape.tensor import Tensor

_WRAP_ONE_KERNEL = frozenset(f"aten::{kind}_norm" for kind in ("layer", "group", "batch", "instance"))


class OperatorCall:
    """Tracks one operator call. It is made before the operator runs, from the translated arguments."""

    def __init__(self, tracer: Tracer, arguments: Sequence[Any]) -> None:
        self._tracer, self._first_node = tracer, len(tracer.graph.nodes)
        leaves = (x.parts if isinstance(x, Pairs) else x for x in unnested(arguments))
        self._operands = [x for x in leaves if isinstance(x, Tensor)]
        self._before = {(storage := tracer.alias_of(x).storage): storage.value for x in self._operands}

    def note_results(self, results: Any, given: Sequence[Any], records: bool, is_hidden: bool) -> None:
        """`given` are the torch arguments. `is_hidden` means that the call is inside a C++ autograd function."""
        tracer, given = self._tracer, unnested(given)
        fresh = [x for x in unnested(results) if isinstance(x, Proxy) and not any(x is one for one in given)]
        if is_hidden:
            cause = "backward through an autograd function that is written in C++ is not supported in compiled code"
            outputs = [tracer.value_of(result.traced) for result in fresh]
            inputs = [*self._before.values(), *map(tracer.value_of, self._operands)]
            # Its own backward may give a gradient to what a mask or an index was computed from.
            earlier = [tracer.flow.derivatives.get(x) for x in inputs if not x.dtype.is_floating_point]
            inputs += [x for derivative in earlier if derivative for x in derivative.inputs]
            fix = "apply it outside the compiled code; if it is in Python, call `Function.apply` by that very name"
            tracer.flow.refuse(list(dict.fromkeys(inputs)), outputs, cause, fix)
        elif not records:
            for result in fresh:
                tracer.flow.stop(tracer.value_of(result.traced))
                if (storage := tracer.alias_of(result.traced).storage) not in self._before:
                    tracer.flow.stop(storage.value)  # After a write, the result is derived from that again.
        elif fresh:
            for operand in given:
                refuse_if_history_is_lost(operand)

    def note_unsaved(self, name: str, results: Any) -> None:
        """A composite saves what its own operators make, but a kernel's derivative has only operands and results."""
        if _saves_operand(name):
            kept = {self._tracer.alias_of(x.traced).storage.value for x in unnested(results) if isinstance(x, Proxy)}
            for value in list(kept):
                while value.node and value.node.primitive.aliases != "never":
                    kept.add(value := value.node.source)
            added = self._tracer.graph.nodes[self._first_node :]
            self._tracer.flow.unsaved.update(x for node in added for x in node.results if x not in kept)

    def note_fallback(self, given: Sequence[Any]) -> None:
        added = self._tracer.graph.nodes[self._first_node :]
        node = next(node for node in added if isinstance(node.primitive, Fallback))
        assert isinstance(node.primitive, Fallback)
        operator, tensors, translator = node.primitive.theirs, tensors_in(given), Translator(self._tracer, True)
        fixed = (self._tracer.alias_of(translator.traced(x)) for x in tensors if not needs_grad(x))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            cause = "it draws random numbers"
        elif operator.namespace != "aten" and any(alias.storage.owner for alias in fixed):
            cause = "its backward may write to the argument or the buffer that it is given"
        else:
            return note_fallback(self._tracer, node, list(map(needs_grad, tensors)))
        cause = f"backward through {operator.name()} is not supported in compiled code, since {cause}"
        self._tracer.flow.refuse(node.operands, node.results, cause, "move this step out of the compiled function")

    def note_writes(self, name: str, targets: Sequence[Any], records: bool) -> None:
        """A write that autograd does not record, as to a norm's statistics, leaves the tensor's history as it was."""
        tracer = self._tracer
        aliases = (tracer.alias_of(x.parts if isinstance(x, Pairs) else x) for x in unnested(targets))
        recorded = [alias.storage for alias in aliases if records and not alias.is_detached]
        for storage, old in self._before.items():
            if storage.value is old or storage in recorded:
                continue
            if records and not targets and not name.startswith("aten::"):
                cause = f"backward through what {name} writes in place is not supported"
                tracer.flow.refuse(list(self._before.values()), [storage.value], cause, "return the value instead")
            else:
                tracer.flow.pass_on(storage.value, old)
                tracer.flow.unrecorded_writes[storage.value] = old


@cache
def _saves_operand(name: str) -> bool:
    """Returns whether eager's derivative is one kernel that computes from the operands. A max pool's has indices."""
    if name in _WRAP_ONE_KERNEL or not (name.startswith("aten::") and private.has_kernel(name)) or "max_pool" in name:
        return name in _WRAP_ONE_KERNEL
    is_composite = private.has_kernel_for_key(name, private.DispatchKey.CompositeImplicitAutograd)
    return not is_composite and private.saves_first_operand(name.removeprefix("aten::").partition(".")[0])


def with_operand_copied(tracer: Tracer, name: str, operands: Sequence[Any]) -> Sequence[Any]:
    """Eager saves the indices of a max pool. Ours finds them again, which it must not do in the caller's memory."""
    if "max_pool" in name and operands and tracer.alias_of(operands[0]).storage.owner:
        return [operands[0].clone(), *operands[1:]]
    return operands


def needs_grad(value: object) -> bool:
    if isinstance(value, Proxy) or not isinstance(value, torch.Tensor):
        return isinstance(value, Proxy) and value.needs_grad
    translator = Translator(running_tracer(), takes_pairs=True)
    translator.to_ours(value)
    return translator.reads_grad


def note_untracked_views(tracer: Tracer, source: torch.Tensor, results: Any) -> None:
    """Under `no_grad`, a view has its base's `requires_grad`, though no gradient passes through it."""
    if torch.is_grad_enabled() or tracer.flow.custom_depth:
        return
    viewed = tracer.alias_of(Translator(tracer, takes_pairs=True).traced(source))
    for view in unnested(results):
        if (
            isinstance(view, Proxy)
            and view is not source
            and viewed in (alias := tracer.alias_of(view.traced)).lineage()
        ):
            if alias.storage is not viewed.storage and tracer.layouts.conditions_to_view(viewed, alias.sizes):
                continue  # The reshape copies.
            view._viewed = source if isinstance(source, Proxy) else id(source)
            if viewed in tracer.untracked_views or needs_grad(source):
                tracer.untracked_views.add(alias)


def refuse_if_history_is_lost(value: object) -> None:
    """A detached tensor that was written to has a history of its own, but in the graph it is only a view."""
    if isinstance(value, Proxy) and value.took_grad and value.traced._traced.alias.is_detached:
        value.traced._traced.tracer.flow.refusal = refusal(
            "backward through a write in place to a detached tensor is not supported in compiled code",
            "clone() it before the write",
        )


def new_leaf(traced: Tensor, keeps_history: bool = False) -> Tensor:
    """Returns the tensor as a value of its own, so that a derivative by it counts only the uses that follow."""
    tracer, leaf = running_tracer(), traced.clone()
    tracer.alias_of(leaf).storage.may_be_view_of(tracer.alias_of(traced).storage)
    if not keeps_history:
        tracer.flow.stop(tracer.value_of(leaf))
    return leaf


def perhaps_same_as(value: Value) -> Value | None:
    """Returns the value that eager may hold in the very same tensor, depending on strides."""
    return value.node.source if value.node and isinstance(value.node.primitive, Contiguous) else None


def set_needs_grad(proxy: Proxy, wanted: bool) -> None:
    if wanted == proxy.needs_grad:
        return
    tracer = running_tracer()
    if wanted and not proxy.traced.dtype.is_floating_point:
        raise GradientError("only Tensors of floating point dtype can require gradients")
    if proxy.is_argument:
        _check_change_of_argument(tracer, proxy, wanted)
    elif (source := perhaps_same_as(tracer.value_of(proxy.traced))) and source.node is None:
        raise RunEagerly("whether this changes a tensor from outside the code depends on strides")
    else:
        proxy.traced = new_leaf(proxy.traced) if wanted else proxy.traced.detach()
    if wanted:
        tracer.flow.leaves.add(tracer.value_of(proxy.traced))
    proxy.needs_grad = wanted


def _check_change_of_argument(tracer: Tracer, proxy: Proxy, wanted: bool) -> None:
    """A call makes its argument require grad for the whole graph, so nothing may have been computed from it yet."""
    value, observer = tracer.value_of(proxy.traced), current_observer()
    if not wanted and value in tracer.flow.leaves:  # The code puts the flag back.
        return
    readers = (node for node in tracer.graph.nodes if value in node.operands)
    is_used = bool(tracer.loop) or any(x.dtype.is_floating_point for node in readers for x in node.results)
    if not wanted or is_used or value.node or observer is None or proxy._example is None:
        raise UnsupportedError(
            "compiled code can only make its argument require grad, and only before it uses that",
            fix="call requires_grad_() before the compiled function",
        )
    observer.compared.add("id")  # The argument must not be a weight too.
    if not ask_argument(proxy._example, "being made outside inference mode", _is_not_inference):
        raise RunEagerly("the code makes an inference tensor require grad")


def _is_not_inference(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference()
