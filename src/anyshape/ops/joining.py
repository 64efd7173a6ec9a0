"""Operators whose result is pieced together from several tensors."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.kernel import Index, Scalar, Source, apply, branch, index_value
from anyshape.ops.creation import filled
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.pointwise import convert
from anyshape.ops.rules import axis_of, existing_axis, is_constant, replaced, require_equal
from anyshape.ops.slicing import narrow
from anyshape.ops.views import Slice, strided_key
from anyshape.shapes import Size, decide, eq, floor_div, ge, maximum, mod, require, simplify, total
from anyshape.tensor import Array, Sizes, Tensor, TensorType, Typed, promote_types
from anyshape.tensor.lookup import named_operator

_PADDINGS = {"reflect": "reflection", "replicate": "replication", "circular": "circular"}


def _is_below(position: Size, limit: Size) -> Scalar:
    return apply("lt", index_value(position), index_value(limit))


@primitive("prim::cat(Tensor[] pieces, int axis) -> Tensor")
class Concatenate(Primitive):
    pattern = Pattern.CONCATENATE
    derivative_reads_values = False

    def shape(self, pieces: tuple[Typed, ...], axis: int) -> TensorType:
        first = pieces[0].sizes
        for piece in pieces[1:]:
            message = "cannot join shapes {} and {} along dimension {}"
            fix = "give them one rank, as with `.unsqueeze({2})`"
            require(len(piece.sizes) == len(first), message, first, piece.sizes, axis, fix=fix)
            require_equal(replaced(first, axis), replaced(piece.sizes, axis), message, first, piece.sizes, axis)
        return TensorType(replaced(first, axis, total(piece.sizes[axis] for piece in pieces)), pieces[0].dtype)

    def reference(self, result: TensorType, pieces: tuple[Array, ...], axis: int) -> Array:
        return np.concatenate(pieces, axis)

    def lower(self, result: TensorType, index: Index, pieces: tuple[Source, ...], axis: int) -> Scalar:
        if len(pieces) == 1:
            return pieces[0].at(index)
        front, back = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        border = total(piece.sizes[axis] for piece in front)
        return branch(
            _is_below(index[axis], border),
            self.lower(result, index, front, axis),
            self.lower(result, replaced(index, axis, index[axis] - border), back, axis),
        )

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, pieces: tuple[Tensor, ...], axis: int
    ) -> tuple[Tensor, ...]:
        return gradient.split_with_sizes([piece.sizes[axis] for piece in pieces], axis)


@primitive("prim::overlay(Tensor base, Tensor patch, int axis, SymInt start, SymInt step) -> Tensor")
class SliceScatter(Primitive):
    """`base` with `patch` in place of what `Slice` would select. Saved files call it `prim::overlay`."""

    pattern = Pattern.CONCATENATE
    derivative_reads_values = False

    def shape(self, base: Typed, patch: Typed, axis: int, start: Size, step: Size) -> TensorType:
        return TensorType(base.sizes, base.dtype)

    def reference(self, result: TensorType, base: Array, patch: Array, axis: int, start: int, step: int) -> Array:
        updated = base.copy()
        updated[strided_key(axis, start, patch.shape[axis], step)] = patch
        return updated

    def lower(
        self, result: TensorType, index: Index, base: Source, patch: Source, axis: int, start: Size, step: Size
    ) -> Scalar:
        position = floor_div(index[axis] - start, step)
        within = apply("and", _is_below(-1, position), _is_below(position, patch.sizes[axis]))
        on_step = apply("eq", index_value(mod(index[axis] - start, step)), index_value(0))
        return branch(apply("and", within, on_step), patch.at(replaced(index, axis, position)), base.at(index))

    def derivative(
        self, position: int, gradient: Tensor, _: Any, base: Tensor, patch: Tensor, axis: int, start: Size, step: Size
    ) -> Tensor:
        if position == 0:
            return SliceScatter.operator(gradient, gradient.new_zeros(patch.sizes), axis, start, step)
        return Slice.operator(gradient, axis, start, patch.sizes[axis], step)


@composite("anyshape::cat(Tensor[] tensors, int dim=0) -> Tensor")
def cat(tensors: tuple[Tensor, ...], dim: int) -> Tensor:
    require(len(tensors) > 0, "cat needs at least one tensor", error=ArgumentError)
    require(all(x.ndim for x in tensors), "cannot join a tensor that has no axes")
    dtype = reduce(promote_types, (x.dtype for x in tensors))
    rank = max(x.ndim for x in tensors)
    # PyTorch lets an empty vector stand for an empty tensor of any rank.
    pieces = [x for x in tensors if x.ndim == rank or not (x.ndim == 1 and decide(eq(x.sizes[0], 0)))]
    return Concatenate.operator([convert(x, dtype) for x in pieces], axis_of(dim, rank))


@composite("anyshape::stack(Tensor[] tensors, int dim=0) -> Tensor")
def stack(tensors: tuple[Tensor, ...], dim: int) -> Tensor:
    return cat([x.unsqueeze(dim) for x in tensors], dim)


@composite('anyshape::pad(Tensor x, SymInt[] pad, str mode="constant", Scalar? value=None) -> Tensor')
def pad(x: Tensor, amounts: Sizes, mode: str, value: Any) -> Tensor:
    """Pads by pairs of amounts, from the last axis backwards. A negative amount crops."""
    if mode != "constant":
        require(mode in _PADDINGS, "there is no padding mode {!r}", mode)
        require(value is None or is_constant(value, 0), "the padding mode {!r} takes no value", mode)
        return named_operator(f"anyshape::{_PADDINGS[mode]}_pad")(x, amounts)
    value = 0 if value is None else value
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.ndim, "cannot pad shape {} by {}", x.sizes, amounts)
    padded = x.clone()
    for axis, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False):
        cut_before, cut_after = maximum(before * -1, 0), maximum(after * -1, 0)
        kept = x.sizes[axis] - cut_before - cut_after
        require(ge(kept, 0), "cannot pad shape {} by {}", x.sizes, amounts)
        canvas = filled(replaced(padded.sizes, axis, x.sizes[axis] + before + after), value, x.dtype)
        padded = SliceScatter.operator(canvas, narrow(padded, axis, cut_before, kept), axis, maximum(before, 0), 1)
    return padded


@composite("anyshape::roll(Tensor x, SymInt[1] shifts, int[1] dims=[]) -> Tensor")
def roll(x: Tensor, shifts: Sizes, dims: tuple[int, ...]) -> Tensor:
    if not dims and len(shifts) == 1:
        return roll(x.flatten(), shifts, 0).view(x.sizes)
    require(len(shifts) == len(dims), "roll needs one shift for each dimension", error=ArgumentError)
    for shift, dim in zip(shifts, dims, strict=True):
        size = simplify(x.sizes[existing_axis(x, dim)])
        wrapped = mod(shift, maximum(size, 1))
        x = cat(x.split_with_sizes([size - wrapped, wrapped], dim)[::-1], dim)
    return x
