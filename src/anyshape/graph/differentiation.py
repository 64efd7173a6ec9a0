"""The backward of a finished graph. Its nodes become steps of a tape, and autograd walks that under a tracer.

The graph is pure, so no write can spoil what a step has saved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from anyshape.autograd.engine import propagate
from anyshape.autograd.recording import CustomStep, PrimitiveStep
from anyshape.autograd.tape import Step, attach, edge_of
from anyshape.dispatch import Operator
from anyshape.errors import Error, GradientError, UnsupportedError
from anyshape.graph.flow import Derivative, Flow, Gradients
from anyshape.graph.ir import Node, Value, map_values
from anyshape.graph.loop_gradients import Loop, grouped_by_loop
from anyshape.graph.tracer import Tracer, running_tracer
from anyshape.introspect.frames import SourceLine
from anyshape.ops.attention import Attention
from anyshape.ops.attention_training import DroppedAttention, attention_gradients, swap_heads_and_rows
from anyshape.ops.views import Detach
from anyshape.shapes import Real, to_user_float
from anyshape.support.pytree import instances_in, map_leaves
from anyshape.tensor import Tensor
from anyshape.tensor.modes import no_grad


class Differentiation:
    """Adds a backward's nodes to the tracer's graph. They read the values of the graph that is differentiated.

    A dry run only finds out which of those values a backward may read. It runs no user's code, and refuses nothing.
    """

    def __init__(self, tracer: Tracer, flow: Flow, is_dry_run: bool = False) -> None:
        self.tracer, self._flow, self._is_dry_run = tracer, flow, is_dry_run
        self.also_read: list[Value] = []  # What the steps that a dry run left out would read.
        self._zeros: list[Value] = []

    def gradients(
        self, nodes: Sequence[Node], leaves: Sequence[Value], seeds: Sequence[tuple[Value, Tensor]]
    ) -> list[Tensor | None]:
        """Returns the leaves' gradients, given those of some values. A leaf that leads to none of them gets None."""
        tracked = {leaf: self.tracer.tensor_of(leaf).requires_grad_() for leaf in leaves}
        for part in grouped_by_loop(nodes):
            self._track(part, tracked)
        ends, reached = [edge_of(tracked[leaf]).step for leaf in leaves], {}
        if (root := self._root(seeds, tracked)) is not None:
            with no_grad():
                reached = propagate(edge_of(root), root, set(ends))
        zeros = self._flow.reached_from(self._zeros)
        return [
            self.tracer.tensor_of(leaf).new_zeros(leaf.sizes)
            if leaf in zeros and end not in reached
            else reached.get(end)
            for leaf, end in zip(leaves, ends, strict=True)
        ]

    def _track(self, part: Node | Loop, tracked: dict[Value, Tensor]) -> None:
        for results, step in self._steps(part, tracked):
            for number, result in enumerate(results):
                if result is not None and result.dtype.is_floating_point:
                    tracked[result] = attach(self.tracer.tensor_of(result), step, number)

    def _root(self, seeds: Sequence[tuple[Value, Tensor]], tracked: Mapping[Value, Tensor]) -> Tensor | None:
        """Returns a tensor whose step hands out the seeds, or None if none of them leads anywhere."""
        seeds = [(value, gradient) for value, gradient in seeds if value in tracked]
        root = GraphStep([tracked[value] for value, _ in seeds], 1, lambda *_: [gradient for _, gradient in seeds])
        return attach(seeds[0][1]._untracked_alias(), root) if seeds else None

    def _zeros_for(self, value: Value) -> Tensor | None:
        """Zeros are not sent through the graph. A leaf that only they would reach gets its own at the end."""
        self._zeros.append(value)
        return None

    def _steps(
        self, part: Node | Loop, tracked: Mapping[Value, Tensor]
    ) -> Iterator[tuple[Sequence[Value | None], GraphStep]]:
        """Yields the tape's steps for a node or a loop, each with the results whose history it is."""
        own = [self._flow.derivatives.get(result) for result in part.results]
        if None in own and not any(result in tracked for result in part.results):
            step = self._step_of_loop(part, tracked) if isinstance(part, Loop) else self._step_of_node(part, tracked)
            if step:
                yield [None if given else x for x, given in zip(part.results, own, strict=True)], step
        for derivative in filter(None, own):
            if not any(x in tracked for x in derivative.outputs) and any(x in tracked for x in derivative.inputs):
                yield derivative.outputs, self._step_of_derivative(derivative, tracked, part.at)

    def _step_of_node(self, node: Node, tracked: Mapping[Value, Tensor]) -> GraphStep | None:
        inputs = [tracked[operand] for operand in node.operands if operand in tracked]
        if not inputs or isinstance(node.primitive, Detach):
            return None

        def backward(gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
            args = tensors_for(node.args, lambda x: tracked[x] if x in tracked else self.tracer.tensor_of(x))
            if self._has_fused_gradients(node, tracked):
                return _gradients_of_attention(node, args, gradients[0])
            try:
                if len(node.results) == 1:
                    result = self.tracer.tensor_of(node.result)
                    return PrimitiveStep(node.primitive, args, result).backward(gradients, wanted)
            except NotImplementedError as error:
                if isinstance(error, Error):
                    raise
            raise UnsupportedError(
                f"backward through {node.primitive} is not supported in compiled code",
                at=node.at,
                fix="move this step out of the compiled function",
            )

        return self._step(inputs, node.results, backward, [*node.operands, *node.results], node.at)

    def _has_fused_gradients(self, node: Node, tracked: Mapping[Value, Tensor]) -> bool:
        is_attention = isinstance(node.primitive, Attention | DroppedAttention) and not self.tracer.graph.is_on_gpu
        return is_attention and not any(operand in tracked for operand in node.operands[3:])

    def _step_of_loop(self, loop: Loop, tracked: Mapping[Value, Tensor]) -> GraphStep | None:
        inputs = [value for value in loop.operands if value in tracked]
        if not inputs:
            return None
        backward = partial(loop.backward, self.tracer, self.gradients, inputs)
        return self._step([tracked[x] for x in inputs], loop.results, lambda given, _: backward(given), (), loop.at)

    def _step_of_derivative(self, own: Derivative, tracked: Mapping[Value, Tensor], at: SourceLine | None) -> GraphStep:
        def backward(gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
            pairs = zip(own.inputs, own.backward(gradients), strict=True)
            return [self._zeros_for(value) if value in own.zero_for else x for value, x in pairs if value in tracked]

        inputs = [tracked[value] for value in own.inputs if value in tracked]
        return self._step(inputs, own.outputs, None if self._is_dry_run else backward, own.reads, at)

    def _step(
        self,
        inputs: Sequence[Tensor],
        results: Sequence[Value],
        backward: Callable[[Gradients, Sequence[bool]], Gradients] | None,
        reads: Sequence[Value],
        at: SourceLine | None,
    ) -> GraphStep:
        def run(gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
            self.tracer.line = at
            if not (self._is_dry_run or self._flow.freed.isdisjoint(results)):
                cause = "Trying to backward through the graph a second time, after autograd.grad has freed it"
                raise GradientError(cause, at=at, fix="pass retain_graph=True to that call")
            try:
                if backward:
                    return backward(gradients, wanted)
            except Exception:  # The backward itself will raise it, if one comes this way.
                if not self._is_dry_run:
                    raise
            self.also_read += [*reads, *(self.tracer.value_of(x) for x in gradients if x is not None)]
            return [x.new_zeros(x.sizes) for x in inputs]

        return GraphStep(inputs, len(results), run)


class GraphStep(Step):
    def __init__(self, inputs: Sequence[Tensor], result_count: int, backward: Callable[..., Gradients]) -> None:
        super().__init__(list(map(edge_of, inputs)), result_count)
        self.run = backward

    def backward(self, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        return self.run(gradients, wanted)


def _gradients_of_attention(node: Node, args: Sequence[Any], gradient: Any) -> Gradients:
    if isinstance(node.primitive, DroppedAttention):
        found = attention_gradients(swap_heads_and_rows(gradient), *args)
    else:
        found = attention_gradients(gradient, *args, None)
    return [own for own, operand in zip(found, args, strict=False) if operand.requires_grad]


def with_own_derivative(tracer: Tracer, operator: Operator, arguments: Sequence[Any], returned: Any) -> Any:
    """Records the derivative that is registered for a user's operator. Returns what that operator is to return."""
    if any(argument.type.is_written for argument in operator.schema.arguments):
        return returned
    args = tracer.values(arguments)
    operands: list[Value] = []
    map_values(args, operands.append)
    # The kernel may hand back an argument, whose own gradient must stay as it is.
    returned = map_leaves(
        returned, lambda x: x.clone() if isinstance(x, Tensor) and tracer.value_of(x) in operands else x
    )
    outputs = [tracer.value_of(x) for x in instances_in(returned, Tensor)]
    inputs = [x for x in operands if x.dtype.is_floating_point]

    def backward(gradients: Gradients) -> Gradients:
        tensor_of = running_tracer().tensor_of
        given = tensors_for(args, lambda x: tensor_of(x).requires_grad_(x.dtype.is_floating_point))
        step = CustomStep(operator, given, list(map(tensor_of, outputs)), True)
        return step.backward(gradients, [True] * len(inputs))

    tracer.flow.add(Derivative(inputs, outputs, backward, [*operands, *outputs], [operator.derivative]))
    return returned


def tensors_for(args: tuple[Any, ...], tensor_of: Callable[[Value], Tensor]) -> tuple[Any, ...]:
    """Returns a node's arguments as its operator takes them, with tensors in place of values."""
    return map_values(tuple(to_user_float(x.bits) if isinstance(x, Real) else x for x in args), tensor_of)
