"""How a program on a GPU reads and returns a library's tensors: those that are on that GPU, and those on the host."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from anyshape.backends.cuda.copies import dense_copy
from anyshape.gpu import DeviceArray, device_named
from anyshape.runtime.adapter import MemoryExtent, TensorAdapter, array_at, digest_of_memory
from anyshape.runtime.guard_table import GuardTable
from anyshape.tensor import DType
from anyshape.tensor.options import CPU

_ALIGNMENT = 16  # Kernels take it for granted, and read that many bytes at once.


class _Adapter(TensorAdapter):
    def __init__(self, library: TensorAdapter, device: str) -> None:
        self._library, self._device = library, device_named(device)

    def dtype_of(self, tensor: Any) -> DType:
        return self._library.dtype_of(tensor)

    def shape_of(self, tensor: Any) -> tuple[int, ...]:
        return self._library.shape_of(tensor)

    def memory_extent(self, tensor: Any) -> MemoryExtent:
        return self._library.memory_extent(tensor)

    def address(self, tensor: Any) -> int:
        return tensor.address if type(tensor) is DeviceArray else self._library.address(tensor)

    def addresses(self, tensors: Sequence[Any]) -> list[int]:
        return self._library.addresses(tensors)

    def pinned(self, tensor: Any) -> object:
        return tensor if type(tensor) is DeviceArray else self._library.pinned(tensor)


class _Resident(_Adapter):
    def can_read(self, tensor: Any) -> bool:
        return self._library.device_of(tensor) == self._device.name

    def is_dense(self, tensor: Any) -> bool:
        return self._library.is_dense(tensor) and not self._library.address(tensor) % _ALIGNMENT

    def dense(self, tensor: Any) -> Any:
        dense = self._library.dense(tensor)
        if (address := self._library.address(dense)) % _ALIGNMENT:
            return dense_copy(DeviceArray(self._device, address, dense.shape, self.dtype_of(dense), dense))
        return dense

    def flat_memory(self, address: int, length: int, dtype: DType) -> tuple[int, object]:
        memory = DeviceArray(self._device, address, (length,), dtype, None)
        memory = dense_copy(memory) if address % _ALIGNMENT else memory
        return memory.address, memory

    def wrap_output(self, block: Any, dtype: DType) -> Any:
        return self._library.from_device(block)

    def add_guards(self, guards: GuardTable, tensors: Sequence[Any], are_copied: bool) -> None:
        self._library.add_guards(guards, tensors, are_copied)


class _Uploaded(_Adapter):
    """Adapts host tensors. A weight is hashed whole at each call, which costs less than uploading it again."""

    def can_read(self, tensor: Any) -> bool:
        return self._library.can_read(tensor)

    def is_dense(self, tensor: Any) -> bool:
        return False

    def dense(self, tensor: Any) -> DeviceArray:
        dense, dtype = self._library.dense(tensor), self.dtype_of(tensor)
        return DeviceArray.upload(self._device, array_at(self._library.address(dense), dense.shape, dtype), dtype)

    def flat_memory(self, address: int, length: int, dtype: DType) -> tuple[int, object]:
        memory = DeviceArray.upload(self._device, array_at(address, (length,), dtype), dtype)
        return memory.address, memory

    def wrap_output(self, block: Any, dtype: DType) -> Any:
        return self._library.from_array(block.read())

    def add_guards(self, guards: GuardTable, tensors: Sequence[Any], are_copied: bool) -> None:
        guards.steady(lambda: [self.can_read(tensor) and self._digest(tensor) for tensor in tensors])

    def _digest(self, tensor: Any) -> object:
        own = self.memory_extent(tensor)
        digest = digest_of_memory(own.address, own.shape, own.strides, own.dtype.itemsize)
        return tuple(own.shape), tuple(own.strides), own.dtype, self._library.negates(tensor), digest


@cache
def adapted(library: TensorAdapter, source_device: str, device: str) -> TensorAdapter:
    return (_Uploaded if source_device == CPU else _Resident)(library, device)
