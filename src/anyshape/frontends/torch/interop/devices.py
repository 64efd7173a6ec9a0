"""Lets compiled programs use PyTorch's GPU allocator and its current stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyshape.frontends.torch import private
from anyshape.frontends.torch.tensors import TORCH_DTYPES
from anyshape.gpu import Allocator, Device, driver
from anyshape.tensor import DType


class TorchAllocator(Allocator):
    def is_active(self) -> bool:
        return private.is_cuda_in_use()

    def current_ordinal(self) -> int:
        return torch.cuda.current_device()

    def stream(self, device: Device) -> int:
        return private.current_stream(device.ordinal)

    def allocate(self, device: Device, shape: Sequence[int], dtype: DType) -> tuple[int, Any]:
        try:
            tensor = torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device.ordinal)
        except torch.OutOfMemoryError:
            raise driver.out_of_memory() from None
        return tensor.data_ptr(), tensor
