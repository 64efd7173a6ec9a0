"""What a compiled function has learned about its sizes, and what each shape policy makes of that."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from anyshape.capture.marks import Kind, Mark
from anyshape.introspect.frames import SourceLine
from anyshape.shapes import ShapeEnvironment, Symbol, all_of, eq, ge, le
from anyshape.shapes.profiling import Observations
from anyshape.shapes.size_classes import Label, Run, SizeClasses, Varying

Policy: TypeAlias = Literal["dynamic", "auto", "profile", "static"]

logger = logging.getLogger(__name__)

_NUMBERS_KEPT = 64  # For each line.


class FrameState:
    """One partition over the inputs and the opaque results. The policies differ in when they observe and trust it."""

    def __init__(self, policy: Policy, profile_runs: int) -> None:
        self.policy = policy
        self.partition = SizeClasses()
        self.marks: dict[tuple[str, int], dict[int, Mark]] = {}  # By an input's name and rank, and then its axis.
        self.has_warned = False
        self._runs_wanted = profile_runs if policy == "profile" else 0
        self._numbers: dict[SourceLine | None, deque[int]] = defaultdict(lambda: deque(maxlen=_NUMBERS_KEPT))

    def may_compile(self, run: Run) -> bool:
        """Under `profile`, a call that no program serves runs uncompiled first, and the next one compiles."""
        return self.policy != "profile" or (self._runs_wanted <= 0 and self.partition.accepts(run))

    def note_compilation(self, run: Run) -> None:
        self._observe(run)
        self._runs_wanted = 1

    def note_uncompiled_call(self, run: Run, observations: Observations) -> None:
        self._observe({**run, **observations.shapes})
        self._runs_wanted -= 1
        for line, numbers in observations.numbers.items():
            self._numbers[line] += numbers

    def likely_value(self, line: SourceLine | None) -> int | None:
        seen = sorted(self._numbers.get(line, ()))
        return seen[(len(seen) - 1) // 2] if seen else None

    def _observe(self, run: Run) -> None:
        for value, labels, reason in self.partition.observe(run):
            shown = "?" if labels is None else f"[{', '.join(str(n) if type(n) is int else '?' for n in labels)}]"
            logger.debug("frame_state[%s] = %s (%s)", value, shown, reason)


class Labeller:
    """Applies the frame state to the symbols of one trace. The state itself learns only from a trace that succeeds."""

    def __init__(self, state: FrameState, run: Run, environment: ShapeEnvironment) -> None:
        self.run = dict(run)
        self.varying: list[Symbol] = []  # Left free, having been seen to vary.
        self._policy, self._environment = state.policy, environment
        self._partition = replace(state.partition, labels=dict(state.partition.labels))
        self._partition.observe(run)
        self._first_of: dict[Varying, Symbol] = {}

    def label(self, value: Hashable, symbols: Sequence[Symbol], marks: Mapping[int, Mark]) -> None:
        examples = self._environment.examples
        if value not in self.run:  # An opaque result, which is seen only now.
            self.run[value] = [tuple(examples[symbol] for symbol in symbols)]
            self._partition.observe({value: self.run[value]})
        labels = self._partition.labels[value]
        for axis, symbol in enumerate(symbols):
            label, mark = labels[axis] if labels and len(labels) == len(symbols) else None, marks.get(axis)
            if self._is_static(label, mark):
                self._environment.assume(eq(symbol, examples[symbol]))
                continue
            if mark and mark.has_range:
                self._environment.assume(all_of(ge(symbol, mark.low or 0), mark.high is None or le(symbol, mark.high)))
            if not mark and isinstance(label, Varying) and self._policy != "dynamic":
                self._environment.assume(eq(symbol, self._first_of.setdefault(label, symbol)))
            if mark or not isinstance(label, int):
                self.varying.append(symbol)

    def _is_static(self, label: Label, mark: Mark | None) -> bool:
        if mark:
            return mark.kind is Kind.static
        return self._policy == "static" or (self._policy != "dynamic" and isinstance(label, int))
