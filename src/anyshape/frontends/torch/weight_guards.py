"""Guards on PyTorch's weights: that each keeps its place, and that one which was copied keeps its elements."""

from __future__ import annotations

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from time import perf_counter

import torch

from anyshape.frontends.torch import private, storages, write_marks
from anyshape.frontends.torch.holders import Holders
from anyshape.frontends.torch.mappings import Mapping
from anyshape.frontends.torch.write_marks import Mark
from anyshape.runtime.adapter import digest_of_memory
from anyshape.runtime.guard_table import GuardTable, encode_bytes

_SMALL = 4096  # A weight of at most this many bytes is compared whole, at about the cost of testing a mark.


def guard_weights(guards: GuardTable, tensors: Sequence[torch.Tensor], are_copied: bool) -> None:
    holders: dict[int, list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        storages.require_storage(tensor)
        holders[id(tensor.untyped_storage())].append(tensor)
        Mapping.of(tensor.untyped_storage())
    unmarked_bytes = 0
    for tensor in tensors:
        if not (are_copied and tensor.numel()):
            watch = _Place(tensor)
        elif tensor.is_cpu and tensor.nbytes <= _SMALL and tensor.is_contiguous():
            watch = _Small(tensor)
        else:
            watch = marked = _Marked(tensor, holders[id(tensor.untyped_storage())])
            unmarked_bytes += tensor.nbytes * (marked.mark.is_wanted and marked.is_new)
            if not tensor.is_inference():  # Code that keeps a raw pointer reports its writes by the version.
                guards.steady(private.version_of, tensor)
        guards.same_bytes(watch.first_bytes, watch.holds)
    write_marks.search.note_new(unmarked_bytes)


def _layout_of(tensor: torch.Tensor) -> Hashable:
    place = storages.address_of(tensor), tensor.untyped_storage().nbytes()
    return *place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj()


def _word(address: int, value: int) -> tuple[int, bytes]:
    return address, array("q", [value]).tobytes()


def _present(address: int, size: int) -> tuple[int, bytes]:
    return address, ctypes.string_at(address, size)


class _Place:
    """Watches where a weight lies. `p.data = ...`, `set_` and a resize of the storage all change that."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._storage = tensor, tensor.untyped_storage()
        place = self._place()
        self._layout = _layout_of(tensor)
        contents = self._read_contents()
        self.first_bytes = encode_bytes(place + contents if place and contents is not None else [])

    def holds(self, expected: bytearray) -> bool:
        """Decides when the `expected` bytes have changed, and replaces them. They are read before what they prove."""
        place = self._place()
        if self._tensor.untyped_storage() is not self._storage or _layout_of(self._tensor) != self._layout:
            return False
        is_same, contents = self._compare_contents()
        if is_same:
            expected[:] = encode_bytes(place + contents if place and contents is not None else [])
        return is_same

    def _read_contents(self) -> list[tuple[int, bytes]] | None:
        """Returns bytes that stay the same until the elements change, or None if there are none."""
        return []

    def _compare_contents(self) -> tuple[bool, list[tuple[int, bytes]] | None]:
        return True, []

    def _place(self) -> list[tuple[int, bytes]]:
        """Each pointer comes before what it points to, so that freed memory is never read."""
        if not (fields := storages.fields()) or self._tensor.ndim > storages.INLINE_RANK:
            return []
        path, storage = fields.path, private.identity_of_storage(self._storage)
        impl = private.identity_of_tensor(self._tensor)
        return [
            _word(id(self._tensor) + path.impl, impl),
            _word(impl + path.storage, storage),
            _present(impl + fields.layout.start, len(fields.layout)),
            _present(storage + path.data, path.size + 8 - path.data),
        ]


class _Small(_Place):
    def _read_contents(self) -> list[tuple[int, bytes]]:
        self._elements = _present(storages.address_of(self._tensor), self._tensor.nbytes)
        return [self._elements]

    def _compare_contents(self) -> tuple[bool, list[tuple[int, bytes]]]:
        return _present(self._elements[0], len(self._elements[1])) == self._elements, [self._elements]


class _Marked(_Place):
    """Compares the elements only when the storage's mark is gone. Some reads clear it too, and cost no prepacking."""

    def __init__(self, tensor: torch.Tensor, holders: Sequence[torch.Tensor]) -> None:
        self.mark, self._holders = Mark.of(tensor.untyped_storage()), holders
        self.is_new = not self.mark.epoch[0]
        super().__init__(tensor)

    def _read_contents(self) -> list[tuple[int, bytes]] | None:
        self._marked, digests = self._renew_mark()
        if self._tensor.is_cpu:
            self._digest = self._find_digest(digests)
        else:  # On a GPU, prepacking again costs no more than a comparison, unless every call would have to.
            self._copy = None if self._marked else _bytes_of(self._tensor).clone()
        return self._marked

    def _compare_contents(self) -> tuple[bool, list[tuple[int, bytes]] | None]:
        start, (marked, digests) = perf_counter(), self._renew_mark()
        if self._tensor.is_cpu:
            is_same = self._find_digest(digests) == self._digest
        else:
            is_same = marked == self._marked if self._copy is None else torch.equal(_bytes_of(self._tensor), self._copy)
        if self.mark.is_wanted:
            write_marks.search.note_cost(perf_counter() - start)
        return is_same, marked

    def _renew_mark(self) -> tuple[list[tuple[int, bytes]] | None, dict[Hashable, object]]:
        """Returns the bytes of the mark if it counts, and the digests that were taken since it was set."""
        holders = [tensor for tensor in self._holders if tensor.untyped_storage() is self._storage]
        with write_marks.lock:
            if holders and self.mark.renew(self._storage, Holders(holders)):
                return [*self.mark.expected_bytes(), *self._samples()], self.mark.digests
        return None, {}

    def _samples(self) -> list[tuple[int, bytes]]:
        """A bare address clears no mark, but a rewrite of the whole weight through one shows in any few elements."""
        tensor = self._tensor
        start, last = storages.address_of(tensor), storages.span_of(tensor) - 1
        places = (start + element * tensor.itemsize for element in (0, last // 2, last))
        return [_present(place, tensor.itemsize) for place in places] if tensor.is_cpu else []

    def _find_digest(self, digests: dict[Hashable, object]) -> object:
        tensor = self._tensor
        if (
            key := (self._layout, tensor.is_inference() or private.version_of(tensor), *self._samples())
        ) not in digests:
            strides = [step * tensor.itemsize for step in tensor.stride()]
            digests[key] = digest_of_memory(storages.address_of(tensor), tensor.shape, strides, tensor.itemsize)
        return digests[key]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_neg().contiguous().view(-1).view(torch.uint8)
