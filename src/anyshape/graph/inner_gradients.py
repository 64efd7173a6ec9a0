"""Differentiates the trace that is running, for code that takes a derivative itself. The nodes join the same graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial

from anyshape.autograd.engine import propagate
from anyshape.autograd.tape import attach, edge_of
from anyshape.errors import UnsupportedError
from anyshape.graph.differentiation import Differentiation, GraphStep
from anyshape.graph.flow import Derivative, Gradients
from anyshape.graph.ir import Node, Value
from anyshape.graph.loop_gradients import Loop, grouped_by_loop
from anyshape.graph.tracer import Tracer
from anyshape.ops.opaque import Opaque
from anyshape.ops.views import View
from anyshape.tensor import Tensor
from anyshape.tensor.modes import no_grad


class InnerDifferentiation(Differentiation):
    """With `create_graph`, it adds only nodes that can be differentiated again."""

    def __init__(self, tracer: Tracer, create_graph: bool, retain_graph: bool) -> None:
        super().__init__(tracer, tracer.flow)
        self._create_graph, self._retain_graph = create_graph, retain_graph
        self._freed: list[Value] = []

    def total_gradients(self, inputs: Sequence[Value], seeds: Sequence[tuple[Value, Tensor]]) -> list[Tensor | None]:
        """Unlike a leaf of `gradients`, an input may be computed from another, and passes its gradient on to that."""
        tracer, found = self.tracer, dict[Value, Tensor | None].fromkeys(inputs)
        if tracer.loop:
            raise UnsupportedError("a derivative cannot be taken inside a step of scan or a branch of cond")
        if self._flow.refusal:
            self._flow.refusal()
        end, tracked = tracer.tensor_of(inputs[0]).requires_grad_(), dict[Value, Tensor]()

        def watch(values: Sequence[Value]) -> None:
            for value in filter(found.__contains__, values):
                earlier = [tracked[value]] if value in tracked else []
                step = GraphStep([end, *earlier], 1, partial(_note_gradient, found, value))
                tracked[value] = attach(tracer.tensor_of(value), step)

        watch([value for value in found if value.node is None])
        for part in grouped_by_loop(tracer.graph.nodes):
            self._track(part, tracked)
            watch(part.results)
        line, first = tracer.line, len(tracer.graph.nodes)
        try:
            if (root := self._root(seeds, tracked)) is not None:
                with no_grad():
                    propagate(edge_of(root), root, {edge_of(end).step})
        finally:
            tracer.line = line
        for node in tracer.graph.nodes[first:] if self._create_graph else ():
            if isinstance(node.primitive, Opaque) and node.results[0] not in self._flow.derivatives:
                raise UnsupportedError(f"{node.primitive} cannot be differentiated again in compiled code", at=node.at)
        self._flow.freed.update(self._freed)
        return list(map(found.get, inputs))

    def _steps(
        self, part: Node | Loop, tracked: Mapping[Value, Tensor]
    ) -> Iterator[tuple[Sequence[Value | None], GraphStep]]:
        for results, step in super()._steps(part, tracked):
            step.run = partial(self._run, part, results, tracked, step.run)
            yield results, step

    def _run(
        self,
        part: Node | Loop,
        results: Sequence[Value | None],
        tracked: Mapping[Value, Tensor],
        backward: Callable[[Gradients, Sequence[bool]], Gradients],
        gradients: Gradients,
        wanted: Sequence[bool],
    ) -> Gradients:
        nodes, flow = self.tracer.graph.nodes, self._flow
        if self._create_graph:
            if isinstance(part, Loop) and not flow.derivatives.keys().isdisjoint(part.values):
                cause = "a loop with a custom or a stopped gradient cannot be differentiated twice in compiled code"
                raise UnsupportedError(cause, at=part.at)
            pairs = zip(results, gradients, strict=True)
            gradients = [self._linked(g, x) if g is not None and x in flow.piecewise_linear else g for x, g in pairs]
        first = len(nodes)
        found = backward(gradients, wanted)
        read = {operand for node in nodes[first:] for operand in node.operands}
        if flow.unrecorded_writes and not set(flow.unrecorded_writes.values()).isdisjoint(_with_sources(read)):
            raise UnsupportedError("this derivative reads a tensor that was written to without gradients", at=part.at)
        if not self._retain_graph and any(value in tracked for value in read):
            self._freed += filter(None, results)
        return found

    def _linked(self, gradient: Tensor, value: Value) -> Tensor:
        """In eager, the slope of `relu` and its kin has a derivative of zero, which is not the same as having none."""
        given, linked = self.tracer.value_of(gradient), gradient.clone()
        outputs = [self.tracer.value_of(linked)]
        self._flow.add(Derivative([given, value], outputs, lambda gradients: [*gradients, None], zero_for=[value]))
        return linked

    def _zeros_for(self, value: Value) -> Tensor | None:
        return self.tracer.tensor_of(value).new_zeros(value.sizes)

    def _has_fused_gradients(self, node: Node, tracked: Mapping[Value, Tensor]) -> bool:
        return not self._create_graph and super()._has_fused_gradients(node, tracked)


def _note_gradient(
    found: MutableMapping[Value, Tensor | None], value: Value, gradients: Gradients, wanted: Sequence[bool]
) -> Gradients:
    found[value] = gradients[0]
    return [None, *gradients][: len(wanted)]


def _with_sources(values: set[Value]) -> Iterator[Value]:
    """Yields the values, and all that they are views of."""
    for value in values:
        yield value
        while value.node and isinstance(value.node.primitive, View):
            yield (value := value.node.source)
