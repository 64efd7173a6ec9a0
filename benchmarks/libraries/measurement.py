"""Checks, warms up and times one case, in this process."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import Any

import torch
from activity import TraceCounter, profile
from cases import CASES, Compile, Workload

LEAST_SPEED = 0.9
_MOST_WARM_UP_PASSES = 12
_FEWEST_ROUNDS = 5
_MOST_TIMINGS = 4
_SPIN_SECONDS = 0.02  # A side's threads spin after its last call, and would slow the other side.


@dataclass
class Result:
    error: float = 0.0
    first_seconds: float = 0.0
    programs: int = 0
    traces: int = 0
    calls: str = ""
    native_share: float = 0.0
    eager_seconds: float = 0.0
    speed: float = 0.0
    differences: list[str] = field(default_factory=list)
    shortfalls: list[str] = field(default_factory=list)


class Measurement:
    def __init__(self, name: str, compile: Compile) -> None:
        self._result, self._traces = Result(), TraceCounter()
        # Each side has a model of its own, so that neither sees the other's state.
        self._eager, self._compiled = (_build(name, prepare) for prepare in (lambda model: model, compile))
        self._shapes = self._eager.shapes

    def run(self, seconds: float, expects_programs: bool) -> Result:
        result, workload = self._result, self._compiled
        result.first_seconds = self._check(seed=0)[0]
        first_traces = self._traces.count
        for _ in range(2):  # Giving up on speculation takes one more trace, once wrong branches have cost enough time.
            self._warm_up()
            warm_traces = self._traces.count
            self._time(seconds)
            if self._traces.count == warm_traces:
                break
        inputs = [_inputs(workload, shape, seed=0) for shape in self._shapes]
        found = profile(lambda: [workload.call(*arguments) for arguments in inputs])
        result.programs, result.native_share, result.traces = found.programs, found.native_share, self._traces.count
        result.calls = "eager" if not found.native_share else "split" if found.eager_calls else "whole"
        self._check(seed=1)  # New values show whether a trace took the first ones for constants.

        if result.speed < LEAST_SPEED:
            result.shortfalls.append(f"it is under {LEAST_SPEED} of eager's speed")
        if result.traces > warm_traces:
            result.shortfalls.append(f"it was traced {result.traces - warm_traces} times after the warm-up")
        if workload.traces_only_in_first_pass and result.traces > first_traces:
            result.shortfalls.append(f"going back to an earlier state cost {result.traces - first_traces} traces")
        if workload.must_be_native and expects_programs and result.calls == "eager":
            result.shortfalls.append("no program ran")
        return result

    def _check(self, seed: int) -> list[float]:
        """Compares the sides at each shape, and returns the seconds of the compiled calls."""
        seconds = []
        for shape in self._shapes:
            expected, _ = _timed_call(self._eager, shape, seed)
            actual, spent = _timed_call(self._compiled, shape, seed)
            seconds.append(spent)
            try:
                self._result.error = max(self._result.error, self._eager.compare(actual, expected))
            except AssertionError as difference:
                if (text := f"at {shape}, {difference}") not in self._result.differences:
                    self._result.differences.append(text)
        return seconds

    def _warm_up(self) -> None:
        """Repeats the shapes until four passes in a row make no trace. Splitting comes only after several misses."""
        counts = [self._traces.count]
        for _ in range(_MOST_WARM_UP_PASSES):
            self._check(seed=0)
            counts.append(self._traces.count)
            if counts[-5:] == [self._traces.count] * 5:
                return

    def _time(self, seconds: float) -> None:
        """Keeps the least time of each side at each shape. A slow result gets more rounds, since it may be noise."""
        least = [[math.inf] * len(self._shapes) for _ in range(2)]
        for _ in range(_MOST_TIMINGS):
            rounds, end = 0, perf_counter() + seconds
            while rounds < _FEWEST_ROUNDS or perf_counter() < end:
                rounds += 1
                for side, times in zip((self._eager, self._compiled), least, strict=True):
                    sleep(_SPIN_SECONDS)
                    _timed_call(side, self._shapes[-1], seed=0)  # This wakes the side's own threads.
                    for at, shape in enumerate(self._shapes):
                        times[at] = min(times[at], _timed_call(side, shape, seed=0)[1])
            eager, compiled = map(sum, least)
            self._result.eager_seconds, self._result.speed = eager / len(self._shapes), eager / compiled
            if not LEAST_SPEED / 2 < self._result.speed < LEAST_SPEED:
                return


def _build(name: str, prepare: Compile) -> Workload:
    torch.manual_seed(0)
    return CASES[name](prepare)


def _inputs(workload: Workload, shape: tuple[int, ...], seed: int) -> tuple[Any, ...]:
    torch.default_generator.manual_seed(seed)
    return workload.inputs(*shape)


def _timed_call(workload: Workload, shape: tuple[int, ...], seed: int) -> tuple[Any, float]:
    arguments = _inputs(workload, shape, seed)
    start = perf_counter()
    result = workload.call(*arguments)
    return result, perf_counter() - start
