"""Follows a padding mask's two axes through a graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anyshape.graph import Node, Value
from anyshape.ops import Pattern
from anyshape.ops.attention import Attention
from anyshape.ops.indexing import Take
from anyshape.ops.joining import Concatenate
from anyshape.ops.matmul import Matmul
from anyshape.ops.normalisation import LogSoftmax, Softmax, Standardise
from anyshape.ops.reductions import Reduction
from anyshape.ops.views import Clone, Contiguous, Detach, Expand, Permute, Reshape, Slice, StrictReshape, View
from anyshape.shapes import Size, product, simplify
from anyshape.shapes.polynomial_division import divide
from anyshape.tensor import Sizes

IDENTITIES = (Clone, Contiguous, Detach)


class Source(NamedTuple):
    """An axis of the mask may have been merged with others: one step along it is `inner` steps along `axis`."""

    axis: int
    inner: Size = 1


class Tokens(NamedTuple):
    """Where in a tensor the mask's axes are."""

    batch: Source
    position: Source

    @property
    def axes(self) -> set[int]:
        return {self.batch.axis, self.position.axis}

    def shifted(self, by: int) -> Tokens:
        return Tokens(*(place._replace(axis=place.axis + by) for place in self))


LEADING = Tokens(Source(0), Source(1))


def _quotient(size: Size, divisor: Size) -> Size | None:
    """Returns the quotient, or None if the division is not exact."""
    if divisor == 0:
        return None
    whole, rest = divide(size, divisor)
    return whole if rest == 0 else None


def sizes_of(value: Value) -> Sizes:
    """Returns the value's simplified sizes. In the middle of a trace, equal sizes may still look different."""
    return tuple(map(simplify, value.sizes))


def _stride_at(place: Source, sizes: Sizes) -> Size:
    return product(sizes[place.axis + 1 :]) * place.inner


def in_five(sizes: Sizes, tokens: Tokens, extents: Sizes) -> tuple[Sizes, list[int]]:
    """Returns five sizes for the same elements: the mask's two axes, and one before, between and after them.

    Also returns the permutation that puts the mask's axes first.
    """
    (batch, length), (of_batch, of_position) = extents, (_stride_at(place, sizes) for place in tokens)
    if _quotient(of_batch, of_position * length) is not None:
        outer, inner, far, near, order = batch, length, of_batch, of_position, [1, 3, 0, 2, 4]
    else:
        outer, inner, far, near, order = length, batch, of_position, of_batch, [3, 1, 0, 2, 4]
    return (divide(product(sizes), far * outer)[0], outer, divide(far, near * inner)[0], inner, near), order


def follow_tokens(nodes: Iterable[Node], source: Value) -> dict[Value, Tokens]:
    """Finds the mask's axes in each value that derives from `source`, whose first two axes are the mask's."""
    found, extents = {source: LEADING}, sizes_of(source)[:2]
    for node in nodes:
        if len(node.results) == 1 and 0 not in node.result.sizes and any(operand in found for operand in node.operands):
            tokens = tokens_of_result(node, found, extents)
            if tokens is not None:
                found[node.result] = tokens
    return found


def tokens_of_result(node: Node, found: dict[Value, Tokens], extents: Sizes) -> Tokens | None:
    primitive, sizes = node.primitive, sizes_of(node.result)
    if primitive.pattern is Pattern.POINTWISE or isinstance(primitive, Concatenate | Expand):
        return common_tokens(node.operands, found, sizes, 0)
    if isinstance(primitive, Take) and node.arg("x") not in found:
        table, indices = node.args_named("x", "indices")
        return common_tokens(indices, found, sizes, len(table.sizes) - len(indices))
    first = node.operands[0]
    if first not in found or isinstance(primitive, Take):
        return None
    tokens = found[first]
    if isinstance(primitive, Permute):
        return Tokens(*(place._replace(axis=node.arg("axes").index(place.axis)) for place in tokens))
    if isinstance(primitive, Reshape | StrictReshape):
        batch, position = (
            _place_of(_stride_at(place, sizes_of(first)), extent, sizes)
            for place, extent in zip(tokens, extents, strict=True)
        )
        return batch and position and Tokens(batch, position)
    if isinstance(primitive, Slice):
        keeps_order = node.arg("axis") not in tokens.axes or node.arg("step") == 1
        return common_tokens([first], found, sizes, 0) if keeps_order else None
    if isinstance(primitive, Matmul | Attention) and len(first.sizes) - 1 in tokens.axes:
        return None
    return None if isinstance(primitive, View) else common_tokens([first], found, sizes, 0)


def common_tokens(operands: Sequence[Value], found: dict[Value, Tokens], sizes: Sizes, trailing: int) -> Tokens | None:
    """Returns the token axes on which the operands agree, once broadcast to all but the `trailing` sizes."""
    candidates = set()
    for operand in filter(found.__contains__, operands):
        shift = len(sizes) - trailing - len(operand.sizes)
        if shift < 0 or any(sizes[axis + shift] != sizes_of(operand)[axis] for axis in found[operand].axes):
            return None
        candidates.add(found[operand].shifted(shift))
    return candidates.pop() if len(candidates) == 1 else None


def _place_of(stride: Size, extent: Size, sizes: Sizes) -> Source | None:
    for axis, size in enumerate(sizes):
        inner = _quotient(stride, product(sizes[axis + 1 :]))
        if inner is not None and _quotient(size, inner * extent) is not None:
            return Source(axis, inner)
    return None


def is_row_wise(node: Node, tokens: Tokens) -> bool:
    """Whether each token of the result, which has its tokens there, needs only the same token of the operands."""
    primitive = node.primitive
    if isinstance(primitive, Reduction | Softmax | LogSoftmax | Standardise):
        return tokens.axes.isdisjoint(node.arg("axes"))
    if isinstance(primitive, Slice | Concatenate):
        return node.arg("axis") not in tokens.axes
    if isinstance(primitive, Matmul):
        return len(node.arg("right").sizes) == 2
    moves = Permute, Reshape, StrictReshape, Expand, *IDENTITIES
    return primitive.pattern is Pattern.POINTWISE or isinstance(primitive, moves)
