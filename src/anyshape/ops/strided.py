"""A view of flat memory with any strides: how a trace sees arguments whose overlap or layout matters to a write."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.kernel import Index
from anyshape.ops.creation import Iota
from anyshape.ops.definition import primitive
from anyshape.ops.scatters import Scatter
from anyshape.ops.views import View
from anyshape.shapes import Size, total
from anyshape.tensor import Array, Sizes, Tensor, TensorType, Typed


@primitive("prim::strided(Tensor(a) flat, SymInt offset, SymInt[] sizes, SymInt[] strides) -> Tensor(a)")
class Strided(View):
    """`as_strided` on a vector. The caller makes sure that every element exists."""

    def shape(self, flat: Typed, offset: Size, sizes: Sizes, strides: Sizes) -> TensorType:
        return TensorType(sizes, flat.dtype)

    def reference(self, result: TensorType, flat: Array, offset: int, sizes: Any, strides: Any) -> Array:
        return np.lib.stride_tricks.as_strided(flat[offset:], sizes, [step * flat.strides[0] for step in strides])

    def source_index(self, index: Index, result: Sizes, source: Sizes, offset: Size, _: Sizes, strides: Sizes) -> Index:
        return (offset + total(position * step for position, step in zip(index, strides, strict=True)),)

    def derivative(self, position: int, gradient: Tensor, result: Tensor, flat: Tensor, *layout: Any) -> Tensor:
        places = Strided.operator(Iota.operator(flat.sizes[0]), *layout)
        return Scatter.operator(gradient.new_zeros(flat.sizes), [places], gradient, "add")
