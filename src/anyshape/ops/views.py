"""Operators that rearrange elements and compute nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.errors import ArgumentError, OutOfRangeError, ShapeError
from anyshape.kernel import Index, Scalar, Source, broadcast_index, flatten, unflatten
from anyshape.ops.definition import Aliasing, Pattern, Primitive, composite, primitive
from anyshape.ops.rules import axis_of, replaced, require_broadcasts_to, require_valid_sizes
from anyshape.shapes import (
    Size,
    all_of,
    ceil_div,
    decide,
    eq,
    floor_div,
    ge,
    known,
    lt,
    maximum,
    minimum,
    ne,
    product,
    require,
    simplify,
    specialise,
    total,
)
from anyshape.tensor import Array, Sizes, Tensor, TensorType, Typed
from anyshape.tensor.lookup import named_operator


class View(Primitive):
    pattern = Pattern.VIEW
    aliases: Aliasing = "always"
    derivative_reads_values = False

    def lower(self, result: TensorType, index: Index, x: Source, *args: Any) -> Scalar:
        return x.at(self.source_index(index, result.sizes, x.sizes, *args))

    def source_index(self, *args: Any, **kwargs: Any) -> Index:
        """`(index, result sizes, source sizes, ...)`: where an element of the result lies in the source."""
        raise NotImplementedError


class Rearrangement(View):
    """A view that shows every element exactly once."""

    def result_index(self, *args: Any, **kwargs: Any) -> Index:
        """`(index, result sizes, source sizes, ...)`: where an element of the source lies in the result."""
        raise NotImplementedError


class _Reshaping(Rearrangement):
    def shape(self, x: Typed, sizes: Sizes) -> TensorType:
        require_valid_sizes(sizes)
        require(eq(product(sizes), product(x.sizes)), "cannot reshape {} to {}", x.sizes, sizes)
        return TensorType(sizes, x.dtype)

    def source_index(self, index: Index, result: Sizes, source: Sizes, _: Sizes) -> Index:
        return _same_position(index, result, source)

    def result_index(self, index: Index, result: Sizes, source: Sizes, _: Sizes) -> Index:
        return _same_position(index, source, result)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor, sizes: Sizes) -> Tensor:
        return Reshape.operator(gradient, x.sizes)


def _same_position(index: Index, sizes: Sizes, other: Sizes) -> Index:
    # Axes that the two shapes share at either end need no arithmetic.
    if sizes and other and sizes[0] == other[0]:
        return (index[0], *_same_position(index[1:], sizes[1:], other[1:]))
    if sizes and other and sizes[-1] == other[-1]:
        return (*_same_position(index[:-1], sizes[:-1], other[:-1]), index[-1])
    return unflatten(flatten(index, sizes), other)


@primitive("prim::reshape(Tensor(a) x, SymInt[] sizes) -> Tensor(a)")
class Reshape(_Reshaping):
    aliases = "maybe"

    def reference(self, result: TensorType, x: Array, sizes: tuple[int, ...]) -> Array:
        return x.reshape(sizes)


@primitive("prim::view(Tensor(a) x, SymInt[] sizes) -> Tensor(a)")
class StrictReshape(_Reshaping):
    def reference(self, result: TensorType, x: Array, sizes: tuple[int, ...]) -> Array:
        try:
            return np.reshape(x, sizes, copy=False)
        except ValueError:
            raise ShapeError(
                f"the strides of this tensor allow no view as {list(sizes)}", fix="use reshape()"
            ) from None


@primitive("prim::permute(Tensor(a) x, int[] axes) -> Tensor(a)")
class Permute(Rearrangement):
    def shape(self, x: Typed, axes: tuple[int, ...]) -> TensorType:
        if sorted(axes) != list(range(len(x.sizes))):
            raise ShapeError(f"{list(axes)} is not an order for the axes of a tensor that has {len(x.sizes)}")
        return TensorType(tuple(x.sizes[axis] for axis in axes), x.dtype)

    def reference(self, result: TensorType, x: Array, axes: tuple[int, ...]) -> Array:
        return x.transpose(axes)

    def source_index(self, index: Index, result: Sizes, source: Sizes, axes: tuple[int, ...]) -> Index:
        return tuple(index[axes.index(axis)] for axis in range(len(axes)))

    def result_index(self, index: Index, result: Sizes, source: Sizes, axes: tuple[int, ...]) -> Index:
        return tuple(index[axis] for axis in axes)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return Permute.operator(gradient, [axes.index(axis) for axis in range(len(axes))])


@primitive("prim::expand(Tensor(a) x, SymInt[] sizes) -> Tensor(a)")
class Expand(View):
    def shape(self, x: Typed, sizes: Sizes) -> TensorType:
        require_valid_sizes(sizes)
        require_broadcasts_to(x.sizes, sizes, "a tensor")
        return TensorType(sizes, x.dtype)

    def reference(self, result: TensorType, x: Array, sizes: tuple[int, ...]) -> Array:
        return x.reshape(sizes) if x.size == product(sizes) else np.broadcast_to(x, sizes)

    def source_index(self, index: Index, result: Sizes, source: Sizes, _: Sizes) -> Index:
        return broadcast_index(index, result, source)

    def derivative(self, position: int, gradient: Tensor, *_: Any) -> Tensor:
        return gradient


@primitive("prim::stride(Tensor(a) x, int axis, SymInt start, SymInt length, int step) -> Tensor(a)")
class Stride(View):
    """`length` elements, `step` apart. The caller sees to it that they exist."""

    def shape(self, x: Typed, axis: int, start: Size, length: Size, step: int) -> TensorType:
        return TensorType(replaced(x.sizes, axis, length), x.dtype)

    def reference(self, result: TensorType, x: Array, axis: int, start: int, length: int, step: int) -> Array:
        return x[strided_key(axis, start, length, step)]

    def source_index(
        self, index: Index, result: Sizes, source: Sizes, axis: int, start: Size, length: Size, step: int
    ) -> Index:
        return replaced(index, axis, start + index[axis] * step)

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axis: int, start: Size, _: Size, step: int
    ) -> Tensor:
        return named_operator("prim::overlay")(gradient.new_zeros(x.sizes), gradient, axis, start, step)


def strided_key(axis: int, start: int, length: int, step: int) -> tuple[slice, ...]:
    stop = start + length * step
    return (*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step) if length else slice(0))


class _Identity(Primitive):
    """Graph values have no memory of their own, so only the tracer's record of aliases tells these apart."""

    pattern = Pattern.DECOMPOSED
    derivative_reads_values = False

    def shape(self, x: Typed) -> TensorType:
        return TensorType(x.sizes, x.dtype)

    def decompose(self, x: Tensor) -> Tensor:
        return x

    def derivative(self, position: int, gradient: Tensor, *_: Any) -> Tensor:
        return gradient


@primitive("anyshape::clone(Tensor x) -> Tensor")
class Clone(_Identity):
    def reference(self, result: TensorType, x: Array) -> Array:
        return x.copy(order="K")


@primitive("anyshape::contiguous(Tensor(a) x) -> Tensor(a)")
class Contiguous(_Identity):
    aliases = "maybe"

    def reference(self, result: TensorType, x: Array) -> Array:
        return np.asarray(x, order="C")


@primitive("anyshape::detach(Tensor(a) x) -> Tensor(a)")
class Detach(_Identity):
    aliases = "always"

    def reference(self, result: TensorType, x: Array) -> Array:
        return x

    def as_view(self, result: Tensor, source: Tensor, *options: Any) -> Tensor:
        result._become_view(None, source._memory)
        return result


def _with_inferred_size(x: Tensor, sizes: Sizes) -> Sizes:
    if -1 not in sizes:
        return sizes
    axis = sizes.index(-1)
    others = replaced(sizes, axis)
    require(-1 not in others, "only one size can be -1 in {}", sizes)
    require_valid_sizes(others)
    for size in others:
        require(ne(size, 0), "cannot reshape {} to {}: with no elements, the -1 could be anything", x.sizes, sizes)
    count, known_part = simplify(product(x.sizes)), simplify(product(others))
    inferred = floor_div(count, known_part)
    require(eq(inferred * known_part, count), "cannot reshape {} to {}", x.sizes, sizes)
    return replaced(sizes, axis, inferred)


@composite("anyshape::reshape(Tensor(a) x, SymInt[] shape) -> Tensor(a)")
def reshape(x: Tensor, shape: Sizes) -> Tensor:
    return Reshape.operator(x, _with_inferred_size(x, shape))


@composite("anyshape::view(Tensor(a) x, SymInt[] size) -> Tensor(a)")
def view(x: Tensor, size: Sizes) -> Tensor:
    return StrictReshape.operator(x, _with_inferred_size(x, size))


@composite("anyshape::flatten(Tensor(a) x, int start_dim=0, int end_dim=-1) -> Tensor(a)")
def flatten_axes(x: Tensor, start_dim: int, end_dim: int) -> Tensor:
    first, last = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim)
    require(first <= last, "flatten cannot start at dimension {} and end at {}", start_dim, end_dim)
    return Reshape.operator(x, (*x.sizes[:first], product(x.sizes[first : last + 1]), *x.sizes[last + 1 :]))


@composite("anyshape::unflatten(Tensor(a) x, int dim, SymInt[] sizes) -> Tensor(a)")
def unflatten_axis(x: Tensor, dim: int, sizes: Sizes) -> Tensor:
    axis = _existing_axis(x, dim)
    if -1 in sizes:
        rest = product(replaced(sizes, sizes.index(-1)))
        require(ne(rest, 0), "cannot unflatten a size of {} to {}", x.sizes[axis], sizes)
        sizes = replaced(sizes, sizes.index(-1), floor_div(x.sizes[axis], rest))
    require(eq(product(sizes), x.sizes[axis]), "cannot unflatten a size of {} to {}", x.sizes[axis], sizes)
    return StrictReshape.operator(x, replaced(x.sizes, axis, *sizes))


@composite("anyshape::unsqueeze(Tensor(a) x, int dim) -> Tensor(a)")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, x.ndim + 1)
    return StrictReshape.operator(x, (*x.sizes[:axis], 1, *x.sizes[axis:]))


@composite("anyshape::squeeze(Tensor(a) x, int[1]? dim=None) -> Tensor(a)")
def squeeze(x: Tensor, dim: tuple[int, ...] | None) -> Tensor:
    axes = range(x.ndim) if dim is None else [axis_of(one, x.ndim) for one in dim]
    kept = [size for axis, size in enumerate(x.sizes) if axis not in axes or not decide(eq(size, 1))]
    return StrictReshape.operator(x, kept)


@composite("anyshape::permute(Tensor(a) x, int[] dims) -> Tensor(a)")
def permute(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return Permute.operator(x, [axis_of(dim, x.ndim) for dim in dims])


@composite("anyshape::transpose(Tensor(a) x, int dim0, int dim1) -> Tensor(a)")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    first, second = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return Permute.operator(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@composite("anyshape::t(Tensor(a) x) -> Tensor(a)")
def transpose_matrix(x: Tensor) -> Tensor:
    require(x.ndim <= 2, "t() needs a tensor with at most two axes, not shape {}", x.sizes)
    return x.T


@composite("anyshape::view_as(Tensor(a) x, Tensor other) -> Tensor(a)")
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return view(x, other.sizes)


@composite("anyshape::expand_as(Tensor(a) x, Tensor other) -> Tensor(a)")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return expand(x, other.sizes)


@composite("anyshape::expand(Tensor(a) x, SymInt[] size) -> Tensor(a)")
def expand(x: Tensor, size: Sizes) -> Tensor:
    added = len(size) - x.ndim
    require(added >= 0, "a tensor of shape {} cannot be expanded to {}", x.sizes, size)
    return Expand.operator(x, [x.sizes[i - added] if n == -1 and i >= added else n for i, n in enumerate(size)])


def _existing_axis(x: Tensor, dim: int) -> int:
    require(x.ndim > 0, "cannot index a tensor that has no axes", error=OutOfRangeError)
    return axis_of(dim, x.ndim)


def _from_either_end(position: Size, size: Size) -> Size:
    return position + size if decide(lt(position, 0)) else position


def _clamped_bound(bound: Size, size: Size) -> Size:
    if isinstance(bound, int) and abs(bound) >= 1 << 62:  # How PyTorch spells an open end.
        return size if bound > 0 else 0
    if known(lt(bound, 0)) or not decide(ge(bound, 0)):
        return maximum(size + bound, 0)
    return bound if known(ge(size, bound)) else minimum(bound, size)


@composite("anyshape::slice(Tensor(a) x, int dim=0, SymInt? start=None, SymInt? end=None, int step=1) -> Tensor(a)")
def slice_axis(x: Tensor, dim: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    axis = _existing_axis(x, dim)
    if step <= 0:
        raise ArgumentError(f"the step of a slice must be positive, not {step}", fix="use flip() to reverse an axis")
    size = simplify(x.sizes[axis])
    first = 0 if start is None else _clamped_bound(start, size)
    stop = size if end is None else _clamped_bound(end, size)
    return Stride.operator(x, axis, first, ceil_div(maximum(stop - first, 0), step), step)


@composite("anyshape::narrow(Tensor(a) x, int dim, SymInt start, SymInt length) -> Tensor(a)")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    axis = _existing_axis(x, dim)
    first = _from_either_end(start, x.sizes[axis])
    require(
        all_of(ge(first, 0), ge(length, 0), ge(x.sizes[axis], first + length)),
        "cannot take {} elements from position {} of an axis of size {}", length, start, x.sizes[axis],
        error=OutOfRangeError,
    )  # fmt: skip
    return Stride.operator(x, axis, first, length, 1)


@composite("anyshape::select(Tensor(a) x, int dim, SymInt index) -> Tensor(a)")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    axis = _existing_axis(x, dim)
    size = x.sizes[axis]
    require(
        all_of(lt(index, size), ge(index + size, 0)),
        "index {} is out of range for dimension {} of shape {}", index, axis, x.sizes,
        error=OutOfRangeError,
    )  # fmt: skip
    return StrictReshape.operator(
        Stride.operator(x, axis, _from_either_end(index, size), 1, 1), replaced(x.sizes, axis)
    )


@composite("anyshape::flip(Tensor x, int[] dims) -> Tensor")
def flip(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    for axis in [axis_of(dim, x.ndim) for dim in dims if x.ndim]:
        x = Stride.operator(x, axis, x.sizes[axis] - 1, x.sizes[axis], -1)
    return Clone.operator(x)


@composite("anyshape::unbind(Tensor(a) x, int dim=0) -> Tensor(a)[]")
def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return tuple(select(x, dim, index) for index in range(specialise(x.sizes[_existing_axis(x, dim)])))


@composite("anyshape::split(Tensor(a) x, SymInt[1] split_size, int dim=0) -> Tensor(a)[]")
def split(x: Tensor, split_size: Sizes, dim: int) -> tuple[Tensor, ...]:
    """One size cuts equal pieces and a shorter last one; several give each piece's own."""
    size = x.sizes[_existing_axis(x, dim)]
    if len(split_size) == 1 and decide(ne(size, 0)):
        (piece,) = split_size
        require(ge(piece, 1), "cannot split a size of {} into pieces of {}", size, piece)
        whole = specialise(ceil_div(size, piece)) - 1
        split_size = (*[piece] * whole, size - piece * whole)
    elif len(split_size) == 1:
        split_size = (0,)
    return split_with_sizes(x, split_size, dim)


@composite("anyshape::split_with_sizes(Tensor(a) x, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]")
def split_with_sizes(x: Tensor, split_sizes: Sizes, dim: int) -> tuple[Tensor, ...]:
    axis = _existing_axis(x, dim)
    require_valid_sizes(split_sizes)
    require(eq(total(split_sizes), x.sizes[axis]), "the pieces {} do not add up to {}", split_sizes, x.sizes[axis])
    return tuple(Stride.operator(x, axis, total(split_sizes[:i]), size, 1) for i, size in enumerate(split_sizes))


@composite("anyshape::chunk(Tensor(a) x, int chunks, int dim=0) -> Tensor(a)[]")
def chunk(x: Tensor, chunks: int, dim: int) -> tuple[Tensor, ...]:
    require(chunks > 0, "cannot cut a tensor into {} chunks", chunks)
    size = x.sizes[_existing_axis(x, dim)]
    return split_with_sizes(x, [0] * chunks, dim) if decide(eq(size, 0)) else split(x, ceil_div(size, chunks), dim)


@composite("anyshape::repeat(Tensor x, SymInt[] repeats) -> Tensor")
def repeat(x: Tensor, repeats: Sizes) -> Tensor:
    require(len(repeats) >= x.ndim, "a tensor of shape {} cannot be repeated by {}", x.sizes, repeats)
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.sizes, strict=True))
    spaced = Reshape.operator(x, [n for _, size in pairs for n in (1, size)])
    tiled = Expand.operator(spaced, [n for pair in pairs for n in pair])
    return Clone.operator(Reshape.operator(tiled, [times * size for times, size in pairs]))
