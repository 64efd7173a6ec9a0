"""Finds the values whose tokens are still where the mask says. Only those may be zeroed."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.graph import Node, Value
from anyshape.ops import Pattern
from anyshape.ops.attention import Attention
from anyshape.ops.attention_training import DroppedAttention
from anyshape.ops.convolution import Convolution
from anyshape.ops.creation import Full, Iota
from anyshape.ops.indexing import Take
from anyshape.ops.joining import Concatenate, SliceScatter
from anyshape.ops.loops import LoopEnd, LoopStart
from anyshape.ops.matmul import Matmul
from anyshape.ops.pointwise import Where
from anyshape.ops.scatters import Scatter
from anyshape.ops.sequential import Argsort
from anyshape.ops.views import Permute, Rearrangement, Slice
from anyshape.ops.windows import Pad, Windows
from anyshape.passes.padding.axes import LEADING, Source, Tokens, common_tokens, sizes_of, tokens_of_result
from anyshape.shapes import simplify


class TokensInPlace:
    """A value that derives from the tokens has them in place, has them moved, or mixes them.

    All that is computed from a moved value is moved too. What is added to a value in place, as attention's result is to
    a residual stream, leaves it in place.
    """

    def __init__(self, nodes: Sequence[Node], source: Value) -> None:
        self.found, self._extents = {source: LEADING}, sizes_of(source)[:2]
        self._derived, self._moved = {source}, set[Value]()
        self._loops: list[list[Node]] = []  # The nodes so far of each loop that has begun.
        for node in nodes:
            self._loops += [[]] * isinstance(node.primitive, LoopStart)
            for body in self._loops:
                body.append(node)
            body = self._loops.pop() if isinstance(node.primitive, LoopEnd) else []
            if self._derived.isdisjoint(node.operands) and not body:
                continue
            self._derived.update(node.results)
            if body:
                self._follow_loop(body)
            elif self._moves(node):
                self._moved.update(node.results)
            elif len(node.results) == 1 and 0 not in node.result.sizes and (tokens := self._tokens_of(node)):
                self.found[node.result] = tokens

    def _moves(self, node: Node) -> bool:
        if not self._moved.isdisjoint(self._carriers(node)):
            return True
        tokens = self.found.get(node.operands[0])
        if tokens and len(tokens.axes) == 1 and isinstance(node.primitive, Take | Argsort):
            return False  # Experts sort and gather along the merged axes, and add their results back.
        if tokens and isinstance(node.primitive, Take):
            return not (self._taken(node, tokens) or self._extents[1] not in sizes_of(node.result))
        axes = {axis for x in node.operands if x in self.found for axis in self.found[x].axes}
        rearranged = _axes_rearranged(node) & axes
        return any(sizes_of(node.result)[axis] != 1 for axis in rearranged)

    def _carriers(self, node: Node) -> Sequence[Value]:
        """Returns the operands that decide where the result's tokens are."""
        if isinstance(node.primitive, Convolution | Windows):
            x = node.operands[0]  # Its padding does not move the tokens.
            while x.node and isinstance(x.node.primitive, Pad | SliceScatter) and _only_pads(x.node):
                x = x.node.operands[-1]
            return [x]
        mixes = isinstance(node.primitive, Attention | DroppedAttention | Matmul) and node.operands[0] in self.found
        return node.operands[:1] if mixes else node.operands

    def _tokens_of(self, node: Node) -> Tokens | None:
        primitive, found, first, sizes = node.primitive, self.found, node.operands[0], sizes_of(node.result)
        if primitive.pattern is Pattern.OPAQUE:
            return None
        if isinstance(primitive, Convolution):
            tokens = common_tokens(self._carriers(node), found, sizes, 0)
            return tokens if tokens and 1 not in tokens.axes else None
        if isinstance(primitive, Take) and first in self._derived:
            return self._taken(node, found[first]) if first in found else None
        if isinstance(primitive, Matmul) and first not in self._derived:
            tokens = common_tokens(node.operands[1:], found, sizes, 0)
            return tokens if tokens and len(sizes) - 2 not in tokens.axes else None
        if isinstance(primitive, Where | Concatenate | SliceScatter | Scatter):
            chosen = [x for x in node.operands if x in self._derived and x not in found]
            if any(not isinstance(primitive, Where) or x is not first for x in chosen):
                return None
        if isinstance(primitive, Scatter):
            indices = node.arg("indices")
            tokens = found.get(first) or found.get(node.arg("values"))
            is_kept = tokens and all(_counted_axis(indices, axis) == axis for axis in tokens.axes)
            return common_tokens(node.operands, found, sizes, 0) if is_kept else None
        if isinstance(primitive, SliceScatter):
            tokens = common_tokens(node.operands, found, sizes, 0)
        else:
            tokens = None if found.keys().isdisjoint(node.operands) else tokens_of_result(node, found, self._extents)
        return tokens if tokens and tokens.axes.isdisjoint(_axes_rearranged(node)) else None

    def _taken(self, node: Node, tokens: Tokens) -> Tokens | None:
        """Follows a gather that leaves the tokens' axes alone, or subscripts each with its own positions."""
        x, indices = node.args_named("x", "indices")
        before, after, places = sizes_of(x), sizes_of(node.result), []
        for place in tokens:
            is_subscripted = place.axis < len(indices)
            axis = _counted_axis(indices, place.axis) if is_subscripted else place.axis + len(after) - len(before)
            if axis is None or after[axis] != before[place.axis]:
                return None
            places.append(place._replace(axis=axis))
        moved = Tokens(*places)
        return moved if len(moved.axes) == len(tokens.axes) else None

    def _follow_loop(self, body: list[Node]) -> None:
        """Follows a recurrent layer: a loop that reads each step's own token, and collects a row for each sequence."""
        start, *inner, end = body
        inside = {x for node in body for x in node.results}
        if not self._moved.isdisjoint(x for node in body for x in node.operands):
            self._moved.update(end.results)
            return
        assert start.binding_point is not None
        (batch, length), step = self._extents, start.binding_point.symbols[0]
        own = simplify(length - 1 - step) if end.arg("reverse") else step
        reads = [node for node in inner if any(x in self._derived and x not in inside for x in node.operands)]
        for node in reads:
            tokens = self.found.get(node.operands[0])
            if not (isinstance(node.primitive, Slice) and tokens == Tokens(Source(1), Source(0))):
                return
            if node.arg("axis") != 0 or simplify(node.arg("start")) != own:
                return
        steps = (node for node in inner if node not in reads and not inside.isdisjoint(node.operands))
        if reads and not any(_reorders_rows(node, batch) for node in steps):
            stacked = end.results[len(end.arg("carried")) :]
            self.found |= {x: Tokens(Source(1), Source(0)) for x in stacked if sizes_of(x)[:2] == (length, batch)}


def _only_pads(node: Node) -> bool:
    base = node.operands[0].node
    return isinstance(node.primitive, Pad) or bool(base and isinstance(base.primitive, Full))


def _reorders_rows(node: Node, batch: object) -> bool:
    """Tells whether a node of a loop's body may move the sequences, which lie along the axis of the batch's size."""
    if not any(batch in sizes_of(x) for x in node.operands):
        return False
    if isinstance(node.primitive, Take | Scatter | Permute) or node.primitive.pattern is Pattern.OPAQUE:
        return True
    return any(sizes_of(node.result)[axis] == batch for axis in _axes_rearranged(node))


def _axes_rearranged(node: Node) -> set[int]:
    """Returns the axes along which the node shifts, reverses, sorts or joins its operands."""
    primitive = node.primitive
    if not isinstance(primitive, Pad | Slice | Concatenate | SliceScatter | Argsort):
        return set()
    before, after = sizes_of(node.operands[0]), sizes_of(node.result)
    if isinstance(primitive, Pad):
        offsets = enumerate(node.arg("before"), len(after) - len(node.arg("before")))
        return {axis for axis, offset in offsets if offset != 0 or before[axis] != after[axis]}
    axis = node.arg("axis")
    if isinstance(primitive, Slice):
        is_whole = node.arg("step") == 1 and before[axis] == after[axis]
    elif isinstance(primitive, Concatenate):
        is_whole = any(sizes_of(x)[axis] == after[axis] for x in node.operands)
    else:
        is_whole = False
    return set() if is_whole else {axis}


def _counted_axis(indices: Sequence[Value], position: int) -> int | None:
    """If that index counts from zero along one axis of the broadcast indices, returns the axis."""
    if position >= len(indices):
        return position if all(len(x.sizes) == len(indices) for x in indices) else None
    index = origin = indices[position]
    while origin.node and isinstance(origin.node.primitive, Rearrangement):
        origin = origin.node.operands[0]
    long = [axis for axis, size in enumerate(sizes_of(index)) if size != 1]
    if not (origin.node and isinstance(origin.node.primitive, Iota)) or len(long) > 1:
        return None
    return long[0] + max(len(x.sizes) for x in indices) - len(index.sizes) if long else position
