"""PyTorch's tensors as the tenants of rooms."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from anyshape.runtime.rooms import Tenants
from anyshape.tensor import Array, DType


class TorchTenants(Tenants):
    def layout(self, tensor: torch.Tensor) -> Hashable:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()

    def over(self, array: Array, dtype: DType) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if dtype is DType.bfloat16 else tensor

    def relocate(self, tensor: torch.Tensor, like: torch.Tensor) -> None:
        tensor.data = like
