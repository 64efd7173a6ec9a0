"""The front end for anyshape's own tensors, which the tracer handles as they are."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from anyshape.graph.tracer import escaped_tensor
from anyshape.jit.frontend import Frontend
from anyshape.runtime.exchange import adopt_array, dense_array
from anyshape.shapes import Size, SymInt, to_user
from anyshape.tensor import DType, Tensor


class NativeFrontend(Frontend):
    tensor_type = Tensor

    def describe(self, tensor: Tensor) -> Hashable:
        return tensor.dtype, len(tensor.sizes)

    def dtype_of(self, tensor: Tensor) -> DType:
        if tensor._traced is not None:
            raise escaped_tensor()
        return tensor.dtype

    def address(self, tensor: Tensor) -> int:
        return tensor.numpy().ctypes.data

    def dense(self, tensor: Tensor) -> Tensor:
        array = dense_array(tensor.numpy())
        return tensor if array is tensor.numpy() else Tensor(array)

    def pinned(self, tensor: Tensor) -> object:
        return tensor

    def adopt(self, block: int, dtype: DType) -> Tensor:
        return Tensor(adopt_array(block, dtype))

    def stamps(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [tensor._writes.count for tensor in tensors]

    def traced_tensor(self, value: object) -> Tensor | None:
        return value if isinstance(value, Tensor) and value._traced is not None else None

    def traced_size(self, value: object) -> Size | None:
        return value.size if isinstance(value, SymInt) else None

    def size_proxy(self, size: Size) -> int | SymInt:
        return to_user(size)
