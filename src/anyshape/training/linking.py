"""Gives the results of one call their history in the library's autograd.

Each output has a node, which only notes the gradient that arrives. Each group of sources has one too, and the first of
those to run differentiates all that was noted, in one native backward. Only if the caller watches a result that others
depend on, with a hook or by asking for its gradient, is the backward cut there and run in parts.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from anyshape.call.library import Autograd, Kept, Watcher
from anyshape.training.joint_graph import Request
from anyshape.training.topology import Component, Output

# It takes what was kept and a gradient for each start, and returns the gradients that it found, by position.
Differentiate = Callable[[Request, Sequence[Any], Sequence[Any]], Mapping[int, Any]]


@dataclass
class _Pass:
    """What one run of the library's engine has done so far."""

    kept: Sequence[Any]
    asked_for: Collection[Any] | None
    seeds: dict[int, Any] = field(default_factory=dict)
    is_watched: dict[int, bool] = field(default_factory=dict)
    delivered: set[tuple[int, int | None]] = field(default_factory=set)  # These are starts with their targets.
    found: dict[int, Any] = field(default_factory=dict)  # The sources' nodes have yet to take these.


class Points(Protocol):
    """A call's tensors by point. An output is replaced by one with a history before a view of it is asked for."""

    def __getitem__(self, at: int, /) -> Any: ...
    def __setitem__(self, at: int, result: Any, /) -> None: ...


def link(
    autograd: Autograd,
    component: Component,
    points: Points,
    sources: Sequence[Any],
    kept: Sequence[Any],
    differentiate: Differentiate,
) -> None:
    to_free = kept if component.saves else None
    if not component.saves:
        differentiate = partial(_with_kept, differentiate, kept)
    if component.is_one_node:
        at, group = component.outputs[0].point, component.groups[0]
        backward = partial(_whole_backward, differentiate, at, group)
        points[at] = autograd.link(points[at], [sources[x] for x in group], to_free, backward)
        return
    call = _Call(autograd, component, differentiate)
    tokens: list[Any] = []
    for group in component.groups:  # The first holds what is kept, and frees it once it has run.
        backward = partial(call.sources_backward, group, tokens[:1])
        tokens.append(autograd.link(None, [sources[x] for x in group], None if tokens else to_free, backward))
    watchers: dict[int, Watcher] = {}
    for output in component.outputs:
        watchers.update((at, autograd.watcher(points[at])) for at in output.points if at not in watchers)
        edges = [*(points[at] for at in output.points), *(tokens[number] for number in output.groups)]
        # A node refers only to earlier ones, since a cycle through the library's graph would never be collected.
        backward = partial(call.output_backward, output, tokens[:1], watchers.copy())
        points[output.point] = autograd.link(points[output.point], edges, None, backward)


def _with_kept(
    differentiate: Differentiate, kept: Sequence[Any], request: Request, _: object, gradients: Sequence[Any]
) -> Mapping[int, Any]:
    return differentiate(request, kept, gradients)


def _whole_backward(
    differentiate: Differentiate, at: int, group: Sequence[int], kept: Kept, gradient: Any
) -> list[Any]:
    found = {} if gradient is None else differentiate(Request((at,)), kept(), [gradient])
    return list(map(found.get, group))


class _Call:
    def __init__(self, autograd: Autograd, component: Component, differentiate: Differentiate) -> None:
        self._autograd, self._component, self._differentiate = autograd, component, differentiate
        self._passes: dict[Hashable, _Pass] = {}

    def output_backward(
        self, output: Output, holder: Sequence[Any], watchers: Mapping[int, Watcher], kept: Kept, gradient: Any
    ) -> list[Any]:
        run = self._current(holder, kept)
        if gradient is not None:
            run.seeds[output.point] = gradient
        for at in output.upstream.difference(run.is_watched):
            run.is_watched[at] = watchers[at](run.asked_for)
        found = [self._undelivered(run, at).get(at) if run.is_watched[at] else None for at in output.points]
        return [*found, *[None] * len(output.groups)]

    def sources_backward(self, group: Sequence[int], holder: Sequence[Any], kept: Kept, _: Any) -> list[Any]:
        run = self._current(holder, kept)
        for at, gradient in self._undelivered(run, None).items():
            run.found[at] = run.found[at] + gradient if at in run.found else gradient
        return [run.found.pop(at, None) for at in group]

    def _current(self, holder: Sequence[Any], kept: Kept) -> _Pass:
        autograd = self._autograd
        if (identity := autograd.current_pass().identity) not in self._passes:
            has_points = any(output.points for output in self._component.outputs)
            saved = autograd.kept_by(holder[0]) if holder else kept()
            self._passes[identity] = _Pass(saved, autograd.asked_for() if has_points else ())
            autograd.after_pass(partial(self._passes.pop, identity))
        return self._passes[identity]

    def _undelivered(self, run: _Pass, target: int | None) -> Mapping[int, Any]:
        """Differentiates the seeds whose share the target, or the sources, have not had yet."""
        outputs = [
            x for x in self._component.outputs if x.point in run.seeds and (x.point, target) not in run.delivered
        ]
        if not (outputs := [x for x in outputs if target is None or target in x.upstream]):
            return {}
        starts = tuple(output.point for output in outputs)
        run.delivered.update((start, target) for start in starts)
        cuts = tuple(sorted({at for output in outputs for at in output.upstream if run.is_watched[at]}))
        request = Request(starts, cuts, target)
        return self._differentiate(request, run.kept, [run.seeds[start] for start in starts])
