"""A recipe for what a traced function returned, to be followed with each call's own tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from anyshape.call.library import Frontend, frontend_of, frontends
from anyshape.capture.state.sources import Attribute
from anyshape.errors import UnsupportedError
from anyshape.jit.records import is_plain_object
from anyshape.shapes import Size, Symbol, Symbolic
from anyshape.shapes.arguments import sizes_in
from anyshape.support.pytree import Assemble, assembler, is_container, parts_of
from anyshape.tensor import DType, Tensor


class Call(NamedTuple):
    outputs: Sequence[Any]
    arguments: Sequence[Any]
    sizes: Callable[[], Mapping[Symbol, int]]
    records: Sequence[Any]  # Their nodes.


class Fixed(NamedTuple):
    """`make` gives the value itself, or a copy of one that a caller may write to."""

    value: Any
    make: Callable[[Any], Any] = lambda value: value

    def __call__(self, call: Call) -> Any:
        return self.make(self.value)


class FromArguments(NamedTuple):
    position: int

    def __call__(self, call: Call) -> Any:
        return call.arguments[self.position]


class FromRecords(NamedTuple):
    position: int

    def __call__(self, call: Call) -> Any:
        return call.records[self.position]


class FromOutputs(NamedTuple):
    position: int
    present: Callable[[Any], Any] | None

    def __call__(self, call: Call) -> Any:
        return self.present(call.outputs[self.position]) if self.present else call.outputs[self.position]


class FromSizes(NamedTuple):
    number: Symbolic

    def __call__(self, call: Call) -> Any:
        return self.number.value_at(call.sizes())


class Assembled(NamedTuple):
    kind: type
    parts: Mapping[tuple[bool, Any], Recipe]  # Keyed as by `parts_of`.
    assemble: Assemble

    def __call__(self, call: Call) -> Any:
        return self.assemble([recipe(call) for recipe in self.parts.values()])


Recipe: TypeAlias = Fixed | FromArguments | FromRecords | FromOutputs | FromSizes | Assembled


class Output(NamedTuple):
    frontend: Frontend
    needs_grad: bool
    dtype: DType
    device: str


class RecipeWriter:
    def __init__(self, inputs: Mapping[int, Any], records: Mapping[int, int], existing: Container[int]) -> None:
        """`inputs` are the arguments' proxies by position, and `records` the positions of nodes by their ids.

        `existing` are the ids of what else was there before.
        """
        self.outputs: list[Output] = []
        self.tensors: list[Tensor] = []
        self._proxies: list[object] = []  # Keeps their ids taken.
        self.sizes: list[Size] = []
        self.traced_parts = 0  # How many tensors and sizes the recipes so far take from a call.
        self._inputs = {id(proxy): position for position, proxy in inputs.items()}
        self._records, self._existing = records, existing
        self._positions: dict[int, int] = {}
        self._open: set[int] = set()

    def recipe(self, value: Any) -> Recipe:
        if traced := self._traced(value):
            self.traced_parts += 1
            return traced
        if id(value) in self._existing or isinstance(value, type | ModuleType):
            return Fixed(value)
        # These were made while tracing, and a caller may write to them.
        if frontend_of(type(value)):
            return Fixed(value, copy.deepcopy)
        if isinstance(value, set | bytearray):
            if any(map(self._traced, value)):
                raise UnsupportedError("a compiled function cannot return a set of tensors", fix="return a list")
            return Fixed(value, copy.copy)
        if id(value) in self._open:
            raise UnsupportedError(f"the result holds a {type(value).__name__} that contains itself")
        return self._composite(value)

    def _composite(self, value: Any) -> Recipe:
        before, parts = self.traced_parts, parts_of(value)
        self._open.add(id(value))
        recipes = {key: self.recipe(part) for key, part in parts.items()}
        if isinstance(value, FunctionType):
            for cell in value.__closure__ or ():
                self.recipe(Attribute(cell, "cell_contents", is_attribute=False).contents[0])
        self._open.remove(id(value))
        if isinstance(value, Iterator) or (isinstance(value, FunctionType) and self.traced_parts > before):
            raise UnsupportedError(f"a compiled function cannot return a {type(value).__name__}", fix="return a list")
        if not (is_container(type(value)) or (parts and is_plain_object(value))) and self.traced_parts == before:
            return Fixed(value)
        return Assembled(type(value), recipes, assembler(value, list(parts)))

    def _traced(self, value: Any) -> Recipe | None:
        if id(value) in self._inputs:
            return FromArguments(self._inputs[id(value)])
        if id(value) in self._records:
            return FromRecords(self._records[id(value)])
        for frontend in frontends():
            if (tensor := frontend.traced_tensor(value)) is not None:
                output = self._positions.setdefault(id(value), len(self.outputs))
                if output == len(self.outputs):
                    needs_grad, device = frontend.needs_grad(value), frontend.device_of_proxy(value)
                    self.outputs.append(Output(frontend, needs_grad, tensor.dtype, device))
                    self.tensors.append(tensor)
                    self._proxies.append(value)
                return FromOutputs(output, frontend.presenter(value))
        if isinstance(value, Symbolic):
            self.sizes += sizes_in(value.expression)
            return FromSizes(value)
        return None
