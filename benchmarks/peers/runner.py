"""One contender on one stream, inside its process."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import memory
import numpy as np
import work
from contenders import CONTENDERS
from streams import STREAMS, Inputs, tensors_of

from anyshape.settings import thread_count

_SHORTEST_ROUND = 0.3


class Demands(NamedTuple):
    work: int  # Of all calls: operations or bytes, whichever is the stream's limit.
    weights: int
    packed: int
    live: int


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Runner:
    def __init__(self, stream: str, contender: str, folder: Path, inputs: Sequence[Inputs]) -> None:
        self._stream, self._contender = STREAMS[stream], CONTENDERS[contender]
        self._folder, self._inputs = folder, inputs

    def export(self) -> float:
        model = self._stream.load()
        return _timed(lambda: self._contender.export(self._stream, model, self._folder))

    def start(self) -> float:
        """The seconds from a loaded model, or from its export, to the first result."""
        self._memory_before = memory.restart_peak()
        self._model = None if self._contender.export else self._stream.load()
        start = time.perf_counter()
        bind = self._contender.start(self._stream, self._model, self._folder, thread_count())
        seconds = time.perf_counter() - start
        self._calls = list(map(bind, self._inputs))
        if self._model:  # It got copies of the inputs, which are not its own memory.
            self._memory_before += sum(x.nbytes for inputs in self._inputs for x in inputs.values())
        return seconds + _timed(self._calls[0])

    def unseen_over_repeat(self) -> float | None:
        unseen, repeated = (sum(map(_timed, self._calls[1:])) for _ in range(2))
        self._contender.check()
        return unseen / repeated if repeated else None

    def result(self, number: int) -> np.ndarray:
        return np.array(self._calls[number]())

    def error(self, number: int, result: np.ndarray) -> float:
        return self._stream.error(self._model, self._inputs[number], result)

    def demands(self) -> Demands:
        if self._stream.limit == "arithmetic":
            total = sum(map(work.arithmetic_of, self._calls))
        else:
            total = sum(self._stream.bytes_moved(self._model, inputs) for inputs in self._inputs)
        largest = max(self._inputs, key=lambda inputs: sum(x.size for x in inputs.values()))
        live = work.most_live_bytes(self._stream.bind(self._model, tensors_of(largest)))
        return Demands(total, *memory.weight_bytes(self._model), live)

    def restart_peak(self) -> None:
        memory.restart_peak()

    def peak(self) -> int:
        return memory.peak() - self._memory_before

    def round(self) -> np.ndarray:
        """The seconds of each call. A short stream runs many times."""
        passes, end = [], time.perf_counter() + _SHORTEST_ROUND
        while time.perf_counter() < end:
            passes.append(list(map(_timed, self._calls)))
        self._contender.check()
        return np.median(passes, axis=0)
