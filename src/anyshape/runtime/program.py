"""A program is a graph as machine code. An entry is the way into one for a particular trace and its weights."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from anyshape.backends.host.abi import FAILED, Status
from anyshape.backends.host.entry import compile_entry
from anyshape.backends.llvm.target import Target, current_target
from anyshape.graph import Graph, Value
from anyshape.passes import optimise, pack_weights, split_off_prepacking
from anyshape.passes.kv_cache import append_in_place
from anyshape.passes.prepacking import into_given_memory
from anyshape.passes.redundancy import remove_dead_code
from anyshape.runtime.adapter import TensorAdapter
from anyshape.runtime.bindings import Binding
from anyshape.runtime.executable import Executable, Frame, address_of
from anyshape.runtime.profile import Profile
from anyshape.runtime.weights import CHANGED_FINGERPRINT, MemoryExtents, Prepacked, Table
from anyshape.shapes import SizeCheck
from anyshape.support.timing import stage
from anyshape.system.forking import cached_property

if TYPE_CHECKING:
    from anyshape.schedule import Schedule


def executable_of(graph: Graph, target: Target, is_prepacked: bool = False) -> Executable:
    if not graph.is_on_gpu:
        return Executable(graph, target)
    from anyshape.runtime.gpu.executable import GpuExecutable

    return GpuExecutable(graph, target, is_prepacked)


class Program:
    """Serves every shape that meets its graph's facts."""

    def __init__(self, traced: Graph, appendable: Collection[int] = (), waits: bool = False) -> None:
        """The inputs at the `appendable` positions come in rooms, if an output extends them.

        One that `waits` gets its machine code when that is first needed: training may run only its halves.
        """
        self._target = target = current_target()
        with stage("passes"):
            self.graph = optimise(traced)
            packed = self.graph if traced.is_on_gpu else pack_weights(self.graph, target.panel_width)
            self.prepacking, main = split_off_prepacking(packed)
            self._main_graph, self.appends = append_in_place(main, appendable)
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
        """By each call, rather than by the preparation."""
        main = self._main_graph
        return {*main.outputs, *(operand for node in main.nodes for operand in node.operands)} & set(main.weights)

    def prepacker(self, outputs: tuple[Value, ...]) -> Executable | None:
        """For the part of the preparation that gives these, and its checks."""
        if outputs not in self._prepackers:
            part = remove_dead_code(replace(self.prepacking, outputs=list(outputs)))
            self._prepackers[outputs] = executable_of(into_given_memory(part), self._target) if part.nodes else None
        return self._prepackers[outputs]

    def adapter_for(self, library: TensorAdapter, home: str) -> TensorAdapter:
        """For the library's tensors that live on that device."""
        if not self.graph.is_on_gpu:
            return library
        from anyshape.runtime.gpu.adapters import adapted

        return adapted(library, home, self.graph.device)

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
        self.address, self.binding = self._function.address, weights
        self._seen: weakref.ref[Table] | None = None  # What the last call was prepared with.
        self._is_settled = False  # Whether the one before it was, too.

    def call(self, inputs: Sequence[int], clock: int = 0) -> Frame | SizeCheck:
        """Takes the values of the symbols, then the inputs' addresses. Gives the frame, or the guard that failed."""
        prepacked = self.prepack()
        status, frame = self.main.call(self._function, prepacked.table, prepacked.samples, inputs, clock)
        if status == Status.WEIGHTS_CHANGED:
            self.binding.current(stale=prepacked)
            return self.call(inputs, clock)
        if not status:
            return frame
        if status not in (Status.GUARD_FAILED, Status.REQUIREMENT_FAILED):
            raise self.main.error(status, frame)
        return self._failed_guard(frame)

    def refusal(self, inputs: Sequence[int]) -> SizeCheck | None:
        """Only tests the checks: the samples that it is given stop it right after them."""
        status, frame = self.main.call(self._function, 0, address_of(CHANGED_FINGERPRINT), inputs)
        return None if status == Status.WEIGHTS_CHANGED else self._failed_guard(frame)

    def _failed_guard(self, frame: Frame) -> SizeCheck:
        check = self.checks[frame[FAILED]]
        if check.error_template:
            raise check.error_template.to_error(self.main.sizes(frame))
        return check

    def call_ahead(self, inputs: Sequence[int]) -> Frame | None:
        """Launches first, and compares the weights afterwards. None says that nothing came of it: use `call`.

        A program changes nothing of the caller's, so a launch with stale weights only wastes time.
        """
        prepacked = self._seen() if self._seen and self._is_settled else None
        if not isinstance(prepacked, Prepacked) or not prepacked.is_in_place():
            return None
        status, frame = self.main.call(self._function, prepacked.table, prepacked.samples, inputs)
        return frame if not status and prepacked.is_current() else None

    def call_profiled(self, inputs: Sequence[int]) -> Frame | SizeCheck:
        with self.program.profile.measuring() as clock:
            return self.call(inputs, clock)

    def weight_extents(self) -> MemoryExtents:
        return cast(Prepacked, self.prepack()).memory_extents

    def prepack(self) -> Table:
        prepacked = self.binding.current()
        if prepacked is None:
            raise StaleVariant
        self._is_settled, self._seen = bool(self._seen and self._seen() is prepacked), weakref.ref(prepacked)
        return prepacked
