"""The calling convention. Capture makes a signature, a file stores it, and a runner and the fast path follow it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from anyshape.call.aliasing import Layout
from anyshape.call.arguments import NOTHING_LIFTED
from anyshape.call.library import Frontend
from anyshape.call.tree import Constant, Leaf, Made, Node, Shared, Stateful, Tagged, Tree, View
from anyshape.call.views import ResultOrders
from anyshape.graph import Graph
from anyshape.passes.kv_cache import KVBuffer
from anyshape.shapes import Size, SizeCheck, all_of
from anyshape.shapes.conditions import Junction
from anyshape.shapes.wording import plain

_MOST_SIMPLIFIED = 40  # Simplifying compares each condition with every other.
_IN_WORDS = {"input": "a tensor", "object": "a stateful object", "tensor": "a fixed tensor", "copy": "a fixed value"}


class Mutation(NamedTuple):
    """A change that a call makes once its program has succeeded, since the graph itself is functionalized.

    rebind  Python state or a stateful argument is given a new value.
    copy    An output is copied into a region of an argument or a weight.
    append  An output is its target with more behind it, so the program writes it in place, in a KV-cache buffer.
    """

    kind: Literal["rebind", "copy", "append"]
    target: Leaf
    source: Tree
    region: tuple[tuple[int, Size, Size, Size], ...] = ()  # Each slice is an axis, a start, a length and a step.
    buffer: KVBuffer | None = None


class Placement(NamedTuple):
    """Which library a tensor belongs to, and where it lives."""

    frontend: Frontend
    device: str


@dataclass(frozen=True)
class CallSignature:
    """How the values of a call become a graph's inputs, and how its outputs become the result and the mutations."""

    graph: Graph = field(compare=False)
    arguments: tuple[Node, Node]  # These are the positional and the keyword arguments. A file has all by name.
    result: Tree
    checks: Sequence[SizeCheck]
    input_order: Sequence[int]  # It gives the position of each of the graph's inputs among the call's tensors.
    number_order: Sequence[int]
    mutations: Sequence[Mutation] = ()
    layout: Layout = field(default_factory=Layout)
    lifted: Node = NOTHING_LIFTED  # The function's own state supplies these, as more arguments.
    # A file lacks the rest, which then follows from the tensors of each call.
    inputs: Sequence[Placement] = ()
    outputs: Sequence[Placement] = ()
    needing_grad: Sequence[int] = ()  # These are positions among the outputs.
    orders: ResultOrders | None = None
    seeder: Frontend | None = None  # If the code draws random numbers, this gives the seed: the graph's last input.
    made_leaves: Sequence[int] = ()  # The code makes the call's tensors at these positions require grad.

    @staticmethod
    def by_name(
        graph: Graph, named: Node, result: Tree, checks: Sequence[SizeCheck], changes: list[Mutation], layout: Layout
    ) -> CallSignature:
        """Returns a signature as a file holds it, whose leaves are numbered as the graph's inputs and numbers are."""
        orders = range(len(graph.inputs)), range(len(graph.numbers))
        return CallSignature(graph, (Node(tuple, ()), named), result, checks, *orders, changes, layout)

    def of_kind(self, kind: str) -> list[Mutation]:
        return [mutation for mutation in self.mutations if mutation.kind == kind]

    @property
    def sole_placement(self) -> Placement | None:
        """The placement of all its tensors, if they have the same."""
        placements = {*self.inputs, *self.outputs}
        return placements.pop() if len(placements) == 1 else None

    def __str__(self) -> str:
        return "\n".join(self.lines(""))

    def lines(self, name: str) -> Iterator[str]:
        """Yields the signature as text, in which nothing from a file can steer a terminal."""
        positional, keywords = self.arguments
        named = zip(keywords.keys or (), keywords.children, strict=True)
        arguments = [*map(self._show, positional.children), *(f"{key}={self._show(tree)}" for key, tree in named)]
        lines = [f"{name}({', '.join(arguments)})", f"  -> {self._show(self.result)}"]
        condition = all_of(*(check.condition for check in self.checks))
        condition = plain(condition) if len(self.checks) <= _MOST_SIMPLIFIED else condition
        parts = condition.parts if isinstance(condition, Junction) and condition.needs_all else [condition]
        lines += [f"  where {part}" for part in parts if part is not True]
        mutations = (one for one in self.mutations if one.source.kind is not Stateful)
        lines += [f"  {one.kind} {self._target(one.target)} <- {self._show(one.source)}" for one in mutations]
        return ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)

    def _target(self, leaf: Leaf) -> str:
        if leaf.kind == "weight":
            return self.graph.weights[leaf.which].name or "a buffer"
        if leaf.kind == "input" and leaf.which in self.input_order:
            return str(self.graph.inputs[self.input_order.index(leaf.which)].name)
        return str(leaf.detail) if leaf.kind == "state" else f"{leaf.kind} {leaf.which}[{leaf.detail!r}]"

    def _show(self, tree: Tree) -> str:
        graph = self.graph
        if isinstance(tree, Constant):
            return f"a {tree.kind.__name__}" if tree.is_object else repr(tree.value)
        if tree.kind is Made:
            return "a new object"
        if tree.kind is Stateful:
            return "a state"
        if isinstance(tree, Node):
            shown = list(map(self._show, tree.children))
            if tree.kind in (Shared, Tagged):
                return shown[0]
            if tree.kind is View:
                return f"{shown[0]}.{tree.option}({', '.join(shown[1:])})"
            items = shown[: len(shown) - len(tree.names)]
            if tree.keys is None and (items or not tree.names):
                return ("[{}]" if getattr(tree.kind, "base", tree.kind) is list else "({})").format(", ".join(items))
            named = zip(tree.keys or tree.names, shown, strict=False)
            return f"{{{', '.join(f'{name}: {item}' for name, item in named)}}}"
        kind, which, _ = tree
        if kind == "input" and which in self.input_order:
            at = self.input_order.index(which)
            value, own = graph.inputs[at], graph.symbols[sum(len(x.sizes) for x in graph.inputs[:at]) :]
            sizes = ("?" if size is free else str(size) for size, free in zip(value.sizes, own, strict=False))
            return f"{value.dtype}[{', '.join(sizes)}]"
        if kind == "number":
            return "float" if graph.numbers[self.number_order.index(which)].is_float else "int"
        if kind == "output":
            return f"{graph.outputs[which].dtype}[{', '.join(map(str, graph.outputs[which].sizes))}]"
        return _IN_WORDS.get(kind) or str(which)
