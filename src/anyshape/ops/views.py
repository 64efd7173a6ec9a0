"""Primitives that rearrange elements and compute nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.errors import ShapeError
from anyshape.kernel import Index, Scalar, Source, broadcast_index, flatten, unflatten
from anyshape.ops.definition import Aliasing, Pattern, Primitive, primitive
from anyshape.ops.rules import replaced, require_broadcasts_to, require_valid_sizes
from anyshape.shapes import Size, eq, product, require
from anyshape.tensor import Array, Sizes, Tensor, TensorType, Typed
from anyshape.tensor.lookup import named_operator


class View(Primitive):
    pattern = Pattern.VIEW
    aliases: Aliasing = "always"
    derivative_reads_values = False

    def lower(self, result: TensorType, index: Index, x: Source, *args: Any) -> Scalar:
        return x.at(self.source_index(index, result.sizes, x.sizes, *args))

    def source_index(self, *args: Any, **kwargs: Any) -> Index:
        """Takes `(index, result sizes, source sizes, ...)`. Returns where that result element is in the source."""
        raise NotImplementedError


class Rearrangement(View):
    """A view that shows every element exactly once."""

    def result_index(self, *args: Any, **kwargs: Any) -> Index:
        """Takes `(index, result sizes, source sizes, ...)`. Returns where that source element is in the result."""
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


@primitive("prim::stride(Tensor(a) x, int axis, SymInt start, SymInt length, SymInt step) -> Tensor(a)")
class Slice(View):
    """`length` elements, `step` apart, which the caller makes sure exist. Saved files call it `prim::stride`."""

    def shape(self, x: Typed, axis: int, start: Size, length: Size, step: Size) -> TensorType:
        return TensorType(replaced(x.sizes, axis, length), x.dtype)

    def reference(self, result: TensorType, x: Array, axis: int, start: int, length: int, step: int) -> Array:
        return x[strided_key(axis, start, length, step)]

    def source_index(
        self, index: Index, result: Sizes, source: Sizes, axis: int, start: Size, length: Size, step: Size
    ) -> Index:
        return replaced(index, axis, start + index[axis] * step)

    def derivative(
        self, position: int, gradient: Tensor, result: Tensor, x: Tensor, axis: int, start: Size, _: Size, step: Size
    ) -> Tensor:
        return named_operator("prim::overlay")(gradient.new_zeros(x.sizes), gradient, axis, start, step)


def strided_key(axis: int, start: int, length: int, step: int) -> tuple[slice, ...]:
    stop = start + length * step
    return (*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step) if length else slice(0))


class _Identity(Primitive):
    """Returns its operand. Graph values have no memory, so only the tracer's aliases tell the subclasses apart."""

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
