"""The memory of tensors that grow from call to call, with spare capacity behind them.

A room has one tenant: the tensor that the last call left in it. A call that is given that tensor takes the room, and
writes behind it. Any other tensor, such as a fork or a crop, is first copied to a new room. Should the old tenant
outlive the call, the new one moves out, so that no two tensors that the caller can reach share memory.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyshape.backends.cpu.tasks import ALIGNMENT
from anyshape.passes.growth import Growth, Room
from anyshape.runtime.exchange import Exchange, array_at
from anyshape.shapes import Symbol, evaluate
from anyshape.tensor import Array, DType


class Tenants:
    """What rooms need of a library."""

    def layout(self, tensor: Any) -> Hashable:
        """Equal for tensors that show the same memory in the same way."""
        raise NotImplementedError

    def over(self, array: Array, dtype: DType) -> Any:
        """A tensor that keeps this very array alive, as do all its views. bfloat16 comes as int16."""
        raise NotImplementedError

    def relocate(self, tensor: Any, like: Any) -> None:
        """Gives it the other's memory."""
        raise NotImplementedError


class _Plan(NamedTuple):
    """A `Room` at the sizes of one call."""

    shape: tuple[int, ...]
    dtype: DType
    axis: int
    filled: int
    start: int
    length: int


class Lease:
    """A room, and where along its axis the tenant begins."""

    __slots__ = ("address", "memory", "offset", "plan", "tenant")

    def __init__(self, plan: _Plan, contents: Array) -> None:
        """A new room, which starts with a copy of `contents`."""
        size, dtype = math.prod(plan.shape) * plan.dtype.itemsize, contents.dtype
        block = np.empty(size + ALIGNMENT, np.uint8)
        self.address = block.ctypes.data + (skipped := -block.ctypes.data % ALIGNMENT)
        self.memory = block[skipped : skipped + size].view(dtype).reshape(plan.shape)
        self.memory[tuple(map(slice, contents.shape))] = contents
        self.plan, self.offset = plan, 0
        self.tenant: weakref.ref[Array] | None = None  # The array beneath it.

    def window(self, start: int, length: int) -> Array:
        """Moves its beginning on by `start`."""
        if start:
            self.offset += start
            self.address += start * self.memory.strides[self.plan.axis]
        return self.memory[(slice(None),) * self.plan.axis + (slice(self.offset, self.offset + length),)]


_leases: dict[Hashable, Lease] = {}  # By the tenant's layout. Whoever pops one has the room to itself.


class Rooms:
    """Those of one program, for the tensors of one library."""

    def __init__(self, growths: Sequence[Growth], exchange: Exchange, tenants: Tenants) -> None:
        self._exchange, self._tenants = exchange, tenants
        self._kinds = list(dict.fromkeys(growth.room for growth in growths))
        self._kind_of_each = [self._kinds.index(growth.room) for growth in growths]

    def take(self, tensors: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Lease]:
        """A room for each growth's input. The sizes must meet the program's checks."""
        plans, layout, leases = [_plan(room, sizes) for room in self._kinds], self._tenants.layout, []
        for tensor, kind in zip(tensors, self._kind_of_each, strict=True):
            plan, lease = plans[kind], _leases.pop(layout(tensor), None)
            if lease is None or lease.plan.shape != plan.shape or lease.offset + plan.filled > plan.shape[plan.axis]:
                lease = Lease(plan, self._contents(tensor, plan.dtype))
            lease.plan = plan
            leases.append(lease)
        return leases

    def results(self, leases: Sequence[Lease]) -> list[tuple[Any, Array]]:
        """Each new tenant and the array beneath it, once the program has run."""
        arrays = [lease.window(lease.plan.start, lease.plan.length) for lease in leases]
        return [
            (self._tenants.over(array, lease.plan.dtype), array) for lease, array in zip(leases, arrays, strict=True)
        ]

    def settle(self, leases: Sequence[Lease], results: Sequence[tuple[Any, Array]]) -> None:
        """Hands the rooms over, once the call has let go of the old tenants."""
        for lease, (tensor, array) in zip(leases, results, strict=True):
            if lease.tenant is not None and lease.tenant() is not None:
                lease = Lease(lease.plan, array)
                array = lease.window(0, lease.plan.length)
                self._tenants.relocate(tensor, self._tenants.over(array, lease.plan.dtype))
            if array.size:  # Empty tensors cannot be told apart.
                key = self._tenants.layout(tensor)
                lease.tenant, _leases[key] = weakref.ref(array, partial(_leases.pop, key)), lease

    def _contents(self, tensor: Any, dtype: DType) -> Array:
        if self._exchange.negates(tensor):
            tensor = self._exchange.dense(tensor)
            return self._contents(tensor, dtype).copy()
        place = self._exchange.footprint(tensor)
        first = array_at(
            place.address, [min(math.prod(place.shape), 1)], DType.int16 if dtype is DType.bfloat16 else dtype
        )
        return np.lib.stride_tricks.as_strided(first, place.shape, place.strides)


def _plan(room: Room, sizes: Mapping[Symbol, int]) -> _Plan:
    positions = (evaluate(size, sizes) for size in (room.filled, room.start, room.length))
    return _Plan(tuple(evaluate(size, sizes) for size in room.sizes), room.dtype, room.axis, *positions)
