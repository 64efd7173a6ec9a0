"""What a call asks of the machine, as counted in eager PyTorch."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def arithmetic_of(call: Callable[[], Any]) -> int:
    """The multiplications and additions of its products, attention and convolutions."""
    attention = {_CPU_ATTENTION: lambda queries, keys, values, *_, **__: sdpa_flop_count(queries, keys, values)}
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        call()
    return counter.get_total_flops()


def most_live_bytes(call: Callable[[], Any]) -> int:
    with _LiveBytes() as counter:
        call()
    return counter.most


class _LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.most, self._live = 0, {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        read = _storages_in((args, kwargs))
        for address, storage in _storages_in(result).items():
            if address not in read:
                self._live[address] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, address, None)
        self.most = max(self.most, sum(self._live.values()))
        return result


def _storages_in(tree: Any) -> dict[int, torch.UntypedStorage]:
    storages = (x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
    return {storage.data_ptr(): storage for storage in storages}
