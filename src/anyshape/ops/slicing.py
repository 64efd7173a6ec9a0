"""Operators that take evenly spaced elements along an axis."""

from __future__ import annotations

from itertools import pairwise

from anyshape.errors import ArgumentError, DTypeError, OutOfRangeError
from anyshape.ops.definition import composite
from anyshape.ops.reading import elements
from anyshape.ops.rules import axes_of, existing_axis, replaced, require_valid_sizes
from anyshape.ops.views import Clone, Slice, StrictReshape
from anyshape.shapes import (
    Size,
    all_of,
    ceil_div,
    decide,
    eq,
    ge,
    is_negative,
    known,
    lt,
    maximum,
    minimum,
    ne,
    require,
    simplify,
    specialise,
    total,
)
from anyshape.tensor import DType, Sizes, Tensor


def _from_either_end(position: Size, size: Size) -> Size:
    if known(ge(position, 0)):
        return position
    return position + size * (1 if known(lt(position, 0)) else is_negative(position))


def _clamped_bound(bound: Size, size: Size) -> Size:
    if isinstance(bound, int) and abs(bound) >= 1 << 62:  # PyTorch passes such a number for an open end.
        return size if bound > 0 else 0
    position = _from_either_end(bound, size)
    position = position if known(ge(position, 0)) else maximum(position, 0)
    return position if known(ge(size, bound)) else minimum(position, size)


@composite("anyshape::slice(Tensor(a) x, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor(a)")
def slice_axis(x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    axis = existing_axis(x, dim)
    if isinstance(step, int) and step <= 0:
        raise ArgumentError(f"the step of a slice must be positive, not {step}", fix="use flip() to reverse an axis")
    require(ge(step, 1), "the step of a slice must be positive, not {}", step, error=ArgumentError)
    size, step = simplify(x.sizes[axis]), maximum(step, 1)  # The maximum lets kernels prove the step positive.
    first = 0 if start is None else _clamped_bound(start, size)
    stop = size if end is None else _clamped_bound(end, size)
    return Slice.operator(x, axis, first, ceil_div(maximum(stop - first, 0), step), step)


@composite("anyshape::narrow(Tensor(a) x, int dim, SymInt start, SymInt length) -> Tensor(a)")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    axis = existing_axis(x, dim)
    first = _from_either_end(start, x.sizes[axis])
    require(
        all_of(ge(first, 0), ge(length, 0), ge(x.sizes[axis], first + length)),
        "cannot take {} elements from position {} of an axis of size {}", length, start, x.sizes[axis],
        error=OutOfRangeError,
    )  # fmt: skip
    return Slice.operator(x, axis, first, length, 1)


@composite("anyshape::select(Tensor(a) x, int dim, SymInt index) -> Tensor(a)")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    axis = existing_axis(x, dim)
    size = x.sizes[axis]
    require(
        all_of(lt(index, size), ge(index + size, 0)),
        "index {} is out of range for dimension {} of shape {}", index, axis, x.sizes,
        error=OutOfRangeError,
    )  # fmt: skip
    return StrictReshape.operator(Slice.operator(x, axis, _from_either_end(index, size), 1, 1), replaced(x.sizes, axis))


@composite("anyshape::flip(Tensor x, int[] dims) -> Tensor")
def flip(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    for axis in axes_of(dims, x.ndim) if dims else ():
        x = Slice.operator(x, axis, x.sizes[axis] - 1, x.sizes[axis], -1)
    return Clone.operator(x)


@composite("anyshape::unbind(Tensor(a) x, int dim=0) -> Tensor(a)[]")
def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return tuple(select(x, dim, index) for index in range(specialise(x.sizes[existing_axis(x, dim)])))


@composite("anyshape::split.size(Tensor(a) x, SymInt split_size, int dim=0) -> Tensor(a)[]")
def split(x: Tensor, piece: Size, dim: int) -> tuple[Tensor, ...]:
    """Splits into equal pieces, of which the last may be shorter."""
    size = x.sizes[existing_axis(x, dim)]
    if not decide(ne(size, 0)):
        return split_with_sizes(x, [0], dim)
    require(ge(piece, 1), "cannot split a size of {} into pieces of {}", size, piece)
    whole = specialise(ceil_div(size, piece)) - 1
    return split_with_sizes(x, [*[piece] * whole, size - piece * whole], dim)


@composite("anyshape::split.sizes(Tensor(a) x, SymInt[] split_size, int dim=0) -> Tensor(a)[]")
def split_by_list(x: Tensor, split_sizes: Sizes, dim: int) -> tuple[Tensor, ...]:
    return split_with_sizes(x, split_sizes, dim)


@composite("anyshape::split_with_sizes(Tensor(a) x, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]")
def split_with_sizes(x: Tensor, split_sizes: Sizes, dim: int) -> tuple[Tensor, ...]:
    axis = existing_axis(x, dim)
    require_valid_sizes(split_sizes)
    require(eq(total(split_sizes), x.sizes[axis]), "the pieces {} do not add up to {}", split_sizes, x.sizes[axis])
    return tuple(Slice.operator(x, axis, total(split_sizes[:i]), size, 1) for i, size in enumerate(split_sizes))


@composite("anyshape::chunk(Tensor(a) x, int chunks, int dim=0) -> Tensor(a)[]")
def chunk(x: Tensor, chunks: int, dim: int) -> tuple[Tensor, ...]:
    require(chunks > 0, "cannot cut a tensor into {} chunks", chunks)
    size = x.sizes[existing_axis(x, dim)]
    return split_with_sizes(x, [0] * chunks, dim) if decide(eq(size, 0)) else split(x, ceil_div(size, chunks), dim)


@composite("anyshape::tensor_split.tensor(Tensor(a) x, Tensor indices, int dim=0) -> Tensor(a)[]")
def split_by_tensor(x: Tensor, places: Tensor, dim: int) -> tuple[Tensor, ...]:
    require(places.dtype is DType.int64, "tensor_split needs int64 indices, not {}", places.dtype, error=DTypeError)
    require(places.ndim <= 1, "tensor_split needs a vector of indices, not shape {}", places.sizes)
    numbers = elements(places)
    return split_at(x, numbers, dim) if places.ndim else split_evenly(x, numbers[0], dim)


@composite("anyshape::tensor_split.sections(Tensor(a) x, SymInt sections, int dim=0) -> Tensor(a)[]")
def split_evenly(x: Tensor, sections: Size, dim: int) -> tuple[Tensor, ...]:
    count = specialise(sections)
    require(count > 0 and x.ndim > 0, "cannot split shape {} into {} sections", x.sizes, count)
    size = x.sizes[existing_axis(x, dim)]
    return split_with_sizes(x, [ceil_div(size - piece, count) for piece in range(count)], dim)


@composite("anyshape::tensor_split.indices(Tensor(a) x, SymInt[] indices, int dim=0) -> Tensor(a)[]")
def split_at(x: Tensor, places: Sizes, dim: int) -> tuple[Tensor, ...]:
    return tuple(slice_axis(x, dim, start, end) for start, end in pairwise([None, *places, None]))
