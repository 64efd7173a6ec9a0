"""The tracer: a dispatch key that records primitives in a graph instead of running them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from anyshape import dispatch
from anyshape.containers import map_leaves
from anyshape.dispatch import Key, Operator, adjust_keys, register_fallback
from anyshape.errors import UnsupportedError
from anyshape.graph.aliases import Alias, Storage
from anyshape.graph.ir import Graph, Node, Value
from anyshape.ops import PRIMITIVES, Primitive
from anyshape.ops.opaque import Opaque, tensors_returned
from anyshape.ops.writes import overwrite
from anyshape.shapes import Real, ShapeEnvironment, SymFloat
from anyshape.shapes.arguments import map_sizes
from anyshape.source import SourceLine, user_line
from anyshape.tensor import DType, Tensor, TensorType

_TRACED_KEYS = Key.CPU.bit | Key.Tracer.bit
_COMPOSITES = (dispatch.Alias.CompositeImplicitAutograd, dispatch.Alias.CompositeExplicitAutograd)
_current: ContextVar[Tracer | None] = ContextVar("anyshape_tracer", default=None)


class _Record(NamedTuple):
    tracer: Tracer
    alias: Alias


class Tracer:
    def __init__(self, environment: ShapeEnvironment | None = None, graph: Graph | None = None) -> None:
        self.environment = environment or ShapeEnvironment()
        self.graph = graph or Graph()
        self.weight_sources: list[Any] = []  # The user's objects behind `graph.weights`.
        self.line: SourceLine | None = None  # Stands in for the running line.
        self._lifted: dict[Hashable, Tensor] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self.environment.active(), adjust_keys(include=Key.Tracer.bit):
                yield
        finally:
            _current.reset(token)

    def add_input(self, name: str, dtype: DType, example_shape: Sequence[int]) -> Tensor:
        sizes = tuple(self.environment.new_size(f"{name}.shape[{axis}]", n) for axis, n in enumerate(example_shape))
        self.graph.symbols += sizes
        self.graph.inputs.append(Value(TensorType(sizes, dtype), name=name))
        return self.tensor_of(self.graph.inputs[-1], owner=f"the argument {name}")

    def add_weight(self, source: Any, kind: TensorType, key: Hashable, is_volatile: bool = False) -> Tensor:
        """A tensor that the code reads without being passed it. `key` tells when it has been seen before."""
        if key not in self._lifted:
            value = Value(kind)
            self.graph.weights.append(value)
            self.weight_sources.append(source)
            if is_volatile:
                self.graph.volatile.add(value)
            self._lifted[key] = self.tensor_of(value, owner="a tensor that was made outside the compiled code")
        return self._lifted[key]

    def tensor_of(self, value: Value, owner: str | None = None) -> Tensor:
        return self._tensor(value.type, Alias(Storage(value, owner)))

    def value_of(self, tensor: Tensor) -> Value:
        return self._alias_of(tensor).read(self.emit)

    def emit(self, primitive: Primitive, args: tuple[Any, ...], kind: TensorType) -> Value:
        return self._append(primitive, args, kind).result

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        """Respells every size by what the whole trace learned."""
        respell = partial(map_sizes, replace=self.environment.simplify)
        graph = self.graph
        graph.outputs = [self.value_of(output) for output in outputs]
        graph.facts = tuple(self.environment.facts)
        for node in graph.nodes:
            node.args = respell(node.args)
        for value in [*graph.inputs, *(result for node in graph.nodes for result in node.results)]:
            value.sizes = respell(value.sizes)
        return graph

    def record(self, primitive: Primitive, arguments: list[Any]) -> Tensor | None:
        args = self._values(tuple(arguments))
        kind = primitive.shape(*args)
        if kind is None:
            self._append(primitive, args)
            return None
        kind = TensorType(tuple(map(self.environment.simplify, kind.sizes)), kind.dtype)
        node = self._append(primitive, args, kind)
        if primitive.aliases == "never":
            return self.tensor_of(node.result)
        view = self._tensor(kind, self._alias_of(arguments[0]).viewed_by(node))
        return primitive.as_view(view, *arguments) if primitive.aliases == "always" else view

    def record_opaque(self, primitive: Opaque, arguments: list[Any]) -> Any:
        returned = primitive.results_without_data(arguments)
        kinds = [TensorType(x.sizes, x.dtype) for x in tensors_returned(returned)]
        results = iter(self._append(primitive, self._values(tuple(arguments)), *kinds).results)
        return map_leaves(returned, lambda x: None if x is None else self.tensor_of(next(results)))

    def record_write(self, target: Tensor, source: Tensor) -> Tensor:
        self._alias_of(target).write(self.value_of(source), self.emit)
        target._memory.writes += 1
        return target

    def _append(self, primitive: Primitive, args: tuple[Any, ...], *kinds: TensorType) -> Node:
        self.graph.nodes.append(Node(primitive, args, *kinds, at=self.line or user_line()))
        return self.graph.nodes[-1]

    def _tensor(self, kind: TensorType, alias: Alias) -> Tensor:
        return Tensor._without_data(kind, _TRACED_KEYS, _Record(self, alias))

    def _values(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._values, argument))
        if isinstance(argument, SymFloat):
            return Real(argument.bits)
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def _alias_of(self, tensor: Tensor) -> Alias:
        if tensor._traced is None:
            # An array becomes a new Tensor at each use, so a weight is known by its memory.
            array = tensor.numpy()
            key = (array.ctypes.data, array.shape, array.strides, array.dtype)
            tensor = self.add_weight(tensor, TensorType(tensor.sizes, tensor.dtype), key, tensor._memory.is_foreign)
        if tensor._traced.tracer is not self:
            raise escaped_tensor()
        return tensor._traced.alias


def current_tracer() -> Tracer | None:
    return _current.get()


def escaped_tensor() -> UnsupportedError:
    return UnsupportedError(
        "this tensor was made while a function was traced, and has no data outside that trace",
        fix="return it from the compiled function instead of storing it",
    )


def _trace(operator: Operator, keys: int, arguments: list[Any]) -> Any:
    tracer = _current.get()
    if tracer is None:
        raise escaped_tensor()
    if operator is overwrite:
        return tracer.record_write(*arguments)
    if operator in PRIMITIVES:
        return tracer.record(PRIMITIVES[operator], arguments)
    if operator.has_kernel(Key.CPU) and not any(map(operator.has_kernel, _COMPOSITES)):
        return tracer.record_opaque(Opaque(operator), arguments)
    # The empty key set selects the composite kernel, which fuses, over a CPU kernel beside it.
    return operator.redispatch(0 if operator.has_kernel(Key.CPU) else keys, Key.Tracer, arguments)


register_fallback(Key.Tracer, _trace)
