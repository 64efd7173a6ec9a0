"""The iteration space of a matmul or a convolution, and whether its left side can be read where it lies."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from anyshape.graph import Node, Value
from anyshape.kernel import Buffer, Index, Scalar, broadcast_index, flatten, loop_nest, unflatten
from anyshape.kernel.loops import Kernel, MatmulKernel, Matrix, Store, WinogradKernel
from anyshape.ops.convolution import ConvolvePanels
from anyshape.ops.matmul import MatmulPanels
from anyshape.ops.quantization import IntegerConvolution, IntegerMatmul
from anyshape.ops.views import View
from anyshape.ops.windows import Slide
from anyshape.passes.winograd import suits_winograd
from anyshape.shapes import Size, Symbol, ceil_div, extent_of, loop_index, product, stride_of, substitute, symbols_of


class MatmulSpace(NamedTuple):
    batch: Symbol
    row: Symbol
    column: Symbol
    inner: Symbol
    result_index: Index
    left_index: Index
    right_index: Index | None  # None if it is packed.
    along_run: Symbol  # What moves along one run of the left side. With no taps, a row is one run.
    taps: tuple[Symbol, ...] = ()
    limits: tuple[tuple[Size, Size], ...] = ()
    rows_in_image: Size | None = None
    in_squares: tuple[Symbol, ...] = ()  # If each row is one of Winograd's squares: the result's plane, y and x.
    rows_in_line: Size | None = None

    @staticmethod
    def of(node: Node, is_on_gpu: bool) -> MatmulSpace:
        is_convolution = isinstance(node.primitive, ConvolvePanels | IntegerConvolution)
        return _of_convolution(node, is_on_gpu) if is_convolution else _of_matmul(node)

    @property
    def result_loops(self) -> tuple[Symbol, ...]:
        return self.batch, *(self.in_squares or [self.row]), self.column

    def kernel(
        self, left: Matrix, right: Scalar | Buffer, store: Store, transformed: Buffer | None, is_bfloat16: bool
    ) -> Kernel:
        if not self.in_squares:
            return MatmulKernel(*self[:4], left, right, store, self.rows_in_image, is_bfloat16)
        (plane, y, x), channels = self.in_squares, extent_of(self.along_run)
        assert isinstance(right, Buffer)
        return WinogradKernel(self.batch, self.row, self.column, plane, y, x, channels, left, right, transformed, store)

    def matrix(self, buffer: Buffer, offset: Size) -> Matrix:
        """Describes the left side of the matmul, whose elements lie at `offset` in the buffer."""
        stride, step = stride_of(offset, self.row), self._step(offset)
        assert step is not None
        stride = 0 if stride is None else stride
        start = substitute(offset, {self.along_run: 0}) - stride * self.row
        return Matrix(buffer, start, stride, step, self.taps, self.limits, self.rows_in_line)

    def can_read(self, offset: Size, is_on_gpu: bool) -> bool:
        step = self._step(offset)
        if step is None or not symbols_of(step).isdisjoint((self.row, *self.taps)):
            return False
        stride = stride_of(offset, self.row)  # A GPU needs adjacent elements along one side.
        return not is_on_gpu or (step == 1 and stride is not None) or (stride == 1 and isinstance(step, int))

    def _step(self, offset: Size) -> Size | None:
        return 1 if self.along_run.extent in (0, 1) else stride_of(offset, self.along_run)


def _of_matmul(node: Node) -> MatmulSpace:
    left, right = node.operands[:2]
    *leading, columns = node.result.sizes
    is_packed = isinstance(node.primitive, MatmulPanels | IntegerMatmul)
    # With one right side for all, every leading axis is just more rows.
    split = 0 if is_packed or len(right.sizes) == 2 else len(leading) - 1
    batches, rows = tuple(leading[:split]), leading[split:]
    batch, row = loop_index("batch", product(batches)), loop_index("row", product(rows))
    column, inner = loop_index("column", columns), loop_index("inner", left.sizes[-1])
    batch_index, row_index = unflatten(batch, batches), unflatten(row, rows)
    right_index = (*broadcast_index(batch_index, batches, right.sizes[:-2] if split else ()), inner, column)
    return MatmulSpace(
        batch, row, column, inner,
        (*batch_index, *row_index, column),
        (*broadcast_index(batch_index, batches, left.sizes[: -len(rows) - 1]), *row_index, inner),
        None if is_packed else right_index,
        inner,
    )  # fmt: skip


def _of_convolution(node: Node, is_on_gpu: bool) -> MatmulSpace:
    """Treats a convolution as a matmul with a batch for each group, and a row for each position in each image."""
    x, panels, channels, kernel, sizes = node.args_named("x", "panels", "channels", "kernel", "sizes")
    stride, dilation, before = node.args_named("stride", "dilation", "before")
    is_integer = isinstance(node.primitive, IntegerConvolution)
    groups, depth = (1, x.sizes[1] * product(kernel)) if is_integer else panels.sizes[::2]
    outputs, inputs, rows_in_image = channels // groups, depth // product(kernel), product(sizes)
    in_squares: tuple[Symbol, ...] = ()
    if suits_winograd(inputs, outputs, kernel, stride, dilation) and not (is_on_gpu or is_integer) and 0 not in x.sizes:
        planes = (x.sizes[0], *sizes[:-2])
        in_squares = tuple(map(loop_index, ("plane", "y", "x"), (product(planes), *sizes[-2:])))
        stored = (*unflatten(in_squares[0], planes), *in_squares[1:])
        kernel, stride = (*kernel[:-2], 4, 4), (*stride[:-2], 2, 2)
        sizes = (*sizes[:-2], *(ceil_div(size, 2) for size in sizes[-2:]))
    slides, rows = (stride, dilation, before), (x.sizes[0], *sizes)
    batch, row = loop_index("batch", groups), loop_index("row", product(rows))
    column, inner, channel = loop_index("column", outputs), loop_index("inner", depth), loop_index("channel", inputs)
    (group,), (image, *position) = unflatten(batch, [groups]), unflatten(row, rows)
    taps, tap = loop_nest("tap", kernel)
    read = [at * step + k * gap - before for at, k, step, gap, before in zip(position, tap, *slides, strict=True)]
    overhung = [
        (at, length)
        for at, length, *slide in zip(read, x.sizes[2:], kernel, *slides, sizes, strict=True)
        if not Slide(*slide).is_inside(length)
    ]
    stored = stored if in_squares else (image, *position)
    return MatmulSpace(
        batch, row, column, inner,
        (stored[0], group * outputs + column, *stored[1:]),
        (image, group * inputs + channel, *read),
        None,
        channel, taps, tuple(overhung), rows_in_image, in_squares, sizes[-1],
    )  # fmt: skip


def stored_source_of_left(node: Node, stops: Container[Value], is_on_gpu: bool) -> tuple[Value, bool]:
    """Returns the value to store so that the matmul can read its left side: the source of its views, or else itself.

    Also returns whether that value has to be in row-major order.
    """
    space, left = MatmulSpace.of(node, is_on_gpu), node.operands[0]
    is_on_gpu &= not isinstance(node.primitive, ConvolvePanels)  # Its image is copied if the channels are not last.
    source, index = beneath_views(left, space.left_index, stops)
    if not is_on_gpu and all(space.can_read(coordinate, is_on_gpu) for coordinate in index):
        return source, False
    return (source, True) if space.can_read(flatten(index, source.sizes), is_on_gpu) else (left, is_on_gpu)


def beneath_views(value: Value, index: Index, stops: Container[Value]) -> tuple[Value, Index]:
    while value not in stops and (view := value.node) and isinstance(view.primitive, View):
        value, index = view.source, view.primitive.source_index(index, value.sizes, view.source.sizes, *view.options)
    return value, index
