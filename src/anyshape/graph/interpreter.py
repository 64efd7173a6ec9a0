"""Runs a graph node by node on the eager kernels, for a trace that needs real data, and as the tests' oracle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from anyshape.errors import ShapeError
from anyshape.graph.ir import Graph, Node, Value, map_values
from anyshape.ops import Pattern
from anyshape.ops.branches import BranchStart
from anyshape.ops.loops import LoopEnd, LoopStart
from anyshape.ops.opaque import Opaque, results_in
from anyshape.shapes import SizeCheck, Symbol, evaluate
from anyshape.shapes.arguments import map_sizes
from anyshape.shapes.conditions import holds
from anyshape.support.journal import start_pass
from anyshape.tensor import Tensor


class Interpreter:
    """Runs a graph's nodes in order. It can follow a graph that is still being traced."""

    def __init__(self, graph: Graph, sizes: Mapping[Symbol, int], given: Callable[[Value], Tensor]) -> None:
        self.sizes = dict(sizes)
        self._graph, self._given = graph, given
        self._tensors: dict[Value, Tensor] = {}
        self._position = 0
        self._open_loops: list[int] = []
        self._skipped: set[Node] = set()
        self._collected: dict[Node, list[list[Tensor]]] = defaultdict(list)
        start_pass()

    def tensor_of(self, value: Value) -> Tensor:
        return self._tensors[value] if value in self._tensors else self._given(value)

    def arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return concrete_arguments(args, self.sizes, self.tensor_of)

    def catch_up(self) -> None:
        """Runs the new nodes. A branch that is still open runs, taken or not, since the trace needs its results."""
        for node in self._graph.nodes[: self._position]:  # A check may have been added to one that has run.
            self._test(node.binding_point.checks if node.binding_point and node not in self._skipped else ())
        while self._position < len(self._graph.nodes):
            node = self._graph.nodes[self._position]
            if not (isinstance(node.primitive, BranchStart) and self._skip(node)):
                self.accept(node, self._run(node, self.arguments(node.args)))

    def call(self, primitive: Opaque, args: tuple[Any, ...]) -> tuple[Any, list[Tensor]]:
        is_dead = any(self._steps(self._graph.nodes[start]) == 0 for start in self._open_loops)
        return (primitive.results_in_dead_code if is_dead else primitive.results)(args)

    def _skip(self, start: Node) -> bool:
        """Moves past a branch, if it is closed and not taken."""
        depth, first = 0, self._position
        for position, node in enumerate(self._graph.nodes[first:] if self._steps(start) == 0 else (), first):
            depth += node.change_of_depth
            if not depth:
                self._skipped.update(self._graph.nodes[first:position])
                self._position = position
                self.accept(node, self._nothing_collected(node))
                return True
        return False

    def _steps(self, start: Node) -> int:
        return evaluate(start.arg("length"), self.sizes)

    def _nothing_collected(self, end: Node) -> list[Tensor]:
        shapes = ([max(evaluate(size, self.sizes), 0) for size in x.sizes] for x in end.results)
        return [Tensor(np.empty(shape, x.dtype.numpy)) for shape, x in zip(shapes, end.results, strict=True)]

    def accept(self, node: Node, results: Sequence[Tensor] | None) -> None:
        """Moves past the next node, whose results these are. None is for the end of a loop that goes round again."""
        self._position += 1
        if results is None:
            return
        # A graph value has no strides that could forbid a view.
        self._tensors.update(zip(node.results, (x.contiguous() for x in results), strict=True))
        if node.binding_point and node.primitive.pattern is Pattern.OPAQUE:
            self.sizes.update(zip(node.binding_point.symbols, (n for x in results for n in x.shape), strict=True))
        self._test(node.binding_point.checks if node.binding_point else ())

    def _run(self, node: Node, args: tuple[Any, ...]) -> Sequence[Tensor] | None:
        if isinstance(node.primitive, Opaque):
            return opaque_results(*self.call(node.primitive, args))
        if isinstance(node.primitive, LoopEnd):
            return self._end_step(node, *args)
        if node.binding_point is None:
            return results_in(node.primitive.operator.call_bound(args))
        if isinstance(node.primitive, LoopStart):
            self._open_loops.append(self._position)
            self.sizes[node.binding_point.symbols[0]] = 0
            return self.arguments(node.arg("initial"))
        numbers = self.tensor_of(node.arg("x")).numpy().view(np.int64).tolist()
        self.sizes.update(zip(node.binding_point.symbols, numbers, strict=True))
        return []

    def _end_step(self, node: Node, carried: Any, collected: Any, reverse: bool) -> Sequence[Tensor] | None:
        start = self._graph.nodes[self._open_loops[-1]]
        assert start.binding_point is not None
        (step,) = start.binding_point.symbols
        self._collected[node].append(collected)
        self.sizes[step] += 1
        if self.sizes[step] < self._steps(start):
            self._tensors.update(zip(start.results, carried, strict=True))
            self._position = self._open_loops[-1]
            return None
        self._open_loops.pop()
        columns = zip(*self._collected.pop(node)[:: -1 if reverse else 1], strict=True)
        if self._steps(start) == 0:
            return self._nothing_collected(node)
        return [*carried, *(Tensor(np.stack([x.numpy() for x in column])) for column in columns)]

    def _test(self, checks: Sequence[SizeCheck]) -> None:
        for check in checks:
            if not holds(check.condition, self.sizes):
                failure = check.error_template.to_error(self.sizes) if check.error_template else None
                raise failure or ShapeError(f"this graph serves only calls where {check.condition}")


def concrete_arguments(args: Any, sizes: Mapping[Symbol, int], tensor_of: Callable[[Value], Tensor]) -> Any:
    return map_values(map_sizes(args, lambda size: evaluate(size, sizes)), tensor_of)


def opaque_results(returned: Any, written: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors that an opaque operator returned or wrote to, in the order of its node's results."""
    return [*(x for x in results_in(returned) if not any(x is one for one in written)), *written]
