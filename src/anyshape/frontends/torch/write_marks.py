"""Marks on PyTorch's storages, which any access that could write clears.

A mark is the hook through which PyTorch copies on write, set to a function that does nothing. Unlike a lazy clone's, it
suits a mapped checkpoint, and threads may clear it at once. Releases without the hook get a lazy clone's mark.

A mark cannot see a pointer that was handed out before it was set. Whoever has one also holds the storage, as a NumPy
array, a DLPack capsule and a running operator do. So a mark counts only if each holder is known to be a plain tensor.
A slice of a mapped file also needs a mark on the whole, which a new slice clears, and no other slice over its bytes.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from time import perf_counter
from weakref import WeakKeyDictionary

import torch

from anyshape.frontends.torch import private, storages
from anyshape.frontends.torch.holders import Holders, are_only_holders, find_holders
from anyshape.frontends.torch.mappings import Mapping
from anyshape.runtime.c_api import word_at
from anyshape.runtime.executable import address_of
from anyshape.system.forking import process_lock

_DO_NOTHING = ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value or 0
_FIRST_SEARCH_SECONDS = 0.1
_WORTH_A_SEARCH = 1 << 22  # In bytes.

lock = process_lock()
_marks: WeakKeyDictionary[torch.UntypedStorage, Mark] = WeakKeyDictionary()
_marks_of_wholes: WeakKeyDictionary[Mapping, Mark] = WeakKeyDictionary()


class Mark:
    """All who watch a storage share its mark. `epoch` counts each setting, so that none hides a write from another."""

    def __init__(self) -> None:
        self.epoch = array("q", [0])
        self.digests: dict[Hashable, object] = {}  # Those of the storage's tensors, in this epoch.
        self.is_wanted = False  # Whether only unknown holders keep it from being set.
        self._expected: list[tuple[int, bytes]] = []

    @staticmethod
    def of(storage: torch.UntypedStorage) -> Mark:
        with lock:
            return _marks.get(storage) or _marks.setdefault(storage, Mark())

    def is_set(self) -> bool:
        expected = self._expected
        return bool(expected) and all(ctypes.string_at(address, len(own)) == own for address, own in expected)

    def expected_bytes(self) -> list[tuple[int, bytes]]:
        """Returns what stays the same for as long as the mark stays set. Hold the lock."""
        assert self._expected
        return [*self._expected, (address_of(self.epoch), self.epoch.tobytes())]

    def renew(self, storage: torch.UntypedStorage, holders: Holders) -> bool:
        """Sets the mark unless it is set, and returns whether it counts."""
        with lock:
            if self.is_set():
                return True
            self.epoch[0] += 1
            self._expected, self.digests = [], {}
            # The holders are counted last, so that a writer either is among them or clears the mark.
            tensor, start = holders.tensors[0], private.identity_of_storage(storage)
            expected = _set_mark(start, tensor) if storages.is_private(storage) else []
            if expected and (mapping := Mapping.of(storage)):
                whole = _marks_of_wholes.setdefault(mapping, Mark())._renew_whole(mapping, tensor)
                expected = [*expected, *whole] if whole and mapping.reaches_only_through(storage) else []
            self.is_wanted = bool(expected) and not are_only_holders(storage, holders)
            self._expected = [] if self.is_wanted else expected
            return bool(self._expected)

    def _renew_whole(self, mapping: Mapping, tensor: torch.Tensor) -> list[tuple[int, bytes]]:
        if not self.is_set():
            self.epoch[0] += 1
            self._expected = _set_mark(mapping.whole, tensor)
        return self._expected and self.expected_bytes()


@cache
def _allow_lazy_clones() -> object:
    """PyTorch refuses to replace our hook by its own, so a kernel in front of its `_lazy_clone` clears the mark."""
    operator, library = private.lazy_clone_operator, torch.library.Library("aten", "IMPL")

    def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
        if not private.is_copy_on_write(tensor):
            tensor.untyped_storage().data_ptr()
        return private.caller_by_key(operator)(private.DispatchKey.CompositeExplicitAutograd, tensor)

    for key in "CPU", "CUDA":
        library.impl(operator, lazy_clone, key)
    return library


def _set_mark(start: int, tensor: torch.Tensor) -> list[tuple[int, bytes]]:
    """Returns the address and the bytes of the fields of the native storage at `start`, if they are now marked."""
    fields = storages.fields()
    assert fields is not None
    if fields.hook and fields.has_hook:
        if word_at(start + fields.hook).value not in (0, _DO_NOTHING):
            return []
        _allow_lazy_clones()
        word_at(start + fields.hook).value = _DO_NOTHING
        ctypes.c_uint8.from_address(start + fields.has_hook).value = 1
        found = ctypes.string_at(start, fields.path.allocator)
        is_marked = bool(found[fields.has_hook]) and any(found[fields.hook :])
    else:
        with suppress(RuntimeError), private.without_function_modes(), private.without_dispatch_modes():
            private.lazy_clone(tensor.detach())
        found = ctypes.string_at(start, fields.path.flag + 1)
        is_marked = private.is_copy_on_write(tensor)
    return [(start + fields.path.data, found[fields.path.data :])] if is_marked else []


class _Search:
    """Looks through all of Python's objects for other holders, such as the tensors of a `state_dict`."""

    def __init__(self) -> None:
        self._debt, self._price, self._failures = 0.0, _FIRST_SEARCH_SECONDS, 0

    def note_new(self, unmarked_bytes: int) -> None:
        """Takes the size of the weights that were met for the first time, and could not be marked."""
        if unmarked_bytes >= _WORTH_A_SEARCH:
            self._run()

    def note_cost(self, seconds: float) -> None:
        """Takes time that a mark would have saved. A search is made once it costs less than was lost."""
        self._debt += seconds
        if self._debt > self._price * 2**self._failures:
            self._run()

    def _run(self) -> None:
        start, self._debt = perf_counter(), 0.0
        with lock, private.without_function_modes():
            wanted = {id(storage): storage for storage, mark in _marks.items() if mark.is_wanted}
            renewed = [_marks[wanted[key]].renew(wanted[key], own) for key, own in find_holders(wanted).items()]
        self._price, self._failures = perf_counter() - start, 0 if any(renewed) else self._failures + 1


search = _Search()
