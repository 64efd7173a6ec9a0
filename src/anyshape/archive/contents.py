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

    def describe_calls(self) -> list[str]:
        return [line for one in self.programs for trace in one.traces for line in trace.signature.lines(self.name)]
