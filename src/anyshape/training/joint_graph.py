"""The two graphs that train a traced function: a forward that also gives what it saves, and a backward."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from anyshape.call.library import Frontend, frontend_of
from anyshape.capture.changes import Changes
from anyshape.capture.observer import Lessons, Observer
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.native import Computed
from anyshape.errors import UnsupportedError
from anyshape.graph import Graph, Node, Tracer, Value
from anyshape.graph.differentiation import Differentiation
from anyshape.graph.flow import Flow
from anyshape.graph.loop_gradients import grouped_by_loop
from anyshape.introspect.observation import Retrace, Signal
from anyshape.passes.min_cut_partition import (
    backward_graph,
    beneath_views,
    choose_saved,
    forward_graph,
    lying_channels_last,
)
from anyshape.passes.redundancy import remove_dead_code
from anyshape.runtime import Program, Weight
from anyshape.shapes import ShapeEnvironment, SizeCheck, Symbol
from anyshape.system.forking import cached_property, process_lock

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


class BackwardGraph(NamedTuple):
    """The graph's inputs are what it takes from the forward, the outputs' gradients, and perhaps a seed."""

    graph: Graph
    checks: Sequence[SizeCheck]
    weights: list[Weight]  # Only the user's own derivatives read these.
    taken: list[Value]
    reached: list[int]  # It gives the gradients of these leaves.
    seeder: Frontend | None
    state_guards: StateGuards  # They cover what the user's own derivatives can read.


class JointGraph:
    def __init__(self, graph: Graph, flow: Flow, leaves: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._graph, self._flow, self._leaves, self._outputs = graph, flow, leaves, outputs
        outermost = (part for part in grouped_by_loop(graph.nodes) if isinstance(part, Node))
        bound = (symbol for node in outermost if node.binding_point for symbol in node.binding_point.symbols)
        self.symbols = (*graph.symbols, *bound)

    @cached_property
    def _channels_last(self) -> set[Value]:
        return lying_channels_last(self._graph)

    def saved(self, arguments: Collection[Value], weights: Collection[Value]) -> tuple[list[Value], list[Value]]:
        """Returns the values to save and the arguments to keep, which a min-cut chooses to serve every backward.

        The caller may overwrite an argument that no derivative reads, so nothing is recomputed from such a one.
        """
        with self._tracing({}) as tracer:
            dry_run = Differentiation(tracer, self._flow, is_dry_run=True)
            self._differentiate(dry_run, range(len(self._outputs)))
        graph = remove_dead_code(replace(tracer.graph, outputs=[*tracer.graph.outputs, *dry_run.also_read]))
        own = {*graph.inputs, *graph.weights, *(result for node in tracer.graph.nodes for result in node.results)}
        read = [*(x for node in graph.nodes for x in node.operands), *graph.outputs]
        read = [value for value in dict.fromkeys(read) if value not in own]
        kept = [source for source in dict.fromkeys(map(beneath_views, read)) if source in arguments]
        saved = choose_saved(self._graph, read, {*kept, *weights}, self._flow.regions)
        return [value for value in saved if value not in kept and value not in weights], kept

    def forward(self, saved: Sequence[Value]) -> Graph:
        """Returns the forward graph. Its weights change at every step, so none is prepacked."""
        return replace(forward_graph(self._graph, saved, self._channels_last), unfoldable=set(self._graph.weights))

    def backward(
        self, frontend: Frontend, starts: Sequence[int], given: Collection[Value], sizes: Mapping[Symbol, int]
    ) -> BackwardGraph:
        """Differentiates the outputs at `starts`. The sizes are examples, for a user's derivative that branches."""
        if self._flow.refusal:
            self._flow.refusal()
        lessons = Lessons()
        while True:
            try:
                return self._backward(frontend, starts, given, sizes, lessons)
            except Retrace:
                pass
            except Signal as signal:
                cause = f"a custom backward cannot be compiled, because {signal}"
                raise UnsupportedError(cause, fix="apply that function outside the compiled code") from None

    def _backward(
        self,
        frontend: Frontend,
        starts: Sequence[int],
        given: Collection[Value],
        sizes: Mapping[Symbol, int],
        lessons: Lessons,
    ) -> BackwardGraph:
        outside, roots = copy_context(), [code for one in self._flow.derivatives.values() for code in one.code]
        with self._tracing(sizes) as tracer:
            observer = Observer(tracer, outside, lambda _: None, lessons=lessons)
            observer.state.mention(["backward", "vjp"])
            differentiate = partial(self._differentiate, Differentiation(tracer, self._flow), starts)
            try:
                with frontend.tracing(tracer):
                    reached = observer.run(differentiate, roots) if any(roots) else differentiate()
            finally:
                changes = Changes(observer)
                described = [source.describe_change() for source in changes.own]
                changes.undo()
            if described or tracer.commits:
                raise UnsupportedError(
                    "a custom backward that changes anything outside it is not supported in compiled code",
                    because=described,
                    fix="apply that function outside the compiled code",
                )
            graph, taken = backward_graph(
                tracer.graph, self._graph, given, self._channels_last, tracer.environment.simplify
            )
        graph.unfoldable = set(graph.weights)
        weights = [Weight(frontend_of(type(source)) or frontend, source) for source in tracer.weight_sources]
        seeder = frontend_of(tracer.seed_kind) if tracer.seed_kind else None
        checks, state_guards = (
            tracer.environment.checks,
            changes.guards(list(map(Computed, observer.tensors_asked.values()))),
        )
        observer.close()
        tracer.close()
        return BackwardGraph(graph, checks, weights, taken, reached, seeder, state_guards)

    def _differentiate(self, differentiation: Differentiation, starts: Sequence[int]) -> list[int]:
        tracer = differentiation.tracer
        tracer.graph.inputs += [Value(self._outputs[at].type, name=f"gradient{at}") for at in starts]
        seeds = [(self._outputs[at], tracer.tensor_of(x)) for at, x in zip(starts, tracer.graph.inputs, strict=True)]
        gradients = differentiation.gradients(self._graph.nodes, self._leaves, seeds)
        tracer.finish([gradient for gradient in gradients if gradient is not None])
        return [at for at, gradient in enumerate(gradients) if gradient is not None]

    @contextmanager
    def _tracing(self, examples: Mapping[Symbol, int]) -> Iterator[Tracer]:
        """Gives a tracer that knows all that the forward's graph relies on."""
        graph, environment = self._graph, ShapeEnvironment()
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
