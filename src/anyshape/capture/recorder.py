"""Runs the user's Python on tensors without data, and keeps what is needed to do without it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from anyshape.call.aliasing import Layout, RunEagerly, layout_of
from anyshape.call.arguments import Arguments, is_plain_object
from anyshape.call.library import Frontend, frontend_of, frontends
from anyshape.call.signature import CallSignature, Mutation, Placement
from anyshape.call.tree import Constant, Leaf, Node, Tree, Values, builder, walk
from anyshape.capture.examples import Example
from anyshape.capture.inputs import TracedInputs
from anyshape.capture.outputs import Outputs
from anyshape.capture.padding import Padding
from anyshape.capture.redirection import size_aware_builtins
from anyshape.capture.rng import warning_of_draws
from anyshape.capture.shape_policy import ShapePolicy
from anyshape.capture.state.discovery import Reachable
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.lifting import drop_unread_inputs, rebound_slots, split_off_slots
from anyshape.capture.state.sources import Attribute, Slot, Source, Whole
from anyshape.capture.state.stateful_arguments import Contents, may_become_stateful, methods_of
from anyshape.errors import ConstraintViolationError, DataDependentError, ShapeError, UnsupportedError
from anyshape.graph import Tracer, Value
from anyshape.graph.aliases import NeedsStrides
from anyshape.graph.flow import Flow
from anyshape.introspect.frames import starts_traces
from anyshape.runtime import Weight
from anyshape.shapes import symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.size_classes import Run
from anyshape.tensor.options import CPU


@dataclass
class Captured:
    """The outcome of one trace. What the code did to Python's state has been undone, and each call does it again."""

    signature: CallSignature
    weights: list[Weight]
    written: list[Source]  # The signature's mutations of state refer to these.
    lifted: list[Slot]  # These supply the signature's lifted state.
    effects: list[Source]  # The code changed these too. That is neither undone nor done again.
    state_guards: StateGuards  # They cover the state that the code started from, apart from what is lifted.
    rebound: set[Hashable]  # The next trace should lift these slots.
    run: Run  # These are the shapes that the trace saw.
    own_checks: int  # This many of the first checks come from the marks and the policy.
    example: Example
    state: frozenset[int]  # These are the ids of all that the code could reach without its stateful arguments.
    shared_objects: dict[int, int]  # It could reach these nodes of its stateful arguments that way too.
    leaves: dict[Value, int]  # The arguments that need gradients have these positions among the call's tensors.
    flow: Flow


class NewStatefulKind(Exception):
    """An argument has turned out to be stateful, so the call must start again."""


class _OtherLayout(Exception):
    """The code wrote to an argument that overlaps another."""


@dataclass
class Recorder:
    function: Callable[..., Any]
    owner: Frontend | None  # The function needs this front end whatever its arguments are.
    shapes: ShapePolicy
    padding: str | int | None = None
    to_lift: set[Hashable] = field(default_factory=set)
    stateful_kinds: set[type] = field(default_factory=set)

    def record(self, arguments: Arguments) -> Captured:
        """Traces a call, and tries again where a trace shows that the code needs more than it was given."""
        trees = (tree for root in arguments.spec for _, tree in walk(root))
        objects = [tree.value for tree in trees if isinstance(tree, Constant) and tree.is_object]
        self._learn_stateful_kinds(x for x in objects if any(own.is_stateful(x) for own in frontends()))
        written: set[int] = set()
        knows_strides = fixes_numbers = has_lifted = False
        while True:
            try:
                captured = self._record_once(arguments, objects, written, knows_strides, fixes_numbers)
                if captured.rebound <= self.to_lift or captured.effects or has_lifted:
                    return captured
                self.to_lift |= captured.rebound  # A second trace costs less than a program for one call.
                has_lifted = True
            except _OtherLayout:
                pass
            except NeedsStrides as doubt:
                if knows_strides:
                    raise RunEagerly(str(doubt)) from None
                knows_strides = True
            except (ShapeError, DataDependentError, ConstraintViolationError, RunEagerly, NewStatefulKind):
                raise
            except Exception:
                if fixes_numbers or not (arguments.numbers or self.to_lift):
                    raise
                fixes_numbers = True  # Some library may accept only a real int or float.
            finally:
                arguments.lift(())

    def _learn_stateful_kinds(self, objects: Iterable[object]) -> None:
        if kinds := {type(x) for x in objects if is_plain_object(x) or may_become_stateful(x)}:
            self.stateful_kinds |= kinds
            raise NewStatefulKind

    def _refuse_changed_copies(self, copies: Reachable, state: Reachable) -> None:
        """The code was given copies of the caller's lists, dicts and dataclasses. The last can be stateful instead."""
        wholes = (source for source in copies.sources if isinstance(source, Whole))
        if changed := {id(x.container) for x in wholes if id(x.container) not in state.paths and x.has_changed()}:
            others = (x for x in copies.found if may_become_stateful(x) and type(x) not in self.stateful_kinds)
            self._learn_stateful_kinds(x for x in others if changed & set(map(id, Contents.as_if_stateful(x).holders)))
            raise UnsupportedError(
                "the function changed a list, dict or record that it was passed", fix="return the new one instead"
            )

    @starts_traces
    def _record_once(
        self, arguments: Arguments, objects: list[object], written: set[int], knows_strides: bool, fixes_numbers: bool
    ) -> Captured:
        roots, stateful = [self.function, *objects, *map(type, arguments.objects)], arguments.positions
        state, example = Reachable(roots, stateful), Example.of(arguments)
        lifted, sources = split_off_slots(state.sources, self.to_lift)
        given = arguments.frontends.copy()
        arguments.lift([slot.contents[0] for slot in lifted])
        names, layout = arguments.names(self.function), _layout(arguments, written, knows_strides)
        tracer, untouched = Tracer(knows_strides=knows_strides), Contents(arguments.objects)
        try:
            with ExitStack() as stack:
                stack.enter_context(tracer.active())
                inputs = TracedInputs(tracer, self.shapes, arguments, names, layout)
                # A library that was left out would compute with its weights now, and the result would go stale.
                needed = [*given, *filter(None, [self.owner])] or frontends()
                for frontend in dict.fromkeys([*needed, *state.frontends]):
                    stack.enter_context(frontend.tracing(tracer))
                proxies = inputs.proxies()
                ties_by_chance = self.shapes.policy != "dynamic"
                padding = Padding.of(self.padding, self.function, arguments, inputs.traced, tracer, ties_by_chance)
                pairs = inputs.position_of.items()
                leaves = {value: at for value, at in pairs if arguments.frontends[at].needs_grad(proxies[at])}
                values = Values(proxies, objects=arguments.objects, numbers=inputs.number_proxies(fixes_numbers))
                args, kwargs, lifted_proxies = builder(Node(tuple, (*arguments.spec, arguments.lifted)))(values)
                for slot, proxy in zip(lifted, lifted_proxies, strict=True):
                    slot.write([proxy])
                lent = Contents(arguments.objects)
                copies = Reachable([*args, *kwargs.values(), *lent.leaves], stateful)
                functions = {*state.user_functions, *state.library_functions, *methods_of(arguments.objects)}
                with size_aware_builtins(functions), _forgetting_new_entries(state.memos), warning_of_draws(state):
                    returned = self.function(*args, **kwargs)
                self._refuse_changed_copies(copies, state)
                outputs = Outputs(proxies, stateful, state.paths)
                result, results = outputs.spec_of(returned), outputs.tensors.copy()
                writes, effects = _writes([source for source in sources if source.has_changed()], lifted, outputs)
                rebinds = [(Leaf("state", at, source.path), tree) for at, (source, tree) in enumerate(writes)]
                rebinds += [(target, outputs.spec_of(value)) for target, value in lent.changes()]
                tracer.refuse_ended(symbols_of(*outputs.sizes))
                graph = tracer.finish(
                    [*padding.zeroed(results), *outputs.tensors[len(results) :]] if padding else outputs.tensors
                )
            has_history = bool(outputs.needing_grad)
            if given:  # Results are of a kind that was passed in.
                foreign = Placement(given[0], CPU)
                outputs.placements = [
                    x if x.frontend in given or x.device != CPU else foreign for x in outputs.placements
                ]
            weights = [Weight(_frontend_of_tensor(source), source) for source in tracer.weight_sources]
            copied = list(_copies(tracer, inputs, arguments, outputs))
            written.update(one.target.which for one in copied if one.target.kind == "input")
            if _layout(arguments, written, knows_strides) != layout:
                raise _OtherLayout
            inputs.report_violations()
        except BaseException as error:
            _restore([*(source for source in sources if source.has_changed()), *lifted])
            # The model's own "too many values to unpack" does not say which argument has the wrong rank.
            shapes = (f"{name} of shape {list(arguments.tensors[at].shape)}" for at, name in names.tensors.items())
            error.add_note(f"anyshape was tracing a call with {', '.join(shapes) or 'no tensors'}")
            raise
        finally:
            untouched.restore()

        changed = [source for source, _ in writes]
        rebound, changed_objects = rebound_slots(changed), [x for x in objects if _holds_only_state(x, changed, tracer)]
        _restore(changed)
        self._learn_stateful_kinds(changed_objects)
        if effects:
            after = Reachable(roots, stateful)
            sources, state.arrays = split_off_slots(after.sources, {slot.identity for slot in lifted})[1], after.arrays
        for value, weight in zip(graph.weights, tracer.weight_sources, strict=True):
            value.name = state.paths.get(id(weight)) or None
            guarded = _frontend_of_tensor(weight).guarded_attributes(has_history)
            sources += [Attribute(weight, name, True) for name in guarded]
        checks, order = tracer.environment.checks, inputs.order
        if lifted:
            sizes = [*outputs.sizes, *sizes_in(tuple(one.region for one in copied))]
            order = drop_unread_inputs(graph, checks, sizes, order, len(given))
        signature = CallSignature(
            graph, arguments.spec, result, checks, order, inputs.number_order,
            [*copied, *(Mutation("rebind", *pair) for pair in rebinds)], layout, arguments.lifted,
            list(map(_placement_of, arguments.tensors)), outputs.placements, outputs.needing_grad,
            frontend_of(tracer.seed_kind) if tracer.seed_kind else None,
        )  # fmt: skip
        shared = {node: at for node, at in stateful.items() if node in state.paths}
        return Captured(
            signature, weights, changed, lifted, effects, StateGuards(sources, state.arrays), rebound,
            inputs.labeller.run, inputs.own_checks, example, frozenset(state.paths), shared, leaves, tracer.flow,
        )  # fmt: skip


def _holds_only_state(argument: object, changed: list[Source], tracer: Tracer) -> bool:
    """Tells whether the code has changed an object that has none of the weights, which are worth prepacking."""
    if not (changed and is_plain_object(argument)):
        return False
    parts, written = Contents.as_if_stateful(argument), {commit.target for commit in tracer.commits}
    holders, read = set(map(id, parts.holders)), zip(tracer.graph.weights, tracer.weight_sources, strict=True)
    weights = {id(source) for value, source in read if value not in written}
    return any(source.identity in holders for source in changed) and weights.isdisjoint(map(id, parts.leaves))


@contextmanager
def _forgetting_new_entries(memos: list[Any]) -> Iterator[None]:
    """Clears the caches that gained an entry, since a tensor without data there would break every later caller."""
    misses = [memo.cache_info().misses for memo in memos]
    try:
        yield
    finally:
        for memo, before in zip(memos, misses, strict=True):
            if memo.cache_info().misses != before:
                memo.cache_clear()


def _layout(arguments: Arguments, written: set[int], knows_strides: bool) -> Layout:
    return layout_of(arguments.memory_extents(), written, knows_strides) if written or knows_strides else Layout()


def _copies(tracer: Tracer, inputs: TracedInputs, arguments: Arguments, outputs: Outputs) -> Iterator[Mutation]:
    """Yields the in-place writes to the caller's tensors, whose values are the graph's last outputs."""
    for commit in tracer.commits:
        if commit.target in inputs.position_of:
            target, tensors = Leaf("input", inputs.position_of[commit.target]), arguments.tensors
        else:
            target, tensors = Leaf("weight", tracer.graph.weights.index(commit.target)), tracer.weight_sources
        yield Mutation("copy", target, Leaf("output", len(outputs.placements)), commit.region)
        outputs.needing_grad += [len(outputs.placements)] * commit.records_grad
        outputs.placements.append(_placement_of(tensors[target.which]))


def _writes(
    changed: list[Source], lifted: list[Slot], outputs: Outputs
) -> tuple[list[tuple[Source, Tree]], list[Source]]:
    """Returns the changes to replay, and the other side effects, which happen while tracing and only then."""
    writes, effects = [], []
    for source in changed:
        before = outputs.traced_leaves
        tree = outputs.spec_of(source.read())
        if source.is_attribute or outputs.traced_leaves > before:
            writes.append((source, tree))
        else:
            effects.append(source)
    # These come last, since writing the rest of a dict leaves its lifted keys without values.
    return [*writes, *((slot, outputs.spec_of(slot.read())) for slot in lifted)], effects


def _frontend_of_tensor(tensor: object) -> Frontend:
    frontend = frontend_of(type(tensor))
    assert frontend is not None
    return frontend


def _placement_of(tensor: object) -> Placement:
    return Placement(frontend := _frontend_of_tensor(tensor), frontend.device_of(tensor))


def _restore(sources: list[Source]) -> None:
    for source in sources:
        source.write(source.contents)
