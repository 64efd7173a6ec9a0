"""One attempt to trace a call. Whether it is kept or abandoned, Python's state is left as it was found."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from anyshape.call.aliasing import Layout, layout_of
from anyshape.call.arguments import Arguments, Names, is_plain_object
from anyshape.call.library import Frontend, frontend_of, frontends, reader_of
from anyshape.call.signature import CallSignature, Mutation, Placement
from anyshape.call.tree import Constant, Leaf, Node, Tree, Values, builder, walk
from anyshape.call.unreadable import UNREADABLE
from anyshape.capture.changes import Changes
from anyshape.capture.examples import Example
from anyshape.capture.inputs import TracedInputs
from anyshape.capture.observer import Lessons, Observer
from anyshape.capture.other_threads import Exclusion
from anyshape.capture.outcomes import Abandoned, Captured, NewStatefulKinds, is_refusal
from anyshape.capture.outputs import Outputs
from anyshape.capture.padding import Padding
from anyshape.capture.shape_policy import ShapePolicy
from anyshape.capture.state.containers import Entries
from anyshape.capture.state.guards import ArgumentGuard, ArgumentGuards
from anyshape.capture.state.lifting import drop_unread_inputs, liftable_now, slots_to_lift
from anyshape.capture.state.native import Computed
from anyshape.capture.state.sources import Attribute, Slot, Source, are_interchangeable, holder_id
from anyshape.capture.state.stateful_arguments import Contents, Copies, may_become_stateful
from anyshape.capture.views import Holder, Result, Views
from anyshape.errors import ConstraintViolationError, UnsupportedError
from anyshape.graph import Tracer
from anyshape.graph.aliases import Alias
from anyshape.introspect.frames import starts_traces
from anyshape.introspect.observation import Retrace, RunEagerly, Signal
from anyshape.runtime import Weight
from anyshape.shapes import assume, eq, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.support.pytree import is_container
from anyshape.tensor import Tensor
from anyshape.tensor.options import CPU

_MOST_SPECULATIONS = 32  # With more, a second call is unlikely to take the same path.


@dataclass
class Settings:
    """What an attempt is given. Each one that fails may add to it for the next."""

    function: Callable[..., Any]
    owner: Frontend | None
    shapes: ShapePolicy
    padding: str | int | None
    speculates: bool
    copies_may_escape: bool  # If not, a container that the code is passed and keeps or returns must be the caller's.
    set_under_lock: Container[Hashable]  # Earlier traces have changed these slots under a lock.
    reorder: Callable[[Tree], Tree] | None
    written: set[int] = field(default_factory=set)  # The code writes to the tensors at these positions.
    knows_strides: bool = False
    fixes_numbers: bool = False
    lessons: Lessons = field(default_factory=Lessons)


class Attempt:
    def __init__(self, settings: Settings, arguments: Arguments, slots: Iterable[Slot]) -> None:
        self._settings, self._arguments, self._slots, self._exclusion = settings, arguments, list(slots), Exclusion()
        self._given, self._active, self._stack = arguments.frontends.copy(), set[Frontend](), ExitStack()
        self._tracer = Tracer(knows_strides=settings.knows_strides)
        self._tracer.speculates = settings.speculates
        self._changes: Changes | None = None
        self._has_returned = False
        self.unreached: list[Hashable] = []  # The code cannot get at these lifted slots.
        self.set_under_lock: set[Hashable] = set()
        self.is_out_of_date = False

    @starts_traces
    def run(self) -> Captured:
        arguments = self._arguments
        try:
            self._example = Example.of(arguments)
        except UnsupportedError as error:
            raise Abandoned(error) from None
        self._exclusion.extend({*self._settings.lessons.excluded, *(x.path.rpartition(".")[2] for x in self._slots)})
        self._lifted = liftable_now(self._slots)
        arguments.lift([slot.contents[0] for slot in self._lifted])
        parts = self._tracer, copy_context(), self._activate, self._exclusion, arguments.positions, self._lifted
        observer = self._observer = Observer(*parts, self._settings.lessons)
        observer.arguments = arguments.tensors
        names, untouched = arguments.names(self._settings.function), Contents(arguments.objects)
        try:
            try:
                captured = self._trace(names)
            finally:
                self._changes = changes = self._changes or Changes(observer)
                changes.undo()
                for slot in self._lifted:
                    slot.restore()
                untouched.restore()
        except (Exception, Signal, SystemExit) as error:
            # The model's own "too many values to unpack" does not say which argument has the wrong rank.
            shapes = (f"{name} of shape {list(arguments.tensors[at].shape)}" for at, name in names.tensors.items())
            error.add_note(f"anyshape was tracing a call with {', '.join(shapes) or 'no tensors'}")
            is_from_code = observer.has_started and not self._has_returned
            if isinstance(error, ConstraintViolationError) or not (is_refusal(error) or is_from_code):
                raise
            raise self._abandoned(error) from None
        return captured()

    def close(self) -> None:
        """Lets go of the model and the arguments, which the trace's cycles would keep until a collection."""
        self._exclusion.end()
        if hasattr(self, "_observer"):
            self._observer.close()
        self._tracer.close()

    def _abandoned(self, cause: BaseException) -> Abandoned:
        assert self._changes is not None
        observer, checks = self._observer, self._tracer.environment.checks
        is_conditional = bool(observer.argument_guards or self._speculations() or self._lifted)
        is_conditional |= any(not check.error_template for check in checks) or not is_refusal(cause)
        is_weak = (observer.weakly_held(self._tracer.weight_sources) or self._changes.dropped) is not None
        guards = None if isinstance(cause, Retrace) or is_weak else self._changes.guards()
        changed = frozenset(map(holder_id, (*self._changes.own, *self._lifted)))
        mentioned = frozenset(observer.state.names_in_reach())
        return Abandoned(cause, guards, observer.has_started, is_conditional, changed, mentioned)

    def _activate(self, frontend: Frontend) -> None:
        """A library that was left out would compute with its weights now, and the result would go stale."""
        if frontend not in self._active:
            self._active.add(frontend)
            self._observer.uses_numpy |= frontend.tensor_type is np.ndarray
            self._stack.enter_context(frontend.tracing(self._tracer))

    def _speculations(self, on_arguments: bool = False) -> int:
        graph = self._tracer.graph
        points = [node.binding_point for node in graph.nodes if node.binding_point]
        if points and on_arguments:  # What follows from weights and sizes alone tends to come out the same.
            found = graph.from_arguments()
            points = [point for point in points if not found.isdisjoint(point.symbols)]
        return sum(check.is_speculated for point in points for check in point.checks)

    def _layout(self) -> Layout:
        written, knows_strides = self._settings.written, self._settings.knows_strides
        if not (written or knows_strides):
            return Layout()
        return layout_of(self._arguments.memory_extents(), written, knows_strides)

    def _trace(self, names: Names) -> Callable[[], Captured]:
        """Returns a function that makes the outcome, once the changes have been undone."""
        settings, arguments, tracer, observer = self._settings, self._arguments, self._tracer, self._observer
        layout, state = self._layout(), observer.state
        with self._stack:
            self._stack.enter_context(tracer.active())
            inputs = TracedInputs(tracer, settings.shapes, arguments, names, layout)
            for symbol, value in list(tracer.environment.examples.items()) if settings.lessons.fixed else ():
                assume(eq(symbol, value) if str(symbol) in settings.lessons.fixed else True)
            for frontend in [*self._given, *filter(None, [settings.owner])] or frontends():
                self._activate(frontend)
            proxies = inputs.proxies()
            padding = Padding.of(settings.padding, settings.function, arguments, inputs.traced, tracer)
            pairs = inputs.position_of.items()
            leaves = {value: at for value, at in pairs if arguments.frontends[at].needs_grad(proxies[at])}
            values = Values(proxies, objects=arguments.objects, numbers=inputs.number_proxies(settings.fixes_numbers))
            spec = Node(tuple, (*arguments.spec, arguments.lifted))
            args, kwargs, lifted_proxies = builder(settings.reorder(spec) if settings.reorder else spec)(values)
            for slot, proxy in zip(self._lifted, lifted_proxies, strict=True):
                slot.write([proxy])
            lent = Contents(arguments.objects)
            copies = Copies([*args, *kwargs.values(), *lent.leaves, *lifted_proxies], arguments.positions)
            trees = [tree for _, tree in walk(spec)]
            objects = [tree.value for tree in trees if isinstance(tree, Constant)]
            state.transient |= {id(x.value): x.value for x in trees if isinstance(x, Constant) and x.is_object}
            kinds = [*(tree.kind for tree in trees if isinstance(tree, Node)), *map(type, arguments.tensors)]
            try:
                returned = observer.run(
                    lambda: settings.function(*args, **kwargs), [settings.function, *objects, *kinds]
                )
            finally:
                changes = self._changes = Changes(observer)  # Symbolic numbers can be compared only in here.
            self._has_returned = True
            if self._exclusion.is_broken:
                raise RunEagerly("another thread has used state that the code was changing", is_once=True)
            if changes.dropped is not None:
                raise RunEagerly(f"the code drops an object with a finalizer from `{changes.dropped}`", is_once=True)
            flagged = ((value, at) for value, at in pairs if value in tracer.flow.leaves)
            made = {value: at for value, at in flagged if arguments.frontends[at].needs_grad(proxies[at])}
            leaves |= made
            pairs_of_slots = zip(self._lifted, lifted_proxies, strict=True)
            rewritten = [slot for slot, proxy in pairs_of_slots if not are_interchangeable(slot.read()[0], proxy)]
            written: list[Source] = [*changes.own, *rewritten]
            outputs = Outputs(proxies, arguments.positions, state.existing())
            result, count = outputs.spec_of(returned), len(outputs.results)
            rebinds = [(Leaf("state", at, x.path), _spec_of_change(x, outputs)) for at, x in enumerate(written)]
            rebinds += [(target, outputs.spec_of(value)) for target, value in lent.changes()]
            self._refuse_lost_changes(written, rebinds, copies, outputs, objects)
            if id(UNREADABLE) in outputs.met:
                raise RunEagerly("the code returns or keeps an argument that is written in C")
            rebound = self._slots_to_lift(changes.own, rewritten)
            if self._speculations(on_arguments=True) > _MOST_SPECULATIONS:
                raise RunEagerly(f"the code branches on the values of tensors over {_MOST_SPECULATIONS} times")
            tracer.refuse_ended(symbols_of(*outputs.sizes))
            zeroed = padding.zeroed([x.tensor for x in outputs.results[:count]]) if padding else []
            views = Views(tracer, self._results(outputs.results, zeroed), self._holders(inputs))
            orders = views.orders({at: tracer.alias_of(x) for at, x in inputs.traced.items()}, count)
            graph = tracer.finish(views.stored(orders))
        needing_grad = [at for at, output in enumerate(views.outputs) if output.needs_grad]
        placements, has_history = [x.placement for x in views.outputs], any(x.needs_grad for x in outputs.results)
        if has_history and tracer.flow.refusal and settings.speculates:
            tracer.flow.refusal()
        copied = list(_copies(tracer, inputs, arguments, placements, needing_grad))
        settings.written.update(one.target.which for one in copied if one.target.kind == "input")
        if self._layout() != layout:
            raise Retrace
        inputs.report_violations()
        for at in (at for at in sorted(settings.written) if isinstance(arguments.tensors[at], np.ndarray)):
            observer.argument_guards.append(ArgumentGuard(at, "`flags.writeable`", attrgetter("flags.writeable"), True))
        argument_guards = self._argument_guards()
        checks, order = tracer.environment.checks, inputs.order
        if self._lifted:
            sizes = [*outputs.sizes, *views.sizes, *sizes_in(tuple(one.region for one in copied))]
            order = drop_unread_inputs(graph, checks, sizes, order, len(self._given))
        finished = partial(outputs.finished, results=views.trees)
        mutations = [*copied, *(Mutation("rebind", target, finished(tree)) for target, tree in rebinds)]
        signature = CallSignature(
            graph, arguments.spec, finished(result), checks, order, inputs.number_order, mutations, layout,
            arguments.lifted, list(map(_placement_of, arguments.tensors)), placements, needing_grad, orders,
            frontend_of(tracer.seed_kind) if tracer.seed_kind else None, list(made.values()),
        )  # fmt: skip
        weights = [Weight(reader_of(source), source) for source in tracer.weight_sources]
        shared = {node: at for node, at in arguments.positions.items() if node in state.paths}
        self.is_out_of_date = changes.has_foreign
        containers = frozenset(id(x) for x in _owners(written) if is_container(type(x)))
        self.unreached = [x.identity for x in self._lifted if not state.has_reached(x.owner)]
        return lambda: Captured(
            signature, weights, written, self._lifted, changes.guards(self._weight_guards(has_history), outputs.met),
            argument_guards, rebound, inputs.labeller.run, inputs.own_checks, self._example, frozenset(state.paths),
            shared, leaves, tracer.flow, tracer.environment.examples, views.with_history, bool(self._speculations()),
            containers,
        )  # fmt: skip

    def _results(self, results: Sequence[Result], zeroed: Sequence[Tensor]) -> list[Result]:
        """Results are of a kind that was passed in."""
        results = [x._replace(tensor=zeroed[at]) if at < len(zeroed) else x for at, x in enumerate(results)]
        return [
            x._replace(placement=Placement(self._given[0], CPU))
            if self._given and x.placement.frontend not in self._given and x.placement.device == CPU
            else x
            for x in results
        ]

    def _holders(self, inputs: TracedInputs) -> dict[Alias, Holder]:
        tracer, tensors = self._tracer, self._arguments.tensors
        found = {alias: _holder(Constant.of(x), x) for x, alias in tracer.weight_aliases()}
        for at, traced in inputs.traced.items():
            found[tracer.alias_of(traced)] = _holder(Leaf("input", at), tensors[at])
        return found

    def _refuse_lost_changes(
        self, written: list[Source], rebinds: Sequence[Any], copies: Copies, outputs: Outputs, objects: list[object]
    ) -> None:
        """Raises if a replay would not do all that the code did, or if an argument has to be stateful for that."""
        for source in written:
            if not source.can_be_replayed:
                raise RunEagerly(
                    f"the code changes {source.path if isinstance(source, Computed) else f'`{source.path}`'}"
                )
        if (path := self._observer.weakly_held(self._tracer.weight_sources)) is not None:
            raise RunEagerly(f"the code has only a weak reference to what `{path}` gives")
        texts = (x for _, tree in rebinds for _, x in walk(tree) if isinstance(x, Constant) and x.kind is str)
        if self._observer.has_unguarded_text and any(texts):
            raise RunEagerly("the code keeps text that it may have formatted from a tensor or a size")
        changed = copies.changed()
        if not all(map(may_become_stateful, changed)) or (changed and self._settings.copies_may_escape):
            raise UnsupportedError(
                "the function changed a list, dict or record that it was passed", fix="return the new one instead"
            )
        owners = _owners(written)
        changed += [x for x in owners if id(x) in self._arguments.copied and may_become_stateful(x)]
        changed += [] if self._settings.copies_may_escape else copies.among(outputs.met)
        changed += [x for x in objects if _holds_only_state(x, owners, self._tracer)]
        if changed and not self._settings.copies_may_escape:
            raise NewStatefulKinds(changed)

    def _slots_to_lift(self, changed: list[Source], rewritten: list[Slot]) -> dict[Hashable, Slot]:
        """A replay takes no lock, so it may do under one only what the code does once, such as setting itself up."""
        slots = slots_to_lift(changed)
        if not self._observer.takes_locks:
            return slots
        for slot in (*rewritten, *(x for identity, x in slots.items() if identity in self._settings.set_under_lock)):
            raise RunEagerly(f"the code updates `{slot.path}` under a lock")
        self.set_under_lock = set(slots)
        return {}

    def _argument_guards(self) -> ArgumentGuards:
        state = self._observer.state
        compared = frozenset(state.tensors if self._observer.compared else state.tensors & state.keys)
        guards = ArgumentGuards(self._observer.argument_guards, compared)
        if reason := guards.failure(self._arguments.tensors):
            raise RunEagerly(reason)
        return guards

    def _weight_guards(self, has_history: bool) -> list[Source]:
        tracer, asked = self._tracer, self._observer.tensors_asked
        sources: list[Source] = []
        for value, weight in zip(tracer.graph.weights, tracer.weight_sources, strict=True):
            value.name = self._observer.state.paths.get(id(weight)) or None
            guarded = reader_of(weight).guarded_attributes(has_history)
            sources += [Attribute(weight, name) for name in guarded]
            asked.pop(id(weight), None)
        return [*sources, *map(Computed, asked.values())]


def _owners(written: list[Source]) -> list[object]:
    return [x.owner if isinstance(x, Slot) else getattr(x, "container", getattr(x, "mapping", x)) for x in written]


def _spec_of_change(source: Source, outputs: Outputs) -> Any:
    contents = source.read()
    if isinstance(source, Entries):
        contents[::2] = map(outputs.key_of, contents[::2])
    return outputs.spec_of(contents)


def _holds_only_state(argument: object, changed: list[object], tracer: Tracer) -> bool:
    """Tells whether the code has changed an object that has none of the weights, which are worth prepacking."""
    if not (changed and is_plain_object(argument)):
        return False
    parts = Contents.as_if_stateful(argument)
    holders, read = set(map(id, parts.holders)), zip(tracer.graph.weights, tracer.weight_sources, strict=True)
    weights = {id(source) for value, source in read if value not in tracer.written}
    return not holders.isdisjoint(map(id, changed)) and weights.isdisjoint(map(id, parts.leaves))


def _copies(
    tracer: Tracer, inputs: TracedInputs, arguments: Arguments, placements: list[Placement], needing_grad: list[int]
) -> Iterator[Mutation]:
    """Yields the in-place writes to the caller's tensors, and adds their values, which are the last outputs."""
    for commit in tracer.commits:
        if commit.target in inputs.position_of:
            target, tensors = Leaf("input", inputs.position_of[commit.target]), arguments.tensors
        else:
            target, tensors = Leaf("weight", tracer.graph.weights.index(commit.target)), tracer.weight_sources
        if reader_of(tensors[target.which]).reads_pairs:
            raise RunEagerly("the code writes to a complex argument or weight")
        yield Mutation("copy", target, Leaf("output", len(placements)), commit.region)
        needing_grad += [len(placements)] * commit.records_grad
        placements.append(_placement_of(tensors[target.which]))


def _holder(tree: Tree, tensor: Any) -> Holder:
    return Holder(tree, _placement_of(tensor), getattr(tensor, "requires_grad", False))


def _placement_of(tensor: object) -> Placement:
    return Placement(frontend := reader_of(tensor), frontend.device_of(tensor))
