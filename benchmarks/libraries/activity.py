"""What anyshape does in this process, over all compiled functions, since one model may be served by several."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import NamedTuple

from anyshape.jit import CompiledFunction
from anyshape.runtime import Program
from anyshape.training.joint_graph import programs_of


class TraceCounter(logging.Handler):
    """Counts traces by the timing log, which has those that were not kept too, and costs a warm call nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        logger = logging.getLogger("anyshape.support.timing")
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.count += "tracing" in record.getMessage()


class Profile(NamedTuple):
    programs: int
    eager_calls: int
    native_share: float  # This much of the time was spent in the programs' kernels.


def profile(run: Callable[[], object]) -> Profile:
    """Profiles one run. Profiled calls skip the fast path, so the native share of a short call is too low."""
    functions = [x for x in gc.get_objects() if issubclass(type(x), CompiledFunction)]
    programs = list({id(program): program for function in functions for program in function.programs}.values())
    eager_calls, native_seconds = sum(x.eager_calls for x in functions), _native_seconds(programs)
    with ExitStack() as stack:
        for function in functions:
            stack.enter_context(function.profiling())
        start = perf_counter()
        run()
        seconds = perf_counter() - start
    eager_calls = sum(x.eager_calls for x in functions) - eager_calls
    return Profile(len(programs), eager_calls, (_native_seconds(programs) - native_seconds) / seconds)


def _native_seconds(programs: list[Program]) -> float:
    for_training = [one.program for program in programs for one in programs_of(program)]
    return sum(sum(program.profile.nanoseconds) for program in {*programs, *for_training}) / 1e9
