"""Turns each stored value into loops, with everything that was fused into it inlined."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from anyshape.graph import Graph, Node, Value, map_values
from anyshape.kernel import Buffer, Index, Scalar, Source, build, loop_nest
from anyshape.kernel.loops import (
    BindKernel,
    IntegerMatmulKernel,
    JoinKernel,
    Kernel,
    LoopEndKernel,
    LoopStartKernel,
    Matrix,
    Nest,
    PythonKernel,
    RowKernel,
    SortKernel,
    Store,
)
from anyshape.ops import Pattern
from anyshape.ops.checks import Check
from anyshape.ops.convolution import ConvolvePanels
from anyshape.ops.direct_convolution import WeightGradient
from anyshape.ops.joining import SliceScatter
from anyshape.ops.loops import LoopEnd, LoopStart
from anyshape.ops.pointwise import Convert
from anyshape.ops.quantization import IntegerConvolution, IntegerMatmul
from anyshape.ops.rules import replaced
from anyshape.ops.scatters import Scatter
from anyshape.ops.sequential import Argsort, Sequential
from anyshape.ops.views import Expand, Rearrangement, Slice
from anyshape.passes.half_precision import holds_bfloat16
from anyshape.schedule.attention import attention_kernel
from anyshape.schedule.convolutions import convolution_kernel, reindexed, transposition
from anyshape.schedule.fusion import Anchor, Fusion
from anyshape.schedule.layouts import Placement, reads_channels_last
from anyshape.schedule.matrices import MatmulSpace, beneath_views
from anyshape.schedule.weight_gradients import lies_channels_last, weight_gradient_kernel
from anyshape.shapes import (
    BindingPoint,
    ErrorTemplate,
    Size,
    Symbol,
    extent_of,
    loop_index,
    minimum,
    product,
    stride_of,
)
from anyshape.tensor import Sizes


class Launch(NamedTuple):
    kernel: Kernel
    error_template: ErrorTemplate | None = None  # What a check raises.
    opaque: Node | None = None  # What a Python kernel runs.
    binding_point: BindingPoint | None = None  # What to test once the kernel has bound its symbols.


def _pair_loops(graph: Graph) -> dict[Node, Node]:
    pairs: dict[Node, Node] = {}
    starts: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.primitive, LoopStart):
            starts.append(node)
        elif isinstance(node.primitive, LoopEnd):
            pairs |= {node: starts[-1], starts.pop(): node}
    return pairs


def _first_ranks(graph: Graph, readers: Counter[Value]) -> dict[Node, Size]:
    """Finds the sorts of which only one rank is read, and that the last."""
    found: dict[Node, Size] = {}
    for node in graph.nodes:
        sort = node.source.node if isinstance(node.primitive, Slice) else None
        if sort and isinstance(sort.primitive, Argsort) and sort.arg("axis") == node.arg("axis"):
            is_last = node.arg("start") == sort.arg("count") - 1 and node.result.sizes[node.arg("axis")] == 1
            if is_last and node.source not in graph.outputs and readers[node.source] == 1:
                found[sort] = node.arg("start")
    return found


def _name_behind(value: Value) -> str | None:
    """Returns the name of the argument or the weight of which this value is a view or a conversion."""
    while value.node and (isinstance(value.node.primitive, Convert) or value.node.primitive.aliases != "never"):
        value = value.node.operands[0]
    return value.name


class Lowering:
    def __init__(self, graph: Graph, fusion: Fusion) -> None:
        self.placements: dict[Value, Placement] = {}
        self.in_place = set(graph.outputs[len(graph.outputs) - graph.outputs_in_place :])
        self._fusion, self._is_on_gpu = fusion, graph.is_on_gpu
        self._numbers = itertools.count()
        self._elements: dict[tuple[Value, Index], Scalar] = {}
        self._accumulated: dict[Value, Scalar] = {}
        self._other_end = _pair_loops(graph)
        self._readers = Counter(operand for node in graph.nodes for operand in node.operands)
        self._first_ranks = _first_ranks(graph, self._readers)
        for value in (*graph.inputs, *graph.weights):
            self._place(value, value.sizes)
        # A kernel of its own can store a whole output where it belongs, without a copy.
        self._destinations = {patch: x for x in self.in_place if (patch := self._whole_patch(x))}

    def _whole_patch(self, output: Value) -> Value | None:
        assert output.node is not None
        base, patch, start, step = output.node.args_named("base", "patch", "start", "step")
        if patch.node and isinstance(patch.node.primitive, Expand):
            patch = patch.node.source
        is_whole = (patch.type, start, step) == (base.type, 0, 1) and self._readers[base] == 1
        return patch if is_whole and patch.node and isinstance(patch.node.primitive, Sequential) else None

    def steps(self) -> Iterator[Nest | Launch]:
        """A nest is left open, for the next stage to group with its neighbours."""
        for node in self._fusion.roots:
            self._elements.clear()
            if isinstance(node.primitive, Check):
                template = node.primitive.error_template(*node.options)
                error_template = replace(template, at=node.at, subject=_name_behind(node.source))
                yield Launch(node.primitive.kernel(*map_values(node.args, self._source)), error_template)
            elif node.primitive.pattern is Pattern.OPAQUE:
                yield from self._opaque(node)
            elif node.primitive.pattern is Pattern.READ:
                yield self._bind(node, self.placements[node.arg("x")].buffer)
            elif isinstance(node.primitive, LoopStart):
                yield from self._start_loop(node)
            elif isinstance(node.primitive, LoopEnd):
                yield from self._end_loop(node)
            elif node.result in self.placements:
                continue
            elif 0 in node.result.sizes:
                self._place(node.result, node.result.sizes)
            elif node in self._fusion.joined:
                yield self._join(node)
            elif isinstance(node.primitive, Sequential):
                target = self._place(node.result, node.result.sizes)
                if (output := self._destinations.get(node.result)) and output.node:
                    target = self.placements[output.node.arg("base")]
                    self.placements[node.result] = self.placements[output] = target
                kernel = node.primitive.kernel(target.store, *map_values(node.args, self._source))
                if isinstance(kernel, SortKernel):
                    kernel = replace(kernel, first_rank=self._first_ranks.get(node, 0))
                yield Launch(kernel)
            elif (anchor := self._fusion.anchors.get(node)) and anchor.node.primitive.pattern is Pattern.MATMUL:
                yield from self._matmul(anchor, node.result)
            elif anchor and isinstance(anchor.node.primitive, WeightGradient):
                yield from self._weight_gradient(anchor, node.result)
            elif anchor and anchor.node.primitive.pattern is Pattern.CONVOLUTION:
                epilogue = partial(self._epilogue, anchor, node.result)
                yield Launch(convolution_kernel(anchor.node, self._source, epilogue))
            elif anchor:
                yield Launch(attention_kernel(anchor.node, self._source, partial(self._epilogue, anchor, node.result)))
            else:
                yield self._nest(node.result)
                if isinstance(node.primitive, Scatter) and 0 not in node.arg("values").sizes:
                    yield Launch(self._scatter(node.primitive, node))

    def _place(self, value: Value, stored_sizes: Sizes, prefers_channels_last: bool = False) -> Placement:
        is_channels_last = prefers_channels_last and value not in self._fusion.dense
        self.placements[value] = Placement(Buffer(next(self._numbers), value.dtype), stored_sizes, is_channels_last)
        return self.placements[value]

    def _source(self, value: Value) -> Source:
        return Source(value.sizes, value.dtype, partial(self._element, value))

    def _element(self, value: Value, index: Index) -> Scalar:
        if placement := self.placements.get(value):
            return build.load(placement.buffer, placement.offset(index))
        if value in self._accumulated:
            return self._accumulated[value]
        if 0 in value.sizes:
            return build.constant(0, value.dtype)  # There is no such element, so this is never reached.
        if (value, index) not in self._elements:
            assert value.node is not None
            sources = map_values(value.node.args, self._source)
            self._elements[value, index] = value.node.primitive.lower(value.type, index, *sources)
        return self._elements[value, index]

    def _nest(self, value: Value) -> Nest | Launch:
        if value in self.in_place and value.node:  # Nothing reads what it replaces.
            self.placements[value] = self.placements[value.node.arg("base")]
            return self._store_patch(value.node)
        loops, index = loop_nest("i", value.sizes)
        element = self._element(value, index)
        idle = [] if value in self._fusion.dense else [loop for loop in loops if loop not in element.symbols]
        stored_sizes = tuple(1 if i in idle else n for i, n in zip(index, value.sizes, strict=True))
        is_channels_last, source = reads_channels_last(element, index), reindexed(element, index, value.sizes)
        placement = self._place(value, stored_sizes, is_channels_last)
        if is_channels_last and not placement.is_channels_last and (launch := self._transposition(source, placement)):
            return launch
        loops = placement.loops_over(index)
        # An idle axis runs once, or not at all if it is empty: then the elements to be read may not exist.
        once = [loop_index(loop.text, minimum(extent_of(loop), 1)) for loop in idle]
        needed = [loop for loop in once if loop.extent != 1] + [loop for loop in loops if loop not in idle]
        return Nest(tuple(needed), placement.store(index, element))

    def _join(self, node: Node) -> Launch:
        sizes, axis = node.result.sizes, node.arg("axis")
        rows, inner = product(sizes[:axis]), product(sizes[axis + 1 :])
        lengths = tuple(piece.sizes[axis] * inner for piece in node.operands)
        pieces = tuple(self.placements[piece].buffer for piece in self._fusion.joined[node])
        return Launch(JoinKernel(rows, sizes[axis] * inner, lengths, pieces, self._place(node.result, sizes).buffer))

    def _opaque(self, node: Node) -> Iterator[Launch]:
        operands = tuple(self.placements[operand].buffer for operand in dict.fromkeys(node.operands))
        yield Launch(PythonKernel(operands, stores_results=False), opaque=node)
        if node.binding_point:
            yield self._bind(node, None)
        results = tuple(self._place(result, result.sizes).buffer for result in node.results)
        yield Launch(PythonKernel(results, stores_results=True), opaque=node)

    def _bind(self, node: Node, source: Buffer | None) -> Launch:
        assert node.binding_point is not None
        return Launch(BindKernel(tuple(node.binding_point.symbols), source), binding_point=node.binding_point)

    def _start_loop(self, start: Node) -> Iterator[Nest | Launch]:
        assert start.binding_point is not None
        (length, initial), results = start.args_named("length", "initial"), self._other_end[start].results
        for first, carried, last in zip(initial, start.results, results, strict=False):
            yield self._copy(first, self._place(carried, carried.sizes))
            self.placements[last] = self.placements[carried]
        collected = tuple(self._place(result, result.sizes).buffer for result in results[len(initial) :])
        kernel = LoopStartKernel(start.binding_point.symbols[0], length, collected)
        yield Launch(kernel, binding_point=start.binding_point)

    def _end_loop(self, end: Node) -> Iterator[Nest | Launch]:
        (onward, collected, reverse), start = end.args_named("carried", "collected", "reverse"), self._other_end[end]
        assert start.binding_point is not None
        step, length = start.binding_point.symbols[0], start.arg("length")
        for value, result in zip(collected, end.results[len(onward) :], strict=True):
            yield self._copy(value, self.placements[result], length - 1 - step if reverse else step)
        # All that is carried on is computed before any that was carried in is overwritten.
        staged = {}
        for value, carried in zip(onward, start.results, strict=True):
            if patching := self._patching(value, carried):
                yield patching
                continue
            if value not in self.placements or value in start.results:
                copy = Value(value.type)
                yield self._copy(value, self._place(copy, copy.sizes))
                value = copy
            staged[carried] = value
        for carried, value in staged.items():
            yield replace(self._copy(value, self.placements[carried]), overwrites=True)
        yield Launch(LoopEndKernel())

    def _patching(self, value: Value, carried: Value) -> Nest | None:
        """A step that only writes a slice of what it carries does so in place."""
        node = None if value in self.placements else value.node
        if not (node and isinstance(node.primitive, SliceScatter) and node.arg("base") is carried):
            return None
        if self._readers[carried] != 1 or self._readers[value] != 1:
            return None
        return self._store_patch(node)

    def _store_patch(self, node: Node) -> Nest:
        """Returns the nest that stores a `SliceScatter`'s patch into the memory of its base."""
        base, patch, axis, first, step = node.args_named("base", "patch", "axis", "start", "step")
        loops, index = loop_nest("i", patch.sizes)
        target = replaced(index, axis, first + index[axis] * step)
        return Nest(loops, self.placements[base].store(target, self._element(patch, index)), overwrites=True)

    def _copy(self, value: Value, target: Placement, *leading: Size) -> Nest:
        index = loop_nest("i", value.sizes)[1]
        return Nest(target.loops_over(index), target.store((*leading, *index), self._element(value, index)))

    def _transposition(self, x: Source, target: Placement) -> Launch | None:
        kernel = None if self._is_on_gpu else transposition(x, target)
        return Launch(kernel) if kernel else None

    def _scatter(self, primitive: Scatter, node: Node) -> RowKernel:
        """Two stores of a scatter may hit one element, so all of them are in one row, which one thread runs."""
        base, indices, values = map_values(node.args_named("base", "indices", "values"), self._source)
        loops, index = loop_nest("i", values.sizes)
        target = self.placements[node.result]
        offset = target.offset(primitive.destination(index, base, indices, values))
        if loops and stride_of(offset, loops[-1]) != 1:
            loops = (*loops, loop_index("once", 1))  # The last loop runs in lanes, which must not collide.
        nest = Nest(loops, Store(target.buffer, offset, values.at(index), node.arg("function")))
        return RowKernel(loop_index("row", 1), (nest,), scattered_over=product(target.stored_sizes))

    def _epilogue(self, anchor: Anchor, stored: Value, index: Index, *position: Symbol) -> Store:
        self._accumulated[anchor.node.result] = build.accumulated(anchor.node.result.dtype, *position)
        for view in anchor.views:
            assert isinstance(view.primitive, Rearrangement)
            index = view.primitive.result_index(index, view.result.sizes, view.source.sizes, *view.options)
        element = self._element(stored, index)
        columns_are_channels = len(index) > 2 and stride_of(index[1], position[-1]) == 1
        return self._place(stored, stored.sizes, columns_are_channels).store(index, element)

    def _weight_gradient(self, anchor: Anchor, stored: Value) -> Iterator[Nest | Launch]:
        images = []
        for operand in anchor.node.operands:
            if not lies_channels_last(source := self._source(operand)):
                copy = self._place(value := Value(operand.type), operand.sizes, prefers_channels_last=True)
                yield self._transposition(source, copy) or self._copy(operand, copy)
                source = self._source(value)
            images.append(source)
        yield Launch(weight_gradient_kernel(anchor.node, images, partial(self._epilogue, anchor, stored)))

    def _matmul(self, anchor: Anchor, stored: Value) -> Iterator[Nest | Launch]:
        space = MatmulSpace.of(anchor.node, self._is_on_gpu)
        left, right, *others = anchor.node.operands
        at = space.right_index
        right_side = self.placements[right].buffer if at is None else self._element(right, at)
        store = self._epilogue(anchor, stored, space.result_index, *space.result_loops)
        if 0 in left.sizes:  # An empty sum reads nothing.
            matrix = Matrix(store.buffer, 0, 0)
        else:
            source, index = beneath_views(left, space.left_index, {self._fusion.left_sources[anchor.node]})
            matrix = space.matrix(self.placements[source].buffer, self.placements[source].offset(index))
        # With taps, each element is read many times. A GPU reads wide only along the channels.
        is_gpu_image = self._is_on_gpu and isinstance(anchor.node.primitive, ConvolvePanels)
        is_integer = isinstance(anchor.node.primitive, IntegerMatmul | IntegerConvolution)
        if matrix.step != 1 and (matrix.taps or matrix.limits or is_gpu_image or is_integer):
            copy = self._place(Value(left.type), left.sizes, prefers_channels_last=space.rows_in_image is not None)
            yield self._transposition(self._source(left), copy) or self._copy(left, copy)
            matrix = space.matrix(copy.buffer, copy.offset(space.left_index))
        third = self.placements[others[0]].buffer if others else None  # Transformed panels, or an equalizer.
        if not is_integer:
            yield Launch(space.kernel(matrix, right_side, store, third, holds_bfloat16(left) and holds_bfloat16(right)))
            return
        has_codes = isinstance(anchor.node.primitive, IntegerMatmul) and anchor.node.arg("has_codes")
        yield Launch(IntegerMatmulKernel(*space[:4], matrix, self.placements[right].buffer, has_codes, third, store))
