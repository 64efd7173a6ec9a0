"""The graph: pure nodes over values that have sizes and a dtype, but no strides and no memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from anyshape.introspect.frames import SourceLine
from anyshape.ops import Pattern, Primitive
from anyshape.ops.branches import BranchStart
from anyshape.ops.loops import LoopEnd, LoopStart
from anyshape.shapes import BindingPoint, Condition, Symbol, le, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.wording import plain
from anyshape.tensor import DType, Sizes, TensorType
from anyshape.tensor.options import CPU

_COMMENT_COLUMN = 88
_WITH_EFFECT = Pattern.CHECK, Pattern.OPAQUE, Pattern.READ, Pattern.LOOP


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
    """A call of a primitive. `args` follow its schema, with values for tensors. A node may bind new symbols."""

    __slots__ = ("args", "at", "binding_point", "operands", "primitive", "results")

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
        self.operands = _values_in(args)  # The list is shared, so it must not be changed.
        self.results = tuple(Value(kind, self) for kind in kinds)
        self.at = at

    def arg(self, name: str) -> Any:
        """Returns the argument that has this name in the primitive's schema."""
        return self.args[_position_of(self.primitive, name)]

    def args_named(self, *names: str) -> tuple[Any, ...]:
        return tuple(map(self.arg, names))

    @property
    def source(self) -> Value:
        """The first argument, for code that treats alike every view, or every primitive of one pattern."""
        return self.args[0]

    @property
    def options(self) -> tuple[Any, ...]:
        """The arguments after `source`, for code that only hands them back to the primitive."""
        return self.args[1:]

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols in the node's arguments and in the sizes of its results."""
        return symbols_of(*sizes_in((self.args, *(result.sizes for result in self.results))))

    @property
    def has_effect(self) -> bool:
        return self.primitive.pattern in _WITH_EFFECT

    @property
    def change_of_depth(self) -> int:
        """This is 1 if the node opens a loop or a branch, -1 if it closes one, and otherwise 0."""
        return isinstance(self.primitive, LoopStart) - isinstance(self.primitive, LoopEnd)


@cache
def _position_of(primitive: Primitive, name: str) -> int:
    return {argument.name: at for at, argument in enumerate(primitive.operator.schema.arguments)}[name]


@dataclass(eq=False)
class Graph:
    # There is a symbol for each input's axes in order, then for each number. The inputs' types show what was learned.
    symbols: tuple[Symbol, ...] = ()
    inputs: list[Value] = field(default_factory=list)
    weights: list[Value] = field(default_factory=list)
    # Weights whose changes cannot be seen. Nothing may be constant-folded or prepacked from them.
    unfoldable: set[Value] = field(default_factory=set)
    # The conditions that shape rules relied on. Whoever runs the graph checks these first.
    facts: tuple[Condition, ...] = ()
    inherited_facts: tuple[Condition, ...] = ()  # Others test these: a backward's forward, or a file's safeguards.
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # Likely values, which may steer the choice of code. The code is right for any value.
    hints: dict[Symbol, int] = field(default_factory=dict)
    outputs_in_place: int = 0  # This many last outputs are `SliceScatter`s on inputs, written into those inputs.
    remarks: tuple[str, ...] = ()  # What the passes have to say in a report.
    made_by: str = "tracing"
    device: str = CPU  # Where all of it runs. Tensors that live on the host are copied to a GPU and back.

    @property
    def is_on_gpu(self) -> bool:
        return self.device != CPU

    def __str__(self) -> str:
        return "\n".join(f"{text:<{_COMMENT_COLUMN}}  # {at.short}" if at else text for text, at in graph_lines(self))

    @property
    def inner_symbols(self) -> tuple[Symbol, ...]:
        """The symbols that get their values in mid-program, at a binding point."""
        return tuple(symbol for node in self.nodes if node.binding_point for symbol in node.binding_point.symbols)

    @property
    def numbers(self) -> tuple[Symbol, ...]:
        """The symbols of the arguments that are Python numbers."""
        return self.symbols[sum(len(value.sizes) for value in self.inputs) :]

    @property
    def calls_python(self) -> bool:
        return any(node.primitive.pattern is Pattern.OPAQUE for node in self.nodes)

    def values(self) -> list[Value]:
        """Returns the inputs, the weights, and then each node's results."""
        return [*self.inputs, *self.weights, *(result for node in self.nodes for result in node.results)]

    def conditions(self) -> tuple[Condition, ...]:
        """Returns every condition on sizes that a node may rely on, including those that are tested in mid-program."""
        found = [*self.facts, *self.inherited_facts]
        for node in self.nodes:
            if node.binding_point:
                found += (check.condition for check in node.binding_point.checks)
                if node.primitive.pattern is Pattern.READ and (most := node.arg("most")) is not None:
                    found += (le(number, most) for number in node.binding_point.symbols)
        return tuple(found)

    def from_arguments(self) -> set[object]:
        """Returns the values and the symbols that depend on the elements of an argument."""
        found: set[object] = set(self.inputs)
        for node in self.nodes:
            if node.primitive.pattern is Pattern.OPAQUE or not found.isdisjoint((*node.operands, *node.symbols)):
                found.update(node.results, node.binding_point.symbols if node.binding_point else ())
        return found

    def read_counts(self) -> Counter[Value]:
        """Counts the reads of each value. Being an output counts as a read."""
        return Counter([*self.outputs, *(operand for node in self.nodes for operand in node.operands)])

    def branches(self) -> dict[Node, Node | None]:
        """Maps each node to the start of the innermost `cond` branch around it. No work may leave its branch."""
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
        """Returns a key that is equal for graphs that compute in the same way, whatever lines they came from."""
        values = self.values()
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


def graph_lines(graph: Graph) -> list[tuple[str, SourceLine | None]]:
    """Returns the graph as lines that read like Python, each with the user's line that it came from."""
    names = {value: value.name or f"input{i}" for i, value in enumerate(graph.inputs)}
    names |= {value: value.name or f"weight{i}" for i, value in enumerate(graph.weights)}

    def show(argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"[{', '.join(map(show, argument))}]"
        if isinstance(argument, DType):
            return argument.short
        return names[argument] if isinstance(argument, Value) else repr(argument)

    def declare(value: Value) -> str:
        return f"{names[value]}: {value.type}"

    lines: list[tuple[str, SourceLine | None]] = [(f"require({plain(fact)})", None) for fact in graph.facts]
    lines += [(declare(weight), None) for weight in graph.weights]
    depth = 0
    for position, node in enumerate(graph.nodes):
        names |= {result: f"v{position}" + (f"_{i}" if i else "") for i, result in enumerate(node.results)}
        line = f"{node.primitive}({', '.join(map(show, node.args))})"
        binding_point = node.binding_point or BindingPoint()
        if bound := ", ".join([*map(str, binding_point.symbols), *map(declare, node.results)]):
            line = f"for {bound} in {line}:" if isinstance(node.primitive, LoopStart) else f"{bound} = {line}"
        lines.append(("    " * depth + line, node.at))
        depth += node.change_of_depth
        for check in binding_point.checks:
            line = f"{'require' if check.error_template else 'guard'}({plain(check.condition)})"
            lines.append(("    " * depth + line, check.at))
    lines.append((f"return {', '.join(map(show, graph.outputs))}".rstrip(), None))
    numbers = graph.numbers
    parameters = [*map(declare, graph.inputs), *(f"{n}: {'float' if n.is_float else 'int'}" for n in numbers)]
    header = [f"# after {graph.made_by}", f"def program({', '.join(parameters)}):"]
    return [*((line, None) for line in header), *((f"    {line}", at) for line, at in lines)]


def _binding_point_key(binding_point: BindingPoint) -> Hashable:
    checks = ((one.condition, one.error_template and one.error_template.template) for one in binding_point.checks)
    return *binding_point.symbols, *checks


def map_values(argument: Any, replace: Callable[[Value], Any]) -> Any:
    if isinstance(argument, tuple):
        return tuple([item if type(item) is int else map_values(item, replace) for item in argument])
    return replace(argument) if isinstance(argument, Value) else argument


def argument_key(argument: Any, identify: Callable[[Value], Hashable]) -> Hashable:
    """Returns a hashable key for an argument. It tells apart what `==` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(argument, tuple):
        return tuple([item if type(item) is int else argument_key(item, identify) for item in argument])
    if isinstance(argument, Value):
        return Value, identify(argument)
    return ("number", repr(argument)) if type(argument) in (bool, float) else argument


def _values_in(arguments: tuple[Any, ...]) -> list[Value]:
    found = []
    for argument in arguments:
        if type(argument) is Value:
            found.append(argument)
        elif isinstance(argument, tuple):
            found += _values_in(argument)
    return found
