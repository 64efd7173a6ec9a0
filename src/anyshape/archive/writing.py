"""Writes the JSON document. A field that has its usual value is left out, so older releases can read the rest."""

from __future__ import annotations

import json
from typing import Any

from anyshape.archive.contents import Contents, StoredProgram, StoredTrace
from anyshape.archive.formulas import FormulaWriter
from anyshape.archive.messages import write_check, write_line
from anyshape.archive.structures import CONSTANT_TYPES, write_constant, write_structure
from anyshape.dispatch.stored_calls import without_defaults
from anyshape.errors import UnsupportedError
from anyshape.graph import Node, Value
from anyshape.shapes import Expr, Real
from anyshape.tensor import DType

# A reader must know at least this. It rises only if something that a file can already say changes its meaning.
VERSION = 1


def write_document(contents: Contents) -> str:
    positional, rest, defaults = contents.parameters
    parameters = _filled(
        positional=list(positional), rest=rest, defaults={name: write_constant(x.value) for name, x in defaults.items()}
    )
    programs = [_ProgramWriter(program).fields for program in contents.programs]
    document = {"version": VERSION, "name": contents.name, "parameters": parameters, "programs": programs}
    states = {name: write_structure(tree, FormulaWriter()) for name, tree in contents.first_states.items()}
    document |= _filled(states=states, notes=_filled(anyshape=contents.release))
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


class _ProgramWriter:
    def __init__(self, program: StoredProgram) -> None:
        graph = program.graph
        self._formulas = formulas = FormulaWriter()
        self._positions = {value: position for position, value in enumerate(graph.values())}
        symbols = iter(graph.symbols)
        inputs = [
            {"name": x.name or "", "dtype": x.dtype.name, "axes": [formulas.position(next(symbols)) for _ in x.sizes]}
            for x in graph.inputs
        ]
        self.fields = _filled(
            inputs=inputs,
            numbers=[{"float" if number.is_float else "int": formulas.position(number)} for number in symbols],
            facts=list(map(formulas.condition, graph.facts)),
            nodes=list(map(self._node, graph.nodes)),
            outputs=[self._positions[value] for value in graph.outputs],
            hints=sorted([formulas.position(symbol), hint] for symbol, hint in graph.hints.items()),
            traces=list(map(self._trace, program.traces)),
            sizes=formulas.table,
        )

    def _node(self, node: Node) -> dict[str, Any]:
        schema = node.primitive.operator.schema
        arguments = {name: self._argument(value) for name, value in without_defaults(schema, node.args).items()}
        fields = {"op": schema.full_name, "args": arguments, **write_line(node.at)}
        if binding_point := node.binding_point:
            checks = [write_check(check, self._formulas) for check in binding_point.checks]
            fields |= _filled(binds=list(map(self._formulas.position, binding_point.symbols)), checks=checks)
        return fields

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return list(map(self._argument, argument))
        if isinstance(argument, Value):
            return {"value": self._positions[argument]}
        if isinstance(argument, Real):
            return {"real": self._formulas.size(argument.bits)}
        if isinstance(argument, Expr):
            return self._formulas.size(argument)
        if isinstance(argument, DType):
            return {"dtype": argument.name}
        if type(argument) not in CONSTANT_TYPES:
            raise UnsupportedError(f"a file cannot hold an operator's argument of the type {type(argument).__name__}")
        return write_constant(argument)

    def _trace(self, trace: StoredTrace) -> dict[str, Any]:
        formulas, signature = self._formulas, trace.signature
        named, first = signature.arguments[1], {"input": 0, "weight": len(signature.graph.inputs)}
        return {"result": write_structure(signature.result, formulas)} | _filled(
            arguments={k: write_structure(x, formulas) for k, x in zip(named.keys or (), named.children, strict=True)},
            ordered=named.option,
            checks=[write_check(check, formulas) for check in signature.checks],
            weights=[name if axes is None else {"tensor": name, "axes": axes} for name, axes in trace.weights],
            writes=[
                {"target": first[write.target.kind] + write.target.which, "region": self._argument(write.region)}
                for write in signature.of_kind("copy")
            ],
            updates={x.target.which: write_structure(x.source, formulas) for x in signature.of_kind("rebind")},
            row_major=signature.layout.knows_strides,
        )
