"""The memory of tensors that grow from call to call, with spare capacity behind them.

Tensors that grow alike, such as the keys and values of all layers, share one block of rooms. Its tenants are the
tensors that the last call left there. A call that is given just those takes the block, and writes behind them. Any
others, such as forks or crops, are first copied to a new block. Should an old tenant outlive the call, the new ones
move out, so that no two tensors that the caller can reach overlap.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from anyshape.backends.host.abi import CACHE_LINE
from anyshape.passes.kv_cache import KVBuffer
from anyshape.shapes import Symbol, evaluate
from anyshape.tensor import Array, DType


class KVCacheViews:
    """What rooms need of a library. In arrays, bfloat16 is int16."""

    def layout(self, tensors: Sequence[Any]) -> Hashable:
        """Equal for tensors of one shape and dtype that show the same memory in the same way."""
        raise NotImplementedError

    def as_array(self, tensor: Any) -> Array:
        raise NotImplementedError

    def over(self, array: Array, dtype: DType) -> Sequence[Any]:
        """A tensor for each item of the first axis. They keep this very array alive, as do all their views."""
        raise NotImplementedError

    def relocate(self, tensor: Any, like: Any) -> None:
        """Gives it the other's memory."""
        raise NotImplementedError


class _Block:
    def __init__(self, shape: tuple[int, ...], contents: Sequence[Array]) -> None:
        dtype, count = contents[0].dtype, len(contents)
        size = math.prod(shape) * dtype.itemsize
        memory = np.empty(count * size + CACHE_LINE, np.uint8)
        skipped = -memory.ctypes.data % CACHE_LINE
        self.rooms = memory[skipped : skipped + count * size].view(dtype).reshape(count, *shape)
        self.addresses = [memory.ctypes.data + skipped + number * size for number in range(count)]  # Of the tenants.
        for room, elements in zip(self.rooms, contents, strict=True):
            room[tuple(map(slice, elements.shape))] = elements
        self.offset = 0  # Where the tenants begin, along the axis that grows.
        self.tenants: weakref.ref[Array] | None = None  # The array beneath them.

    def window(self, axis: int, start: int, length: int) -> Array:
        """The tenants then begin `start` further on."""
        if start:
            self.offset += start
            self.addresses = [address + start * self.rooms.strides[axis + 1] for address in self.addresses]
        return self.rooms[(slice(None),) * (axis + 1) + (slice(self.offset, self.offset + length),)]


_blocks: dict[Hashable, _Block] = {}  # By their tenants' layout. Whoever pops one has it to itself.


class Lease:
    """A block, for the length of one call whose sizes meet the program's checks."""

    def __init__(
        self, room: KVBuffer, tenants: KVCacheViews, tensors: Sequence[Any], sizes: Mapping[Symbol, int]
    ) -> None:
        self._room, self._tenants = room, tenants
        self._shape = shape = tuple(evaluate(size, sizes) for size in room.sizes)
        filled, self._start, self._length = (evaluate(size, sizes) for size in (room.filled, room.start, room.length))
        block = _blocks.pop(self._key(tensors), None)
        if block is None or block.rooms.shape[1:] != shape or block.offset + filled > shape[room.axis]:
            block = _Block(shape, list(map(tenants.as_array, tensors)))
        self._block, self.addresses = block, block.addresses

    def results(self) -> Sequence[Any]:
        """The new tenants, once the program has run."""
        self._window = self._block.window(self._room.axis, self._start, self._length)
        self._results = self._tenants.over(self._window, self._room.dtype)
        return self._results

    def end(self) -> None:
        """Once the call has let go of the old tenants."""
        block, window = self._block, self._window
        if block.tenants is not None and block.tenants() is not None:
            block = _Block(self._shape, list(window))
            window = block.window(self._room.axis, 0, self._length)
            for tensor, moved in zip(self._results, self._tenants.over(window, self._room.dtype), strict=True):
                self._tenants.relocate(tensor, moved)
        if window.size:  # Empty tensors have no address to tell them apart.
            key = self._key(self._results)
            block.tenants, _blocks[key] = weakref.ref(window, partial(_blocks.pop, key)), block

    def _key(self, tensors: Sequence[Any]) -> Hashable:
        return self._room.dtype, tensors[0].shape, self._tenants.layout(tensors)
