"""Runs the user's Python once on tensors without data, and keeps what is needed to stand in for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyshape.call.aliasing import Layout, RunEagerly, layout_of
from anyshape.call.library import Frontend, frontend_of, frontends
from anyshape.capture.examples import Example
from anyshape.capture.inputs import Inputs
from anyshape.capture.padding import Padding
from anyshape.capture.redirection import size_aware_builtins
from anyshape.capture.rng import warning_of_draws
from anyshape.capture.state.discovery import Reachable
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.lifting import drop_unread_inputs, rebound_slots, split_off_slots
from anyshape.capture.state.sources import Attribute, Slot, Source, Whole
from anyshape.errors import ConstraintViolationError, DataDependentError, ShapeError, UnsupportedError
from anyshape.graph import Graph, Tracer, Value
from anyshape.graph.aliases import Commit, NeedsStrides
from anyshape.graph.flow import Flow
from anyshape.introspect.frames import starts_traces
from anyshape.jit.arguments import Arguments
from anyshape.jit.frame_state import FrameState
from anyshape.jit.records import Records, Spot, is_open_to_stores, is_plain_object
from anyshape.jit.results import Output, Recipe, RecipeWriter
from anyshape.runtime import Weight
from anyshape.shapes import Size, SizeCheck, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.size_classes import Run
from anyshape.tensor.options import CPU


class WriteBack(NamedTuple):
    """A write to one of the caller's tensors. Its value is among the program's last outputs."""

    frontend: Frontend
    position: int  # Among the call's tensors, or among the weights.
    weight: Any  # None for an argument.
    region: tuple[tuple[int, Size, Size, Size], ...]
    records_grad: bool


@dataclass
class Captured:
    graph: Graph
    checks: list[SizeCheck]
    weights: list[Weight]
    input_order: list[int]  # Where each of the graph's inputs is among the call's tensors.
    homes: list[tuple[Frontend, str]]  # The library and the device of each of the call's tensors.
    number_order: list[int]
    layout: Layout
    outputs: list[Output]
    result: Recipe
    write_backs: list[WriteBack]
    # What the code did to state. It has been undone, and is done again after the program has run.
    writes: list[tuple[Source, Recipe]]
    effects: list[Source]  # What else it changed. That is neither undone nor done again.
    state_guards: StateGuards  # Of the state that the code started from, apart from what is carried.
    carried: list[Slot]
    signature: Hashable  # Of the arguments with the carried values.
    rebound: set[Hashable]  # Slots that the next trace should carry.
    run: Run  # The shapes that it saw.
    own_checks: int  # The first checks come from the marks and the policy.
    example: Example
    seeder: Frontend | None  # If the code draws random numbers, what gives the seed: the graph's last input.
    stores: list[tuple[Spot, Recipe]]  # What the code put into the records that it was passed.
    state: frozenset[int]  # The ids of all that it could reach without them.
    shared_records: dict[int, int]  # The nodes that it could reach so, too: their positions by their ids.
    leaves: dict[Value, int]  # The arguments that need gradients, and where they are among the call's tensors.
    flow: Flow


class NewRecordKind(Exception):
    """An argument has turned out to be a record, so the call is to start again."""


class _OtherLayout(Exception):
    """The code wrote to an argument that overlaps another."""


@dataclass
class Recorder:
    function: Callable[..., Any]
    owner: Frontend | None  # A front end that the function needs whatever its arguments are.
    frame_state: FrameState
    padding: str | int | None = None
    to_carry: set[Hashable] = field(default_factory=set)
    record_kinds: set[type] = field(default_factory=set)

    def record(self, arguments: Arguments) -> Captured:
        """Tries again where a trace shows that the code needs more than it was given."""
        self._learn_record_kinds(x for x in arguments.objects if any(own.is_record(x) for own in frontends()))
        written: set[int] = set()
        knows_strides = fixes_numbers = has_carried = False
        while True:
            try:
                recording = self._record_once(arguments, written, knows_strides, fixes_numbers)
                if recording.rebound <= self.to_carry or recording.effects or has_carried:
                    return recording
                self.to_carry |= recording.rebound  # A second trace costs less than a program for one call.
                has_carried = True
            except _OtherLayout:
                pass
            except NeedsStrides as doubt:
                if knows_strides:
                    raise RunEagerly(str(doubt)) from None
                knows_strides = True
            except (ShapeError, DataDependentError, ConstraintViolationError, RunEagerly, NewRecordKind):
                raise
            except Exception:
                if fixes_numbers or not (arguments.numbers or self.to_carry):
                    raise
                fixes_numbers = True  # Some library may accept only a real int or float.

    def _learn_record_kinds(self, objects: Iterable[object]) -> None:
        if kinds := {type(x) for x in objects if is_plain_object(x) or is_open_to_stores(x)}:
            self.record_kinds |= kinds
            raise NewRecordKind

    def _refuse_changed_copies(self, copies: Reachable, state: Reachable) -> None:
        """The code was given copies of the caller's lists, dicts and dataclasses. The last can be records instead."""
        wholes = (place for place in copies.places if isinstance(place, Whole))
        if changed := {id(x.container) for x in wholes if id(x.container) not in state.paths and x.has_changed()}:
            others = (x for x in copies.found if is_open_to_stores(x) and type(x) not in self.record_kinds)
            self._learn_record_kinds(x for x in others if not changed.isdisjoint(map(id, Records.of(x).holders)))
            raise UnsupportedError(
                "the function changed a list, dict or record that it was passed", fix="return the new one instead"
            )

    @starts_traces
    def _record_once(
        self, arguments: Arguments, written: set[int], knows_strides: bool, fixes_numbers: bool
    ) -> Captured:
        records = arguments.records
        roots = [self.function, *arguments.objects, *map(type, records.nodes)]
        state = Reachable(roots, records.positions)
        carried, places = split_off_slots(state.places, self.to_carry)
        passed, given, first_carried = arguments, arguments.frontends, len(arguments.tensors)
        arguments = arguments.with_carried([slot.contents[0] for slot in carried])
        names, layout = arguments.names(self.function), _layout(arguments, written, knows_strides)
        tracer, untouched = Tracer(knows_strides=knows_strides), records.contents()
        try:
            with ExitStack() as stack:
                stack.enter_context(tracer.active())
                inputs = Inputs(tracer, self.frame_state, arguments, names, layout)
                # A library that was left out would compute with its weights now, and the result would go stale.
                needed = [*given, *filter(None, [self.owner])] or frontends()
                for frontend in dict.fromkeys([*needed, *state.frontends]):
                    stack.enter_context(frontend.tracing(tracer))
                proxies = inputs.proxies()
                ties_by_chance = self.frame_state.policy != "dynamic"
                padding = Padding.of(self.padding, self.function, arguments, inputs.traced, tracer, ties_by_chance)
                needing_grad = {
                    value: at
                    for value, at in inputs.position_of.items()
                    if arguments.frontends[at].needs_grad(proxies[at])
                }
                args, kwargs, leaves, carried_proxies = arguments.replaced(
                    proxies, inputs.number_proxies(fixes_numbers)
                )
                for slot, proxy in zip(carried, carried_proxies, strict=True):
                    slot.write([proxy])
                for spot, leaf in zip(records.spots(), leaves, strict=True):
                    records.write(spot, leaf)
                lent, copies = records.contents(), Reachable([*args, *kwargs.values(), *leaves], records.positions)
                functions = {*state.user_functions, *state.library_functions, *records.methods()}
                with size_aware_builtins(functions), _forgetting_new_entries(state.memos), warning_of_draws(state):
                    result = self.function(*args, **kwargs)
                self._refuse_changed_copies(copies, state)
                changed = [place for place in places if place.has_changed()]
                writer = RecipeWriter(proxies, records.positions, state.paths)
                recipe, results = writer.recipe(result), writer.tensors.copy()
                writes, effects = _writes(changed, carried, writer)
                stores = [(spot, writer.recipe(value)) for spot, value in records.changes_since(lent)]
                tracer.refuse_ended(symbols_of(*writer.sizes))
                graph = tracer.finish(
                    [*padding.zeroed(results), *writer.tensors[len(results) :]] if padding else writer.tensors
                )
            write_backs = [_write_back(commit, tracer, inputs, arguments) for commit in tracer.commits]
            written.update(write.position for write in write_backs if write.weight is None)
            if _layout(arguments, written, knows_strides) != layout:
                raise _OtherLayout
            inputs.report_violations()
        except BaseException as error:
            _restore([*(place for place in places if place.has_changed()), *carried])
            # The model's own "too many values to unpack" does not say which argument has the wrong rank.
            shapes = (f"{name} of shape {list(arguments.tensors[at].shape)}" for at, name in names.tensors.items())
            error.add_note(f"anyshape was tracing a call with {', '.join(shapes) or 'no tensors'}")
            raise
        finally:
            records.restore(untouched)

        rebound = rebound_slots([place for place, _ in writes])
        changed_objects = [x for x in passed.objects if writes and _holds_only_state(x, writes, tracer)]
        _restore([place for place, _ in writes])
        self._learn_record_kinds(changed_objects)
        if effects:
            after = Reachable(roots, records.positions)
            places, state.arrays = split_off_slots(after.places, {slot.identity for slot in carried})[1], after.arrays
        weights = [Weight(_frontend_of_weight(source), source) for source in tracer.weight_sources]
        has_history = any(output.needs_grad for output in writer.outputs)
        for value, source in zip(graph.weights, tracer.weight_sources, strict=True):
            value.name = state.paths.get(id(source)) or None
            watched = _frontend_of_weight(source).guarded_attributes(has_history)
            places += [Attribute(source, name, True) for name in watched]
        checks, order = tracer.environment.checks, inputs.order
        if carried:
            sizes = [*writer.sizes, *sizes_in(tuple(write.region for write in write_backs))]
            order = drop_unread_inputs(graph, checks, sizes, order, first_carried)
        # Results are of a kind that was passed in.
        outputs = [
            x if x.frontend in given or not given or x.device != CPU else x._replace(frontend=given[0])
            for x in writer.outputs
        ]
        for write, commit in zip(write_backs, tracer.commits, strict=True):
            target = arguments.tensors[write.position] if write.weight is None else write.weight
            outputs.append(
                Output(write.frontend, write.records_grad, commit.value.dtype, write.frontend.device_of(target))
            )
        homes = [(own, own.device_of(x)) for own, x in zip(arguments.frontends, arguments.tensors, strict=True)]
        return Captured(
            graph, checks, weights, order, homes, inputs.number_order, layout, outputs, recipe, write_backs, writes,
            effects, StateGuards(places, state.arrays), carried, arguments.signature, rebound, inputs.labeller.run,
            inputs.own_checks, Example.of(passed), frontend_of(tracer.seed_kind) if tracer.seed_kind else None, stores,
            frozenset(state.paths), {node: at for node, at in records.positions.items() if node in state.paths},
            needing_grad, tracer.flow,
        )  # fmt: skip


def _holds_only_state(argument: object, writes: list[tuple[Source, Recipe]], tracer: Tracer) -> bool:
    """Whether the code has changed this object, and it has none of the weights, which are worth preparing."""
    if not is_plain_object(argument):
        return False
    parts = Records.of(argument)
    holders, read = set(map(id, parts.holders)), zip(tracer.graph.weights, tracer.weight_sources, strict=True)
    written = {commit.target for commit in tracer.commits}
    weights = {id(source) for value, source in read if value not in written}
    return any(place.identity in holders for place, _ in writes) and weights.isdisjoint(map(id, parts.leaves))


@contextmanager
def _forgetting_new_entries(memos: list[Any]) -> Iterator[None]:
    """What they store meanwhile may be a tensor without data, which would break every later caller."""
    misses = [memo.cache_info().misses for memo in memos]
    try:
        yield
    finally:
        for memo, before in zip(memos, misses, strict=True):
            if memo.cache_info().misses != before:
                memo.cache_clear()


def _layout(arguments: Arguments, written: set[int], knows_strides: bool) -> Layout:
    return layout_of(arguments.memory_extents(), written, knows_strides) if written or knows_strides else Layout()


def _write_back(commit: Commit, tracer: Tracer, inputs: Inputs, arguments: Arguments) -> WriteBack:
    if commit.target in inputs.position_of:
        position = inputs.position_of[commit.target]
        return WriteBack(arguments.frontends[position], position, None, commit.region, commit.records_grad)
    position = tracer.graph.weights.index(commit.target)
    weight = tracer.weight_sources[position]
    return WriteBack(_frontend_of_weight(weight), position, weight, commit.region, commit.records_grad)


def _writes(
    changed: list[Source], carried: list[Slot], writer: RecipeWriter
) -> tuple[list[tuple[Source, Recipe]], list[Source]]:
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


def _frontend_of_weight(source: object) -> Frontend:
    frontend = frontend_of(type(source))
    assert frontend is not None
    return frontend


def _restore(places: list[Source]) -> None:
    for place in places:
        place.write(place.contents)
