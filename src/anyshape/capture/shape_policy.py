"""Decides which sizes of a trace are symbols, from the marks, the policy and the shapes that have been seen."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from anyshape.capture.marks import Kind, Mark
from anyshape.introspect.frames import SourceLine
from anyshape.shapes import ShapeEnvironment, Symbol, all_of, eq, ge, le
from anyshape.shapes.size_classes import Label, Run, SizeClasses, Varying

Policy: TypeAlias = Literal["dynamic", "auto", "profile", "static"]

_NUMBERS_KEPT = 64  # This many are kept for each line.


class ShapePolicy:
    """A policy, and what it knows of one function's inputs and opaque results."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.classes = SizeClasses()
        self.marks: dict[tuple[str, int], dict[int, Mark]] = {}  # The keys are an input's name and rank, and its axis.
        self.numbers: dict[SourceLine | None, deque[int]] = defaultdict(lambda: deque(maxlen=_NUMBERS_KEPT))
        self.has_warned = False

    def likely_value(self, line: SourceLine | None) -> int | None:
        seen = sorted(self.numbers.get(line, ()))
        return seen[(len(seen) - 1) // 2] if seen else None


class Labeller:
    """Applies a policy to the symbols of one trace. The policy itself learns only from a trace that succeeds."""

    def __init__(self, state: ShapePolicy, run: Run, environment: ShapeEnvironment) -> None:
        self.run = dict(run)
        self.varying: list[Symbol] = []  # These are left free, having been seen to vary.
        self._policy, self._environment = state.policy, environment
        self._classes = replace(state.classes, labels=dict(state.classes.labels))
        self._classes.observe(run)
        self._first_of: dict[Varying, Symbol] = {}

    def label(self, value: Hashable, symbols: Sequence[Symbol], marks: Mapping[int, Mark]) -> None:
        examples = self._environment.examples
        if value not in self.run:  # It is an opaque result, which is seen only now.
            self.run[value] = [tuple(examples[symbol] for symbol in symbols)]
            self._classes.observe({value: self.run[value]})
        labels = self._classes.labels[value]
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
