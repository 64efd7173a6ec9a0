"""Einstein summation, as diagonals, sums and matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from anyshape.errors import ArgumentError, ShapeError
from anyshape.kernel import Index
from anyshape.ops.creation import positions
from anyshape.ops.definition import composite, primitive
from anyshape.ops.matmul import matmul
from anyshape.ops.pointwise import where
from anyshape.ops.rules import axis_of, broadcast, require_not_bool
from anyshape.ops.views import View
from anyshape.shapes import Size, eq, maximum, minimum, product, require
from anyshape.tensor import Array, Sizes, Tensor, TensorType, Typed

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Label = str | int  # The axes under an ellipsis are numbered from its end, which is how they broadcast.


@primitive("prim::diagonal(Tensor(a) x) -> Tensor(a)")
class Diagonal(View):
    """The diagonal of the last two axes."""

    def shape(self, x: Typed) -> TensorType:
        require(eq(x.sizes[-2], x.sizes[-1]), "the sizes {} and {} differ, so they have no diagonal", *x.sizes[-2:])
        return TensorType(x.sizes[:-1], x.dtype)

    def reference(self, result: TensorType, x: Array) -> Array:
        return np.einsum("...ii->...i", x)

    def source_index(self, index: Index, result: Sizes, source: Sizes) -> Index:
        return (*index, index[-1])

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor) -> Tensor:
        return where(positions(x.sizes[-2:], 0) == positions(x.sizes[-2:], 1), gradient.unsqueeze(-1), 0)


@composite("anyshape::diagonal(Tensor(a) x, SymInt offset=0, int dim1=0, int dim2=1) -> Tensor(a)")
def diagonal(x: Tensor, offset: Size, dim1: int, dim2: int) -> Tensor:
    pair = axis_of(dim1, x.ndim), axis_of(dim2, x.ndim)
    require(pair[0] != pair[1], "a diagonal needs two different axes, not {} and {}", dim1, dim2)
    x = x.permute([*(axis for axis in range(x.ndim) if axis not in pair), *pair])
    x = x.slice(-2, maximum(offset * -1, 0)).slice(-1, maximum(offset, 0))
    length = minimum(*x.sizes[-2:])
    return Diagonal.operator(x.narrow(-2, 0, length).narrow(-1, 0, length))


@composite("anyshape::trace(Tensor x) -> Tensor")
def trace(x: Tensor) -> Tensor:
    require(x.ndim == 2, "trace needs a matrix, not shape {}", x.sizes)
    require_not_bool("trace", x.dtype)
    return diagonal(x).sum()


class _Operand(NamedTuple):
    x: Tensor
    labels: list[Label]

    def ordered(self, labels: Sequence[Label]) -> Tensor:
        return self.x.permute([self.labels.index(label) for label in labels])

    def sizes_of(self, labels: Sequence[Label]) -> Sizes:
        return tuple(self.x.sizes[self.labels.index(label)] for label in labels)

    def without_repeats(self) -> _Operand:
        for label in self.labels:
            pair = [axis for axis, other in enumerate(self.labels) if other == label][:2]
            if len(pair) == 2:
                others = [axis for axis in range(self.x.ndim) if axis not in pair]
                merged = Diagonal.operator(self.x.permute([*others, *pair]))
                return _Operand(merged, [*(self.labels[axis] for axis in others), label]).without_repeats()
        return self

    def summed_to(self, kept: Collection[Label]) -> _Operand:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Operand(self.x.sum(axes), [label for label in self.labels if label in kept]) if axes else self


def _contract(left: _Operand, right: _Operand, kept: set[Label]) -> _Operand:
    left, right = left.summed_to(kept | set(right.labels)), right.summed_to(kept | set(left.labels))
    batch = [label for label in left.labels if label in right.labels and label in kept]
    inner = [label for label in left.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    heights, widths = left.sizes_of(rows), right.sizes_of(columns)
    depths = broadcast(left.sizes_of(inner), right.sizes_of(inner))
    first, second = left.ordered([*batch, *rows, *inner]), right.ordered([*batch, *inner, *columns])
    if inner:
        first = first.expand([*left.sizes_of(batch), *heights, *depths])
        second = second.expand([*right.sizes_of(batch), *depths, *widths])
        result = matmul(
            first.reshape([*left.sizes_of(batch), product(heights), product(depths)]),
            second.reshape([*right.sizes_of(batch), product(depths), product(widths)]),
        )
        result = result.view([*result.sizes[:-2], *heights, *widths])
    else:
        spaced = second.view([*right.sizes_of(batch), *[1] * len(rows), *widths])
        result = first.view([*first.sizes, *[1] * len(columns)]) * spaced
    return _Operand(result, [*batch, *rows, *columns])


def _labels(term: str, under_ellipsis: int) -> list[Label]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ArgumentError(f"the einsum term {term!r} must be letters, with at most one `...`")
    return [*match[1], *range(-under_ellipsis if match[2] else 0, 0), *match[3]]


def _operand(term: str, x: Tensor) -> _Operand:
    labels = _labels(term, x.ndim - len(_labels(term, 0)))
    if len(labels) != x.ndim:
        raise ShapeError(f"the einsum term {term!r} does not fit a tensor with {x.ndim} axes")
    return _Operand(x, labels)


@composite("anyshape::einsum(str equation, Tensor[] tensors) -> Tensor")
def einsum(equation: str, tensors: tuple[Tensor, ...]) -> Tensor:
    """Contracts from left to right."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise ArgumentError(f"the equation {equation!r} is for {len(terms)} tensors, but {len(tensors)} were given")
    operands = [_operand(term, x) for term, x in zip(terms, tensors, strict=True)]
    counts = Counter(label for operand in operands for label in operand.labels)
    if not arrow:
        output = "..." + "".join(sorted(label for label in counts if isinstance(label, str) and counts[label] == 1))
    wanted = _labels(output, sum(isinstance(label, int) for label in counts))
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise ArgumentError(f"each output label of {equation!r} must appear once there, and also in an input")
    result, *rest = (operand.without_repeats() for operand in operands)
    while rest:
        result = _contract(result, rest.pop(0), {*wanted, *(label for operand in rest for label in operand.labels)})
    return result.summed_to(wanted).ordered(wanted)


def tensordot(x: Tensor, other: Tensor, axes: Sequence[int], other_axes: Sequence[int]) -> Tensor:
    require(len(axes) == len(other_axes), "tensordot cannot pair the axes {} with {}", axes, other_axes)
    paired = {axis_of(b, other.ndim): axis_of(a, x.ndim) for a, b in zip(axes, other_axes, strict=True)}
    require(len(set(paired.values())) == len(axes), "an axis appears twice in {} or {}", axes, other_axes)
    left = _Operand(x, [*range(x.ndim)])
    right = _Operand(other, [paired.get(axis, x.ndim + axis) for axis in range(other.ndim)])
    return _contract(left, right, set(left.labels) ^ set(right.labels)).x
