"""Gives a trace its inputs: a proxy for each tensor and a symbol for each number, as the marks and the policy say."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from contextvars import Context
from typing import Any, TypeVar

import numpy as np

from anyshape.call.aliasing import Layout, SharedStorage
from anyshape.call.arguments import Arguments, Names
from anyshape.call.library import frontend_of, frontends, reader_of
from anyshape.capture.marks import Kind, Mark, marks_by_tensor
from anyshape.capture.shape_policy import Labeller, ShapePolicy
from anyshape.capture.violations import report_violations
from anyshape.graph import Tracer, Value
from anyshape.graph.interpreter import Interpreter
from anyshape.introspect.frames import user_line
from anyshape.introspect.observation import RunEagerly, current_observation
from anyshape.ops.strided import Strided
from anyshape.runtime.adapter import copy_of_memory
from anyshape.shapes import Symbol, assume, eq, symbol, to_user, to_user_float
from anyshape.shapes.expr import float_symbol
from anyshape.shapes.floats import LARGEST_NUMBER
from anyshape.shapes.numpy_scalars import FLOAT_TYPES, numpy_scalar
from anyshape.system.cpython import without_events
from anyshape.tensor import Tensor

T = TypeVar("T")


class TracedInputs:
    """The graph's inputs are the tensors in `order`, and then a storage for each group of the layout.

    Its numbers are those in `number_order`, and then those of each storage.
    """

    def __init__(self, tracer: Tracer, state: ShapePolicy, arguments: Arguments, names: Names, layout: Layout) -> None:
        self._tracer, self._state, self._arguments, self._names = tracer, state, arguments, names
        self._readers = [own.reader_of(x) for own, x in zip(arguments.frontends, arguments.tensors, strict=True)]
        self.labeller = Labeller(state, arguments.shapes(names), tracer.environment)
        self.order = [position for position in names.tensors if not any(position in g for g in layout.groups)]
        self.number_order = list(names.numbers)
        self.position_of: dict[Value, int] = {}
        self.traced: dict[int, Tensor] = {}
        self._numbers: dict[int, Symbol] = {}
        self._values: dict[Symbol, int] = {}  # It has every symbol, so the environment must not see it.
        self._examples: dict[Value, Callable[[], Tensor]] = {}
        self._marked: dict[Symbol, Mark] = {}
        self._interpreter: Interpreter | None = None
        for position in self.order:
            self._add_tensor(position)
        numbers = arguments.python_numbers()
        for position, name in names.numbers.items():
            wanted = float_symbol(name) if type(numbers[position]) in FLOAT_TYPES else _any_integer(name)
            self._numbers[position] = self._add_number(wanted, arguments.numbers[position])
        for group in layout.groups:
            self._add_group(group)
        for position in names.tensors:
            self._label_tensor(position)
        for position, name in names.numbers.items():
            self.labeller.label(name, [self._numbers[position]], {})
        self._tie_siblings()
        for position in (position for position in self.order if self._readers[position].reads_pairs):
            assume(eq(self.traced[position].sizes[-1], 2))
        self.own_checks = len(tracer.environment.checks)
        tracer.call = self

    def proxies(self) -> dict[int, Any]:
        frontends, examples = self._arguments.frontends, self._arguments.tensors
        return {position: frontends[position].proxy(x, examples[position]) for position, x in self.traced.items()}

    def number_proxies(self, are_fixed: bool) -> dict[int, Any]:
        for number in self._numbers.values() if are_fixed else ():
            assume(eq(number, self._values[number]))
        proxies = {position: (to_user_float if n.is_float else to_user)(n) for position, n in self._numbers.items()}
        given = enumerate(self._arguments.python_numbers())
        return proxies | {at: numpy_scalar(proxies[at], type(x)) for at, x in given if isinstance(x, np.generic)}

    def report_violations(self) -> None:
        report_violations(self._state, self._tracer.environment, self._marked, self.labeller.varying, self.own_checks)

    @without_events
    def with_data(self, action: Callable[[Interpreter], T], is_ahead: bool = False) -> T:
        interpreter = self._interpreter = self._interpreter or Interpreter(
            self._tracer.graph, self._values, self._given
        )

        def run() -> T:
            if not is_ahead:
                interpreter.catch_up()
            return action(interpreter)

        with ExitStack() as stack:
            for frontend in frontends():
                stack.enter_context(frontend.not_tracing())
            try:
                return Context().run(run)
            except Exception as error:
                current_observation().note_refusal(error)  # No guard says whether the next call's data raises too.
                raise

    def label(self, result: Hashable, sizes: Sequence[Any]) -> None:
        self.labeller.label(result, sizes, {})

    def likely_value(self) -> int | None:
        return self._state.likely_value(user_line())

    def _marks_of(self, position: int) -> dict[int, Mark]:
        return self._state.marks.get((self._names.tensors[position], self._arguments.tensors[position].ndim), {})

    def _examples_of(self, position: int) -> list[int | str]:
        unbacked = [axis for axis, mark in self._marks_of(position).items() if mark.kind is Kind.unbacked]
        return ["marked unbacked" if i in unbacked else n for i, n in enumerate(self._shape_of(position))]

    def _shape_of(self, position: int) -> tuple[int, ...]:
        return self._readers[position].shape_of(self._arguments.tensors[position])

    def _add_tensor(self, position: int) -> None:
        frontend, example = self._readers[position], self._arguments.tensors[position]
        name = self._names.tensors[position]
        self._keep(position, self._tracer.add_input(name, frontend.dtype_of(example), self._examples_of(position)))
        self._examples[self._tracer.graph.inputs[-1]] = lambda: Tensor(frontend.copy_as_array(example))

    def _add_group(self, group: Sequence[int]) -> None:
        if any(self._readers[position].reads_pairs for position in group):
            raise RunEagerly("a write makes the strides or the overlap of a complex argument matter")
        members = [self._arguments.frontends[i].memory_extent(self._arguments.tensors[i]) for i in group]
        storage, dtype, names = SharedStorage.of(members), members[0].dtype, [self._names.tensors[i] for i in group]
        flat = self._tracer.add_input(f"memory({', '.join(names)})", dtype, [storage.length])
        self._values[self._tracer.graph.symbols[-1]] = storage.length
        device = self._arguments.frontends[group[0]].device_of(self._arguments.tensors[group[0]])
        self._examples[self._tracer.graph.inputs[-1]] = lambda: Tensor(
            copy_of_memory(device, storage.address, [storage.length], dtype)
        )
        numbers = iter(storage.numbers)
        for position, name in zip(group, names, strict=True):
            offset, examples = self._add_number(symbol(f"{name}.offset"), next(numbers)), self._examples_of(position)
            sizes = [self._add_number(symbol(f"{name}.shape[{i}]"), next(numbers), n) for i, n in enumerate(examples)]
            strides = [self._add_number(_any_integer(f"{name}.stride({i})"), next(numbers)) for i in range(len(sizes))]
            self._keep(position, Strided.operator(flat, offset, sizes, strides))

    def _add_number(self, wanted: Symbol, value: int, example: int | str | None = None) -> Symbol:
        self._values[new := self._tracer.add_number(wanted, value if example is None else example)] = value
        return new

    def _keep(self, position: int, traced: Tensor) -> None:
        self.traced[position], self.position_of[self._tracer.value_of(traced)] = traced, position
        sizes: Any = traced.sizes
        self._values.update(zip(sizes, self._shape_of(position), strict=True))

    def _label_tensor(self, position: int) -> None:
        sizes: Any = self.traced[position].sizes[: self._arguments.tensors[position].ndim]
        marks = self._marks_of(position)
        self.labeller.label(self._names.tensors[position], sizes, marks)
        self._tracer.graph.hints.update({sizes[i]: mark.hint for i, mark in marks.items() if mark.hint is not None})
        own = marks_by_tensor.get(id(self._arguments.tensors[position]), {})
        self._marked |= {sizes[axis]: marks[axis] for axis in own if axis in marks}

    def _tie_siblings(self) -> None:
        """The layers of a KV cache are equally long. With one symbol for all, they also share their kernels."""
        found: list[tuple[str, Any]] = [(name, self.traced[at].sizes) for at, name in self._names.tensors.items()]
        found += [(name, [self._numbers[at]]) for at, name in self._names.numbers.items()]
        examples, first = self._tracer.environment.examples, dict[Hashable, Any]()
        for name, symbols in found:
            if (role := self._names.roles.get(name)) and all(s in examples and not s.is_float for s in symbols):
                earliest = first.setdefault((role, *map(examples.get, symbols)), symbols)
                for own, other in zip(symbols, earliest, strict=True):
                    assume(eq(own, other))

    def _given(self, value: Value) -> Tensor:
        if value in self._examples:
            return self._examples[value]()
        if self._tracer.seed is not None and value is self._tracer.value_of(self._tracer.seed):
            seeder, drawn = frontend_of(self._tracer.seed_kind or object), self._arguments.seed
            assert seeder is not None
            return Tensor(np.array(seeder.peek_seed() if drawn is None else int(drawn), np.int64))
        source = self._tracer.weight_sources[self._tracer.graph.weights.index(value)]
        return Tensor(reader_of(source).copy_as_array(source))


def _any_integer(name: str) -> Symbol:
    return symbol(name, -LARGEST_NUMBER, LARGEST_NUMBER)
