"""The backward of a loop is two loops. One runs it again, to keep what each step was given; the other walks back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from anyshape.errors import UnsupportedError
from anyshape.graph.flow import Gradients
from anyshape.graph.ir import Node, Value, map_values
from anyshape.graph.tracer import Tracer
from anyshape.ops import Pattern
from anyshape.ops.branches import BranchStart
from anyshape.ops.creation import filled
from anyshape.ops.loops import LoopEnd, LoopStart
from anyshape.ops.views import Slice
from anyshape.ops.windows import Regroup
from anyshape.shapes import Size, symbol
from anyshape.shapes.algebra import substitute
from anyshape.shapes.arguments import map_sizes
from anyshape.shapes.expr import Atom
from anyshape.tensor import Tensor, TensorType

GradientsOf = Callable[[Sequence[Node], Sequence[Value], Sequence[tuple[Value, Tensor]]], Gradients]


def grouped_by_loop(nodes: Sequence[Node]) -> Iterator[Node | Loop]:
    depth = first = 0
    for position, node in enumerate(nodes):
        first = first if depth else position
        depth += node.change_of_depth
        if not depth:
            yield node if position == first else Loop(nodes[first : position + 1])


class Loop:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._start, *self._body, self._end = nodes
        assert self._start.binding_point is not None
        (self._step,), self._length = self._start.binding_point.symbols, self._start.arg("length")
        self.values = {result for node in nodes for result in node.results}
        self.operands = list(dict.fromkeys(x for node in nodes for x in node.operands if x not in self.values))
        self.results, self.at = self._end.results, self._start.at

    def backward(
        self, tracer: Tracer, gradients_of: GradientsOf, inputs: Sequence[Value], gradients: Gradients
    ) -> Gradients:
        if any(isinstance(node.primitive, BranchStart) for node in (self._start, *self._body)):
            cause = "backward through cond is not supported in compiled code"
            raise UnsupportedError(cause, at=self.at, fix="choose with where()")
        if any(node.has_effect and node.primitive.pattern not in (Pattern.CHECK, Pattern.LOOP) for node in self._body):
            raise UnsupportedError(
                "backward through a loop whose steps read values or run fallbacks is not supported",
                at=self.at,
                fix="move the loop out of the compiled function",
            )
        initial = self._start.arg("initial")
        onward, collected, reverse = self._end.args_named("carried", "collected", "reverse")
        floats = [at for at, value in enumerate(initial) if value.dtype.is_floating_point]
        # Adding the gradient of one item to that of its whole sequence, at each step, would take quadratic time.
        items = [node for node in self._body if self._takes_item(node) and node.arg("x") in inputs]
        read = {x for node in (*self._body, self._end) if node not in items for x in node.operands}
        shared = [value for value in inputs if value in read]
        given_to_steps = self._given_to_steps(tracer)

        first = [_or_zeros(gradients[at], initial[at]) for at in floats] + [_or_zeros(None, x) for x in shared]
        back, state = LoopStart.operator(self._length, first)
        step, body_start = self._length - 1 - back, len(tracer.graph.nodes)
        seeds = [(onward[at], gradient) for at, gradient in zip(floats, state, strict=False)]
        for value, gradient in zip(collected, gradients[len(onward) :], strict=True):
            if gradient is not None:
                seeds.append((value, _item(gradient, back if reverse else step)))
        leaves = [*(self._start.results[at] for at in floats), *shared, *(node.result for node in items)]
        found = list(map(_or_zeros, gradients_of(self._body, leaves, seeds), leaves))
        for at in range(len(floats), len(state)):
            found[at] = found[at] + state[at]
        # Those nodes read the original's body, so they follow a copy of it.
        ends, derived = tracer.values(found), tracer.graph.nodes[body_start:]
        del tracer.graph.nodes[body_start:]
        copy = self._copy_of_body(tracer, [_item(x, step) for x in given_to_steps], step, derived)
        found = list(map(copy, ends))
        results = LoopEnd.operator(found[: len(state)], found[len(state) :], True)

        sources = [*(initial[at] for at in floats), *shared, *(node.arg("x") for node in items)]
        for at, node in enumerate(items, len(state)):
            in_order = results[at] if node.arg("start") == self._step else results[at].flip([0])
            results[at] = Regroup.operator(in_order, sources[at].sizes)
        totals: dict[Value, Tensor] = {}
        for source, gradient in zip(sources, results, strict=True):
            totals[source] = totals[source] + gradient if source in totals else gradient
        return list(map(totals.get, inputs))

    def _takes_item(self, node: Node) -> bool:
        options = [(0, position, 1, 1) for position in (self._step, self._length - 1 - self._step)]
        return isinstance(node.primitive, Slice) and node.options in options and node.source.sizes[0] == self._length

    def _given_to_steps(self, tracer: Tracer) -> Sequence[Tensor]:
        step, carried = LoopStart.operator(self._length, list(map(tracer.tensor_of, self._start.arg("initial"))))
        onward = list(map(self._copy_of_body(tracer, carried, step, ()), self._end.arg("carried")))
        return LoopEnd.operator(onward, carried, False)[len(onward) :]

    def _copy_of_body(
        self, tracer: Tracer, carried: Sequence[Tensor], step: Size, following: Sequence[Node]
    ) -> Callable[[Value], Tensor]:
        """Copies the body, then `following`, into the tracer's graph. Returns a map from a value to its copy."""
        copies = dict(zip(self._start.results, tracer.values(carried), strict=True))
        steps: dict[Atom, Size] = {self._step: step}
        respell = partial(map_sizes, replace=lambda size: substitute(size, steps))
        for node in (*self._body, *following):
            if node.primitive.pattern is Pattern.CHECK:  # It has passed.
                continue
            binding_point = node.binding_point and tracer.environment.new_binding_point()
            if node.binding_point:
                inner = tracer.environment.new_symbol(symbol("step"), "the number of a loop's step", binding_point)
                steps[node.binding_point.symbols[0]] = inner
            kinds = (TensorType(respell(result.sizes), result.dtype) for result in node.results)
            args = respell(map_values(node.args, lambda value: copies.get(value, value)))
            tracer.graph.nodes.append(Node(node.primitive, args, *kinds, at=node.at, binding_point=binding_point))
            copies.update(zip(node.results, tracer.graph.nodes[-1].results, strict=True))
        return lambda value: tracer.tensor_of(copies.get(value, value))


def _or_zeros(gradient: Tensor | None, value: Value) -> Tensor:
    return filled(value.sizes, 0, value.dtype) if gradient is None else gradient


def _item(sequence: Tensor, position: Size) -> Tensor:
    return Regroup.operator(Slice.operator(sequence, 0, position, 1, 1), sequence.sizes[1:])
