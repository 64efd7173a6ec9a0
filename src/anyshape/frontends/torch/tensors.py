"""The dtypes of torch tensors, PyTorch's rules for the device of a result, and conversion to and from NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anyshape.call.views import ViewFunctions
from anyshape.errors import DeviceError, UnsupportedError
from anyshape.ops.views import strided_key
from anyshape.runtime.adapter import dense_array
from anyshape.support.pytree import instances_in
from anyshape.tensor import Array, DType
from anyshape.tensor.dtype import is_bfloat16

CPU = torch.device("cpu")
DEVICE_TYPES = ("cpu", "cuda")
TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in DType}
PART_DTYPES: dict[object, DType] = {torch.complex64: DType.float32, torch.complex128: DType.float64}

# Operators that take tensors from any devices, with the position of the one whose device the result has.
_FOLLOWS = {"aten::copy_": 0, "aten::copy": 0, "aten::type_as": 1, "aten::to.other": 1, "aten::expand_as": 0}
_FOLLOWS |= {"aten::view_as": 0, "aten::reshape_as": 0, "__setitem__": 0}
# These accept indices on the CPU, as their second argument.
_INDEXING = ("aten::index.Tensor", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_", "__getitem__")


def _slice(x: torch.Tensor, axis: int, start: int, length: int, step: int) -> torch.Tensor:
    return x.narrow(axis, start, length) if step == 1 and length else x[strided_key(axis, start, length, step)]


def _untracked(x: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return x[...]


VIEWS: ViewFunctions = {
    "slice": _slice,
    "permute": lambda x, *axes: x.permute(axes),
    "reshape": lambda x, *sizes: x.reshape(sizes),
    "expand": lambda x, *sizes: x.expand(sizes),
    "contiguous": torch.Tensor.contiguous,
    "detach": torch.Tensor.detach,
    "untracked": _untracked,
    "windows": lambda x, axis, size, step: x.unfold(axis, size, step).movedim(-1, axis + 1),
    "diagonal": lambda x: x.diagonal(0, -2, -1),
    "complex": lambda x: torch.view_as_complex(x if x.stride(-1) == 1 else x.contiguous()),
}


def resolved(device: torch.device) -> torch.device:
    if device.type not in DEVICE_TYPES:
        raise UnsupportedError(f"the device {device} is not supported inside compiled code", fix="use cpu or cuda")
    if device.type == "cpu":
        return CPU
    try:
        current = torch.cuda.current_device()  # It also starts PyTorch's use of the GPU.
    except (AssertionError, RuntimeError) as error:
        raise DeviceError(f"PyTorch cannot use the device {device}: {error}", fix="use the cpu") from None
    return torch.device("cuda", current if device.index is None else device.index)


def result_device(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    values = [*args, *kwargs.values()]
    if named := [value for value in values if isinstance(value, torch.device)]:
        return resolved(named[0])
    if name in _FOLLOWS:
        return args[_FOLLOWS[name]].device
    tensors = tensors_in(values)
    if all(tensor.is_cpu for tensor in tensors):
        return CPU
    if name in _INDEXING:
        tensors = [*tensors_in([args[0], *args[2:]]), *(index for index in tensors_in(args[1:2]) if not index.is_cpu)]
    # A single number on the host goes with any device.
    devices = list(dict.fromkeys(tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu))
    if devices[1:]:
        raise DeviceError(
            f"{name.partition('.')[0]} got tensors on different devices: {devices[0]} and {devices[1]}",
            fix=f'move the inputs and the model to one, as in `.to("{next(d for d in devices if d != CPU)}")`',
        )
    return devices[0]


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a real tensor as it is, and a complex one with a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_wrapper(kind: type) -> bool:
    """Tells whether a subclass holds other tensors in place of data, and lists them by PyTorch's protocol."""
    is_listed = kind is not torch.Tensor and hasattr(kind, "__tensor_flatten__") and issubclass(kind, torch.Tensor)
    return is_listed and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def tensors_in(value: Any) -> list[Any]:
    return instances_in(value, torch.Tensor)


def tensor_of(array: Array) -> torch.Tensor:
    array = dense_array(array if array.flags.writeable else array.copy())
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def array_of(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(DType.bfloat16.numpy)
    return tensor.detach().numpy()
