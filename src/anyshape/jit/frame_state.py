"""Teaches a function's shape policy from its calls. The policies differ in when they observe, and when they trust."""

from __future__ import annotations

import logging

from anyshape.capture.shape_policy import Policy, ShapePolicy
from anyshape.shapes.profiling import Observations
from anyshape.shapes.size_classes import Run

logger = logging.getLogger(__name__)


class FrameState(ShapePolicy):
    def __init__(self, policy: Policy, profile_runs: int) -> None:
        super().__init__(policy)
        self._runs_wanted = profile_runs if policy == "profile" else 0

    def may_compile(self, run: Run) -> bool:
        """Under `profile`, a call that no program serves runs uncompiled first, and the next one compiles."""
        return self.policy != "profile" or (self._runs_wanted <= 0 and self.classes.accepts(run))

    def note_compilation(self, run: Run) -> None:
        self._observe(run)
        self._runs_wanted = 1

    def note_uncompiled_call(self, run: Run, observations: Observations) -> None:
        self._observe({**run, **observations.shapes})
        self._runs_wanted -= 1
        for line, numbers in observations.numbers.items():
            self.numbers[line] += numbers

    def _observe(self, run: Run) -> None:
        for value, labels, reason in self.classes.observe(run):
            shown = "?" if labels is None else f"[{', '.join(str(n) if type(n) is int else '?' for n in labels)}]"
            logger.debug("frame_state[%s] = %s (%s)", value, shown, reason)
