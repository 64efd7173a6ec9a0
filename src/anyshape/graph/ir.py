"""The graph: pure nodes over values that have sizes and a dtype, but no strides and no memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from anyshape.introspect.frames import SourceLine
from anyshape.ops import Pattern, Primitive
from anyshape.ops.branches import BranchStart
from anyshape.ops.loops import LoopEnd, LoopStart
from anyshape.shapes import BindingPoint, Condition, Symbol, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.tensor import DType, Sizes, TensorType
from anyshape.tensor.options import CPU


class Value:
    __slots__ = ("dtype", "name", "node", "sizes")

    def __init__(self, kind: TensorType, node: Node | None = None, name: str | None = None) -> None:
        self.sizes: Sizes = kind.sizes
        self.dtype: DType = kind.dtype
        self.node = node
        self.name = name

    @property
    def type(self) -> TensorType:
        return TensorType(self.sizes, self.dtype)


class Node:
    """`args` follow the primitive's schema, with values in place of tensors. It may bind symbols, at a checkpoint."""

    __slots__ = ("args", "at", "binding_point", "primitive", "results")

    def __init__(
        self,
        primitive: Primitive,
        args: tuple[Any, ...],
        *kinds: TensorType,
        at: SourceLine | None,
        binding_point: BindingPoint | None = None,
    ) -> None:
        self.binding_point = binding_point
        self.primitive = primitive
        self.args = args
        self.results = tuple(Value(kind, self) for kind in kinds)
        self.at = at

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def operands(self) -> list[Value]:
        return _values_in(self.args)

    @property
    def symbols(self) -> frozenset[Symbol]:
        """Those in its arguments and in the sizes of its results."""
        return symbols_of(*sizes_in((self.args, *(result.sizes for result in self.results))))

    @property
    def has_effect(self) -> bool:
        return self.primitive.pattern in (Pattern.CHECK, Pattern.OPAQUE, Pattern.READ, Pattern.LOOP)

    @property
    def change_of_depth(self) -> int:
        """One if it opens a loop or a branch, and minus one if it closes one."""
        return isinstance(self.primitive, LoopStart) - isinstance(self.primitive, LoopEnd)


@dataclass(eq=False)
class Graph:
    # One for each axis of each input, in order, and then the numbers. The inputs' own types show what was learned.
    symbols: tuple[Symbol, ...] = ()
    inputs: list[Value] = field(default_factory=list)
    weights: list[Value] = field(default_factory=list)
    # Weights whose changes cannot be seen. Nothing may be prepared from them.
    unfoldable: set[Value] = field(default_factory=set)
    # What shape rules relied on. Whoever runs the graph checks these first.
    facts: tuple[Condition, ...] = ()
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # Likely values, which may steer the choice of code. The code is right for any value.
    hints: dict[Symbol, int] = field(default_factory=dict)
    outputs_in_place: int = 0  # The last outputs are overlays on inputs, and are written into those inputs' memory.
    remarks: tuple[str, ...] = ()  # What the passes have to say in a report.
    made_by: str = "tracing"
    device: str = CPU  # Where all of it runs. Tensors that live on the host are copied to a GPU and back.

    @property
    def is_on_gpu(self) -> bool:
        return self.device != CPU

    def __str__(self) -> str:
        from anyshape.graph.printer import format_graph

        return format_graph(self)

    @property
    def inner_symbols(self) -> tuple[Symbol, ...]:
        """Those that are bound in mid-program."""
        return tuple(symbol for node in self.nodes if node.binding_point for symbol in node.binding_point.symbols)

    @property
    def numbers(self) -> tuple[Symbol, ...]:
        """The symbols of the arguments that are Python numbers."""
        return self.symbols[sum(len(value.sizes) for value in self.inputs) :]

    @property
    def calls_python(self) -> bool:
        return any(node.primitive.pattern is Pattern.OPAQUE for node in self.nodes)

    def read_counts(self) -> Counter[Value]:
        """Being an output counts as a read."""
        return Counter([*self.outputs, *(operand for node in self.nodes for operand in node.operands)])

    def branches(self) -> dict[Node, Node | None]:
        """For each node, the start of the innermost branch of `cond` around it. No work may leave its branch."""
        found: dict[Node, Node | None] = {}
        around: list[Node | None] = [None]  # One for each open loop.
        for node in self.nodes:
            found[node] = around[-1]
            if isinstance(node.primitive, LoopStart):
                around.append(node if isinstance(node.primitive, BranchStart) else around[-1])
            elif isinstance(node.primitive, LoopEnd):
                around.pop()
        return found

    def fingerprint(self) -> Hashable:
        """Equal for graphs that compute the same thing in the same way, whatever lines they came from."""
        values = [*self.inputs, *self.weights, *(result for node in self.nodes for result in node.results)]
        number = {value: position for position, value in enumerate(values)}.__getitem__
        return (
            self.device,
            self.symbols,
            self.facts,
            len(self.inputs),
            tuple((value.type, value in self.unfoldable) for value in values),
            tuple((node.primitive, argument_key(node.args, number)) for node in self.nodes),
            tuple(_binding_point_key(node.binding_point) for node in self.nodes if node.binding_point),
            frozenset(self.hints.items()),
            tuple(map(number, self.outputs)),
        )


def _binding_point_key(binding_point: BindingPoint) -> Hashable:
    checks = (
        (check.condition, check.error_template and check.error_template.template) for check in binding_point.checks
    )
    return *binding_point.symbols, *checks


def map_values(argument: Any, replace: Callable[[Value], Any]) -> Any:
    if isinstance(argument, tuple):
        return tuple(map_values(item, replace) for item in argument)
    return replace(argument) if isinstance(argument, Value) else argument


def argument_key(argument: Any, identify: Callable[[Value], Hashable]) -> Hashable:
    """Tells apart what `==` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(argument, tuple):
        return tuple(argument_key(item, identify) for item in argument)
    if isinstance(argument, Value):
        return Value, identify(argument)
    return ("number", repr(argument)) if type(argument) in (bool, float) else argument


def _values_in(arguments: tuple[Any, ...]) -> list[Value]:
    found = []
    for argument in arguments:
        if isinstance(argument, Value):
            found.append(argument)
        elif isinstance(argument, tuple):
            found += _values_in(argument)
    return found
