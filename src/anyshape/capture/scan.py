"""`scan` on any kind of tensor: a Python loop outside compiled code, and one native loop inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from anyshape.call.library import Frontend, frontend_of, frontends
from anyshape.errors import ArgumentError
from anyshape.graph import current_tracer
from anyshape.ops import loops
from anyshape.support.pytree import leaves_of, map_leaves
from anyshape.tensor import Tensor


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], initial: Any, xs: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `carried, y = step(carried, x)` along the first axis of `xs`. Gives the last carry and all `y`.

    Each may be a tensor, None, or tuples, lists and dicts of those. There must be at least one step.
    """
    given = _tensors_in((initial, xs))
    if not _tensors_in(xs):
        raise ArgumentError("scan needs at least one tensor to run along")
    frontend = _frontend_for(given)
    if current_tracer() is None:
        return _run(frontend, step, initial, xs, reverse)
    needs_grad, last = any(map(frontend.needs_grad, given)), [initial, None]

    def wrapped(structure: Any, tensors: Iterable[Tensor]) -> Any:
        pairs = zip(tensors, map(frontend.device_of_proxy, _tensors_in(structure)), strict=True)
        return _refilled(structure, [frontend.wrap(tensor, needs_grad, device) for tensor, device in pairs])

    def unwrapped(structure: Any) -> list[Tensor]:
        return [frontend.unwrap(tensor) for tensor in _tensors_in(structure)]

    def traced_step(carried: loops.Tensors, items: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        nonlocal needs_grad
        last[:] = _pair(step(wrapped(initial, carried), wrapped(xs, items)))
        needs_grad |= any(map(frontend.needs_grad, _tensors_in(last)))
        return unwrapped(last[0]), unwrapped(last[1])

    final, collected = loops.scan(traced_step, unwrapped(initial), unwrapped(xs), reverse)
    return wrapped(last[0], final), wrapped(last[1], collected)


def _run(frontend: Frontend, step: Callable[[Any, Any], Any], carried: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
    length, steps = loops.length_of([tuple(x.shape) for x in _tensors_in(xs)]), []
    assert isinstance(length, int)
    for position in range(length)[:: -1 if reverse else 1]:
        carried, collected = _pair(step(carried, _refilled(xs, [x[position] for x in _tensors_in(xs)])))
        steps.append(_tensors_in(collected))
    columns = zip(*steps[:: -1 if reverse else 1], strict=True)
    return carried, _refilled(collected, [frontend.stack(column) for column in columns])


def _pair(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError("a step of scan must return a pair: what to carry on, and what to collect")
    return result


def _tensors_in(structure: Any) -> list[Any]:
    leaves = leaves_of(structure)
    for leaf in leaves:
        if leaf is not None and not hasattr(leaf, "shape"):
            raise ArgumentError(f"scan carries and collects only tensors, not {leaf.__class__.__name__}")
    return [leaf for leaf in leaves if leaf is not None]


def _refilled(structure: Any, tensors: list[Any]) -> Any:
    remaining = iter(tensors)
    return map_leaves(structure, lambda leaf: None if leaf is None else next(remaining))


def _frontend_for(tensors: list[Any]) -> Frontend:
    traced = (frontend for x in tensors for frontend in frontends() if frontend.traced_tensor(x) is not None)
    frontend = next(traced, None) or frontend_of(type(tensors[-1]))
    if frontend is None:
        raise ArgumentError(f"scan cannot run along {type(tensors[-1]).__name__}")
    return frontend
