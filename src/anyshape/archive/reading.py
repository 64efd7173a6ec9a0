"""Reads the JSON document. Nothing that it says is taken on trust."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import Context
from typing import Any

from anyshape.archive import limits
from anyshape.archive.contents import Contents, Parameters, StoredProgram, StoredTrace
from anyshape.archive.fields import items, malformed, parse_json, position, record, shown, too_new, typed
from anyshape.archive.formulas import FormulaReader
from anyshape.archive.messages import read_checks
from anyshape.archive.replay import Replay
from anyshape.archive.structures import StructureReader, read_constant
from anyshape.archive.writing import VERSION
from anyshape.call.aliasing import Layout
from anyshape.call.signature import CallSignature, Mutation
from anyshape.call.tree import Leaf, Node, Stateful, leaves_in
from anyshape.errors import ArchiveError, Error
from anyshape.runtime.fixed_weights import NamedWeight
from anyshape.shapes import SizeCheck, Symbol, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.conditions import symbols_in
from anyshape.tensor import TensorType

_PROGRAM = ("sizes", "inputs", "numbers", "facts", "nodes", "outputs", "hints")
_TRACE = ("arguments", "ordered", "checks", "weights", "writes", "updates", "row_major")


def read_document(document: str, tensors: Mapping[str, TensorType]) -> Contents:
    try:
        return Context().run(_read, parse_json(document), tensors)  # It runs outside any trace that is running.
    except ArchiveError:
        raise
    except Exception as error:  # Shape rules and the algebra were written for callers who keep to their terms.
        raise malformed(error.cause if isinstance(error, Error) else repr(error)) from error


def _read(data: object, tensors: Mapping[str, TensorType]) -> Contents:
    if (version := typed(typed(data, dict, "the document").get("version"), int, "the version")) > VERSION:
        raise too_new(f"it is in version {version} of the format, and this release reads up to version {VERSION}")
    fields = record(data, "the document", ("version", "name", "parameters", "programs"), ["states"])
    programs = [record(program, "a program", ["traces"], _PROGRAM) for program in items(fields, "programs")]
    limits.TRACES.check(sum(len(items(program, "traces")) for program in programs))
    limits.NODES.check(sum(len(items(program, "nodes")) for program in programs))
    if version < 1 or not programs or not all(program["traces"] for program in programs):
        raise malformed("it needs a version, a program, and a trace for each program")
    name, parameters = shown(fields["name"], "the name"), _parameters(fields["parameters"])
    notes = fields.get("notes")
    release = shown(notes["anyshape"], "the release") if isinstance(notes, dict) and "anyshape" in notes else None
    states = {key: _first_state(x, tensors) for key, x in typed(fields.get("states", {}), dict, "`states`").items()}
    contents = Contents(name, parameters, [_program(program, tensors) for program in programs], release, states)
    state = contents.state
    for trace in (trace for program in contents.programs for trace in program.traces):
        written = [weight for weight in trace.weights if weight.name in state]
        if len(set(written)) < len(written) or any(weight.axes for weight in written):
            raise malformed("a tensor that is written to is also read as another weight")
    return contents


def _first_state(data: object, tensors: Mapping[str, TensorType]) -> Node:
    state = StructureReader({}, FormulaReader([]), tensors.keys()).state(data)
    if any(item.kind not in ("tensor", int, float) for item in state.children):
        raise malformed("a first state holds something other than stored tensors and numbers")
    return state


def _parameters(data: object) -> Parameters:
    fields = record(data, "the parameters", (), ("positional", "rest", "defaults"))
    defaults = typed(fields.get("defaults", {}), dict, "`defaults`")
    return Parameters(
        [typed(name, str, "a parameter") for name in items(fields, "positional")],
        typed(fields["rest"], str, "`rest`") if "rest" in fields else None,
        {name: read_constant(value) for name, value in defaults.items()},
    )


def _program(fields: dict[str, Any], tensors: Mapping[str, TensorType]) -> StoredProgram:
    traces = [record(trace, "a trace", ["result"], _TRACE) for trace in fields["traces"]]
    weights = [[_weight(data, tensors) for data in items(trace, "weights")] for trace in traces]
    if any([kind for _, kind in own] != [kind for _, kind in weights[0]] for own in weights):
        raise malformed("the traces of a program have weights of different types")
    replay = Replay(fields, [(weight.name, kind) for weight, kind in weights[0]])
    stored = [_trace(trace, [w for w, _ in own], replay, tensors) for trace, own in zip(traces, weights, strict=True)]
    return StoredProgram(replay.graph, stored, replay.safeguards)


def _weight(data: object, tensors: Mapping[str, TensorType]) -> tuple[NamedWeight, TensorType]:
    fields = {"tensor": data} if isinstance(data, str) else record(data, "a weight", ("tensor", "axes"))
    name = typed(fields["tensor"], str, "a weight")
    if name not in tensors:
        raise malformed(f"it has no tensor {name!r}")
    sizes, dtype = tensors[name]
    if "axes" not in fields:
        return NamedWeight(name), tensors[name]
    axes = tuple(typed(axis, int, "an axis") for axis in items(fields, "axes"))
    if sorted(axes) != list(range(len(sizes))):
        raise malformed(f"{list(axes)} is not an order for the axes of {name!r}")
    return NamedWeight(name, axes), TensorType(tuple(sizes[axis] for axis in axes), dtype)


def _trace(
    fields: dict[str, Any], weights: list[NamedWeight], replay: Replay, tensors: Mapping[str, TensorType]
) -> StoredTrace:
    graph, formulas = replay.graph, replay.formulas
    counts = {"input": len(graph.inputs), "number": len(graph.numbers)}
    named = typed(fields.get("arguments", {}), dict, "`arguments`")
    ordered = tuple(typed(name, str, "a keyword") for name in items(fields, "ordered")) or None
    keywords = Node(dict, tuple(map(StructureReader(counts).read, named.values())), tuple(named), option=ordered)
    if len(set(leaves_in(keywords))) != sum(counts.values()):
        raise malformed("the arguments of a trace do not supply every input")

    checks = read_checks(fields, formulas)
    entry = frozenset(graph.symbols)
    for check in checks:
        _require_bound(symbols_in(check.condition), entry)
    tested = {check.condition for check in checks}
    checks += [SizeCheck(fact, None) for fact in graph.facts if fact not in tested]

    stored_writes = items(fields, "writes")
    counts = {"input": len(graph.inputs), "output": len(graph.outputs) - len(stored_writes)}
    states = {name: x for name, x in zip(named, keywords.children, strict=True) if x.kind is Stateful}
    result = StructureReader(counts, formulas, tensors.keys(), states).read(fields["result"])
    reader = StructureReader(counts | {"number": len(graph.numbers)}, formulas, tensors.keys())
    updates = {name: reader.state(x) for name, x in typed(fields.get("updates", {}), dict, "`updates`").items()}
    writes = [_write(data, replay, counts["output"] + number) for number, data in enumerate(stored_writes)]
    held = {leaf for tree in states.values() for leaf in leaves_in(tree)}
    if updates.keys() != states.keys() or (states and any(write.target not in held for write in writes)):
        raise malformed("a trace with states must update each of them, and write to nothing else")
    leaves = leaves_in(Node(tuple, (result, *updates.values())))
    computed = (leaf.which for leaf in leaves if leaf.kind in ("int", "bool", "real"))
    _require_bound(symbols_of(*computed, *sizes_in(tuple(write.region for write in writes))), replay.in_scope())
    layout = Layout((), typed(fields.get("row_major", False), bool, "it"))
    changes = [*writes, *(Mutation("rebind", Leaf("object", name), tree) for name, tree in updates.items())]
    return StoredTrace(CallSignature.by_name(graph, keywords, result, checks, changes, layout), weights)


def _write(data: object, replay: Replay, output: int) -> Mutation:
    graph, size = replay.graph, replay.formulas.size
    fields, targets = record(data, "a write", ("target", "region")), [*graph.inputs, *graph.weights]
    at = position(fields["target"], len(targets), "input or weight")
    target, value = targets[at], graph.outputs[position(output, len(graph.outputs), "output")]
    region = tuple(
        (position(axis, len(target.sizes), "axis"), size(start), size(length), size(step))
        for axis, start, length, step in items(fields, "region")
    )
    if (value.dtype, len(value.sizes)) != (target.dtype, len(target.sizes)):
        raise malformed(f"a write puts {value.type} in {target.type}")
    if any(step == 0 for *_, step in region):
        raise malformed("a write has a step of zero")
    leaf = Leaf("input", at) if at < len(graph.inputs) else Leaf("weight", at - len(graph.inputs))
    return Mutation("copy", leaf, Leaf("output", output), region)


def _require_bound(symbols: frozenset[Symbol], bound: frozenset[Symbol]) -> None:
    if not symbols <= bound:
        raise malformed(f"the symbol {min(map(str, symbols - bound))!r} is used where it has no value")
