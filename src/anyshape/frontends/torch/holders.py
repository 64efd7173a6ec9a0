"""Accounts for those who hold a PyTorch storage. One that is left over may have a pointer to its memory."""

from __future__ import annotations

import gc
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from anyshape.frontends.torch import private

_KINDS = frozenset({torch.Tensor, torch.nn.Parameter})
_CHUNK = 1 << 14  # The referents of all objects at once would take much memory.


class Holders(NamedTuple):
    """Tensors of one storage that write only by asking it for its memory."""

    tensors: Sequence[torch.Tensor]
    saved: Sequence[torch.Tensor] = ()  # These are among them, and are listed for each time that autograd saved them.


def are_only_holders(storage: torch.UntypedStorage, holders: Holders) -> bool:
    """Returns whether only these and their bases hold the storage, and only Python, views and autograd hold those."""
    known = {id(tensor): tensor for tensor in holders.tensors}
    bases = [base for base in map(private.base_of, known.values()) if base is not None]
    known.update((id(base), base) for base in bases if base.untyped_storage() is storage)
    if private.count_storage_holders(private.identity_of_storage(storage)) != len(known) + 1:
        return False
    references = Counter(map(id, [*known.values(), *bases, *holders.saved]))
    return all(_is_held_only_by(references[key], tensor) for key, tensor in known.items())


def _is_held_only_by(count: int, tensor: torch.Tensor) -> bool:
    if private.count_holders(tensor) == count:
        return True
    if not (tensor.requires_grad and tensor.is_leaf) or tensor.is_inference():
        return False
    # The node that accumulates its gradient outlives a backward. Here it surely exists, so the count is exact.
    with torch.inference_mode(False), torch.enable_grad(), private.without_dispatch_modes():
        _edge = torch.autograd.graph.get_gradient_edge(tensor)
        return private.count_holders(tensor) == count + 1


def find_holders(storages: Mapping[int, torch.UntypedStorage]) -> dict[int, Holders]:
    """Looks through all of Python's objects, and the graphs of their gradients. Storages are known by their ids."""
    everything = gc.get_objects()
    tensors = [x for x in everything if type(x) in _KINDS]
    saved, plain = _by_storage(_saved_for(tensors), storages), _by_storage(tensors, storages)
    # `numpy()` leaves a storage unresizable. The array's base is a new tensor, to which no container refers.
    suspects = {id(x) for key, own in plain.items() if not storages[key].resizable() for x in own}
    for first in range(0, len(everything), _CHUNK):
        if suspects:
            suspects.difference_update(map(id, gc.get_referents(*everything[first : first + _CHUNK])))
    found = {key: [*saved[key], *(x for x in own if id(x) not in suspects)] for key, own in plain.items()}
    return {key: Holders(own, saved[key]) for key, own in found.items() if own}


def _by_storage(tensors: Iterable[torch.Tensor], wanted: Container[int]) -> dict[int, list[torch.Tensor]]:
    found = defaultdict(list)
    for tensor in tensors:
        with suppress(RuntimeError):  # A sparse tensor, say, has no storage.
            if (key := id(tensor.untyped_storage())) in wanted:
                found[key].append(tensor)
    return found


def _saved_for(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    # Asking a view for its node may make a new one, or raise. Its base leads to the same graph.
    waiting = [(tensor if (base := private.base_of(tensor)) is None else base).grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from (x for x in private.saved_by(node) if type(x) in _KINDS)
