"""Operators that give the same elements other axes: merged, split, reordered or repeated."""

from __future__ import annotations

from anyshape.errors import ArgumentError
from anyshape.ops.definition import composite
from anyshape.ops.rules import axes_of, axis_of, existing_axis, is_minus_one, replaced, require_valid_sizes
from anyshape.ops.views import Clone, Expand, Permute, Reshape, StrictReshape
from anyshape.shapes import decide, eq, floor_div, ne, product, require, simplify
from anyshape.tensor import Sizes, Tensor


def _with_plain_minus_ones(sizes: Sizes) -> Sizes:
    return tuple(-1 if is_minus_one(size) else size for size in sizes)


def _with_inferred_size(x: Tensor, sizes: Sizes) -> Sizes:
    sizes = _with_plain_minus_ones(sizes)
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
    axis = existing_axis(x, dim)
    require(len(sizes) > 0, "unflatten needs at least one size")
    if -1 in (sizes := _with_plain_minus_ones(sizes)):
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
    axes = range(x.ndim) if dim is None else axes_of(dim, x.ndim) if dim else ()
    kept = [size for axis, size in enumerate(x.sizes) if axis not in axes or not decide(eq(size, 1))]
    return StrictReshape.operator(x, kept)


@composite("anyshape::permute(Tensor(a) x, int[] dims) -> Tensor(a)")
def permute(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return Permute.operator(x, [axis_of(dim, x.ndim) for dim in dims])


@composite("anyshape::transpose(Tensor(a) x, int dim0, int dim1) -> Tensor(a)")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    first, second = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return Permute.operator(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@composite("anyshape::swapaxes(Tensor(a) x, int axis0, int axis1) -> Tensor(a)")
def swapaxes(x: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(x, axis0, axis1)


@composite("anyshape::movedim(Tensor(a) x, int[1] source, int[1] destination) -> Tensor(a)")
def movedim(x: Tensor, source: tuple[int, ...], destination: tuple[int, ...]) -> Tensor:
    moved = {axis_of(to, x.ndim): axis_of(dim, x.ndim) for dim, to in zip(source, destination, strict=False)}
    is_pairing = len(source) == len(destination) == len(set(moved.values()))
    require(is_pairing, "cannot move the dimensions {} to {}", source, destination, error=ArgumentError)
    others = (axis for axis in range(x.ndim) if axis not in moved.values())
    return Permute.operator(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


@composite("anyshape::t(Tensor(a) x) -> Tensor(a)")
def transpose_matrix(x: Tensor) -> Tensor:
    require(x.ndim <= 2, "t() needs a tensor with at most two axes, not shape {}", x.sizes)
    return x.T


@composite("anyshape::view_as(Tensor(a) x, Tensor other) -> Tensor(a)")
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return view(x, other.sizes)


@composite("anyshape::reshape_as(Tensor(a) x, Tensor other) -> Tensor(a)")
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return reshape(x, other.sizes)


@composite("anyshape::expand_as(Tensor(a) x, Tensor other) -> Tensor(a)")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return expand(x, other.sizes)


@composite("anyshape::expand(Tensor(a) x, SymInt[] size) -> Tensor(a)")
def expand(x: Tensor, size: Sizes) -> Tensor:
    added = len(size) - x.ndim
    require(added >= 0, "a tensor of shape {} cannot be expanded to {}", x.sizes, size)
    sizes = [x.sizes[i - added] if i >= added and is_minus_one(n) else n for i, n in enumerate(size)]
    return Expand.operator(x, sizes)


@composite("anyshape::broadcast_to(Tensor(a) x, SymInt[] size) -> Tensor(a)")
def broadcast_to(x: Tensor, size: Sizes) -> Tensor:
    return expand(x, size)


@composite("anyshape::repeat(Tensor x, SymInt[] repeats) -> Tensor")
def repeat(x: Tensor, repeats: Sizes) -> Tensor:
    require(len(repeats) >= x.ndim, "a tensor of shape {} cannot be repeated by {}", x.sizes, repeats)
    require_valid_sizes(repeats)
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.sizes, strict=True))
    spaced = Reshape.operator(x, [n for _, size in pairs for n in (1, size)])
    tiled = Expand.operator(spaced, [n for pair in pairs for n in pair])
    return Clone.operator(Reshape.operator(tiled, [times * size for times, size in pairs]))


@composite("anyshape::tile(Tensor x, SymInt[] dims) -> Tensor")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    return repeat(x, (1,) * (x.ndim - len(repeats)) + repeats)
