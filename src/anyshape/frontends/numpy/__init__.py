"""The NumPy front end: a function of arrays is traced with proxies that follow NumPy's rules."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from anyshape.call.library import Frontend
from anyshape.call.trampoline import TensorAccess
from anyshape.call.views import ARRAY_VIEWS
from anyshape.errors import UnsupportedError
from anyshape.frontends.numpy import functions, indexing, ordering, reductions, sizes, ufuncs  # noqa: F401
from anyshape.frontends.numpy.factories import shape_functions, traced_factories
from anyshape.frontends.numpy.operands import as_tensor, reading_arrays
from anyshape.frontends.numpy.proxy import ArrayProxy, ScalarProxy
from anyshape.graph import Tracer
from anyshape.runtime.adapter import MemoryExtent, dense_array, memory_extent_of_array, output_as_array
from anyshape.system.forking import cached_property
from anyshape.tensor import Array, DType, Tensor
from anyshape.tensor.dtype import from_numpy_dtype


class NumpyFrontend(Frontend):
    tensor_type = np.ndarray
    views = ARRAY_VIEWS
    defers_fast_path = True

    @cached_property
    def access(self) -> TensorAccess:
        from anyshape.frontends.numpy.c_api import array_functions

        return TensorAccess(array_functions(), dense_array, has_byte_strides=True)

    def describe(self, tensor: Array) -> Hashable:
        kind: type = type(tensor)
        return kind, tensor.dtype, tensor.ndim

    def from_array(self, array: Array) -> Array:
        return array

    def dtype_of(self, tensor: Array) -> DType:
        if type(tensor) not in (np.ndarray, np.memmap):
            raise UnsupportedError(f"arrays of the subclass {type(tensor).__name__} are not supported")
        return from_numpy_dtype(tensor.dtype)

    def address(self, tensor: Array) -> int:
        return tensor.ctypes.data

    def dense(self, tensor: Array) -> Array:
        return dense_array(tensor)

    def pinned(self, tensor: Array) -> object:
        return tensor

    def wrap_output(self, block: int, dtype: DType) -> Array:
        return output_as_array(block, dtype)

    def memory_extent(self, tensor: Array) -> MemoryExtent:
        return memory_extent_of_array(tensor, self.dtype_of(tensor))

    def overwrite(self, target: Array, region: Sequence[Any], value: Array, records_grad: bool) -> None:
        reduce(getitem, region, target)[...] = value

    def stack(self, tensors: Sequence[Array]) -> Array:
        return np.stack(tensors)

    def wrap(self, traced: Tensor, needs_grad: bool, device: str) -> ArrayProxy:
        return ArrayProxy(traced) if traced.ndim else ScalarProxy(traced)

    def unwrap(self, value: Any) -> Tensor:
        return value.traced if isinstance(value, ArrayProxy) else as_tensor(value)

    @contextmanager
    def tracing(self, tracer: Tracer) -> Iterator[None]:
        with reading_arrays(), shape_functions, traced_factories:
            yield

    def proxy(self, traced: Tensor, example: Array) -> ArrayProxy:
        return ArrayProxy(traced)

    def traced_tensor(self, value: object) -> Tensor | None:
        return value.traced if isinstance(value, ArrayProxy) else None
