"""The slices of a mapped checkpoint. Each is a storage of its own, so its mark cannot see a write through another."""

from __future__ import annotations

import gc
from collections.abc import Container
from contextlib import suppress
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch

from anyshape.frontends.torch import private, storages
from anyshape.graph import current_tracer
from anyshape.system.forking import process_lock

_lock = process_lock()
_by_whole: WeakValueDictionary[int, Mapping] = WeakValueDictionary()
_by_slice: WeakKeyDictionary[torch.UntypedStorage, Mapping] = WeakKeyDictionary()


class Mapping:
    """It lives as long as a slice that is known, and so no longer than the whole storage."""

    def __init__(self, whole: int) -> None:
        self.whole = whole  # The address of the native storage that the slices hold.
        self._slices: WeakSet[torch.UntypedStorage] = WeakSet()
        self._overlapping: tuple[int, Container[int]] | None = None  # With the number of slices that it is for.
        self._searched_at = 0

    @staticmethod
    def of(storage: torch.UntypedStorage) -> Mapping | None:
        """Notes a slice. Returns None for any other storage."""
        if not (whole := storages.mapping_of(storage)):
            return None
        with _lock:
            if storage not in _by_slice:
                _by_slice[storage] = mapping = _by_whole.setdefault(whole, Mapping(whole))
                mapping._slices.add(storage)
                mapping._overlapping = None
            return _by_slice[storage]

    def reaches_only_through(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether all who hold the whole are known slices, and no other has any of this one's bytes."""
        count = private.count_storage_holders(self.whole) - 1  # Python's object for it is one.
        if count not in (len(self._slices), self._searched_at):
            self._searched_at = count
            for other in gc.get_referrers(torch.UntypedStorage):
                if type(other) is torch.UntypedStorage:
                    Mapping.of(other)
        with _lock:
            if count != len(self._slices):
                return False
            self._searched_at = 0
            if not self._overlapping or self._overlapping[0] != count:
                self._overlapping = count, self._find_overlapping()
            return id(storage) not in self._overlapping[1]

    def _find_overlapping(self) -> set[int]:
        found, furthest = set[int](), (0, 0)
        for start, size, key in sorted((storages.start_of(x), x.nbytes(), id(x)) for x in self._slices if x.nbytes()):
            if start < furthest[0]:
                found |= {key, furthest[1]}
            furthest = max(furthest, (start + size, key))
        return found


def note_slices(module: torch.nn.Module) -> None:
    """Saves a search for the weights that a trace does not meet."""
    with private.without_function_modes(), suppress(RuntimeError):  # A sparse tensor, say, has no storage.
        for part in () if current_tracer() else module.modules():
            for tensor in private.own_tensors(part):
                if type(tensor) in private.TENSOR_CLASSES:
                    Mapping.of(tensor.untyped_storage())
