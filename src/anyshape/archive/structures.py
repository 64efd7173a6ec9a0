"""How the arguments and the result of a trace are nested."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from anyshape.archive import limits
from anyshape.archive.fields import float_spelled, items, malformed, position, record, shown, tagged, too_new, typed
from anyshape.archive.formulas import FormulaReader, FormulaWriter

Structure: TypeAlias = "Constant | Leaf | Collection"
LeafKind: TypeAlias = Literal["input", "number", "output", "tensor", "int", "bool", "real"]
CONSTANT_TYPES = (type(None), bool, int, float, str)


@dataclass(frozen=True, eq=False)
class Constant:
    value: bool | int | float | str | None

    def accepts(self, other: object) -> bool:
        return type(other) is type(self.value) and repr(other) == repr(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.accepts(other.value)


class Leaf(NamedTuple):
    """A position among the graph's inputs, numbers or outputs; a tensor's name; or the formula of a Python number."""

    kind: LeafKind
    which: Any


class Collection(NamedTuple):
    kind: str  # tuple, list, dict or object.
    items: Sequence[Structure] = ()
    keys: Sequence[Constant] = ()  # Of a dict, or the fields of a named tuple.
    attributes: Sequence[tuple[str, Structure]] = ()
    origin: tuple[str, str] | None = None  # The module and the name of its class, unless that is built in.


def write_constant(value: Any) -> Any:
    return {"float": repr(value)} if type(value) is float else value


def read_constant(data: Any) -> Constant:
    if isinstance(data, dict):
        return Constant(float_spelled(record(data, "a constant", ["float"])["float"]))
    if type(data) not in (type(None), bool, int, str):
        raise malformed("a constant must be null, a bool, a number or text")
    return Constant(data)


def write_structure(structure: Structure, formulas: FormulaWriter) -> Any:
    if isinstance(structure, Constant):
        return write_constant(structure.value)
    if isinstance(structure, Leaf):
        kind, which = structure
        return {kind: formulas.size(which) if kind in ("int", "bool", "real") else which}
    fields = {
        "items": [write_structure(item, formulas) for item in structure.items],
        "keys": [write_constant(key.value) for key in structure.keys],
        "attributes": {name: write_structure(item, formulas) for name, item in structure.attributes},
        "class": structure.origin,
    }
    return {structure.kind: {name: value for name, value in fields.items() if value}}


class StructureReader(NamedTuple):
    """`counts` are of the kinds of leaf that have positions. Only a result has `formulas` and `tensors`."""

    counts: dict[str, int]
    formulas: FormulaReader | None = None
    tensors: Container[str] = ()

    def read(self, data: Any, depth: int = 0) -> Structure:
        limits.NESTING.check(depth)
        if not isinstance(data, dict) or "float" in data:
            return read_constant(data)
        kind: Any
        kind, body = tagged(data, "a part of an argument or a result")
        if kind in self.counts:
            return Leaf(kind, position(body, self.counts[kind], kind))
        if self.formulas and kind in ("int", "bool", "real"):
            return Leaf(kind, self.formulas.size(body))
        if self.formulas and kind == "tensor":
            if typed(body, str, "a tensor's name") not in self.tensors:
                raise malformed(f"it has no tensor {body!r}")
            return Leaf(kind, body)
        if kind not in ("tuple", "list", "dict", "object"):
            raise too_new(f"an argument or a result is of the kind {kind!r}")
        fields = record(body, f"a {kind}", (), ("items", "keys", "attributes", "class"))
        parts = [self.read(item, depth + 1) for item in items(fields, "items")]
        keys = list(map(read_constant, items(fields, "keys")))
        if (len(keys) != len(parts) and (keys or kind == "dict")) or (parts and kind == "object"):
            raise malformed(f"the items of a {kind} do not match its keys")
        attributes = typed(fields.get("attributes", {}), dict, "`attributes`")
        origin = [shown(text, "a class") for text in items(fields, "class")]
        named = [(name, self.read(item, depth + 1)) for name, item in attributes.items()]
        return Collection(kind, parts, keys, named, (origin[0], origin[-1]) if origin else None)


def leaves_of(structure: Structure) -> list[Leaf]:
    if isinstance(structure, Collection):
        parts = [*structure.items, *(part for _, part in structure.attributes)]
        return [leaf for part in parts for leaf in leaves_of(part)]
    return [structure] if isinstance(structure, Leaf) else []
