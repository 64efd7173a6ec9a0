"""Chooses the device of an operator's results when an argument is on a GPU.

Such a tensor has the Placement key. The operator that the user called checks the devices and chooses one. Every
operator that it calls then runs on that device, factories too.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from anyshape.dispatch import Alias, Key, Operator, register_fallback
from anyshape.dispatch.keys import local_keys
from anyshape.dispatch.operator import BUILT_IN_NAMESPACES
from anyshape.errors import DeviceError
from anyshape.support.pytree import instances_in
from anyshape.tensor import Tensor
from anyshape.tensor.options import CPU, META

_chosen: ContextVar[str | None] = ContextVar("anyshape_chosen_device", default=None)
chosen_device = _chosen.get

# These take tensors on any devices. The result is on the first one's device, unless they name another.
_MOVES = ("anyshape::to", "anyshape::type_as", "anyshape::copy_", "anyshape::backward", "prim::overwrite_")
# These take indices from the host, as their second argument.
_INDEXING = ("anyshape::index", "anyshape::index_put", "anyshape::index_put_")


@contextmanager
def placed_on(device: str) -> Iterator[None]:
    included, allowed = local_keys.get()
    included = included & ~Key.CUDA.bit if device in (CPU, META) else included | Key.CUDA.bit
    keys, chosen = local_keys.set((included, allowed & ~Key.Placement.bit)), _chosen.set(device)
    try:
        yield
    finally:
        _chosen.reset(chosen)
        local_keys.reset(keys)


def placed_if_on_gpu(device: str) -> AbstractContextManager[None]:
    return nullcontext() if device in (CPU, META) else placed_on(device)


def _place(operator: Operator, keys: int, arguments: list[Any]) -> Any:
    name = operator.schema.name
    is_composite = any(map(operator.has_kernel, (Alias.CompositeImplicitAutograd, Alias.CompositeExplicitAutograd)))
    is_users = not name.startswith(BUILT_IN_NAMESPACES)
    is_traced_whole = keys & Key.Tracer.bit and not is_composite
    if name == "anyshape::backward" or (is_users and not is_traced_whole):  # These place their own results.
        return operator.redispatch(keys, Key.Placement, arguments)
    with placed_on(arguments[0].device if name in _MOVES else _common_device(name, arguments)):
        return operator.redispatch(keys, Key.Placement, arguments)


def _common_device(name: str, arguments: list[Any]) -> str:
    tensors = instances_in(arguments, Tensor)
    if name in _INDEXING:
        indices = (index for index in instances_in(arguments[1], Tensor) if index.device != CPU)
        tensors = [*instances_in([arguments[0], *arguments[2:]], Tensor), *indices]
    # A single number on the host goes with any device.
    devices = list(dict.fromkeys(x.device for x in tensors if x.sizes or x.device != CPU))
    if META in devices:
        return META
    if devices[1:]:
        raise DeviceError(
            f"{name.partition('::')[2]} got tensors on different devices: {devices[0]} and {devices[1]}",
            fix=f'move them to one, as in `.to("{next(device for device in devices if device != CPU)}")`',
        )
    return devices[0]


register_fallback(Key.Placement, _place)
