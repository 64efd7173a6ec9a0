"""PyTorch's tensors as views of KV-cache buffers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from anyshape.call.library import KVCacheViews
from anyshape.frontends.torch import private, storages
from anyshape.tensor import Array, DType

_LAYOUT_READERS = torch.Tensor.data_ptr, torch.Tensor.stride, torch.Tensor.is_neg


class TorchKVCacheViews(KVCacheViews):
    def layout(self, tensors: Sequence[torch.Tensor]) -> Hashable:
        return tuple(tuple(map(read, tensors)) for read in _LAYOUT_READERS)

    def as_array(self, tensor: torch.Tensor) -> Array:
        storages.require_storage(tensor)
        # Not through `numpy()`, after which a storage can never be resized.
        plain = tensor.detach().resolve_neg()
        return np.from_dlpack(plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain)

    def over(self, array: Array, dtype: DType) -> Sequence[torch.Tensor]:
        whole = torch.from_numpy(array)
        with private.below_autograd():  # To autograd they are not views of anything.
            return (whole.view(torch.bfloat16) if dtype is DType.bfloat16 else whole).unbind()

    def relocate(self, tensor: torch.Tensor, like: torch.Tensor) -> None:
        tensor.data = like
