"""Traces a stored graph again, node by node, so that every shape comes from a shape rule.

There are no examples to follow. Whatever a rule requires and the tested facts do not prove is tested at each call.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from anyshape.archive import limits
from anyshape.archive.fields import dtype_named, items, malformed, position, record, shown, tagged, too_new, typed
from anyshape.archive.formulas import FormulaReader, bounded_product
from anyshape.archive.messages import StoredLine, read_checks, read_line
from anyshape.archive.preconditions import RULES, STORED, require_known_text
from anyshape.archive.structures import read_constant
from anyshape.dispatch import Operator, find_operator
from anyshape.dispatch.binding import BindingError
from anyshape.errors import ArchiveError, ShapeError
from anyshape.graph import Node, Tracer, Value, verify
from anyshape.ops import PRIMITIVES
from anyshape.ops.assertions import CheckAll
from anyshape.ops.branches import BranchStart
from anyshape.ops.checks import CheckIndex
from anyshape.ops.opaque import results_in
from anyshape.ops.reading import ReadNumbers
from anyshape.ops.sequential import TruePositions
from anyshape.shapes import (
    BindingPoint,
    Condition,
    ErrorTemplate,
    Expr,
    Real,
    ShapeEnvironment,
    Size,
    SizeCheck,
    Symbol,
    Symbolic,
    ge,
    ne,
    symbol,
    symbols_of,
    to_user,
)
from anyshape.shapes.conditions import symbols_in
from anyshape.shapes.expr import float_symbol
from anyshape.shapes.floats import LARGEST_NUMBER, call
from anyshape.tensor import Tensor, TensorType

_NOWHERE = StoredLine("", 0)


class _Environment(ShapeEnvironment):
    def __init__(self) -> None:
        super().__init__()
        self.names: Iterator[str] = iter(())  # For the symbols that the next node binds.

    def new_symbol(self, wanted: Symbol, example: int | str, binding_point: BindingPoint | None = None) -> Symbol:
        renamed = symbol(next(self.names, wanted.text), wanted.low, wanted.high, wanted.is_float)
        new = super().new_symbol(renamed, "", binding_point)
        del self.origins[new]
        return new

    def _add_check(
        self, condition: Condition, error_template: ErrorTemplate | None, is_speculated: bool = False
    ) -> int:
        """A shape rule's requirement. The running line is the one that loads the file, which is not to blame."""
        self.test(SizeCheck(condition, None, error_template and replace(error_template, at=None)))
        return self._stage_of(condition)

    def test(self, check: SizeCheck) -> None:
        """Adds the check where the last of its symbols gets its value, or where the open branch starts."""
        self._binding_points[self._stage_of(check.condition)].checks.append(check)

    def take_as_given(self, condition: Condition) -> None:
        if not self._is_from_outside_branch(condition):
            super().take_as_given(condition)


class Replay:
    def __init__(self, fields: dict[str, Any], weights: Sequence[tuple[str, TensorType]]) -> None:
        self.formulas = FormulaReader(items(fields, "sizes"))
        self._environment = _Environment()
        self._tracer = tracer = Tracer(self._environment)
        self.graph = graph = tracer.graph
        self._scopes: dict[Symbol, Node | None] = {}
        self._safe: set[Condition] = set()
        self._checked_shapes: set[tuple[Size, ...]] = set()
        with tracer.active():
            self._read_inputs(fields)
            graph.weights = [Value(kind, name=shown(name, "a name")) for name, kind in weights]
            self._values = [(value, tracer.loop) for value in (*graph.inputs, *graph.weights)]
            for data in items(fields, "nodes"):
                self._read_node(record(data, "a node", ("op", "args"), ("at", "binds", "checks")))
            for at, hint in items(fields, "hints"):
                if isinstance(hinted := self.formulas.size({"size": at}), Symbol):
                    graph.hints[hinted] = typed(hint, int, "a hint")
            tracer.finish([self._tensor(at) for at in items(fields, "outputs")])
        graph.facts, graph.made_by = self._facts, "loading"
        self.safeguards = self._environment.checks
        graph.inherited_facts = tuple(check.condition for check in self.safeguards)
        verify(graph)

    def in_scope(self) -> frozenset[Symbol]:
        return frozenset(size for size, loop in self._scopes.items() if loop is None or loop in self._tracer.loops)

    def _read_inputs(self, fields: dict[str, Any]) -> None:
        graph, environment = self.graph, self._environment
        for data in items(fields, "inputs"):
            own = record(data, "an input", ("name", "dtype", "axes"))
            limits.RANK.check(len(items(own, "axes")))
            kind = TensorType(tuple(self._new_symbol(at, symbol("")) for at in own["axes"]), dtype_named(own["dtype"]))
            graph.inputs.append(Value(kind, name=shown(own["name"], "a name")))
        for name, at in (tagged(data, "a number") for data in items(fields, "numbers")):
            if name not in ("int", "float"):
                raise too_new(f"an argument is a number of the kind {name!r}")
            self._new_symbol(at, float_symbol("") if name == "float" else symbol("", -LARGEST_NUMBER, LARGEST_NUMBER))
        limits.CHECKS.check(len(items(fields, "facts")))
        self._facts = tuple(map(self.formulas.condition, items(fields, "facts")))
        for fact in self._facts:  # The reader sees to it that every entry tests them.
            self._learn(fact)
        for value in graph.inputs:
            value.sizes = tuple(map(environment.simplify, value.sizes))
            self._check_shape(value.sizes)

    def _new_symbol(self, at: int, like: Symbol) -> Symbol:
        self._environment.names = iter([self.formulas.name_of_unbound(at)])
        new = self._environment.new_symbol(like, "")
        self.formulas.bind(at, new)
        self._scopes[new] = None
        self.graph.symbols += (new,)
        return new

    def _learn(self, tested: Condition) -> None:
        may_not_run = any(isinstance(start.primitive, BranchStart) for start in self._tracer.loops)
        if self._environment.reduce(tested) is False and not may_not_run:
            raise malformed("its conditions contradict each other")
        self._environment.take_as_given(tested)

    def _read_node(self, fields: dict[str, Any]) -> None:
        tracer, name = self._tracer, typed(fields["op"], str, "`op`")
        operator = find_operator(name)
        if operator is None or PRIMITIVES.get(operator) not in STORED:
            raise too_new(f"it uses the operator {name!r}")
        tracer.line, first = read_line(fields) or _NOWHERE, len(self.graph.nodes)
        given = typed(fields["args"], dict, "`args`")
        if unknown := given.keys() - {argument.name for argument in operator.schema.arguments}:
            raise too_new(f"it gives {name} the argument {min(unknown)!r}")
        named = {name: self._argument(data) for name, data in given.items()}
        try:
            arguments = operator.bind(**named)
        except BindingError as error:
            raise ArchiveError(
                f"it needs a newer anyshape, or is malformed: {error.cause}", because=error.because
            ) from None
        self._environment.names = iter([self.formulas.name_of_unbound(at) for at in items(fields, "binds")])
        innermost = tracer.loop
        results = results_in(self._record(operator, arguments))
        if innermost and innermost not in tracer.loops and isinstance(innermost.primitive, BranchStart):
            self._safe, self._checked_shapes = set(), set()  # Some were tested only where the branch runs.

        for node in self.graph.nodes[first:]:
            node.at = None if node.at is _NOWHERE else node.at
            self._scopes.update(dict.fromkeys(node.binding_point.symbols if node.binding_point else (), tracer.loop))
        numbers: list[Any] = [x for x in results if not isinstance(x, Tensor)]
        numbers = [x.expression if isinstance(x, Symbolic) else x for x in numbers]
        if len(numbers) != len(items(fields, "binds")):
            raise malformed(f"{name} binds {len(numbers)} symbols, and the file has another number")
        for at, number in zip(items(fields, "binds"), numbers, strict=True):
            self.formulas.bind(at, number.bits if isinstance(number, Real) else number)
        for check in read_checks(fields, self.formulas):
            self._require_in_scope(symbols_in(check.condition))
            self._environment.test(check)
            self._learn(check.condition)
        for result in results:
            if isinstance(result, Tensor):
                self._values.append((tracer.value_of(result), tracer.loop))
                self._check_shape(result.sizes)

    def _record(self, operator: Operator, arguments: list[Any]) -> Any:
        require_known_text(operator.schema, arguments)
        rule = RULES.get(operator.schema.full_name)
        for condition in rule(self._tracer, *arguments) if rule else ():
            self._safeguard(condition, f"the arguments of {operator.schema.full_name} do not fit each other")
        if operator is ReadNumbers.operator and arguments[2] is not None:  # Shape rules are about to rely on it.
            CheckIndex.operator(arguments[0], arguments[2] + 1, False, "a count that the file promised")
        if operator is TruePositions.operator:  # With fewer, part of its result would never be written.
            CheckAll.operator(
                arguments[0].sum() == to_user(arguments[1]), "a mask lacks the count that the file promised"
            )
        return operator.call_bound(arguments)

    def _argument(self, data: Any, depth: int = 0) -> Any:
        limits.NESTING.check(depth)
        if isinstance(data, list):
            parts = tuple(self._argument(item, depth + 1) for item in data)
            bounded_product(part for part in parts if isinstance(part, Expr))
            return parts
        kind, body = tagged(data, "an argument") if isinstance(data, dict) else ("float", None)
        if kind == "value":
            return self._tensor(body)
        if kind == "dtype":
            return dtype_named(body)
        if isinstance(data, str):
            return shown(data, "an argument")
        if kind == "float":
            return typed(data, int, "an argument") if type(data) is int else read_constant(data).value
        size = self.formulas.size(body if kind == "real" else data)
        self._require_in_scope(symbols_of(size))
        return Real(size) if kind == "real" else size

    def _tensor(self, data: object) -> Tensor:
        value, loop = self._values[position(data, len(self._values), "value")]
        if loop is not None and loop not in self._tracer.loops:
            raise malformed("a value is used after the end of the body that made it")
        value.sizes = tuple(map(self._environment.simplify, value.sizes))
        return self._tracer.tensor_of(value)

    def _require_in_scope(self, symbols: frozenset[Symbol]) -> None:
        if any(self._scopes[size] not in (None, *self._tracer.loops) for size in symbols):
            raise malformed("a symbol is used after the end of the body that bound it")

    def _check_shape(self, sizes: tuple[Size, ...]) -> None:
        if sizes in self._checked_shapes:
            return
        self._checked_shapes.add(sizes)
        limits.RANK.check(len(sizes))
        limits.ELEMENTS.check(math.prod(size for size in sizes if isinstance(size, int) and size))
        for size in sizes:
            self._safeguard(ge(size, 0), "a tensor has a negative size")
        # Generated code counts in 64 bits, and the proofs do not.
        self._safeguard(ne(call("fits", bounded_product(sizes)), 0), "64 bits cannot count a tensor's elements")

    def _safeguard(self, condition: Condition, fault: str) -> None:
        condition = self._environment.reduce(condition)
        if condition is False:
            raise malformed(fault)
        if condition is not True and condition not in self._safe:
            self._safe.add(condition)
            at = None if self._tracer.line is _NOWHERE else self._tracer.line
            message = f"the saved program cannot run at these sizes: {fault}"
            self._environment.test(SizeCheck(condition, at, ErrorTemplate(ShapeError, message, (), at, condition)))
