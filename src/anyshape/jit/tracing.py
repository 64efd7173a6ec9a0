"""Runs the user's Python once on tensors without data, and keeps what is needed to stand in for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from anyshape.errors import UnsupportedError
from anyshape.graph import Graph, Tracer
from anyshape.jit.arguments import Arguments
from anyshape.jit.carried import drop_unread_inputs, rebound_slots, split_off_slots
from anyshape.jit.frontend import Frontend, frontend_of, frontends
from anyshape.jit.places import Attribute, Place, Slot, Whole
from anyshape.jit.reachable import Reachable
from anyshape.jit.redirection import size_aware_builtins
from anyshape.jit.results import Output, Recipe, RecipeWriter
from anyshape.jit.snapshot import Snapshot
from anyshape.runtime import Weight
from anyshape.shapes import SizeCheck


@dataclass
class Recording:
    graph: Graph
    checks: list[SizeCheck]
    weights: list[Weight]
    input_order: list[int]  # Where each of the graph's inputs is among the call's tensors.
    outputs: list[Output]
    result: Recipe
    # What the code did to state. It has been undone, and is done again after the program has run.
    writes: list[tuple[Place, Recipe]]
    effects: list[Place]  # What else it changed. That is neither undone nor done again.
    snapshot: Snapshot  # Of the state that the code started from, apart from what is carried.
    carried: list[Slot]
    signature: Hashable  # Of the arguments with the carried values.
    rebound: set[Hashable]  # Slots that the next trace should carry.


def record(
    function: Callable[..., Any], arguments: Arguments, owner: Frontend | None, to_carry: set[Hashable]
) -> Recording:
    roots = [function, *arguments.objects]
    state = Reachable(roots)
    carried, places = split_off_slots(state.places, to_carry)
    given, first_carried = arguments.frontends, len(arguments.tensors)
    arguments = Arguments(arguments.args, arguments.kwargs, [slot.contents[0] for slot in carried])
    tracer = Tracer()
    names = arguments.named_tensors(function)
    try:
        with ExitStack() as stack:
            stack.enter_context(tracer.active())
            # A library that was left out would compute with its weights now, and the result would go stale.
            needed = [*given, *filter(None, [owner])] or frontends()
            for frontend in dict.fromkeys([*needed, *state.frontends]):
                stack.enter_context(frontend.tracing(tracer))
            proxies = {position: _proxy(tracer, name, arguments, position) for position, name in names.items()}
            args, kwargs, carried_proxies = arguments.replaced(proxies)
            for slot, proxy in zip(carried, carried_proxies, strict=True):
                slot.write([proxy])
            copies = Reachable([*args, *kwargs.values()])
            with size_aware_builtins(state.user_functions):
                result = function(*args, **kwargs)
            _refuse_changed_arguments(copies, state)
            changed = [place for place in places if place.has_changed()]
            writer = RecipeWriter(proxies, state.paths)
            recipe = writer.recipe(result)
            writes, effects = _writes(changed, carried, writer)
            graph = tracer.finish([output.tensor for output in writer.outputs])
    except BaseException as error:
        _restore([*(place for place in places if place.has_changed()), *carried])
        # The model's own "too many values to unpack" does not say which argument has the wrong rank.
        shapes = (f"{name} of shape {list(arguments.tensors[position].shape)}" for position, name in names.items())
        error.add_note(f"anyshape was tracing a call with {', '.join(shapes) or 'no tensors'}")
        raise

    rebound = rebound_slots([place for place, _ in writes])
    _restore([place for place, _ in writes])
    if effects:
        after = Reachable(roots)
        places, state.arrays = split_off_slots(after.places, {slot.identity for slot in carried})[1], after.arrays
    for value, source in zip(graph.weights, tracer.weight_sources, strict=True):
        value.name = state.paths.get(id(source)) or None
    weights = [Weight(_frontend_of_weight(source), source) for source in tracer.weight_sources]
    for source in tracer.weight_sources:
        places += [Attribute(source, name, True) for name in _frontend_of_weight(source).watched_attributes()]
    checks, order = tracer.environment.checks, list(names)
    if carried:
        order = drop_unread_inputs(graph, checks, writer.sizes, order, first_carried)
    # Results are of a kind that was passed in.
    outputs = [out if out.frontend in given or not given else out._replace(frontend=given[0]) for out in writer.outputs]
    snapshot = Snapshot(places, state.arrays)
    return Recording(
        graph, checks, weights, order, outputs, recipe, writes, effects, snapshot, carried, arguments.signature, rebound
    )


def _writes(
    changed: list[Place], carried: list[Slot], writer: RecipeWriter
) -> tuple[list[tuple[Place, Recipe]], list[Place]]:
    """Changes to replay, and other side effects, which happen while tracing and only then."""
    writes, effects = [], []
    for place in changed:
        before = writer.traced_parts
        recipe = writer.recipe(place.read())
        if place.is_attribute or writer.traced_parts > before:
            writes.append((place, recipe))
        else:
            effects.append(place)
    # Last, since writing the rest of a dict leaves its carried keys without values.
    return [*writes, *((slot, writer.recipe(slot.read())) for slot in carried)], effects


def _proxy(tracer: Tracer, name: str, arguments: Arguments, position: int) -> Any:
    frontend, example = arguments.frontends[position], arguments.tensors[position]
    return frontend.proxy(tracer.add_input(name, frontend.dtype_of(example), example.shape), example)


def _frontend_of_weight(source: object) -> Frontend:
    frontend = frontend_of(type(source))
    assert frontend is not None
    return frontend


def _restore(places: list[Place]) -> None:
    for place in places:
        place.write(place.contents)


def _refuse_changed_arguments(copies: Reachable, state: Reachable) -> None:
    """The code was given copies of the caller's lists, dicts and records."""
    for place in copies.places:
        if isinstance(place, Whole) and id(place.container) not in state.paths and place.has_changed():
            raise UnsupportedError(
                "the function changed a list, dict or record that it was passed", fix="return the new one instead"
            )
