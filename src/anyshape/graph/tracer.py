"""The tracer: it records primitives in a graph instead of running them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from anyshape.dispatch import Key, adjust_keys
from anyshape.errors import UnsupportedError
from anyshape.graph.aliases import Alias, Commit, Storage
from anyshape.graph.dim_orders import DimOrders
from anyshape.graph.flow import Flow
from anyshape.graph.interpreter import Interpreter
from anyshape.graph.ir import Graph, Node, Value, argument_key
from anyshape.graph.view_checks import KnownLayouts
from anyshape.introspect.frames import SourceLine, user_line
from anyshape.ops import Pattern, Primitive
from anyshape.ops.placement import chosen_device
from anyshape.shapes import BindingPoint, Real, ShapeEnvironment, Size, Symbol, SymFloat, symbol
from anyshape.shapes.arguments import map_sizes
from anyshape.shapes.hints import hinting, simplified_hints
from anyshape.tensor import DType, Tensor, TensorType
from anyshape.tensor.core import GPU_KEYS
from anyshape.tensor.modes import is_grad_enabled
from anyshape.tensor.options import CPU

T = TypeVar("T")

_TRACED_KEYS = Key.CPU.bit | Key.Tracer.bit
_BODY, _LET_OUT = "a step of scan or a branch of cond", "return it from there"
_current: ContextVar[Tracer | None] = ContextVar("anyshape_tracer", default=None)


class TracedCall(Protocol):
    """The real call behind a trace, and what earlier calls have taught."""

    def with_data(self, action: Callable[[Interpreter], T], is_ahead: bool = False) -> T:
        """Runs outside the trace, with an interpreter that has run the graph so far, unless the caller is ahead."""

    def label(self, result: Hashable, sizes: Sequence[Size]) -> None:
        """Applies the shape policy to the sizes of an opaque result."""

    def likely_value(self) -> int | None:
        """Returns a hint for the number that the running line reads from a tensor."""


class _Record(NamedTuple):
    tracer: Tracer
    alias: Alias
    loop: Node | None


class Numbering:
    """Finds the values of a growing graph that are certain to be equal, so that equal counts get one symbol."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._done = 0
        self._first: dict[Value, Value] = {}
        self._seen: dict[Hashable, tuple[Value, ...]] = {}

    def first_equal(self, value: Value) -> Value:
        for node in self._graph.nodes[self._done :]:
            if not node.has_effect:
                key = node.primitive, argument_key(node.args, lambda operand: self._first.get(operand, operand))
                self._first.update(zip(node.results, self._seen.setdefault(key, node.results), strict=True))
        self._done = len(self._graph.nodes)
        return self._first.get(value, value)


class Tracer:
    def __init__(
        self, environment: ShapeEnvironment | None = None, graph: Graph | None = None, knows_strides: bool = False
    ) -> None:
        """With `knows_strides`, every input is promised to be row-major, and reshapes share memory as eager's do."""
        self.environment = environment or ShapeEnvironment()
        self.graph = graph or Graph()
        self.knows_strides = knows_strides
        self.weight_sources: list[Any] = []  # The user's objects behind `graph.weights`.
        self.commits: list[Commit] = []  # `finish` sets them. Their values follow the graph's own outputs.
        self.line: SourceLine | None = None  # If set, new nodes get this line and not the running one.
        self.call: TracedCall | None = None
        self.speculates = True  # If not, Python may branch only on values that follow from weights and sizes.
        self.loops: list[Node] = []  # The start nodes of the loops and branches that are open.
        self.ended_symbols: set[Symbol] = set()  # These had a value only inside a loop that has closed.
        self.numbering = Numbering(self.graph)
        self.numbers_read: dict[Hashable, tuple[Node | None, list[Symbol]]] = {}
        self.seed: Tensor | None = None  # The last input, once the code has drawn random numbers.
        self.seed_kind: type | None = None  # The class of tensor whose library gives the seed.
        self.is_seeded = False  # Whether the code has given the generator a seed of its own.
        self.draws = 0
        self.flow = Flow()
        self.dim_orders, self.layouts = DimOrders(), KnownLayouts()
        self.untracked_views: set[Alias] = set()  # They were made under `no_grad`, of tensors that require grad.
        self._numbers: list[Symbol] = []
        self._lifted: dict[Hashable, Tensor] = {}
        self._owned: list[Storage] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self.environment.active(), hinting(self.graph.hints), adjust_keys(include=Key.Tracer.bit):
                yield
        finally:
            _current.reset(token)

    def close(self) -> None:
        """Lets go of the real tensors, since a tracer and its own tensors form cycles."""
        self.weight_sources, self.call = [], None

    @property
    def loop(self) -> Node | None:
        return self.loops[-1] if self.loops else None

    @property
    def written(self) -> list[Value | None]:
        """The arguments and the weights that the code has written to so far."""
        return [storage.owner for storage in self._owned if storage.written]

    def run_on(self, device: str) -> None:
        """One tensor on a GPU takes the whole program there."""
        if device != CPU and self.graph.device not in (CPU, device):
            raise UnsupportedError(
                f"one compiled function cannot use both {self.graph.device} and {device}",
                fix="compile the part for each GPU by itself",
            )
        self.graph.device = self.graph.device if device == CPU else device

    def add_input(self, name: str, dtype: DType, examples: Sequence[int | str]) -> Tensor:
        """For an axis that is to be unbacked, give what it stands for in place of its size."""
        sizes = tuple(self.environment.new_symbol(symbol(f"{name}.shape[{i}]"), n) for i, n in enumerate(examples))
        self.graph.symbols += sizes
        self.graph.inputs.append(Value(TensorType(sizes, dtype), name=name))
        return self._owned_tensor(self.graph.inputs[-1], is_row_major=True)

    def add_number(self, wanted: Symbol, example: int | str) -> Symbol:
        self._numbers.append(self.environment.new_symbol(wanted, example))
        return self._numbers[-1]

    def add_weight(
        self, source: Any, kind: TensorType, key: Hashable, is_unfoldable: bool, is_row_major: bool
    ) -> Tensor:
        """Lifts a tensor that the code reads without being passed it. `key` tells whether it was seen before."""
        if key not in self._lifted:
            value = Value(kind)
            self.graph.weights.append(value)
            self.weight_sources.append(source)
            if is_unfoldable:
                self.graph.unfoldable.add(value)
            self._lifted[key] = self._owned_tensor(value, is_row_major)
            if is_row_major:
                self.layouts.note_row_major(self.alias_of(self._lifted[key]))
        return self._lifted[key]

    def tensor_of(self, value: Value, is_row_major: bool = False) -> Tensor:
        return self._tensor(value.type, Alias(Storage(value, None, is_row_major, self.loop)), self.loop)

    def tensor_for(self, alias: Alias) -> Tensor:
        return self._tensor(alias.read(self.emit, self.loops).type, alias, self.loop)

    def weight_aliases(self) -> Iterator[tuple[Any, Alias]]:
        return zip(self.weight_sources, map(self.alias_of, self._lifted.values()), strict=True)

    def value_of(self, tensor: Tensor) -> Value:
        return self.alias_of(tensor).read(self.emit, self.loops)

    def values(self, argument: Any) -> Any:
        """Returns an operator's arguments as a node holds them, with values in place of tensors."""
        if isinstance(argument, tuple | list):
            return tuple(map(self.values, argument))
        if isinstance(argument, SymFloat):
            return Real(argument.bits)
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def emit(self, primitive: Primitive, args: tuple[Any, ...], kind: TensorType) -> Value:
        return self.append(primitive, args, kind).result

    def append(
        self, primitive: Primitive, args: tuple[Any, ...], *kinds: TensorType, binding_point: BindingPoint | None = None
    ) -> Node:
        self.graph.nodes.append(Node(primitive, args, *kinds, at=self.line or user_line(), binding_point=binding_point))
        if self.ended_symbols:
            self.refuse_ended(self.graph.nodes[-1].symbols)
        return self.graph.nodes[-1]

    def refuse_ended(self, symbols: frozenset[Symbol]) -> None:
        if not self.ended_symbols.isdisjoint(symbols):
            raise UnsupportedError(f"this number was found in {_BODY}", fix=_LET_OUT)

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        """Ends the trace and returns its graph, with every size simplified by all that the trace learned."""
        if self.loop:
            raise UnsupportedError(f"an error that {_BODY} raises cannot be caught in compiled code", at=self.loop.at)
        respell = partial(map_sizes, replace=self.environment.simplify)
        graph, written = self.graph, [storage for storage in self._owned if storage.written]
        graph.outputs = [self.value_of(output) for output in outputs]
        self.commits = [commit for storage in written for commit in storage.commits(self.emit)]
        graph.outputs += [commit.value for commit in self.commits]
        graph.unfoldable.update(weight for weight in graph.weights if any(s.owner is weight for s in written))
        graph.symbols += tuple(self._numbers)
        graph.facts, graph.hints = tuple(self.environment.facts), simplified_hints(graph.hints)
        for node in graph.nodes:
            node.args = respell(node.args)
        for value in [*graph.inputs, *(result for node in graph.nodes for result in node.results)]:
            value.sizes = respell(value.sizes)
        return graph

    def record(self, primitive: Primitive, arguments: list[Any]) -> Tensor | None:
        args = self.values(arguments)
        kind = primitive.shape(*args)
        if kind is None:
            self.append(primitive, args)
            return None
        kind = TensorType(tuple(map(self.environment.simplify, kind.sizes)), kind.dtype)
        node = self.append(primitive, args, kind)
        if primitive.aliases == "never":
            return self.tensor_of(node.result, self.knows_strides and self._gives_row_major(primitive, arguments))
        source = self.alias_of(arguments[0])
        alias = source.viewed_by(node, self.knows_strides, self.loop)
        view = self._tensor(kind, alias, self.loop)
        return primitive.as_view(view, *arguments) if alias.storage is source.storage else view

    def record_write(self, target: Tensor, source: Tensor) -> Tensor:
        alias = self.alias_of(target)
        if alias.storage.loop is not self.loop:
            raise UnsupportedError(
                f"{_BODY} cannot write to what it is given, or to a tensor from outside it",
                fix="write to a clone() of it, and carry or return that",
            )
        alias.write(self.value_of(source), self.emit)
        alias.storage.records_grad |= is_grad_enabled() and source.requires_grad
        target._memory.writes += 1
        return target

    def alias_of(self, tensor: Tensor) -> Alias:
        if resident := tensor._resident:
            self.run_on(tensor.device)
            place, kind = (resident.address, resident.shape, resident.strides), TensorType(tensor.sizes, tensor.dtype)
            tensor = self.add_weight(tensor, kind, (place, kind), tensor._memory.is_foreign, resident.is_row_major)
        elif tensor._traced is None:
            # An array becomes a new Tensor at each use, so a weight is known by its memory.
            array = tensor.numpy()
            key = array.ctypes.data, array.shape, array.strides, array.dtype
            kind = TensorType(array.shape, tensor.dtype)
            tensor = self.add_weight(tensor, kind, key, tensor._memory.is_foreign, array.flags.c_contiguous)
        tracer, alias, loop = tensor._traced
        if tracer is not self:
            raise escaped_tensor()
        if loop is not None and loop not in self.loops:
            raise UnsupportedError(f"this tensor was made in {_BODY}", fix=_LET_OUT)
        return alias

    def _gives_row_major(self, primitive: Primitive, arguments: list[Any]) -> bool:
        operands = (x for argument in arguments for x in (argument if isinstance(argument, tuple) else [argument]))
        aliases = (self.alias_of(x) for x in operands if isinstance(x, Tensor))
        return primitive.pattern is Pattern.MATMUL or all(alias.keeps_order for alias in aliases)

    def _owned_tensor(self, value: Value, is_row_major: bool) -> Tensor:
        self._owned.append(Storage(value, value, is_row_major))
        return self._tensor(value.type, Alias(self._owned[-1]), None)

    def _tensor(self, kind: TensorType, alias: Alias, loop: Node | None) -> Tensor:
        return self.placed(Tensor._without_data(kind, _TRACED_KEYS, _Record(self, alias, loop)), chosen_device() or CPU)

    def placed(self, fresh: Tensor, device: str) -> Tensor:
        """Gives a tensor that was just made the keys of its device."""
        if device != CPU:
            self.run_on(device)
            fresh._keys = GPU_KEYS | Key.Tracer.bit
        return fresh


current_tracer = _current.get


def running_tracer() -> Tracer:
    """Returns the current tracer, for code that runs only inside a trace."""
    tracer = _current.get()
    assert tracer is not None
    return tracer


def escaped_tensor() -> UnsupportedError:
    return UnsupportedError(
        "this tensor was made while a function was traced, and has no data outside that trace",
        fix="return it from the compiled function instead of storing it",
    )
