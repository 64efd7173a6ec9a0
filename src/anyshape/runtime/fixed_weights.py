"""Weights that nobody else can reach, such as those of a file.

They are prepacked once, a part at a time, and each is freed when nothing more needs it. So a model is never in memory
twice, and programs share identical prepacked weights.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from anyshape.backends.llvm.target import current_target
from anyshape.gpu import DeviceArray, device_named
from anyshape.graph import Value
from anyshape.passes import prepacking_for, prepacking_parts
from anyshape.runtime.adapter import dense_array
from anyshape.runtime.arenas import ArenaPool
from anyshape.runtime.executable import Executable
from anyshape.runtime.program import Program, executable_of
from anyshape.runtime.weights import Block, Table, address_of_array, bytes_of, finish_prepacking, run_prepacking
from anyshape.support.timing import stage
from anyshape.tensor import Array
from anyshape.tensor.dtype import from_numpy_dtype
from anyshape.tensor.options import CPU

Held: TypeAlias = Array | DeviceArray

_LARGEST_KEPT = 1 << 15  # In bytes. Programs are likeliest to differ in how they read a bias or a scale.


class NamedWeight(NamedTuple):
    name: str
    axes: tuple[int, ...] | None = None  # Set when it is the named array, transposed.

    def read(self, arrays: dict[str, Held], device: str = CPU) -> Held:
        whole = arrays[self.name]
        if isinstance(whole, DeviceArray):  # Calls write to it, so it is never transposed.
            return whole
        dense = dense_array(whole.transpose(self.axes) if self.axes else whole)
        if device == CPU:
            return dense
        return DeviceArray.upload(device_named(device), dense, from_numpy_dtype(dense.dtype))


class _Job(NamedTuple):
    executable: int
    weights: tuple[NamedWeight, ...]


class FixedWeights:
    """Plans a weight table for each pair of a program and its named weights. It holds none of their data."""

    def __init__(self, uses: Sequence[tuple[Program, Sequence[NamedWeight]]]) -> None:
        self._uses = uses
        self._executables: list[Executable] = []
        self._origins: list[list[tuple[_Job, int]]] = []  # For each use, the job and output of each prepacked weight.
        self._read_directly: dict[NamedWeight, str] = {}  # Weights read without prepacking, and the reader's device.
        numbers: dict[Hashable, int] = {}
        for program, weights in uses:
            named = dict(zip(program.prepacking.weights, weights, strict=True))
            origins: dict[Value, tuple[_Job, int]] = {}
            for part in prepacking_parts(program.prepacking):
                number = numbers.setdefault(part.fingerprint(), len(numbers))
                if number == len(self._executables):
                    self._executables.append(executable_of(prepacking_for(part, part.outputs), current_target()))
                job = _Job(number, tuple(named[value] for value in part.weights))
                origins.update((value, (job, position)) for position, value in enumerate(part.outputs))
            self._origins.append([origins[value] for value in program.prepacking.outputs])
            direct = (weight for value, weight in named.items() if value in program.weights_read)
            self._read_directly.update(dict.fromkeys(direct, program.graph.device))

    def tables(self, store: WeightStore) -> list[Table]:
        """Returns a table for each use. What the store already has is not prepacked again."""
        keys = [executable.graph.fingerprint() for executable in self._executables]
        numbers = [store.numbers.setdefault(key, len(store.numbers)) for key in keys]
        shared = {job: job._replace(executable=numbers[job.executable]) for own in self._origins for job, _ in own}
        jobs = {new: self._executables[job.executable] for job, new in shared.items() if new not in store.results}
        direct = {weight: device for weight, device in self._read_directly.items() if weight not in store.direct}
        store.require({weight.name for weight in (*direct, *(weight for job in jobs for weight in job.weights))})
        store.direct |= {weight: weight.read(store.arrays, device) for weight, device in direct.items()}
        with stage("prepacking weights"):
            _run(jobs, store)
        tables = []
        for (program, weights), origins in zip(self._uses, self._origins, strict=True):
            prepacked = (store.results[shared[job]][position] for job, position in origins)
            memory = [*map(store.direct.get, weights), *prepacked]
            addresses = array("q", [0 if x is None else address_of_array(x) for x in memory])
            tables.append(Table(addresses, memory))
            finish_prepacking(program.prepacking)
        return tables


class WeightStore:
    """The tensors of a file, and what its functions have made of them so far."""

    def __init__(self, arrays: dict[str, Held], read_again: Callable[[], Mapping[str, Held]]) -> None:
        self.arrays, self._read_again = arrays, read_again
        self.numbers: dict[Hashable, int] = {}  # Prepacking graphs that compute alike have the same number.
        self.results: dict[_Job, Sequence[Held]] = {}
        self.direct: dict[NamedWeight, Held] = {}

    def require(self, names: set[str]) -> None:
        """Reads the file again in the rare case that a function needs an original which another has let go."""
        if missing := names - self.arrays.keys():
            arrays = self._read_again()
            self.arrays.update((name, arrays[name]) for name in missing)

    def release(self, name: str) -> None:
        original = self.arrays[name]
        is_small = isinstance(original, np.ndarray) and original.nbytes <= _LARGEST_KEPT
        if not is_small and self.direct.get(NamedWeight(name)) is not original:
            del self.arrays[name]


def _run(jobs: dict[_Job, Executable], store: WeightStore) -> None:
    readers, block = Counter(weight.name for job in jobs for weight in job.weights), Block(jobs.values())
    # While a job runs, its weights are in memory twice. The first does so before the process has grown further.
    largest = max(jobs, key=lambda job: sum(map(bytes_of, jobs[job].graph.weights)), default=None)
    for job, executable in sorted(jobs.items(), key=lambda pair: pair[0] != largest):
        operands = [weight.read(store.arrays, executable.graph.device) for weight in job.weights]
        store.results[job] = run_prepacking(executable, array("q", [address_of_array(x) for x in operands]), block)
        del operands
        for weight in job.weights:
            readers[weight.name] -= 1
            if not readers[weight.name]:
                store.release(weight.name)
    if jobs:  # Packing the largest weight may have needed more working memory than any call will.
        ArenaPool.shared().idle.clear()
