"""One graph as machine code, and the making of one native call."""

from __future__ import annotations

import json
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from anyshape import cache
from anyshape.backends import cpu
from anyshape.backends.cpu import abi
from anyshape.errors import OutOfMemoryError
from anyshape.graph import Graph
from anyshape.ops import Pattern
from anyshape.runtime.arenas import ArenaPool
from anyshape.runtime.cache_key import spelling_of
from anyshape.runtime.callbacks import BailOut, Callbacks
from anyshape.schedule import Launch, Schedule, schedule
from anyshape.shapes import Symbol
from anyshape.shapes.checks import describe_values
from anyshape.timing import stage


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]


class _Built(NamedTuple):
    """All that a call needs of a schedule, so that code from the cache runs without one."""

    code: bytes
    late_slots: int
    fallible: list[int]  # The numbers of the launches that can fail. Their order is that of the graph.

    def encode(self) -> bytes:
        return json.dumps(self[1:]).encode() + b"\n" + self.code

    @staticmethod
    def decode(data: bytes) -> _Built:
        line, _, code = data.partition(b"\n")
        return _Built(code, *json.loads(line))


class Executable:
    def __init__(self, graph: Graph, target: cpu.Target) -> None:
        self.graph = graph
        has_python = any(node.primitive.pattern is Pattern.OPAQUE for node in graph.nodes)
        self._callbacks = Callbacks(self.schedule) if has_python else None
        built = self._built(target)
        self.run = cpu.link_schedule(built.code, target, self._callbacks.address if self._callbacks else None)
        self._fallible = built.fallible
        self._arenas, self._arena_parts = ArenaPool.shared(), abi.LATE_SLOTS + built.late_slots
        self._inner_symbols = graph.inner_symbols
        self._after_inputs = [0] * (len(graph.outputs) + len(self._inner_symbols))
        first_output = abi.HEADER_WORDS + len(graph.symbols) + len(graph.inputs)
        self.outputs = slice(first_output, first_output + len(graph.outputs))  # Of a frame.

    @cached_property
    def schedule(self) -> Schedule:
        with stage("scheduling"):
            return schedule(self.graph)

    def _built(self, target: cpu.Target) -> _Built:
        key = cpu.key_of_graph(lambda: spelling_of(self.graph), target)
        if stored := cache.get(key):
            return _Built.decode(stored)
        code = cpu.compile_schedule(self.schedule, target, caches_by_text=key is None)
        built = _Built(code, self.schedule.memory.late_slots, list(_fallible_launches(self.schedule)))
        cache.put(key, built.encode())
        return built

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
        inner = zip(self._inner_symbols, frame[self.outputs.stop :], strict=True)
        return {**dict(zip(self.graph.symbols, frame[abi.HEADER_WORDS :], strict=False)), **dict(inner)}

    def error(self, status: int, frame: array[int]) -> BaseException:
        sizes = self.sizes(frame)
        raised: Any = self._callbacks and self._callbacks.take_error()
        if status == abi.Status.OUT_OF_MEMORY:
            because = [describe_values(sizes)] if sizes else []
            return OutOfMemoryError(
                "this call needs more memory than can be allocated",
                because=because,
                fix="pass smaller inputs, or split the batch",
            )
        launch = list(_fallible_launches(self.schedule).values())[self._fallible.index(frame[abi.FAILED])]
        if launch.checkpoint:
            check = launch.checkpoint.checks[frame[abi.WITNESS]]
            if check.complaint:
                return check.complaint.to_error(sizes)
            return BailOut(check.failure(sizes), can_retrace=not check.is_guess)
        return launch.complaint.to_error(sizes, witness=frame[abi.WITNESS]) if launch.complaint else raised


def _fallible_launches(planned: Schedule) -> dict[int, Launch]:
    return {number: one for number, one in enumerate(planned.launches) if one.complaint or one.checkpoint or one.opaque}
