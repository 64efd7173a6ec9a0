"""A program is a graph as machine code. An entry calls one with the size guards and the weights of one variant."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from anyshape.backends.host import abi
from anyshape.backends.host.entry import compile_entry
from anyshape.backends.llvm.target import Target, current_target
from anyshape.graph import Graph, Value
from anyshape.passes import prepacking_for, run_pipeline
from anyshape.runtime.adapter import TensorAdapter
from anyshape.runtime.bindings import Binding
from anyshape.runtime.executable import Executable, Frame
from anyshape.runtime.weights import Prepacked, Table
from anyshape.shapes import SizeCheck
from anyshape.support.timing import stage
from anyshape.system.forking import cached_property, process_lock

if TYPE_CHECKING:
    from anyshape.schedule import Schedule


def executable_of(graph: Graph, target: Target, is_prepacked: bool = False) -> Executable:
    if not graph.is_on_gpu:
        return Executable(graph, target)
    from anyshape.runtime.gpu.executable import GpuExecutable

    return GpuExecutable(graph, target, is_prepacked)


class Profile:
    """The time in each launch, which the generated code itself measures when it is asked to."""

    def __init__(self, launches: int) -> None:
        self.nanoseconds = [0] * launches
        self.calls = 0
        self._lock = process_lock()

    @contextmanager
    def measuring(self) -> Iterator[int]:
        """Yields the address of one call's own clock, since other threads may be running the program too."""
        words = array("q", bytes(8 * (abi.CLOCK_TOTALS + len(self.nanoseconds))))
        yield words.buffer_info()[0]
        if words[abi.CLOCK_LAST]:  # Or else a guard turned the call away.
            with self._lock:
                self.calls += 1
                self.nanoseconds = [a + b for a, b in zip(self.nanoseconds, words[abi.CLOCK_TOTALS :], strict=True)]


class Program:
    """Serves every shape that meets its graph's facts."""

    def __init__(self, traced: Graph, appendable: Collection[int] = (), waits: bool = False) -> None:
        """The inputs at the `appendable` positions are passed as KV-cache buffers, if an output extends them.

        With `waits`, machine code is made on first use, since training may run only the forward and backward graphs.
        """
        self._target = current_target()
        with stage("passes"):
            results = run_pipeline(traced, self._target, appendable)
        self.graph, self.prepacking, self._main_graph, self.appends = results
        self._prepackers: dict[tuple[Value, ...], Executable | None] = {}
        if not waits:
            self._main  # noqa: B018  Compiles it.

    @cached_property
    def _main(self) -> Executable:
        return executable_of(self._main_graph, self._target, is_prepacked=bool(self.prepacking.nodes))

    @property
    def is_compiled(self) -> bool:
        return "_main" in vars(self)

    @property
    def schedule(self) -> Schedule:
        return self._main.schedule

    @cached_property
    def profile(self) -> Profile:
        return Profile(len(self.schedule.launches))

    @cached_property
    def weights_read(self) -> set[Value]:
        """The weights that each call reads, as opposed to those that only prepacking reads."""
        return self._main_graph.read_counts().keys() & self._main_graph.weights

    def prepacker(self, outputs: tuple[Value, ...]) -> Executable | None:
        """Returns the code that computes these prepacked weights and runs the checks, or None if there is no work."""
        if outputs not in self._prepackers:
            part = prepacking_for(self.prepacking, outputs)
            self._prepackers[outputs] = executable_of(part, self._target) if part.nodes else None
        return self._prepackers[outputs]

    def adapter_for(self, library: TensorAdapter, device: str) -> TensorAdapter:
        """Returns the tensor adapter through which this program reads the library's tensors on that device."""
        if not self.graph.is_on_gpu:
            return library
        from anyshape.runtime.gpu.adapters import adapted

        return adapted(library, device, self.graph.device)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.graph.inputs)
        return f"<program({inputs}), {len(self.schedule.launches)} kernel launches>"


class StaleVariant(Exception):
    """What the trace read has since changed, such as the shape, dtype or device of a weight."""


class Entry:
    def __init__(self, program: Program, checks: Sequence[SizeCheck], weights: Binding | Table) -> None:
        self.program = program
        self.checks = checks
        self.main = program._main
        self.outputs, self.sizes = self.main.outputs, self.main.sizes
        self._function = compile_entry(self.main.run, program.graph.symbols, checks)
        self.address, self.native, self.binding = self._function.address, self._function.call, weights
        self._seen: weakref.ref[Table] | None = None  # The prepacked weights of the last call.
        self._is_settled = False  # Whether the call before it had the same ones.

    def call(self, inputs: Sequence[int], clock: int = 0) -> Frame | SizeCheck:
        """Takes the values of the symbols, then the inputs' addresses. Returns the frame or the failed guard."""
        prepacked = self.prepack()
        status, frame = self.main.call(self._function, prepacked.table, prepacked.fingerprint, inputs, clock)
        if status == abi.Status.WEIGHTS_CHANGED:
            self.binding.current(stale=prepacked)
            return self.call(inputs, clock)
        if not status:
            return frame
        if status not in (abi.Status.GUARD_FAILED, abi.Status.REQUIREMENT_FAILED):
            raise self.main.error(status, frame)
        return self._failed_guard(frame)

    def refusal(self, inputs: Sequence[int]) -> SizeCheck | None:
        """Returns the guard that fails, if any. The program does not run."""
        status, frame = self.main.call(self._function, 0, abi.ONLY_GUARDS, inputs)
        return None if status == abi.Status.WEIGHTS_CHANGED else self._failed_guard(frame)

    def _failed_guard(self, frame: Frame) -> SizeCheck:
        check = self.checks[frame[abi.FAILED]]
        if check.error_template:
            raise check.error_template.to_error(self.main.sizes(frame))
        return check

    def call_ahead(self, inputs: Sequence[int]) -> Frame | None:
        """Launches first, and checks the weights afterwards. Returns None if the caller must use `call` instead.

        A program changes nothing of the caller's, so a launch with stale weights only wastes time.
        """
        prepacked = self._seen() if self._seen and self._is_settled else None
        if not isinstance(prepacked, Prepacked) or not prepacked.is_in_place():
            return None
        status, frame = self.main.call(self._function, prepacked.table, prepacked.fingerprint, inputs)
        return frame if not status and prepacked.is_current() else None

    def call_profiled(self, inputs: Sequence[int]) -> Frame | SizeCheck:
        with self.program.profile.measuring() as clock:
            return self.call(inputs, clock)

    def prepack(self) -> Table:
        prepacked = self.binding.current()
        if prepacked is None:
            raise StaleVariant
        self._is_settled, self._seen = bool(self._seen and self._seen() is prepacked), weakref.ref(prepacked)
        return prepacked
