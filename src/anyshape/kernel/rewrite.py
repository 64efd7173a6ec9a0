"""Substituting indices and buffers throughout a kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from anyshape.kernel import build
from anyshape.kernel.loops import Kernel, Store, buffers_of, field_names
from anyshape.kernel.scalar import Apply, Branch, Buffer, IndexValue, Indirect, Load, Reduce, Scalar, indirect_values
from anyshape.shapes import Expr, Size, Symbol, extent_of
from anyshape.shapes.algebra import rewrite
from anyshape.shapes.expr import Atom

T = TypeVar("T")


class Rewriter:
    """`relocate(buffer, offset)` gives the new place of each load and store, after `indices` are substituted."""

    def __init__(
        self,
        indices: Mapping[Symbol, Size] | None = None,
        relocate: Callable[[Buffer, Size], tuple[Buffer, Size]] = lambda buffer, offset: (buffer, offset),
        scalars: Mapping[Scalar, Scalar] | None = None,
    ) -> None:
        self._indices = indices or {}
        self._relocate = relocate
        self._done: dict[Scalar, Scalar] = dict(scalars or {})
        self._atoms: dict[Atom, Size] = {}

    def __call__(self, item: T) -> T:
        return self._visit(item)

    def _visit(self, item: Any) -> Any:
        if isinstance(item, Scalar):
            if item not in self._done:
                self._done[item] = self._scalar(item)
            return self._done[item]
        if isinstance(item, Expr):
            is_same = self._indices.keys().isdisjoint(item.symbols) and not indirect_values(item)
            return item if is_same else rewrite(item, self._atom, self._atoms)
        if isinstance(item, tuple):
            return tuple(map(self._visit, item))
        if isinstance(item, Buffer):
            return self._relocate(item, 0)[0]
        if isinstance(item, Store):
            return Store(*self._relocate(item.buffer, self._visit(item.offset)), self._visit(item.value), item.function)
        if names := field_names(item):
            return type(item)(**{name: self._visit(getattr(item, name)) for name in names})
        return item

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Indirect):
            return build.as_index(self._visit(atom.value), extent_of(atom))
        return self._indices.get(atom, atom) if isinstance(atom, Symbol) else atom

    def _scalar(self, scalar: Scalar) -> Scalar:
        if isinstance(scalar, Load):
            return build.load(*self._relocate(scalar.buffer, self._visit(scalar.offset)))
        if isinstance(scalar, IndexValue):
            return build.index_value(self._visit(scalar.size))
        operands = self._visit(scalar.operands)
        if operands == scalar.operands:
            return scalar
        if isinstance(scalar, Reduce):
            return build.reduce(scalar.function, scalar.indices, *operands)
        if isinstance(scalar, Branch):
            return build.branch(*operands)
        assert isinstance(scalar, Apply)
        if scalar.function in ("cast", "bitcast"):
            return (build.cast if scalar.function == "cast" else build.bitcast)(operands[0], scalar.dtype)
        return build.select(*operands) if scalar.function == "select" else build.apply(scalar.function, *operands)


def with_numbered_buffers(kernel: Kernel) -> tuple[Kernel, list[Buffer]]:
    """Renumbers a kernel's buffers, so that kernels that differ only in their buffers come out equal.

    Also returns the new buffers that are not local, in the order of the old. `buffers_of` may give another order.
    """
    renamed = {old: Buffer(number, old.dtype, old.is_local) for number, old in enumerate(buffers_of(kernel))}
    shared = [buffer for buffer in renamed.values() if not buffer.is_local]
    return Rewriter(relocate=lambda buffer, offset: (renamed[buffer], offset))(kernel), shared
