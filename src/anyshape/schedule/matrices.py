"""The iteration space of a matmul, and whether its left side can be read where it lies."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from anyshape.graph import Node, Value
from anyshape.kernel import Index, broadcast_index, flatten, unflatten
from anyshape.ops.matmul import MatmulPanels
from anyshape.ops.views import View
from anyshape.shapes import Size, Symbol, loop_index, product, stride_of, symbols_of


class MatmulSpace(NamedTuple):
    batch: Symbol
    row: Symbol
    column: Symbol
    inner: Symbol
    result_index: Index
    left_index: Index
    right_index: Index

    @staticmethod
    def of(node: Node) -> MatmulSpace:
        left, right = node.operands
        *leading, columns = node.result.sizes
        # With one right side for all, every leading axis is just more rows.
        split = 0 if isinstance(node.primitive, MatmulPanels) or len(right.sizes) == 2 else len(leading) - 1
        batches, rows = tuple(leading[:split]), leading[split:]
        batch, row = loop_index("batch", product(batches)), loop_index("row", product(rows))
        column, inner = loop_index("column", columns), loop_index("inner", left.sizes[-1])
        batch_index, row_index = unflatten(batch, batches), unflatten(row, rows)
        return MatmulSpace(
            batch, row, column, inner,
            (*batch_index, *row_index, column),
            (*broadcast_index(batch_index, batches, left.sizes[: -len(rows) - 1]), *row_index, inner),
            (*broadcast_index(batch_index, batches, right.sizes[:-2] if split else ()), inner, column),
        )  # fmt: skip

    def start_and_stride(self, offset: Size) -> tuple[Size, Size] | None:
        """Of a left side at `offset`, if its rows are evenly spaced and their elements adjacent."""
        stride, step = stride_of(offset, self.row), stride_of(offset, self.inner)
        if stride is None or step is None or (step != 1 and self.inner.extent not in (0, 1)):
            return None
        start = offset - stride * self.row - step * self.inner
        return None if symbols_of(start, stride) & {self.row, self.inner} else (start, stride)


def stored_source_of_left(node: Node, stops: Container[Value]) -> Value:
    """The value to store so that the matmul can read its left side: the source of its views, or else itself."""
    space, left = MatmulSpace.of(node), node.operands[0]
    source, index = beneath_views(left, space.left_index, stops)
    return source if space.start_and_stride(flatten(index, source.sizes)) else left


def beneath_views(value: Value, index: Index, stops: Container[Value]) -> tuple[Value, Index]:
    while value not in stops and value.node and isinstance(value.node.primitive, View):
        source, *options = value.node.args
        value, index = source, value.node.primitive.source_index(index, value.sizes, source.sizes, *options)
    return value, index
