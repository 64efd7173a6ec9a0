"""Makes views and writes pure. A write replaces the value of a whole storage; its views are then derived again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from anyshape.errors import UnsupportedError
from anyshape.graph.ir import Node, Value
from anyshape.ops import PRIMITIVES, Primitive
from anyshape.ops.joining import Overlay
from anyshape.ops.views import Permute, Reshape, Stride
from anyshape.shapes import eq, known, product
from anyshape.source import SourceLine, user_line
from anyshape.tensor import TensorType

Emit: TypeAlias = Callable[[Primitive, tuple[Any, ...], TensorType], Value]


@dataclass(eq=False)
class Storage:
    """What a tensor and its views share."""

    value: Value
    owner: str | None = None  # Set when the memory is the caller's.
    # Storages that eager PyTorch may or may not share with this one, depending on strides. All hold the same list.
    perhaps_shared: list[Storage] = field(default_factory=list)
    in_doubt: bool = False
    doubtful_write: SourceLine | None = None

    def __post_init__(self) -> None:
        self.perhaps_shared.append(self)


class Alias:
    """One traced tensor: the chain of view nodes that leads to it from its storage."""

    def __init__(self, storage: Storage, chain: tuple[Node, ...] = ()) -> None:
        self.storage = storage
        self._chain = chain
        self._value = chain[-1].result if chain else storage.value
        self._derived_from = storage.value

    def viewed_by(self, node: Node) -> Alias:
        if node.primitive.aliases == "always":
            return Alias(self.storage, (*self._chain, node))
        return Alias(Storage(node.result, perhaps_shared=self.storage.perhaps_shared))

    def read(self, emit: Emit) -> Value:
        if self.storage.in_doubt:
            raise UnsupportedError(
                f"whether the write at {self.storage.doubtful_write} changed this tensor depends on strides",
                fix="use view() where the two should share memory, and clone() where they should not",
            )
        if self._derived_from is not self.storage.value:
            self._value, self._derived_from = self._derive(emit)[-1], self.storage.value
        return self._value

    def write(self, value: Value, emit: Emit) -> None:
        for storage in self.storage.perhaps_shared:
            if storage.owner:
                raise UnsupportedError(
                    f"writing in place to {storage.owner} is not supported", fix="write to a clone() and return that"
                )
        self.read(emit)
        for view, source in zip(reversed(self._chain), reversed(self._derive(emit)[:-1]), strict=True):
            value = _write_through(view, source, value, emit)
        self.storage.value = value
        for storage in self.storage.perhaps_shared:
            if storage is not self.storage:
                storage.in_doubt, storage.doubtful_write = True, user_line()

    def _derive(self, emit: Emit) -> list[Value]:
        values = [self.storage.value]
        for view in self._chain:
            values.append(emit(view.primitive, (values[-1], *view.args[1:]), view.result.type))
        return values


def _write_through(view: Node, source: Value, updated: Value, emit: Emit) -> Value:
    """The value of `source` once its view holds `updated`."""
    if isinstance(view.primitive, Stride):
        _, axis, start, _, step = view.args
        return emit(PRIMITIVES[Overlay.operator], (source, updated, axis, start, step), source.type)
    if isinstance(view.primitive, Permute):
        axes = view.args[1]
        return emit(view.primitive, (updated, tuple(map(axes.index, range(len(axes))))), source.type)
    if not known(eq(product(source.sizes), product(updated.sizes))):
        raise UnsupportedError("writing in place to an expanded tensor is not supported", fix="clone() it first")
    return emit(PRIMITIVES[Reshape.operator], (updated, source.sizes), source.type)
