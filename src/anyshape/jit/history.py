"""What a compiled function has done, and why. It holds only text and numbers, so it keeps no weight alive."""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from anyshape.jit.differences import Description, differences
from anyshape.shapes import SizeCheck

logger = logging.getLogger(__name__)

CALLS_KEPT = 1000
PROFILED = "it is being profiled"
_TRACES_KEPT = 256
_REASONS_KEPT = 50


@dataclass(eq=False)
class VariantStats:
    program: int  # Programs are counted from 1.
    arguments: Description
    checks: Sequence[SizeCheck]
    own_checks: int  # This many of the first checks come from the marks and the policy.
    reasons: list[str]
    start: float
    seconds: dict[str, float]
    calls: int = 0
    retired_because: str | None = None
    has_successor: bool = False
    part: str | None = None  # It names the module, if the trace is of a part of a split call.
    is_speculated: bool = False


class CallRecord(NamedTuple):
    start: float
    end: float
    trace: VariantStats | None  # It is None if the call ran eagerly.
    sizes: Sequence[int]  # These are the sizes of its program's inputs, axis by axis.


@dataclass
class History:
    name: str
    traces: list[VariantStats] = field(default_factory=list)
    # These are plain tuples of a `CallRecord`'s fields, which are quicker to make.
    calls: deque[tuple[float, float, VariantStats | None, Sequence[int]]] = field(
        default_factory=lambda: deque(maxlen=CALLS_KEPT)
    )
    calls_of_forgotten_traces: Counter[int] = field(default_factory=Counter)
    bail_outs: Counter[str] = field(default_factory=Counter)
    other_eager_calls: Counter[str] = field(default_factory=Counter)
    split_calls: Counter[str] = field(default_factory=Counter)
    uncompiled_parts: Counter[str] = field(default_factory=Counter)

    def reasons_to_compile(
        self, arguments: Description, refusals: Sequence[tuple[VariantStats, str]], part: str | None
    ) -> list[str]:
        """`refusals` are the variants for arguments like these that have just turned the call away."""
        if part is not None and not refusals:
            return [f"{part} was called from Python"]
        traces = [trace for trace in self.traces if trace.part == part]
        retired = [
            (trace, trace.retired_because)
            for trace in traces
            if trace.retired_because and not trace.has_successor and not differences(trace.arguments, arguments)
        ]
        for trace, _ in retired:
            trace.has_successor = True
        if found := sorted({**dict(refusals), **dict(retired)}.items(), key=lambda pair: pair[0].start):
            return list(dict.fromkeys(f"program {trace.program}: {reason}" for trace, reason in found))
        if not traces:
            return ["it was the first call" + " after profiling" * (PROFILED in self.other_eager_calls)]
        nearest = min(reversed(traces), key=lambda trace: len(differences(trace.arguments, arguments)))
        changes = differences(nearest.arguments, arguments) or ["the same arguments are passed in another way"]
        return [f"program {nearest.program}: {change}" for change in changes]

    def note_trace(self, trace: VariantStats, is_new_program: bool) -> None:
        outcome = f"compiled program {trace.program}" if is_new_program else f"traced again for program {trace.program}"
        level = logging.INFO if self.traces else logging.DEBUG
        logger.log(level, "%s: %s, because\n  %s", self.name, outcome, "\n  ".join(trace.reasons))
        self.traces.append(trace)
        retired = [old for old in self.traces if old.retired_because]
        if len(retired) > _TRACES_KEPT:
            self.traces.remove(retired[0])
            self.calls_of_forgotten_traces[retired[0].program] += retired[0].calls

    def note_eager_call(self, start: float, reason: str, is_bail_out: bool, is_split: bool, part: str | None) -> None:
        logger.info("%s: ran uncompiled, because %s", part or self.name, reason)
        counts = self.bail_outs if is_bail_out else self.split_calls if is_split else self.other_eager_calls
        if part is not None:
            counts, reason = self.uncompiled_parts, f"{part} was {'split' if is_split else 'eager'}, because {reason}"
        counts[reason if reason in counts or len(counts) < _REASONS_KEPT else "other reasons"] += 1
        if part is None:
            self.calls.append((start, perf_counter(), None, ()))
