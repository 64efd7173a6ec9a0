"""The native backwards of one graph, each compiled when it is first asked for. They can be differentiated again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import Context
from typing import Any, NamedTuple

from anyshape.call.arguments import Inputs
from anyshape.call.library import Autograd, Frontend
from anyshape.call.runner import Miss, Runner
from anyshape.call.signature import CallSignature, Placement
from anyshape.call.tree import Leaf, Node
from anyshape.errors import GradientError, UnsupportedError
from anyshape.graph import Value
from anyshape.passes.min_cut_partition import SavedKey
from anyshape.runtime import BailOut, Entry, Program, StaleVariant, Weight
from anyshape.runtime.bindings import Bindings
from anyshape.shapes import SizeCheck, Symbol
from anyshape.support.timing import stage, timed_compilation
from anyshape.system.forking import process_lock
from anyshape.training.joint_graph import MOST_PROGRAMS, BackwardGraph, JointGraph, Request, compile_for_training
from anyshape.training.linking import link
from anyshape.training.topology import Component, Output, components_of


class Compiler(NamedTuple):
    """What compiling the forward and the backwards of one variant takes."""

    frontend: Frontend
    autograd: Autograd
    program: Program
    bindings: Bindings
    seconds: dict[str, float]

    def entry_to(self, program: Program, checks: Sequence[SizeCheck], weights: Sequence[Weight]) -> Entry:
        return Entry(program, checks, self.bindings.bind(program, weights))

    def placements(self, tensors: Iterable[Any]) -> list[Placement]:
        return [Placement(self.frontend.reader_of(x), self.frontend.device_of(x)) for x in tensors]


class Forward(NamedTuple):
    """What a backward needs to know of one call, apart from what that saved."""

    sizes: Mapping[Symbol, int]
    weights: Mapping[Any, Any]
    versions: Mapping[Any, Hashable]
    # Eager saves a transposed view of a linear layer's weight, and so keeps its memory if the weight is given other.
    pinned: Mapping[Any, Any]
    sources: Sequence[Any]  # These have the histories of the leaves, but perhaps no data.
    results: dict[int, Callable[[], Any]]  # These are weak references to the outputs, by their points.
    is_profiled: bool


class Backwards:
    def __init__(
        self, compiler: Compiler, joint: JointGraph, placements: Callable[[Request], Sequence[Placement]]
    ) -> None:
        """`placements` gives those of the gradients that a request may find."""
        self._compiler, self._joint, self._placements, self._lock = compiler, joint, placements, process_lock()
        self._each: dict[Request, list[tuple[BackwardGraph, Runner]]] = {}
        self._higher: dict[Hashable, tuple[Backwards, list[Value]]] = {}
        self._topologies: dict[Hashable, list[Component]] = {}

    def run(
        self, forward: Forward, request: Request, saved: Mapping[SavedKey, Any], gradients: Sequence[Any]
    ) -> dict[int, Any]:
        for backward, runner in self._candidates(forward, request, saved, gradients):
            live = {value: forward.weights[value] for value, is_live in backward.taken if is_live}
            if live:
                self._require_unchanged(forward, live)
            live |= forward.pinned
            tensors = [*((live if is_live else saved)[value] for value, is_live in backward.taken), *gradients]
            try:
                found = run_flat(runner, forward.sizes, tensors, forward.is_profiled)
            except StaleVariant:
                continue
            except BailOut as failure:
                raise UnsupportedError(f"the compiled backward cannot go on, because {failure}") from None
            if not isinstance(found, Miss):
                results = dict(zip(backward.reached, found, strict=True))
                if self._compiler.autograd.current_pass().is_recorded:
                    self._give_history(results, backward, forward, request, saved, gradients)
                return results
        raise AssertionError("a backward refused the call that it was made for")

    def _require_unchanged(self, forward: Forward, weights: Mapping[Any, Any]) -> None:
        for value, version in zip(weights, self._compiler.autograd.versions(list(weights.values())), strict=True):
            if version != forward.versions[value]:
                raise modified(value)

    def _candidates(
        self, forward: Forward, request: Request, saved: Mapping[SavedKey, Any], gradients: Sequence[Any]
    ) -> Iterator[tuple[BackwardGraph, Runner]]:
        """Yields the backwards that may serve, and then a new one."""
        current, compiler = [one for one in self._each.get(request, ()) if one[0].state_guards.holds()], self._compiler
        yield from current
        with self._lock, timed_compilation("a backward", compiler.seconds):
            with stage("autograd"):
                arguments = compiler.frontend, request, saved, forward.weights, forward.sizes
                new = Context().run(self._joint.backward, *arguments)
            program = compile_for_training(compiler.program, "backward", new.graph)
            tensors = [*((forward.weights if is_live else saved)[value] for value, is_live in new.taken), *gradients]
            outputs = list(map(self._placements(request).__getitem__, new.reached))
            entry = compiler.entry_to(program, new.checks, new.weights)
            runner = flat_runner(entry, compiler.placements(tensors), outputs, new.seeder)
            self._each[request] = [(new, runner), *current][:MOST_PROGRAMS]
        yield new, runner

    def _give_history(
        self,
        results: dict[int, Any],
        backward: BackwardGraph,
        forward: Forward,
        request: Request,
        saved: Mapping[SavedKey, Any],
        gradients: Sequence[Any],
    ) -> None:
        """The gradients are functions of the leaves and of the gradients that were given, and read what was saved.

        What they owe to a result that the caller holds goes through that result, so that a hook on it sees that.
        """
        compiler, autograd, values = self._compiler, self._compiler.autograd, list(saved)
        held = {at: x for at, find in forward.results.items() if (x := find()) is not None and autograd.is_linked(x)}
        added = [*gradients, *held.values()]
        sources, given = [*forward.sources, *map(autograd.history_of, added)], compiler.placements(added)
        forward_again, key = forward._replace(sources=sources, results={}), (backward, tuple(held))

        def higher() -> tuple[Backwards, list[Value]]:
            with self._lock:
                if key not in self._higher:
                    with timed_compilation("a backward", compiler.seconds), stage("autograd"):
                        arguments = compiler.frontend, request, forward.sizes, key[1]
                        joint, inputs = Context().run(self._joint.of_backward, *arguments)
                    placements = [*self._placements(Request(())), *given]
                    self._higher[key] = Backwards(compiler, joint, lambda _: placements), inputs
                return self._higher[key]

        def differentiate(again: Request, kept: Sequence[Any], seeds: Sequence[Any]) -> Mapping[int, Any]:
            backwards, inputs = higher()
            return backwards.run(forward_again, again, dict(zip([*values, *inputs], kept, strict=True)), seeds)

        try:
            components = higher()[0]._components(tuple(results), tuple(x.requires_grad for x in sources))
        except Exception:  # It is raised again if the gradients are ever differentiated.
            outputs = [Output(at, frozenset(), [], [0]) for at in results]
            components = [Component(outputs, [list(range(len(sources)))], None)]
        kept = [*saved.values(), *gradients]
        for component in components:
            link(autograd, component, results, sources, kept, differentiate)

    def _components(self, starts: tuple[int, ...], need_grad: tuple[bool, ...]) -> list[Component]:
        """Joins each of these points only to the leaves that it depends on, so that no other's hook is called."""
        if (key := (starts, need_grad)) not in self._topologies:
            joint = self._joint
            leaves = [x if is_needed else Value(x.type) for x, is_needed in zip(joint.leaves, need_grad, strict=True)]
            found = components_of(joint.graph, joint.flow, leaves, [joint.points[at] for at in starts], len(starts), ())
            self._topologies[key] = [
                one._replace(outputs=[output._replace(point=starts[output.point]) for output in one.outputs])
                for one in found
                if any(one.groups)
            ]
        return self._topologies[key]


def modified(value: Value | None) -> GradientError:
    return GradientError(
        f"the backward needs {(value and value.name) or 'a tensor'}, which has been modified by an inplace operation"
        " since the compiled forward read it",
        fix="call backward() before the optimiser's step, or run the forward again",
    )


def flat_runner(
    entry: Entry, inputs: Sequence[Placement], outputs: Sequence[Placement], seeder: Frontend | None = None
) -> Runner:
    """Returns a runner that takes a list of tensors and the value of every symbol, and returns a list of tensors."""
    graph = entry.program.graph
    tensors = Node(tuple, tuple(Leaf("input", at) for at in range(len(inputs))))
    results = Node(list, tuple(Leaf("output", at) for at in range(len(outputs))))
    orders, arguments = (range(len(inputs)), range(len(graph.symbols))), (tensors, Node(dict, (), ()))
    signature = CallSignature(
        graph, arguments, results, entry.checks, *orders, inputs=inputs, outputs=outputs, seeder=seeder
    )
    return Runner(signature, entry)


def run_flat(runner: Runner, sizes: Mapping[Symbol, int], tensors: Sequence[Any], is_profiled: bool = False) -> Any:
    numbers = list(map(sizes.__getitem__, runner.signature.graph.symbols))
    return runner.run(Inputs(list(tensors), numbers, [], []), is_profiled=is_profiled)
