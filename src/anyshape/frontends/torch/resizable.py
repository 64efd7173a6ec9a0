"""Finds the fields of PyTorch's storages that make a result resizable, as eager's results are.

A storage from DLPack has no allocator and is marked as fixed, and no public function changes either. With both set, a
resize allocates, copies, and then calls our deleter. The fields move between releases, so we compare real storages.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import torch

from anyshape.frontends.torch import private
from anyshape.runtime.c_api import StorageFields, word_at

_SAMPLE_BYTES = 24, 136, 328
_SEARCHED_BYTES = 80  # Neither a `TensorImpl` nor a `StorageImpl` is smaller.


@cache
def find_storage_fields() -> StorageFields | None:
    """Returns None unless each field has exactly one candidate. Nothing is written until then."""
    with private.without_function_modes(), private.without_dispatch_modes():
        tensors = [private.from_dlpack_capsule(np.empty(size, np.uint8).__dlpack__()) for size in _SAMPLE_BYTES]
        fixed = [tensor.untyped_storage() for tensor in tensors]
        ordinary = [torch.UntypedStorage(size, device="cpu") for size in _SAMPLE_BYTES]
        if any(x.resizable() for x in fixed) or not all(x.resizable() for x in ordinary):
            return None
        try:
            fields = _locate(tensors, fixed, ordinary)
        except LookupError:
            return None
        fields.make_resizable(tensors[0])
        return fields if fixed[0].resizable() else None


def _locate(
    tensors: list[torch.Tensor], fixed: list[torch.UntypedStorage], ordinary: list[torch.UntypedStorage]
) -> StorageFields:
    impls = list(map(private.identity_of_tensor, tensors))
    ours, theirs = (list(map(private.identity_of_storage, storages)) for storages in (fixed, ordinary))
    count = len(impls)

    def words(starts: Iterable[int], offset: int) -> list[int]:
        return [word_at(start + offset).value for start in starts]

    def is_flag(offset: int) -> bool:
        return [ctypes.c_uint8.from_address(x + offset).value for x in ours + theirs] == [0] * count + [1] * count

    def is_allocator(offset: int) -> bool:
        found = words(theirs, offset)
        return not any(words(ours, offset)) and all(found) and len(set(found)) == 1

    searched = range(0, _SEARCHED_BYTES, 8)
    impl = only_offset(range(0, private.TENSOR_OBJECT_BYTES, 8), lambda at: words(map(id, tensors), at) == impls)
    storage = only_offset(searched, lambda at: words(impls, at) == ours)
    # The flags follow the size. Elsewhere, a byte of a pointer could pass for one by chance.
    size = only_offset(searched[:-1], lambda at: words(ours + theirs, at) == [*_SAMPLE_BYTES] * 2)
    flags, data = size + 8, only_offset(searched, lambda at: words(ours, at) == [x.data_ptr() for x in fixed])
    flag = only_offset(range(flags, flags + 8), is_flag)
    allocator = only_offset(range(flags + 8, _SEARCHED_BYTES, 8), is_allocator)
    return StorageFields(impl, storage, data, size, flag, allocator, word_at(theirs[0] + allocator).value)


def only_offset(offsets: range, fits: Callable[[int], bool]) -> int:
    found = list(filter(fits, offsets))
    if len(found) != 1:
        raise LookupError
    return found[0]
