"""What a file says, as the compiler's own objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anyshape.call.signature import CallSignature
from anyshape.call.tree import Constant, Node
from anyshape.errors import ArgumentError
from anyshape.graph import Graph
from anyshape.runtime.fixed_weights import NamedWeight
from anyshape.shapes import SizeCheck

_ROWS, _COLUMNS, _MOST_CALLS = 20, 100, 3


class Parameters(NamedTuple):
    positional: Sequence[str]
    rest: str | None  # This parameter takes the positional arguments that follow, as a tuple.
    defaults: Mapping[str, Constant]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.positional, args, strict=False))
        if len(args) > len(self.positional):
            if self.rest is None:
                raise ArgumentError(f"it takes {len(self.positional)} positional arguments, but got {len(args)}")
            named[self.rest] = args[len(self.positional) :]
        if twice := named.keys() & kwargs.keys():
            raise ArgumentError(f"the argument {min(twice)!r} was given twice")
        return {**named, **kwargs}


class StoredTrace(NamedTuple):
    signature: CallSignature  # Its leaves are numbered as the graph's inputs and numbers are.
    weights: Sequence[NamedWeight]


class StoredProgram(NamedTuple):
    graph: Graph  # It is as it was traced, so that a later release optimises it in its own way.
    traces: Sequence[StoredTrace]
    safeguards: Sequence[SizeCheck] = ()  # The reader could not prove these, so every entry tests them last.


class Contents(NamedTuple):
    name: str
    parameters: Parameters
    programs: Sequence[StoredProgram]
    release: str | None = None  # This release of anyshape wrote the file.
    first_states: Mapping[str, Node] = {}  # These are what `new_state` gives for each stateful argument.

    @property
    def state(self) -> set[str]:
        """The names of the tensors that calls write to."""
        traces = (trace for program in self.programs for trace in program.traces)
        targets = ((trace, mutation.target) for trace in traces for mutation in trace.signature.mutations)
        return {trace.weights[target.which].name for trace, target in targets if target.kind == "weight"}

    def describe_calls(self, is_whole: bool = False) -> list[str]:
        """Returns lines that list each call with its result and its conditions. By default they fit a screen."""
        traces = (trace for program in self.programs for trace in program.traces)
        calls = list(dict.fromkeys(tuple(trace.signature.lines(self.name)) for trace in traces))
        lines = [line for call in calls for line in call]
        if is_whole:
            return lines
        if sum(map(_rows, lines)) > _ROWS:
            shown = calls[:_MOST_CALLS]
            lines = [line for call in shown for line in _abridged(call, _ROWS // len(shown))]
            lines += [f"and {len(calls) - len(shown)} more calls"] * (len(calls) > len(shown))
        lines = list(map(_shortened, lines))
        return lines + ["`anyshape inspect --calls` lists them in full"] * (lines != self.describe_calls(True))


def _shortened(line: str) -> str:
    """A line's end may say what a size is compared with, so its middle is left out."""
    return line if len(line) <= 2 * _COLUMNS else f"{line[: 2 * _COLUMNS - 45]} ... {line[-40:]}"


def _rows(line: str) -> int:
    return 1 + (len(line) > _COLUMNS)


def _abridged(call: Sequence[str], rows: int) -> list[str]:
    """Keeps the arguments, the result and the shortest conditions, among which are the limits on sizes."""
    head, details, kept = call[:2], call[2:], set()
    rows -= sum(map(_rows, head)) + 1
    for line in sorted(details, key=len):
        if (rows := rows - _rows(line)) >= 0:
            kept.add(line)
    left_out = len(details) - len(shown := [line for line in details if line in kept])
    return [*head, *shown, *[f"  and {left_out} more conditions or effects"] * bool(left_out)]
