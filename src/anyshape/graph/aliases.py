"""Functionalization: a write replaces the value of a whole storage, and the storage's views are then derived again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from anyshape.errors import DataDependentError, UnsupportedError
from anyshape.graph.ir import Node, Value
from anyshape.graph.strides import row_major, strides_through
from anyshape.introspect.frames import SourceLine, user_line
from anyshape.introspect.observation import Signal
from anyshape.ops import PRIMITIVES, Primitive
from anyshape.ops.creation import Iota
from anyshape.ops.joining import SliceScatter
from anyshape.ops.scatters import Scatter
from anyshape.ops.strided import Strided
from anyshape.ops.views import Detach, Expand, Permute, Rearrangement, Reshape, Slice, View
from anyshape.ops.windows import Windows
from anyshape.shapes import Size, any_of, assume, eq, gt, le, product
from anyshape.tensor import DType, Sizes, TensorType

Emit: TypeAlias = Callable[[Primitive, tuple[Any, ...], TensorType], Value]


class NeedsStrides(Signal):
    """What the code does depends on strides, so it must be traced again with them."""

    def __init__(self, write: SourceLine | None) -> None:
        super().__init__(f"whether the write at {write} reaches another tensor depends on strides")


class Commit(NamedTuple):
    """Once a call has succeeded, `value` is copied into a part of an input or a weight."""

    target: Value  # The input, the weight, or the strided view that stands for an input.
    region: tuple[tuple[int, Size, Size, Size], ...]  # The axis, start, length and step of each slice in turn.
    value: Value
    records_grad: bool


@dataclass(eq=False)
class Storage:
    """What a tensor and its views share."""

    value: Value
    owner: Value | None = None  # Set when the memory is the caller's.
    is_row_major: bool = False  # False if that is not known.
    loop: Node | None = None  # The innermost loop that it was made in.
    # Storages that eager PyTorch may or may not share with this one, depending on strides. All hold the same list.
    perhaps_shared: list[Storage] = field(default_factory=list)
    is_copy_of_view: bool = False  # If so, no chain of views says how it follows from those.
    in_doubt: bool = False
    doubtful_write: SourceLine | None = None
    written: list[tuple[Node, ...]] = field(default_factory=list)  # The views that were written through.
    records_grad: bool = False

    def __post_init__(self) -> None:
        self.perhaps_shared.append(self)

    def may_be_view_of(self, other: Storage) -> None:
        """Notes that this copy may be a view of `other` in eager code, so a write to either runs the call eagerly."""
        self.perhaps_shared, self.is_copy_of_view = other.perhaps_shared, True
        self.perhaps_shared.append(self)

    def commits(self, emit: Emit) -> list[Commit]:
        """Returns the copies back to the caller. Each takes its part of the final value, so their order is free."""
        assert self.owner is not None
        found: dict[tuple[Value, Any], tuple[Node, ...]] = {}
        for chain in self.written:
            root = chain[:1] if chain and isinstance(chain[0].primitive, Strided) else ()
            slices = tuple(itertools.takewhile(lambda view: isinstance(view.primitive, Slice), chain[len(root) :]))
            region = tuple(x.options for x in slices if x.arg("step") != 1 or x.result.type != x.arg("x").type)
            found[root[0].result if root else self.owner, region] = (*root, *slices)
        return [
            Commit(target, region, _derive(self.value, views, emit)[-1], self.records_grad)
            for (target, region), views in found.items()
            if not region or (target, ()) not in found
        ]


class Alias:
    """One traced tensor: the chain of view nodes that leads to it from its storage."""

    def __init__(self, storage: Storage, chain: tuple[Node, ...] = ()) -> None:
        self.storage = storage
        self._chain = chain
        self._value = chain[-1].result if chain else storage.value
        self._derived_in: Node | None = None
        self._derived_from = storage.value
        self.source: tuple[Alias, Node] | None = None  # In eager code it is, or may be, this view of that tensor.

    @property
    def sizes(self) -> Sizes:
        return self._value.sizes

    def lineage(self) -> Iterator[Alias]:
        """Yields itself and each tensor that it may be a view of. One that was written to as a copy is none."""
        alias = self
        yield alias
        while alias.source and (alias.source[0].storage is alias.storage or not alias.storage.written):
            yield (alias := alias.source[0])

    @property
    def keeps_order(self) -> bool:
        """Whether its axes are known to lie in memory in order. What eager computes from such is row-major."""
        return self.storage.is_row_major and not any(isinstance(v.primitive, Permute | Strided) for v in self._chain)

    @property
    def is_detached(self) -> bool:
        """Whether it shares its storage's memory, but not its history."""
        return any(isinstance(view.primitive, Detach) for view in self._chain)

    def eager_layout(self) -> tuple[Size, Sizes] | None:
        """Returns the offset and the strides that the tensor has in eager code, or None if they are not known."""
        offset: Size = 0
        strides = row_major(self.storage.value.sizes) if self.storage.is_row_major else None
        for view in self._chain:
            if strides is None or isinstance(view.primitive, Strided):
                return None
            offset += strides[view.arg("axis")] * view.arg("start") if isinstance(view.primitive, Slice) else 0
            strides = strides_through([view], strides)
        return None if strides is None else (offset, strides)

    def viewed_by(self, node: Node, knows_strides: bool, loop: Node | None) -> Alias:
        alias = self._viewed_by(node, knows_strides, loop)
        if alias.storage.perhaps_shared is self.storage.perhaps_shared and not isinstance(node.primitive, Strided):
            alias.source = self, node
        return alias

    def _viewed_by(self, node: Node, knows_strides: bool, loop: Node | None) -> Alias:
        chain = (*self._chain, node)
        if node.primitive.aliases == "always":
            return Alias(self.storage, chain)
        try:
            root = row_major(self.storage.value.sizes) if self.storage.is_row_major else None
            if knows_strides and (strides := strides_through(self._chain, root)) is not None:
                is_view = strides_through([node], strides) is not None
                return Alias(self.storage, chain) if is_view else Alias(Storage(node.result, None, True, loop))
        except DataDependentError:
            pass
        return Alias(Storage(node.result, loop=loop, perhaps_shared=self.storage.perhaps_shared))

    def read(self, emit: Emit, open_loops: Sequence[Node] = ()) -> Value:
        """Returns the current value. A view that was derived in a loop or a branch is derived again after that."""
        if self.storage.in_doubt:
            raise NeedsStrides(self.storage.doubtful_write)
        if self._derived_from is not self.storage.value or self._derived_in not in (None, *open_loops):
            self._derived_in = open_loops[-1] if open_loops else None
            self._value, self._derived_from = _derive(self.storage.value, self._chain, emit)[-1], self.storage.value
        return self._value

    def write(self, value: Value, emit: Emit) -> None:
        others = [storage for storage in self.storage.perhaps_shared if storage is not self.storage]
        if any(storage.owner or storage.loop is not self.storage.loop for storage in others):
            raise NeedsStrides(user_line())
        self.read(emit)
        sources = _derive(self.storage.value, self._chain, emit)[:-1]
        for view, source in zip(reversed(self._chain), reversed(sources), strict=True):
            value = _write_through(view, source, value, emit)
        self.storage.value = value
        self.storage.written.append(self._chain)
        for storage in others:
            storage.in_doubt, storage.doubtful_write = True, user_line()


def _derive(root: Value, chain: tuple[Node, ...], emit: Emit) -> list[Value]:
    values = [root]
    for view in chain:
        values.append(emit(view.primitive, (values[-1], *view.options), view.result.type))
    return values


def _write_through(view: Node, source: Value, updated: Value, emit: Emit) -> Value:
    """Returns the value that `source` has once its view holds `updated`."""

    def reshaped(value: Value, *sizes: Size) -> Value:
        return emit(PRIMITIVES[Reshape.operator], (value, sizes), TensorType(sizes, value.dtype))

    primitive, count = view.primitive, product(source.sizes)
    if isinstance(primitive, Slice):
        axis, start, step = view.args_named("axis", "start", "step")
        return emit(PRIMITIVES[SliceScatter.operator], (source, updated, axis, start, step), source.type)
    if isinstance(primitive, Permute):
        axes = view.arg("axes")
        return emit(primitive, (updated, tuple(map(axes.index, range(len(axes))))), source.type)
    if isinstance(primitive, Expand) and not assume(eq(count, product(updated.sizes))):
        raise UnsupportedError("writing in place to an expanded tensor is not supported", fix="clone() it first")
    if isinstance(primitive, Windows):
        windows, size, step, dilation = view.args_named("count", "size", "step", "dilation")
        if not assume(any_of(le(windows, 1), gt(step, (size - 1) * dilation))):
            raise UnsupportedError("writing in place to overlapping windows is not supported", fix="clone() them first")
    if isinstance(primitive, Rearrangement | Expand) or not isinstance(primitive, View):
        return reshaped(updated, *source.sizes)
    # The same view of the elements' own positions says where each goes.
    positions = reshaped(emit(PRIMITIVES[Iota.operator], (count,), TensorType((count,), DType.int64)), *source.sizes)
    places = emit(primitive, (positions, *view.options), TensorType(updated.sizes, DType.int64))
    flat = reshaped(source, count)
    return reshaped(emit(PRIMITIVES[Scatter.operator], (flat, (places,), updated, None), flat.type), *source.sizes)
