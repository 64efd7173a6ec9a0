"""`torch.autograd.grad` and the reverse-mode transforms of `torch.func`, as parts of the traced graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from anyshape.call.library import Reading
from anyshape.capture.inputs import TracedInputs
from anyshape.capture.observer import Observer, current_observer
from anyshape.errors import GradientError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.tracing.flow import needs_grad, new_leaf, perhaps_same_as, refuse_if_history_is_lost
from anyshape.frontends.torch.tracing.proxy import Proxy, Translator
from anyshape.frontends.torch.tracing.questions import ask_argument, note_answer
from anyshape.graph import Value, current_tracer
from anyshape.graph.inner_gradients import InnerDifferentiation
from anyshape.graph.tracer import running_tracer
from anyshape.introspect.observation import RunEagerly
from anyshape.ops.pointwise import convert
from anyshape.ops.rules import require_equal
from anyshape.shapes import eq, product, require
from anyshape.support.pytree import leaves_of, map_leaves
from anyshape.system.cpython import with_events, without_events
from anyshape.tensor import Tensor


def autograd_grad(
    outputs: Sequence[Any], inputs: Sequence[Any], grad_outputs: Any = None, retain_graph: bool | None = None,
    create_graph: bool = False, only_inputs: bool = True, allow_unused: bool | None = None,
    is_grads_batched: bool = False, materialize_grads: bool = False,
) -> tuple[torch.Tensor | None, ...]:  # fmt: skip
    """Takes the arguments as PyTorch hands them to a function mode."""
    if is_grads_batched or not only_inputs:
        raise UnsupportedError("autograd.grad does not take is_grads_batched or only_inputs inside compiled code")
    given = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs
    seeds = [None] * len(outputs) if given is None else list(given)
    if len(seeds) != len(outputs):
        raise UnsupportedError(f"autograd.grad is given {len(seeds)} gradients for {len(outputs)} outputs")
    values = list(map(_value_of_input, inputs))
    for position, output in enumerate(outputs):
        if not needs_grad(output):
            raise GradientError(f"element {position} of tensors does not require grad and does not have a grad_fn")
    if not all(map(needs_grad, inputs)):
        raise GradientError("One of the differentiated Tensors does not require grad")
    reached = running_tracer().flow.reached_from(ends := list(map(_value_of, outputs)))
    for value in filter(perhaps_same_as, values):
        others = (x for one in reached if one.node and one is not value for x in one.node.operands)
        if perhaps_same_as(value) in (*ends, *others):
            raise RunEagerly("whether this derivative counts the uses of another tensor depends on strides")
    _guard_outside(values, reached)
    found = _gradients(outputs, seeds, values, create_graph, retain_graph)
    for position in (at for at, gradient in enumerate(found) if gradient is None and not materialize_grads):
        if not allow_unused:
            raise GradientError(
                f"The differentiated Tensor at index {position} appears to not have been used in the graph."
                " Set allow_unused=True if this is the desired behavior."
            )
        if not reached.isdisjoint(running_tracer().flow.gradients):
            raise RunEagerly("only PyTorch can tell whether this derivative of a derivative is None or zero")
    results = [_as_result(g, x, create_graph) for g, x in zip(found, inputs, strict=True)]
    return tuple(
        torch.zeros_like(x).requires_grad_(create_graph) if g is None and materialize_grads else g
        for g, x in zip(results, inputs, strict=True)
    )


def guard_inference_mode() -> None:
    """Eager records nothing in inference mode, even under `enable_grad`."""
    _observer().state.add_readings([Reading("PyTorch's inference mode", torch.is_inference_mode_enabled)])


def traced_variable(original: Callable[..., Any]) -> Any:
    """Returns a `__new__` for `Variable`, whose own sets `requires_grad` where no mode sees it."""

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        if current_tracer() is None or len(args) != 1 or kwargs.keys() != {"requires_grad"}:
            return original(kind, *args, **kwargs)
        return torch.Tensor.detach(args[0]).requires_grad_(kwargs["requires_grad"])

    return staticmethod(new)


def _traced(tensor: Any) -> Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.is_complex():
        raise UnsupportedError("a derivative inside compiled code takes only real tensors")
    refuse_if_history_is_lost(tensor)
    return Translator(running_tracer()).traced(tensor)


def _value_of(tensor: Any) -> Value:
    return running_tracer().value_of(_traced(tensor))


def _value_of_input(tensor: Any) -> Value:
    """A tensor keeps its history through a write that is not recorded, so this is its value before those."""
    tracer, value = running_tracer(), _value_of(tensor)
    writes, whole = tracer.flow.unrecorded_writes, tracer.alias_of(_traced(tensor)).storage.value
    if whole is not value and whole in writes:
        raise RunEagerly("the code differentiates by a view of a tensor that it wrote to without gradients")
    while value in writes:
        value = writes[value]
    return value


def _observer() -> Observer:
    observer = current_observer()
    if observer is None or not isinstance(running_tracer().call, TracedInputs):
        raise UnsupportedError("a custom backward cannot take derivatives in compiled code")
    return observer


def _outside_tensors() -> dict[Value, torch.Tensor]:
    """Returns the arguments and the weights that require grad."""
    tracer = running_tracer()
    found = dict(zip(tracer.graph.weights, tracer.weight_sources, strict=True))
    if isinstance(tracer.call, TracedInputs):
        found |= {value: _observer().arguments[at] for value, at in tracer.call.position_of.items()}
    with private.without_function_modes():
        return {value: x for value, x in found.items() if isinstance(x, torch.Tensor) and x.requires_grad}


def has_history(value: Value) -> bool:
    """Tells whether a gradient of this value would reach a tensor that requires one."""
    flow = running_tracer().flow
    return not flow.reached_from([value]).isdisjoint([*flow.leaves, *_outside_tensors()])


def _has_no_hooks(tensor: torch.Tensor) -> bool:
    return not (private.tensor_hooks(tensor) or tensor.retains_grad)


def _is_leaf(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf


def _guard_outside(inputs: Sequence[Value], reached: set[Value]) -> None:
    """The graph knows nothing of an outside tensor's hooks, nor of its history, which might lead to an input."""
    observer, outside = _observer(), _outside_tensors()
    weights, targets = set(running_tracer().graph.weights), outside.keys() & inputs
    if targets:
        observer.compared.add("id")  # An argument that is also a weight would be two values.
    for value, tensor in outside.items():
        tests = [("having no hooks", _has_no_hooks)] * (value in targets)
        tests += [("being a leaf", _is_leaf)] * (value in reached and len(targets) > (value in targets))
        if value in targets and value in weights:
            note_answer("requires_grad", tensor, partial(getattr, tensor, "requires_grad"), True)
        for question, test in tests:
            if value not in weights:
                holds = ask_argument(tensor, question, test)
            elif not (holds := observer.unobserved(partial(test, tensor))) or test is not _is_leaf:
                note_answer(question, tensor, partial(test, tensor), holds)
            if not holds:
                raise RunEagerly("the code differentiates through a tensor from outside it that has hooks or a history")


def _seed(output: Tensor, given: Any) -> Tensor:
    if given is None:
        message = "grad can be implicitly created only for scalar outputs, not for shape {}"
        require(eq(product(output.sizes), 1), message, output.sizes, error=GradientError)
        return output.new_ones(output.sizes)
    seed, message = _traced(given), "Mismatch in shape: a grad_output has a shape of {} and its output of {}"
    require_equal(seed.sizes, output.sizes, message, seed.sizes, output.sizes)
    return convert(seed, output.dtype)


def _gradients(
    outputs: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Value], create_graph: bool, retain_graph: bool | None
) -> list[Tensor | None]:
    tracer, observer = running_tracer(), _observer()
    if torch.is_inference_mode_enabled():
        raise RunEagerly("the code takes a derivative in inference mode")
    pairs = [(_value_of(y), _seed(_traced(y), seed)) for y, seed in zip(outputs, seeds, strict=True)]
    differentiation = InnerDifferentiation(tracer, create_graph, create_graph if retain_graph is None else retain_graph)
    run = partial(differentiation.total_gradients, inputs, pairs)
    with torch.set_grad_enabled(create_graph):
        if not any(own.code for own in tracer.flow.derivatives.values()):
            return run()
        for name in "backward", "vjp":  # The user's own derivatives are observed like the rest of the code.
            observer.note_attribute(None, name, stores=False)
        return with_events(run)


def _as_result(traced: Tensor | None, like: torch.Tensor, records: bool) -> Proxy | None:
    """Returns a tensor with its own memory, which requires grad if it has a history."""
    if traced is None:
        return None
    tracer, own = running_tracer(), traced._untracked_alias().clone()
    if records:
        tracer.flow.gradients.add(tracer.value_of(own))
    else:
        tracer.flow.stop(tracer.value_of(own))
    return Proxy(own, has_history(tracer.value_of(own)), like.device)


@contextmanager
def _differentiating(primals: Sequence[Proxy]) -> Iterator[None]:
    """The primals require grad only inside a transform."""
    leaves, values = running_tracer().flow.leaves, list(map(_value_of, primals))
    leaves.update(values)
    with torch.enable_grad():
        yield
    leaves.difference_update(values)


@without_events
def _primal(tensor: Any) -> Proxy:
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
        raise UnsupportedError("torch.func differentiates only by floating-point tensors inside compiled code")
    return Proxy(new_leaf(_traced(tensor), torch.is_grad_enabled() and needs_grad(tensor)), True, tensor.device)


@without_events
def _outside_transform(result: Any, records: bool) -> Any:
    """Returns a result of the transformed function as its caller sees it."""
    if not isinstance(result, torch.Tensor):
        raise UnsupportedError(f"a function that torch.func transforms cannot return a {type(result).__name__}")
    if not (isinstance(result, Proxy) and result.needs_grad):
        return result
    own = new_leaf(_traced(result), records)
    return Proxy(own, has_history(running_tracer().value_of(own)), result.device)


@without_events
def _pull_back(
    outputs: Any, primals: Any, records: bool, cotangents: Any, retain_graph: bool = True,
    create_graph: bool | None = None,
) -> Any:  # fmt: skip
    if map_leaves(outputs, lambda _: None) != map_leaves(cotangents, lambda _: None):
        raise GradientError("Expected pytree structure of cotangents to be the same as that of the function's outputs")
    pairs = [(y, seed) for y, seed in zip(leaves_of(outputs), leaves_of(cotangents), strict=True) if needs_grad(y)]
    ends, seeds = [y for y, _ in pairs], [seed for _, seed in pairs]
    keeps = torch.is_grad_enabled() if create_graph is None else create_graph
    if keeps and not records and any(map(needs_grad, seeds)):
        raise RunEagerly("the code takes a vjp without gradients, and applies it with them")
    keeps = keeps and records and any(has_history(_value_of(x)) for x in (*ends, *seeds) if x is not None)
    found = iter(_gradients(ends, seeds, list(map(_value_of, leaves_of(primals))), keeps, retain_graph))
    return map_leaves(
        primals, lambda x: torch.zeros_like(x) if (gradient := next(found)) is None else _as_result(gradient, x, keeps)
    )


def _transformed(function: Callable[[], Any], primals: Any, has_aux: bool) -> tuple[Any, Any, Any]:
    """Returns the function's output as the transform and as its caller see it, and the auxiliary results."""
    if not leaves_of(primals):
        raise UnsupportedError("torch.func is given no tensor to differentiate by")
    with _differentiating(leaves_of(primals)):
        output, aux = function(), ()
    if has_aux:
        if not (isinstance(output, tuple) and len(output) == 2):
            raise GradientError("output of function f should be a tuple: (output, aux) if has_aux is True")
        output, aux = output
    return output, *map_leaves((output, aux), partial(_outside_transform, records=torch.is_grad_enabled()))


def traced_vjp(_: object, function: Callable[..., Any], *arguments: Any, has_aux: bool = False) -> Any:
    primals, records = map_leaves(arguments, _primal), torch.is_grad_enabled()
    inner, output, aux = _transformed(lambda: function(*primals), primals, has_aux)
    if not (leaves_of(inner) and all(y.is_floating_point() for y in leaves_of(inner))):
        raise UnsupportedError("vjp needs a function of floating-point results inside compiled code")
    return (output, partial(_pull_back, inner, primals, records), aux)[: 2 + has_aux]


def traced_grad_and_value(original: Callable[..., Any]) -> Callable[..., Any]:
    def grad_and_value(function: Callable[..., Any], argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
        if current_tracer() is None:
            return original(function, argnums, has_aux, args, kwargs)
        numbers, given = argnums if isinstance(argnums, tuple) else (argnums,), list(args)
        places = [at % len(args) for at in numbers if isinstance(at, int) and -len(args) <= at < len(args)]
        if len(set(places)) != len(numbers):
            raise GradientError(f"argnums={argnums} does not choose among {len(args)} positional arguments")
        for at in places:
            given[at] = map_leaves(args[at], _primal)
        primals = tuple(given[at] for at in places) if isinstance(argnums, tuple) else given[places[0]]
        primals = map_leaves(primals, lambda x: x)  # The function may change the containers that it is given.
        inner, output, aux = _transformed(lambda: function(*given, **kwargs), primals, has_aux)
        if not isinstance(inner, torch.Tensor) or inner.ndim:
            raise GradientError("grad_and_value(f)(*args): Expected f(*args) to return a scalar Tensor")
        return _pull_back(inner, primals, torch.is_grad_enabled(), None), (output, aux) if has_aux else output

    return grad_and_value
