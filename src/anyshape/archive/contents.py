"""What a file says, as the compiler's own objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anyshape.archive.structures import Constant, Structure
from anyshape.errors import ArgumentError
from anyshape.graph import Graph
from anyshape.runtime.fixed_weights import NamedWeight
from anyshape.shapes import Size, SizeCheck


class Parameters(NamedTuple):
    positional: Sequence[str]
    rest: str | None  # Takes the positional arguments that follow, as a tuple.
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


class Write(NamedTuple):
    """After a call, one of the last outputs is copied into a part of an input or a weight."""

    target: int  # Among the inputs, and then the weights.
    region: tuple[tuple[int, Size, Size, Size], ...]


class StoredTrace(NamedTuple):
    arguments: Mapping[str, Structure]
    checks: Sequence[SizeCheck]
    weights: Sequence[NamedWeight]
    result: Structure
    writes: Sequence[Write] = ()
    needs_row_major: bool = False


class StoredProgram(NamedTuple):
    graph: Graph  # As it was traced, so that a later release optimises it in its own way.
    traces: Sequence[StoredTrace]
    safeguards: Sequence[SizeCheck] = ()  # What the reader could not prove. Every entry tests these last.


class Contents(NamedTuple):
    name: str
    parameters: Parameters
    programs: Sequence[StoredProgram]
    release: str | None = None  # Of the anyshape that wrote it.

    @property
    def state(self) -> set[str]:
        """The names of the tensors that calls write to."""
        return {
            trace.weights[write.target - len(program.graph.inputs)].name
            for program in self.programs
            for trace in program.traces
            for write in trace.writes
            if write.target >= len(program.graph.inputs)
        }
