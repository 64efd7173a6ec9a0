"""Builds what a loaded function returns. A file names classes, but cannot make us import or call anything."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple

from anyshape.archive.structures import Collection, Constant, Leaf, Structure
from anyshape.shapes import Symbol, evaluate
from anyshape.shapes.floats import as_int64, float_of
from anyshape.tensor import Array, Tensor
from anyshape.tensor.options import CPU


class Call(NamedTuple):
    outputs: Sequence[Any]
    inputs: Sequence[Any]
    sizes: Callable[[], Mapping[Symbol, int]]
    from_array: Callable[[Array], Any]


class Record(dict[Any, Any]):
    """Stands in for a class that this process lacks, such as a ModelOutput: by key, attribute or position."""

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if is_position else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        unlisted = vars(self).get("_unlisted", {})  # Such as the fields of a ModelOutput that are None.
        if name.startswith("__") or (name not in self and name not in unlisted):
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(map(str, self))}")
        return self[name] if name in self else unlisted[name]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class NamedItems(tuple[Any, ...]):
    """Stands in for a named tuple."""

    _fields: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self._fields:
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(map(str, self._fields))}")
        return self[self._fields.index(name)]


def result_maker(structure: Structure, tensors: Mapping[str, Tensor]) -> Callable[[Call], Any]:
    if isinstance(structure, Constant):
        return lambda call: structure.value
    if isinstance(structure, Leaf):
        which = structure.which
        return {
            "output": lambda call: call.outputs[which],
            "input": lambda call: call.inputs[which],
            "tensor": lambda call: call.from_array(tensors[which].to(CPU, copy=True).numpy()),
            "int": lambda call: evaluate(which, call.sizes()),
            "bool": lambda call: bool(evaluate(which, call.sizes())),
            "real": lambda call: float_of(as_int64(evaluate(which, call.sizes()))),
        }[structure.kind]
    items = [result_maker(item, tensors) for item in structure.items]
    attributes = {name: result_maker(item, tensors) for name, item in structure.attributes}
    assemble = _assembler(structure)
    return lambda call: assemble(
        [make(call) for make in items], {name: make(call) for name, make in attributes.items()}
    )


def _assembler(collection: Collection) -> Callable[[list[Any], dict[str, Any]], Any]:
    kind, keys, original = collection.kind, tuple(key.value for key in collection.keys), _original_class(collection)

    def assemble(items: list[Any], attributes: dict[str, Any]) -> Any:
        new: Any
        if original and kind == "tuple":
            return tuple.__new__(original, items)
        if original:
            base: Any = OrderedDict if issubclass(original, OrderedDict) else dict if kind == "dict" else object
            new = base.__new__(original)
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(new, key, item)
            for name, item in attributes.items():
                object.__setattr__(new, name, item)
        elif kind == "list" or (kind == "tuple" and not keys):
            return items if kind == "list" else tuple(items)
        elif kind == "tuple":
            new = NamedItems(items)
            new._fields = keys
        elif kind == "object":
            return Record(attributes)
        elif attributes:
            new = Record(zip(keys, items, strict=True))
            new._unlisted = attributes
        else:
            return dict(zip(keys, items, strict=True))
        return new

    return assemble


def _original_class(collection: Collection) -> Any:
    """Only a dataclass or a named tuple that is already imported, has these very fields, and runs no code for them."""
    if collection.origin is None:
        return None
    module, name = collection.origin
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    if not isinstance(found, type) or hasattr(found, "__del__"):
        return None
    if collection.kind == "tuple":
        is_named = found.__bases__ == (tuple,) and vars(found).get("_fields") == tuple(k.value for k in collection.keys)
        return found if is_named and not collection.attributes else None
    names = [name for name, _ in collection.attributes]
    if not dataclasses.is_dataclass(found) or {field.name for field in dataclasses.fields(found)} != set(names):
        return None
    members = (inspect.getattr_static(found, name, None) for name in names)
    if any(hasattr(member, "__set__") and not isinstance(member, MemberDescriptorType) for member in members):
        return None
    is_plain = found.__new__ is (dict if collection.kind == "dict" else object).__new__
    return found if is_plain and collection.kind != "list" else None
