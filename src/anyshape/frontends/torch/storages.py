"""Reads PyTorch's storages without counting as a write: their addresses, their sizes, and who else can reach them.

No public function says who owns a storage's memory. The fields move between releases, so we compare real storages.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import NamedTuple

import torch

from anyshape.errors import StorageError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.resizable import find_storage_fields, only_offset
from anyshape.runtime.c_api import StorageFields, word_at

_SAMPLE_BYTES = 136
_TENSOR_BYTES = 176  # A `TensorImpl` is no smaller.
_MAPPING_BYTES = 72  # Nor is a `MapAllocator`.
INLINE_RANK = 5  # Up to this rank, the sizes and strides lie in the `TensorImpl` itself.


class Fields(NamedTuple):
    """Offsets are in bytes."""

    path: StorageFields
    layout: range  # In the native tensor, these hold the rank, sizes, strides, offset, dtype and dispatch keys.
    deleter: int  # This and the next three are in the storage.
    context: int
    hook: int | None  # The function that the next mutable access calls and then forgets. Older releases have none.
    has_hook: int | None
    slice_deleter: int  # The address of the deleter of a slice, whose context is the whole storage.
    mapping_deleter: int  # That of a mapped file, whose context is a `MapAllocator`.
    mapping_flags: int  # This is in the `MapAllocator`. It is zero for a private mapping.


@cache
def fields() -> Fields | None:
    """Returns None unless each field has exactly one candidate."""
    if not (path := find_storage_fields()):
        return None
    with private.without_function_modes(), private.without_dispatch_modes():
        try:
            return _locate(path)
        except (LookupError, RuntimeError):
            return None


def _locate(path: StorageFields) -> Fields:
    whole = torch.UntypedStorage(_SAMPLE_BYTES, device="cpu")
    part, mapped = whole[8:16], torch.UntypedStorage.from_file(torch.__file__, False, _SAMPLE_BYTES)
    plain, sliced, file = map(private.identity_of_storage, (whole, part, mapped))
    pointer = range(path.data, path.data + 24, 8)
    context = only_offset(pointer, lambda at: word_at(sliced + at).value == plain)
    deleter = only_offset(pointer, lambda at: at not in (path.data, context))
    mapping = word_at(file + context).value
    flags = only_offset(range(0, _MAPPING_BYTES, 8), lambda at: word_at(mapping + at).value == _SAMPLE_BYTES) - 8
    if ctypes.c_int32.from_address(mapping + flags).value:
        raise LookupError
    deleters = word_at(sliced + deleter).value, word_at(file + deleter).value
    hook, has_hook = _locate_hook(path)
    return Fields(path, _locate_layout(), deleter, context, hook, has_hook, *deleters, flags)


def _locate_layout() -> range:
    tensor = torch.empty(99, device="cpu").as_strided((3, 5), (11, 2), 7)
    negated = private.negated_view(tensor)
    one, other = ((ctypes.c_int64 * (_TENSOR_BYTES // 8)).from_address(private.identity_of_tensor(x))[:]
                  for x in (tensor, negated))  # fmt: skip
    rank = only_offset(range(len(one)), lambda at: one[at : at + 3] == [2, 3, 5])
    offset = only_offset(range(rank, len(one)), lambda at: one[at : at + 2] == [7, 15])
    if one[rank + 1 + INLINE_RANK : rank + 3 + INLINE_RANK] != [11, 2]:
        raise LookupError
    # The dtype and some flags follow the count of elements, and the dispatch keys come last.
    keys = only_offset(range(offset + 3, len(one)), lambda at: one[at] != other[at])
    return range(rank * 8, keys * 8 + 8)


def _locate_hook(path: StorageFields) -> tuple[int, int] | tuple[None, None]:
    """A lazy clone sets the hook, to copy on write."""
    tensor = torch.empty(_SAMPLE_BYTES, device="cpu")
    start = private.identity_of_storage(tensor.untyped_storage())
    before = ctypes.string_at(start, path.allocator)
    private.lazy_clone(tensor)
    after, hook = ctypes.string_at(start, path.allocator), path.allocator - 8
    if hook <= path.flag or any(before[hook:]) or not any(after[hook:]):
        return None, None
    return hook, only_offset(range(path.flag, hook), lambda at: (before[at], after[at]) == (0, 1))


def address_of(tensor: torch.Tensor) -> int:
    """Returns `data_ptr()`, for reading. That method itself counts as a write."""
    if private.const_data_ptr:
        return private.const_data_ptr(tensor)
    if not tensor.numel():
        return tensor.data_ptr()
    return start_of(tensor.untyped_storage()) + int(tensor.storage_offset()) * tensor.element_size()


def require_storage(tensor: torch.Tensor, is_contiguous: bool = False) -> None:
    """Raises if some of the tensor's elements lie beyond the end of its storage."""
    try:
        held = tensor.untyped_storage().nbytes()
    except RuntimeError:  # It has none at all, which is reported when its address is asked for.
        return
    if not (count := tensor.numel()):
        return
    needed = (tensor.storage_offset() + (count if is_contiguous else span_of(tensor))) * tensor.itemsize
    if needed > held:
        raise StorageError(
            f"a tensor of shape {list(tensor.shape)} needs {needed} bytes, but its storage was resized to {held}",
            fix="resize the storage back and fill it before the call",
        )


def span_of(tensor: torch.Tensor) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def is_private(storage: torch.UntypedStorage) -> bool:
    """Returns whether the memory can be reached only through PyTorch's storages, and so each access can be noticed.

    That is not so of memory that NumPy or another library owns, or that is shared between processes.
    """
    if not (found := fields()):
        return False
    start = private.identity_of_storage(storage)
    if word_at(start + found.context).value == word_at(start + found.path.data).value:
        return True
    if storage.device.type != "cpu":
        return False
    if storage.resizable():
        return not storage.is_shared()
    return bool(mapping_of(storage))


def mapping_of(storage: torch.UntypedStorage) -> int:
    """A checkpoint is mapped privately, and each tensor gets a slice. Returns the whole's native address, or zero."""
    found, start = fields(), private.identity_of_storage(storage)
    if not (found and found.hook) or word_at(start + found.deleter).value != found.slice_deleter:
        return 0
    whole = word_at(start + found.context).value
    if word_at(whole + found.deleter).value != found.mapping_deleter:
        return 0
    return 0 if ctypes.c_int32.from_address(word_at(whole + found.context).value + found.mapping_flags).value else whole


def start_of(storage: torch.UntypedStorage) -> int:
    """Returns its `data_ptr()`, for reading."""
    found = fields()
    return word_at(private.identity_of_storage(storage) + found.path.data).value if found else storage.data_ptr()


def is_read_live(tensor: torch.Tensor) -> bool:
    """Returns whether a weight is better read at each call than prepacked, since others can write it unseen."""
    with private.without_function_modes():
        return tensor.is_cpu and tensor.numel() > 0 and not is_private(tensor.untyped_storage())
