"""One graph as machine code, and the making of one native call."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from anyshape.backends import cpu
from anyshape.backends.cpu import abi
from anyshape.errors import OutOfMemoryError
from anyshape.graph import Graph
from anyshape.runtime.arenas import ArenaPool
from anyshape.runtime.callbacks import BailOut, Callbacks
from anyshape.schedule import schedule
from anyshape.shapes import Symbol
from anyshape.shapes.checks import describe_values
from anyshape.timing import stage


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]


class Executable:
    def __init__(self, graph: Graph, target: cpu.Target) -> None:
        with stage("scheduling"):
            self.schedule = planned = schedule(graph)
        self._callbacks = Callbacks(planned)
        self.run = cpu.compile_schedule(planned, target, self._callbacks.address)
        self._arenas, self._arena_parts = ArenaPool.shared(), abi.LATE_SLOTS + planned.memory.late_slots
        self._after_inputs = [0] * (len(planned.outputs) + len(planned.inner_symbols))
        first_output = abi.HEADER_WORDS + len(planned.symbols) + len(planned.inputs)
        self.outputs = slice(first_output, first_output + len(planned.outputs))  # Of a frame.

    def call(
        self, function: cpu.NativeFunction, weights: int, samples: int, inputs: Sequence[int], clock: int = 0
    ) -> tuple[int, array[int]]:
        """`function` is `run` or an entry to it; `inputs` are symbols, then addresses. Gives status and frame."""
        arena = self._arenas.take(self._arena_parts)
        frame = array("q", [arena.address, weights, samples, 0, 0, clock, *inputs, *self._after_inputs])
        status = function.call(frame.buffer_info()[0])
        self._arenas.idle.append(arena)
        return status, frame

    def sizes(self, frame: array[int]) -> dict[Symbol, int]:
        inner = zip(self.schedule.inner_symbols, frame[self.outputs.stop :], strict=True)
        return {**dict(zip(self.schedule.symbols, frame[abi.HEADER_WORDS :], strict=False)), **dict(inner)}

    def error(self, status: int, frame: array[int]) -> BaseException:
        sizes, raised = self.sizes(frame), self._callbacks.take_error()
        if status == abi.Status.OUT_OF_MEMORY:
            because = [describe_values(sizes)] if sizes else []
            return OutOfMemoryError(
                "this call needs more memory than can be allocated",
                because=because,
                fix="pass smaller inputs, or split the batch",
            )
        launch = self.schedule.launches[frame[abi.FAILED]]
        if launch.checkpoint:
            check = launch.checkpoint.checks[frame[abi.WITNESS]]
            return check.complaint.to_error(sizes) if check.complaint else BailOut(check.failure(sizes))
        return launch.complaint.to_error(sizes, witness=frame[abi.WITNESS]) if launch.complaint else raised
