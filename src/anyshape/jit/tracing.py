"""Runs the user's Python once on tensors without data, and keeps what is needed to stand in for it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from anyshape.errors import UnsupportedError
from anyshape.graph import Graph, Tracer
from anyshape.jit.arguments import Arguments
from anyshape.jit.builtins import size_aware_builtins
from anyshape.jit.frontend import Frontend, frontend_of, frontends
from anyshape.jit.places import Place, Whole
from anyshape.jit.reachable import Reachable
from anyshape.jit.results import Output, Recipe, RecipeWriter
from anyshape.jit.snapshot import Snapshot
from anyshape.runtime import Weight
from anyshape.shapes import EntryCheck


@dataclass
class Recording:
    graph: Graph
    checks: list[EntryCheck]
    weights: list[Weight]
    input_order: list[int]  # Where each of the graph's inputs is among the call's tensors.
    outputs: list[Output]
    result: Recipe
    # What the code did to state. It has been undone, and is done again after the program has run.
    writes: list[tuple[Place, Recipe]]
    # None if the code changed state that it may also read, so that this recording holds for one call only.
    snapshot: Snapshot | None


def record(function: Callable[..., Any], arguments: Arguments, owner: Frontend | None) -> Recording:
    roots = [function, *arguments.objects]
    state = Reachable(roots)
    tracer = Tracer()
    names = arguments.named_tensors(function)
    try:
        with ExitStack() as stack:
            stack.enter_context(tracer.active())
            for frontend in dict.fromkeys([*arguments.frontends, *filter(None, [owner])] or frontends()):
                stack.enter_context(frontend.tracing(tracer))
            proxies = {position: _proxy(tracer, name, arguments, position) for position, name in names.items()}
            args, kwargs = arguments.replaced(proxies)
            copies = Reachable([*args, *kwargs.values()])
            with size_aware_builtins(state.user_globals.values()):
                result = function(*args, **kwargs)
            _refuse_changed_arguments(copies, state)
            writer = RecipeWriter(proxies, state.paths)
            recipe = writer.recipe(result)
            parts_in_result = writer.traced_parts
            writes = [(place, writer.recipe(place.read())) for place in state.places if place.has_changed()]
            graph = tracer.finish([output.tensor for output in writer.outputs])
    except BaseException:
        _undo_changes(state)
        raise

    for value, source in zip(graph.weights, tracer.weight_sources, strict=True):
        value.name = state.paths.get(id(source)) or None
    if writer.traced_parts > parts_in_result or any(place.is_attribute for place, _ in writes):
        _undo_changes(state)
        snapshot = None
    else:  # Other side effects happen while tracing, and only then.
        snapshot, writes = Snapshot(Reachable(roots) if writes else state), []
    weights = [Weight(_frontend_of_weight(source), source) for source in tracer.weight_sources]
    given = arguments.frontends  # Results are of a kind that was passed in.
    outputs = [out if out.frontend in given or not given else out._replace(frontend=given[0]) for out in writer.outputs]
    return Recording(graph, tracer.environment.checks, weights, list(names), outputs, recipe, writes, snapshot)


def _proxy(tracer: Tracer, name: str, arguments: Arguments, position: int) -> Any:
    frontend, example = arguments.frontends[position], arguments.tensors[position]
    return frontend.proxy(tracer.add_input(name, frontend.dtype_of(example), example.shape), example)


def _frontend_of_weight(source: object) -> Frontend:
    frontend = frontend_of(type(source))
    assert frontend is not None
    return frontend


def _undo_changes(state: Reachable) -> None:
    for place in state.places:
        if place.has_changed():
            place.write(place.contents)


def _refuse_changed_arguments(copies: Reachable, state: Reachable) -> None:
    """The code was given copies of the caller's lists, dicts and records."""
    for place in copies.places:
        if isinstance(place, Whole) and id(place.container) not in state.paths and place.has_changed():
            raise UnsupportedError(
                "the function changed a list, dict or record that it was passed", fix="return the new one instead"
            )
