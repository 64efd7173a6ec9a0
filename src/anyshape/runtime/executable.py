"""One graph as machine code, and the making of one native call."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from anyshape.backends import cpu
from anyshape.backends.cpu import abi
from anyshape.errors import Error, OutOfMemoryError
from anyshape.graph import Graph
from anyshape.runtime.arenas import ArenaPool
from anyshape.runtime.callbacks import Callbacks
from anyshape.schedule import schedule
from anyshape.shapes import Symbol


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]


class Executable:
    def __init__(self, graph: Graph, target: cpu.Target) -> None:
        self.schedule = schedule(graph)
        self._callbacks = Callbacks(self.schedule)
        self.run = cpu.compile_schedule(self.schedule, target, self._callbacks.address)
        self._arenas = ArenaPool.shared()
        self._after_inputs = [0] * len(graph.outputs)

    def call(
        self, function: cpu.NativeFunction, weights: int, samples: int, inputs: Sequence[int]
    ) -> tuple[int, array[int]]:
        """`function` is `run` or an entry to it; `inputs` are the sizes, then the addresses. Gives status and frame."""
        arena = self._arenas.take()
        frame = array("q", [arena.address, weights, samples, 0, 0, *inputs, *self._after_inputs])
        status = function.call(frame.buffer_info()[0])
        self._arenas.idle.append(arena)
        return status, frame

    def outputs(self, frame: array[int]) -> Sequence[int]:
        return frame[len(frame) - len(self._after_inputs) :]

    def sizes(self, frame: array[int]) -> dict[Symbol, int]:
        return dict(zip(self.schedule.symbols, frame[abi.HEADER_WORDS :], strict=False))

    def error(self, status: int, frame: array[int]) -> Error:
        sizes = self.sizes(frame)
        if status == abi.Status.OUT_OF_MEMORY:
            because = [", ".join(f"{symbol} is {size}" for symbol, size in sizes.items())] if sizes else []
            return OutOfMemoryError("this call needs more memory than can be allocated", because=because)
        complaint = self.schedule.launches[frame[abi.FAILED]].complaint
        if complaint is None:
            return self._callbacks.take_error()
        return complaint.to_error(sizes, witness=frame[abi.WITNESS])
