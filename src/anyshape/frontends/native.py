"""The front end for anyshape's own tensors, which the tracer handles as they are."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from functools import reduce
from operator import getitem
from typing import Any

from anyshape.autograd.tape import Step, attach, edge_of
from anyshape.call.library import Frontend
from anyshape.call.views import ViewFunctions
from anyshape.dispatch import local_keys
from anyshape.errors import UnsupportedError
from anyshape.frontends.native_weights import CopiedWeights
from anyshape.gpu import DeviceArray
from anyshape.graph.tracer import escaped_tensor
from anyshape.ops.joining import stack
from anyshape.ops.views import strided_key
from anyshape.runtime.adapter import MemoryExtent, dense_array, memory_extent_of_array, output_as_array
from anyshape.runtime.guard_table import GuardTable
from anyshape.tensor import Array, DType, Tensor
from anyshape.tensor.modes import GradMode, is_grad_enabled


class _NoBackward(Step):
    def backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        raise UnsupportedError(
            "backward through the result of a compiled function is not supported",
            fix="compile the gradient itself: anyshape.compile(anyshape.grad(function))",
        )


_VIEWS: ViewFunctions = {
    "slice": lambda x, *numbers: x[strided_key(*numbers)],
    "permute": lambda x, *axes: x.permute(axes),
    "reshape": lambda x, *sizes: x.reshape(sizes),
    "expand": lambda x, *sizes: x.expand(sizes),
    "contiguous": lambda x: x.contiguous(),
    "detach": lambda x: x.detach(),
    "untracked": lambda x: x.detach(),
    "windows": lambda x, axis, size, step: x.unfold(axis, size, step).movedim(-1, axis + 1),
    "diagonal": lambda x: x.diagonal(0, -2, -1),
}


def _array_of(tensor: Tensor) -> Array:
    """Returns the array for reading. `numpy()` would count as an access that may write."""
    return tensor.numpy() if tensor._data is None else tensor._data


class NativeFrontend(Frontend):
    tensor_type = Tensor
    views = _VIEWS

    def describe(self, tensor: Tensor) -> Hashable:
        return tensor.dtype, len(tensor.sizes), tensor._keys, tensor._resident and tensor._resident.device

    def device_of(self, tensor: Tensor) -> str:
        return tensor.device

    def device_of_proxy(self, proxy: Any) -> str:
        return proxy.device

    def from_device(self, array: DeviceArray) -> Tensor:
        return Tensor._on_gpu(array)

    def mode(self) -> Hashable:
        return is_grad_enabled()

    def guard_mode(self, guards: GuardTable, mode: Any) -> None:
        if mode == is_grad_enabled():
            guards.steady(local_keys.get)  # It follows from these, which are read without Python.
        else:
            super().guard_mode(guards, mode)

    def settings(self) -> dict[str, object]:
        return {"anyshape's gradient mode": "on" if is_grad_enabled() else "off"}

    def in_mode(self, mode: bool) -> GradMode:
        return GradMode(mode)

    def from_array(self, array: Array) -> Tensor:
        return Tensor(array)

    def dtype_of(self, tensor: Tensor) -> DType:
        if tensor._traced is not None:
            raise escaped_tensor()
        if tensor._resident is None:
            tensor._read("a compiled function")
        return tensor.dtype

    def address(self, tensor: Tensor) -> int:
        return tensor._resident.address if tensor._resident else _array_of(tensor).ctypes.data

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor._resident:
            return tensor if tensor.is_contiguous() else Context().run(tensor._untracked_alias().contiguous)
        array = dense_array(_array_of(tensor))
        return tensor if array is tensor._data else Tensor(array)

    def pinned(self, tensor: Tensor) -> object:
        return tensor

    def wrap_output(self, block: int, dtype: DType) -> Tensor:
        return Tensor(output_as_array(block, dtype))

    def add_guards(self, guards: GuardTable, tensors: Sequence[Tensor], are_copied: bool) -> None:
        if are_copied:  # A tensor cannot be moved or reshaped.
            guards.same(True, CopiedWeights(tensors).are_unchanged)

    def memory_extent(self, tensor: Tensor) -> MemoryExtent:
        if array := tensor._resident:
            strides = [step * array.dtype.itemsize for step in array.strides]
            return MemoryExtent(array.address, array.shape, strides, array.dtype, is_read_only=False)
        return memory_extent_of_array(_array_of(tensor), tensor.dtype)

    def overwrite(self, target: Tensor, region: Sequence[Any], value: Tensor, records_grad: bool) -> None:
        with GradMode(records_grad):
            reduce(getitem, region, target).copy_(value)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return stack(tensors)

    def proxy(self, traced: Tensor, example: Tensor) -> Tensor:
        return traced._traced.tracer.placed(traced, example.device).requires_grad_(example.requires_grad)

    def wrap(self, traced: Tensor, needs_grad: bool, device: str) -> Tensor:
        return traced if traced.device == device else traced.to(device)

    def finisher(
        self, needing_grad: Sequence[int], weights: Sequence[Any]
    ) -> Callable[[list[Any], Sequence[Any]], None]:
        def refuse_backward(results: list[Any], arguments: Sequence[Any]) -> None:
            # Asked at each call, since a captured tensor may have come to require grad.
            sources = [x for x in (*arguments, *weights) if isinstance(x, Tensor) and x.requires_grad]
            if sources and is_grad_enabled():
                step = _NoBackward([edge_of(source) for source in sources], len(results))
                for number, result in enumerate(results):
                    if isinstance(result, Tensor) and result.dtype.is_floating_point:
                        attach(result, step, number)

        return refuse_backward

    def traced_tensor(self, value: object) -> Tensor | None:
        return value if isinstance(value, Tensor) and value._traced is not None else None
