"""Attention as training needs it: with dropout, and its gradients. On a CPU neither holds a whole matrix of scores.

Their results put the last axis of heads after the rows, which is where the products around attention want it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.kernel import Index, Scalar, Source, broadcast_index, flatten, unflatten
from anyshape.kernel.build import accumulated
from anyshape.ops.attention import Attention, attention_derivative, attention_weights, scale_in_kernel
from anyshape.ops.definition import PRIMITIVES, primitive
from anyshape.ops.sequential import Destination, Sequential
from anyshape.ops.views import Slice
from anyshape.ops.windows import Regroup
from anyshape.shapes import Size, Symbol, extent_of, loop_index, product, total
from anyshape.tensor import Array, Sizes, Tensor, TensorType, Typed

if TYPE_CHECKING:
    from anyshape.kernel.loops import Kernel

_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? bias, float? scale, bool is_causal"


def _rows_first(axes: Sequence[Any]) -> Any:
    """Swaps the heads and the rows in the sizes or the index of `[..., heads, rows, columns]`."""
    return (*axes[:-3], axes[-2], axes[-3], axes[-1]) if len(axes) > 2 else tuple(axes)


def swap_heads_and_rows(x: Tensor) -> Tensor:
    """Swaps the head axis and the row axis."""
    return x.permute(_rows_first(range(x.ndim)))


@primitive(f"prim::dropped_attention({_ARGUMENTS}, Tensor factors) -> Tensor")
class DroppedAttention(Sequential):
    """Attention whose weights are multiplied by `factors` after the softmax. It is decomposed for a GPU."""

    def shape(self, *args: Any) -> TensorType:
        plain = PRIMITIVES[Attention.operator].shape(*args[:-1])
        assert plain is not None
        return TensorType(_rows_first(plain.sizes), plain.dtype)

    def reference(self, result: TensorType, *args: Any) -> Array:
        return self.decompose(*_tensors(args)).numpy().copy()

    def decompose(self, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        return swap_heads_and_rows((attention_weights(query, key, *options[:-1]) * options[-1]) @ value)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, *args: Any) -> Tensor:
        return attention_derivative(position, swap_heads_and_rows(gradient), *args)

    def kernel(self, destination: Destination, *args: Any) -> Kernel:
        from anyshape.kernel.loops import AttentionKernel

        space = _Space(args[-1].sizes[:-2], *args[:3])
        index, summed = space.result_at(space.query, space.column)
        return AttentionKernel(
            *space.scalars(*args[:-1]), destination(index, summed), factors=space.of_scores(args[-1])
        )


@primitive(f"prim::attention_gradients(Tensor gradient, {_ARGUMENTS}, Tensor? factors) -> Tensor")
class AttentionGradients(Sequential):
    """The gradients of the queries, the keys and the values, concatenated in one vector. It is only for a CPU."""

    def shape(self, gradient: Typed, *args: Any) -> TensorType:
        return TensorType((total(map(product, _parts(gradient, *args[:3]))),), gradient.dtype)

    def reference(self, result: TensorType, *args: Any) -> Array:
        gradient, *operands = _tensors(args)
        parts = (swap_heads_and_rows(attention_derivative(position, gradient, *operands)) for position in range(3))
        return np.concatenate([part.numpy().ravel() for part in parts])

    def kernel(self, destination: Destination, gradient: Source, *args: Any) -> Kernel:
        from anyshape.kernel.loops import AttentionGradientKernel

        space, parts = _Space(gradient.sizes[:-2], *args[:3]), _parts(gradient, *args[:3])
        stores = []
        for at, place in enumerate(
            [(space.query, space.feature), (space.key, space.feature), (space.key, space.column)]
        ):
            index, summed = space.result_at(*place)
            stores.append(destination((_start_of(parts, at) + flatten(index, parts[at]),), summed))
        return AttentionGradientKernel(
            *space.scalars(*args[:-1]), stores[0], factors=space.of_scores(args[-1]),
            gradient=space.read(gradient, space.query, space.column), of_keys=stores[1], of_values=stores[2],
        )  # fmt: skip


class _Space:
    def __init__(self, heads: Sizes, query: Source, key: Source, value: Source) -> None:
        self.head, self.query = loop_index("head", product(heads)), loop_index("query", query.sizes[-2])
        self.key, self.feature = loop_index("key", key.sizes[-2]), loop_index("feature", query.sizes[-1])
        self.column = loop_index("column", value.sizes[-1])
        self._heads, self._head_index, self._dtype = heads, unflatten(self.head, heads), query.dtype

    def read(self, source: Source, row: Symbol, within: Symbol) -> Scalar:
        sizes = (*self._heads, extent_of(row), extent_of(within))
        return source.at(broadcast_index((*self._head_index, row, within), sizes, source.sizes))

    def of_scores(self, source: Source | None) -> Scalar | None:
        return None if source is None else self.read(source, self.query, self.key)

    def result_at(self, row: Symbol, within: Symbol) -> tuple[Index, Scalar]:
        return _rows_first((*self._head_index, row, within)), accumulated(self._dtype, self.head, row, within)

    def scalars(
        self, queries: Source, keys: Source, values: Source, bias: Source | None, scale: Any, is_causal: bool
    ) -> tuple[Symbol, Symbol, Symbol, Symbol, Symbol, Scalar, Scalar, Scalar, Scalar | None, Scalar, bool]:
        """Returns the leading fields that both attention kernels take."""
        query, key, feature, column = self.query, self.key, self.feature, self.column
        return (
            self.head, query, key, feature, column,
            self.read(queries, query, feature), self.read(keys, key, feature), self.read(values, key, column),
            self.of_scores(bias), scale_in_kernel(scale, queries.sizes[-1], self._dtype), is_causal,
        )  # fmt: skip


def attention_gradients(gradient: Tensor, *args: Any) -> list[Tensor]:
    """Returns the gradients of the queries, the keys and the values, each with all of the result's heads."""
    flat, parts = AttentionGradients.operator(gradient, *args), _parts(gradient, *args[:3])
    slices = (Slice.operator(flat, 0, _start_of(parts, at), product(parts[at]), 1) for at in range(3))
    return [swap_heads_and_rows(Regroup.operator(part, sizes)) for part, sizes in zip(slices, parts, strict=True)]


def _parts(gradient: Typed, *operands: Typed) -> list[Sizes]:
    return [_rows_first((*gradient.sizes[:-2], *operand.sizes[-2:])) for operand in operands]


def _start_of(parts: Sequence[Sizes], position: int) -> Size:
    return total(map(product, parts[:position]))


def _tensors(args: Sequence[Any]) -> list[Any]:
    return [Tensor(x) if isinstance(x, np.ndarray) else x for x in args]
