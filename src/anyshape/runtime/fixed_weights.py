"""Weights that nobody else can reach, such as those of a file.

They are prepared once, a part at a time, and each is let go when nothing more needs it. So a model is never in memory
twice, and programs share what they prepare alike.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from anyshape.backends import cpu
from anyshape.graph import Graph, Value
from anyshape.passes.prepare import independent_parts
from anyshape.runtime.exchange import dense_array
from anyshape.runtime.executable import Executable
from anyshape.runtime.program import Program
from anyshape.runtime.weights import Table, run_preparation
from anyshape.tensor import Array
from anyshape.timing import stage


class NamedWeight(NamedTuple):
    name: str
    axes: tuple[int, ...] | None = None  # Set when it is the named array, transposed.

    def read(self, arrays: dict[str, Array]) -> Array:
        return dense_array(arrays[self.name].transpose(self.axes) if self.axes else arrays[self.name])


class _Job(NamedTuple):
    graph: Hashable
    weights: tuple[NamedWeight, ...]


def fixed_tables(uses: Sequence[tuple[Program, Sequence[NamedWeight]]], arrays: dict[str, Array]) -> list[Table]:
    """A table for each program and its weights. It takes arrays out of the dict as it has done with them."""
    graphs: dict[Hashable, Graph] = {}
    origins: list[dict[Value, tuple[_Job, int]]] = []
    read_directly: dict[NamedWeight, Array] = {}
    for program, weights in uses:
        named = dict(zip(program.preparation.weights, weights, strict=True))
        origins.append({})
        for part in independent_parts(program.preparation):
            job = _Job(part.fingerprint(), tuple(named[value] for value in part.weights))
            graphs.setdefault(job.graph, part)
            origins[-1].update((value, (job, position)) for position, value in enumerate(part.outputs))
        for weight in {named[value] for value in program.weights_read & named.keys()} - read_directly.keys():
            read_directly[weight] = weight.read(arrays)

    executables = {key: Executable(graph, cpu.current_target()) for key, graph in graphs.items()}
    with stage("preparing weights"):
        results = _run({job: executables[job.graph] for own in origins for job, _ in own.values()}, arrays)
    tables = []
    for (program, weights), own in zip(uses, origins, strict=True):
        prepared = [results[job][position] for job, position in map(own.__getitem__, program.preparation.outputs)]
        memory = [*map(read_directly.get, weights), *prepared]
        tables.append(Table(array("q", [0 if x is None else x.ctypes.data for x in memory]), array("q", [0]), memory))
    return tables


def _run(jobs: dict[_Job, Executable], arrays: dict[str, Array]) -> dict[_Job, list[Array]]:
    readers, results = Counter(weight.name for job in jobs for weight in job.weights), {}
    for job, executable in jobs.items():
        operands = [weight.read(arrays) for weight in job.weights]
        results[job] = run_preparation(executable, array("q", [x.ctypes.data for x in operands]))
        del operands
        for weight in job.weights:
            readers[weight.name] -= 1
            if not readers[weight.name]:
                del arrays[weight.name]
    return results
