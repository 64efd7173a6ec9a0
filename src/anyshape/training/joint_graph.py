"""The two graphs that train a traced function: a forward that also gives what it saves, and a backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from anyshape.call.library import Frontend, frontend_of, reader_of
from anyshape.capture.changes import Changes
from anyshape.capture.observer import Lessons, Observer
from anyshape.capture.other_threads import Exclusion
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.native import Computed
from anyshape.errors import UnsupportedError
from anyshape.graph import Graph, Node, Tracer, Value
from anyshape.graph.differentiation import Differentiation
from anyshape.graph.flow import Flow
from anyshape.graph.inner_gradients import InnerDifferentiation
from anyshape.graph.loop_gradients import grouped_by_loop
from anyshape.introspect.observation import Retrace, Signal
from anyshape.ops.views import Permute
from anyshape.passes.min_cut_partition import (
    CopyOf,
    SavedKey,
    backward_graph,
    beneath_views,
    choose_saved,
    following_arguments,
    forward_graph,
    lying_channels_last,
    with_operands,
)
from anyshape.passes.redundancy import remove_dead_code
from anyshape.runtime import Program, Weight
from anyshape.shapes import ShapeEnvironment, SizeCheck, Symbol
from anyshape.system.forking import cached_property, process_lock
from anyshape.tensor import Tensor

T = TypeVar("T")

MOST_PROGRAMS = 16  # This limit is for one program. A backward is compiled for each set of outputs it starts from.


class TrainingProgram(NamedTuple):
    kind: Literal["forward", "backward"]
    program: Program


_programs: weakref.WeakKeyDictionary[Program, dict[Hashable, TrainingProgram]] = weakref.WeakKeyDictionary()
_lock = process_lock()


def programs_of(program: Program) -> list[TrainingProgram]:
    return list(_programs.get(program, {}).values())


def compile_for_training(program: Program, kind: Literal["forward", "backward"], graph: Graph) -> Program:
    """Variants that share a program share its forward and its backwards too."""
    fingerprint = graph.fingerprint()
    one = _programs.get(program, {}).get(fingerprint) or TrainingProgram(kind, Program(graph))
    with _lock:
        others = [pair for pair in _programs.get(program, {}).items() if pair[1] is not one]
        _programs[program] = dict([*others, (fingerprint, one)][-MOST_PROGRAMS:])
    return one.program


class Request(NamedTuple):
    """One backward. Its members are positions among the points."""

    starts: tuple[int, ...]
    cuts: tuple[int, ...] = ()  # What reaches one of these goes no further.
    target: int | None = None  # It gives the gradient of this one, or else those of the leaves.


class Saved(NamedTuple):
    made: list[Value]  # The forward gives these after the function's own outputs.
    arguments: list[Value]  # A backward may read these arguments.
    viewed: set[Value]  # Derivatives read these weights transposed.
    keys: list[SavedKey]  # These name what is made.


@dataclass(eq=False)
class BackwardGraph:
    """The graph's inputs are what it takes from the forward, the points' gradients, and perhaps a seed."""

    graph: Graph
    checks: Sequence[SizeCheck]
    weights: list[Weight]  # Only the user's own derivatives read these.
    taken: list[tuple[SavedKey, bool]]  # Each is saved, or else is a weight as it is then.
    reached: list[int]  # It gives the gradients of these leaves.
    seeder: Frontend | None
    state_guards: StateGuards  # They cover what the user's own derivatives can read.


class JointGraph:
    """A *point* is a value at which a backward may start: an output, or a view that a call returns."""

    def __init__(self, graph: Graph, flow: Flow, leaves: Sequence[Value], points: Sequence[Value]) -> None:
        self.graph, self.flow, self.leaves, self.points = graph, flow, leaves, points
        outermost = (part for part in grouped_by_loop(graph.nodes) if isinstance(part, Node))
        bound = (symbol for node in outermost if node.binding_point for symbol in node.binding_point.symbols)
        self.symbols = (*graph.symbols, *bound)
        self._cuts: set[Value] = set()  # These leaves are computed, but what reaches them goes no further.
        self._forward = graph  # If it has a backward's nodes too, only these are saved with their channels last.

    @cached_property
    def _channels_last(self) -> set[Value]:
        return lying_channels_last(self._forward)

    @cached_property
    def _repeatable(self) -> dict[Value, list[Node]]:
        """Nothing of a backward is saved, so its loops and fallbacks run again when it is differentiated."""
        found, nodes, depth = dict[Value, list[Node]](), list[Node](), 0
        for node in self.graph.nodes[len(self._forward.nodes) :]:
            nodes, depth = [*nodes, node] if depth else [node], depth + node.change_of_depth
            found.update(dict.fromkeys(() if depth else node.results, nodes))
        return found

    def saved(self, arguments: Collection[Value], weights: Collection[Value]) -> Saved:
        """Returns what a min-cut chooses to serve every backward.

        The caller may overwrite an argument, so what eager would have saved is never recomputed from one.
        """
        with self._tracing({}) as tracer:
            dry_run = Differentiation(tracer, self.flow, is_dry_run=True)
            self._differentiate(dry_run, Request(tuple(range(len(self.points)))))
        graph = remove_dead_code(replace(tracer.graph, outputs=[*tracer.graph.outputs, *dry_run.also_read]))
        own = {*graph.inputs, *graph.weights, *(result for node in tracer.graph.nodes for result in node.results)}
        read = [*(x for node in graph.nodes for x in node.operands), *graph.outputs]
        sources = {value: beneath_views(value) for value in read if value not in own}
        needed = with_operands(self.graph, sources, following_arguments(self.graph, arguments, self.flow.unsaved))
        kept = [source for source in dict.fromkeys(map(beneath_views, needed)) if source in arguments]
        following = following_arguments(self.graph, kept, self.flow.unsaved)
        made = choose_saved(self.graph, needed, following, weights, self.flow.regions)
        transposed = (x for view, x in sources.items() if view.node and isinstance(view.node.primitive, Permute))
        keys: list[SavedKey] = [CopyOf(value) if value in kept else value for value in made]
        return Saved(made, kept, set(transposed).intersection(weights), keys)

    def forward(self, saved: Sequence[Value]) -> Graph:
        """Returns the forward graph. Its weights change at every step, so none is prepacked."""
        return replace(forward_graph(self.graph, saved, self._channels_last), unfoldable=set(self.graph.weights))

    def backward(
        self,
        frontend: Frontend,
        request: Request,
        saved: Collection[SavedKey],
        weights: Collection[Value],
        sizes: Mapping[Symbol, int],
    ) -> BackwardGraph:
        """The sizes are examples, for a user's derivative that branches."""
        tracer, reached, state_guards = self._observed(frontend, sizes, partial(self._first_order, request))
        turned, respell = self._channels_last, tracer.environment.simplify
        following = following_arguments(self._forward, filter(saved.__contains__, self.graph.inputs), self.flow.unsaved)
        with tracer.active():
            graph, taken = backward_graph(
                tracer.graph, self.graph, saved, following, weights, turned, respell, self._repeatable
            )
        graph.unfoldable = set(graph.weights)
        own = [Weight(reader_of(source), source) for source in tracer.weight_sources]
        seeder = frontend_of(tracer.seed_kind) if tracer.seed_kind else None
        tracer.close()
        return BackwardGraph(graph, tracer.environment.checks, own, taken, reached, seeder, state_guards)

    def rehearse(self, frontend: Frontend, outputs: int, sizes: Mapping[Symbol, int]) -> None:
        """Raises what the backward of the first points would."""
        self._observed(frontend, sizes, partial(self._first_order, Request(tuple(range(outputs)))))

    def of_backward(
        self, frontend: Frontend, request: Request, sizes: Mapping[Symbol, int], cuts: Sequence[int]
    ) -> tuple[JointGraph, list[Value]]:
        """Returns the graph of this one's nodes and a backward's, and its leaves for the gradients that that takes.

        The points among the `cuts` become its last leaves.
        """
        tracer, points, _ = self._observed(frontend, sizes, partial(self._recorded, request), records=True)
        if tracer.weight_sources or tracer.seed is not None:
            raise UnsupportedError("a custom backward that reads other tensors cannot be differentiated again")
        graph = replace(self.graph, inputs=[*self.graph.inputs, *tracer.graph.inputs], nodes=tracer.graph.nodes)
        ends = [self.points[at] for at in cuts]
        joint = JointGraph(graph, tracer.flow, [*self.leaves, *tracer.graph.inputs, *ends], points)
        joint._forward, joint.symbols, joint._cuts = self._forward, self.symbols, self._cuts.union(ends)
        return joint, tracer.graph.inputs

    def _observed(
        self, frontend: Frontend, sizes: Mapping[Symbol, int], action: Callable[[Tracer], T], records: bool = False
    ) -> tuple[Tracer, T, StateGuards]:
        """Traces a backward, in which the user's own derivatives are held to the rules for any traced code."""
        if self.flow.refusal:
            self.flow.refusal()
        assert frontend.autograd is not None
        roots, lessons = [code for one in self.flow.derivatives.values() for code in one.code], Lessons()
        fix = "apply that function outside the compiled code"
        while True:
            outside = copy_context()
            with Exclusion() as exclusion, self._tracing(sizes) as tracer, frontend.autograd.in_backward(records):
                observer = Observer(tracer, outside, lambda _: None, exclusion, lessons=lessons)
                observer.state.mention(["backward", "vjp"])
                try:
                    with frontend.tracing(tracer):
                        found = observer.run(partial(action, tracer), roots) if any(roots) else action(tracer)
                except Retrace:
                    continue
                except Signal as signal:
                    raise UnsupportedError(f"a custom backward cannot be compiled, because {signal}", fix=fix) from None
                finally:
                    changes = Changes(observer)
                    described = [source.describe_change() for source in changes.own]
                    changes.undo()
            if described or tracer.commits:
                cause = "a custom backward that changes anything outside it is not supported in compiled code"
                raise UnsupportedError(cause, because=described, fix=fix)
            guards = changes.guards(list(map(Computed, observer.tensors_asked.values())))
            observer.close()
            return tracer, found, guards

    def _first_order(self, request: Request, tracer: Tracer) -> list[int]:
        return self._differentiate(Differentiation(tracer, self.flow), request)

    def _differentiate(self, differentiation: Differentiation, request: Request) -> list[int]:
        seeds, leaves = self._start(differentiation, request)
        gradients = differentiation.gradients(self.graph.nodes, leaves, seeds)
        differentiation.tracer.finish([gradient for gradient in gradients if gradient is not None])
        return [at for at, gradient in enumerate(gradients) if gradient is not None]

    def _recorded(self, request: Request, tracer: Tracer) -> list[Value]:
        """Returns a value for each gradient that the backward may give."""
        tracer.graph.nodes += self.graph.nodes
        tracer.flow = Flow(**{name: copy(part) for name, part in vars(self.flow).items()})
        differentiation = InnerDifferentiation(tracer, create_graph=True, retain_graph=True)
        seeds, leaves = self._start(differentiation, request)
        tracer.flow.leaves.update(self.leaves, tracer.graph.inputs)
        gradients = differentiation.total_gradients(leaves, seeds)
        return [Value(x.type) if g is None else tracer.value_of(g) for x, g in zip(leaves, gradients, strict=True)]

    def _start(
        self, differentiation: Differentiation, request: Request
    ) -> tuple[list[tuple[Value, Tensor]], Sequence[Value]]:
        """Returns the seeds, which become the graph's inputs, and the values whose gradients are wanted."""
        tracer, points = differentiation.tracer, self.points
        differentiation.cuts = self._cuts.union(points[at] for at in request.cuts)
        tracer.graph.inputs += [Value(points[at].type, name=f"gradient{at}") for at in request.starts]
        seeds = [(points[at], tracer.tensor_of(x)) for at, x in zip(request.starts, tracer.graph.inputs, strict=True)]
        return seeds, self.leaves if request.target is None else [points[request.target]]

    @contextmanager
    def _tracing(self, examples: Mapping[Symbol, int]) -> Iterator[Tracer]:
        """Gives a tracer that knows all that the forward's graph relies on."""
        graph, environment = self.graph, ShapeEnvironment()
        for symbol in self.symbols:
            environment.new_symbol(symbol, examples.get(symbol, "a size of the forward"))
        in_loops = environment.new_binding_point()
        for symbol in graph.inner_symbols:
            if symbol not in self.symbols:
                environment.new_symbol(symbol, "found in a loop", in_loops)
        passed = (
            node.binding_point.checks
            for node in grouped_by_loop(graph.nodes)
            if isinstance(node, Node) and node.binding_point
        )
        for fact in (*graph.facts, *(check.condition for checks in passed for check in checks)):
            environment.take_as_given(fact)
        environment.facts += graph.facts
        tracer = Tracer(environment, Graph(self.symbols, hints=graph.hints, made_by="autograd", device=graph.device))
        with tracer.active():
            yield tracer
