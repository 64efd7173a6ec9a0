"""KV caches: tensors that grow from call to call are appended to in place, in buffers with spare capacity.

Tensors that grow alike, such as the keys and values of all layers, share one block of buffers. A call that is given
just the views that the last call returned borrows their block, and writes behind them. Any other tensors, such as forks
or crops, are first copied to a new block. If the caller still holds a previous view after the call, the new views are
copied to a block of their own, so the two never alias.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anyshape.backends.host.abi import CACHE_LINE
from anyshape.call.library import KVCacheViews
from anyshape.call.signature import CallSignature, Mutation
from anyshape.call.tree import Leaf, Node, leaves_in, walk
from anyshape.passes.kv_cache import Append, KVBuffer
from anyshape.shapes import Symbol, evaluate
from anyshape.tensor import Array


class _Block:
    def __init__(self, shape: tuple[int, ...], contents: Sequence[Array]) -> None:
        dtype, count = contents[0].dtype, len(contents)
        size = math.prod(shape) * dtype.itemsize
        memory = np.empty(count * size + CACHE_LINE, np.uint8)
        skipped = -memory.ctypes.data % CACHE_LINE
        self.buffers = memory[skipped : skipped + count * size].view(dtype).reshape(count, *shape)
        self.addresses = [memory.ctypes.data + skipped + number * size for number in range(count)]
        for buffer, elements in zip(self.buffers, contents, strict=True):
            buffer[tuple(map(slice, elements.shape))] = elements
        self.offset = 0  # The views begin here along the axis that grows, and `addresses` are theirs.
        self.viewed: weakref.ref[Array] | None = None  # This array lives as long as any of the views.

    def window(self, axis: int, start: int, length: int) -> Array:
        """Returns the array for new views, which begin `start` further on."""
        if start:
            self.offset += start
            self.addresses = [address + start * self.buffers.strides[axis + 1] for address in self.addresses]
        return self.buffers[(slice(None),) * (axis + 1) + (slice(self.offset, self.offset + length),)]


_blocks: dict[Hashable, _Block] = {}  # The key is the layout of a block's views. Whoever pops one has it to itself.


class Borrow:
    """Holds a block for one call whose sizes meet the program's checks."""

    def __init__(
        self, buffer: KVBuffer, views: KVCacheViews, tensors: Sequence[Any], sizes: Mapping[Symbol, int]
    ) -> None:
        self._buffer, self._views = buffer, views
        self._shape = shape = tuple(evaluate(size, sizes) for size in buffer.sizes)
        filled, self._start, self._length = (evaluate(n, sizes) for n in (buffer.filled, buffer.start, buffer.length))
        block = _blocks.pop(self._key(tensors), None)
        if block is None or block.buffers.shape[1:] != shape or block.offset + filled > shape[buffer.axis]:
            block = _Block(shape, list(map(views.as_array, tensors)))
        self._block, self.addresses = block, block.addresses

    def results(self) -> Sequence[Any]:
        """Returns the new views, once the program has run."""
        self._window = self._block.window(self._buffer.axis, self._start, self._length)
        self._results = self._views.over(self._window, self._buffer.dtype)
        return self._results

    def end(self) -> None:
        """Gives the block back, once the call has dropped the previous views."""
        block, window = self._block, self._window
        if block.viewed is not None and block.viewed() is not None:
            block = _Block(self._shape, list(window))
            window = block.window(self._buffer.axis, 0, self._length)
            for tensor, moved in zip(self._results, self._views.over(window, self._buffer.dtype), strict=True):
                self._views.relocate(tensor, moved)
        if window.size:  # Empty tensors have no address to tell them apart.
            key = self._key(self._results)
            block.viewed, _blocks[key] = weakref.ref(window, partial(_blocks.pop, key)), block

    def _key(self, tensors: Sequence[Any]) -> Hashable:
        return self._buffer.dtype, tensors[0].shape, self._views.layout(tensors)


def appendable_inputs(signature: CallSignature) -> tuple[int, ...]:
    """Returns positions among the graph's inputs. Only state qualifies, since a call must drop the previous tensor."""
    placement = signature.sole_placement
    if signature.graph.is_on_gpu or not (placement and placement.frontend.kv_cache_views):
        return ()
    if signature.layout.knows_strides or signature.needing_grad:
        return ()
    trees = (tree for root in signature.arguments for _, tree in walk(root))
    state = [signature.lifted, *(tree for tree in trees if isinstance(tree, Node) and tree.position is not None)]
    held = {leaf[:2] for tree in state for leaf in leaves_in(tree)} - {x.target[:2] for x in signature.of_kind("copy")}
    return tuple(number for number, at in enumerate(signature.input_order) if ("input", at) in held)


def with_appends(signature: CallSignature, appends: Sequence[Append]) -> CallSignature:
    added = (
        Mutation("append", Leaf("input", signature.input_order[at]), Leaf("output", output), buffer=buffer)
        for at, output, buffer in appends
    )
    return replace(signature, mutations=[*signature.mutations, *added])


class KVCaches:
    """Carries out the appends of a signature."""

    def __init__(self, signature: CallSignature) -> None:
        views, symbols = signature.inputs[0].frontend.kv_cache_views, signature.graph.symbols
        assert views is not None
        self._views, self._symbols = views, symbols
        # For each kind of buffer, this has its tensors' positions in the call, their words and their outputs.
        self._groups: dict[Any, list[tuple[int, int, int]]] = {}
        for _, target, source, _, buffer in signature.of_kind("append"):
            word = len(symbols) + signature.input_order.index(target.which)
            self._groups.setdefault(buffer, []).append((target.which, word, leaves_in(source)[0].which))
        self.inputs = {position for group in self._groups.values() for position, _, _ in group}
        self.outputs = [output for group in self._groups.values() for _, _, output in group]
        found = [*(at for at in range(len(signature.outputs)) if at not in self.outputs), *self.outputs]
        self._order = sorted(range(len(found)), key=found.__getitem__)

    def borrow(self, tensors: Sequence[Any], words: list[int]) -> list[Borrow]:
        """Puts the buffers' addresses among the call's words, whose sizes must meet the signature's checks."""
        sizes, borrows = dict(zip(self._symbols, words, strict=False)), []
        for buffer, group in self._groups.items():
            borrows.append(Borrow(buffer, self._views, [tensors[position] for position, _, _ in group], sizes))
            for (_, word, _), address in zip(group, borrows[-1].addresses, strict=True):
                words[word] = address
        return borrows

    def all_outputs(self, allocated: Sequence[Any], borrows: Sequence[Borrow]) -> list[Any]:
        found = [*allocated, *(view for borrow in borrows for view in borrow.results())]
        return list(map(found.__getitem__, self._order))
