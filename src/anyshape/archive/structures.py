"""Tree specs as JSON. A file names a class, but cannot make us import or call anything."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from anyshape.archive import limits
from anyshape.archive.fields import float_spelled, items, malformed, position, record, shown, tagged, too_new, typed
from anyshape.archive.formulas import FormulaReader, FormulaWriter
from anyshape.call.tree import Constant, Leaf, Node, Stateful, Tree, View
from anyshape.call.views import ARRAY_VIEWS
from anyshape.shapes.floats import LARGEST_NUMBER

CONSTANT_TYPES = (type(None), bool, int, float, str)
BASES = {"tuple": tuple, "list": list, "dict": dict, "object": object}
ORDERED = True  # This is the option of a dict among the arguments whose keys must come in the same order.


class StoredClass(NamedTuple):
    """The kind of a node in a file."""

    base: type  # It is one of `BASES`.
    origin: tuple[str, str] | None = None  # These are the module and the name of the class, unless it is built in.
    fields: tuple[Any, ...] = ()  # Only a named tuple has these.


def write_constant(value: Any) -> Any:
    return {"float": repr(value)} if type(value) is float else value


def read_constant(data: Any) -> Constant:
    if isinstance(data, dict):
        return Constant.of(float_spelled(record(data, "a constant", ["float"])["float"]))
    if type(data) not in (type(None), bool, int, str):
        raise malformed("a constant must be null, a bool, a number or text")
    return Constant.of(data)


def write_structure(tree: Tree, formulas: FormulaWriter) -> Any:
    if isinstance(tree, Constant):
        return write_constant(tree.value)
    if isinstance(tree, Leaf):
        if tree.kind == "object":
            return {"argument": tree.which}
        return {tree.kind: formulas.size(tree.which) if tree.kind in ("int", "bool", "real") else tree.which}
    children = [write_structure(child, formulas) for child in tree.children]
    if tree.kind is Stateful:
        return {"state": {"form": tree.option, "items": dict(zip(tree.keys or (), children, strict=True))}}
    if tree.kind is View:
        return {"view": {"name": tree.option, "of": children[0], "numbers": children[1:]}}
    count = len(children) - len(tree.names)
    fields = {
        "items": children[:count],
        "keys": list(map(write_constant, tree.keys or tree.kind.fields)),
        "attributes": dict(zip(tree.names, children[count:], strict=True)),
        "class": tree.kind.origin,
        "ordered": tree.option is ORDERED,
    }
    return {tree.kind.base.__name__: {name: value for name, value in fields.items() if value}}


class StructureReader(NamedTuple):
    """`counts` has the kinds of leaf that have positions. Only a result has `formulas` and `tensors`."""

    counts: dict[str, int]
    formulas: FormulaReader | None = None
    tensors: Container[str] = ()
    states: Container[str] = ()  # A result may be one of these stateful arguments.

    def state(self, data: Any) -> Node:
        """Reads a stateful argument, or what it becomes. Its items are tensors and numbers."""
        kind, body = tagged(data, "a state")
        fields = record(body if kind == "state" else data, "a state", ("form", "items"))
        named = typed(fields["items"], dict, "`items`")
        children: Any = tuple(self.read(item, 1) for item in named.values())
        allowed = (*self.counts, *((View, "tensor", "int", "real", int, float) if self.formulas else ()))
        if any(x.kind not in allowed or (x.kind is int and abs(x[1]) > LARGEST_NUMBER) for x in children):
            raise malformed("a state holds something other than tensors and numbers")
        paths = tuple(shown(path, "a path") for path in named)
        return Node(Stateful, children, paths, option=typed(fields["form"], int, "a form"))

    def read(self, data: Any, depth: int = 0) -> Tree:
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
        if self.formulas and kind == "argument":
            if typed(body, str, "an argument's name") not in self.states:
                raise malformed(f"it has no stateful argument {body!r}")
            return Leaf("object", body)
        if kind == "state" and not (depth or self.formulas):
            return self.state(data)
        if self.formulas and kind == "view":
            return self._view(record(body, "a view", ("name", "of", "numbers")), depth)
        if kind not in BASES:
            raise too_new(f"an argument or a result is of the kind {kind!r}")
        may_be_ordered = kind == "dict" and not self.formulas
        fields = record(body, f"a {kind}", (), ("items", "keys", "attributes", "class", *["ordered"] * may_be_ordered))
        parts, keys = items(fields, "items"), tuple(read_constant(key).value for key in items(fields, "keys"))
        if (len(keys) != len(parts) and (keys or kind == "dict")) or (parts and kind == "object"):
            raise malformed(f"the items of a {kind} do not match its keys")
        attributes = typed(fields.get("attributes", {}), dict, "`attributes`")
        origin = [shown(text, "a class") for text in items(fields, "class")]
        stored = StoredClass(BASES[kind], (origin[0], origin[-1]) if origin else None, () if kind == "dict" else keys)
        children = tuple(self.read(item, depth + 1) for item in (*parts, *attributes.values()))
        option = ORDERED if typed(fields.get("ordered", False), bool, "`ordered`") else None
        return Node(stored, children, keys if kind == "dict" else None, tuple(attributes), option)

    def _view(self, fields: dict[str, Any], depth: int) -> Tree:
        if (name := typed(fields["name"], str, "a view's name")) not in ARRAY_VIEWS:
            raise too_new(f"a result is a view of the kind {name!r}")
        base, *numbers = (self.read(item, depth + 1) for item in (fields["of"], *items(fields, "numbers")))
        if base.kind not in (View, "input", "output", "tensor") or any(x.kind not in (int, "int") for x in numbers):
            raise malformed("a view takes a tensor and whole numbers")
        return Node(View, (base, *numbers), option=name)
