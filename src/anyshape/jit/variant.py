"""One recording, joined to the program that runs it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, cast

from anyshape import dispatch
from anyshape.call.aliasing import RunEagerly, Stretch, layout_of
from anyshape.call.fast_path import FastPath
from anyshape.call.kv_cache import Lease
from anyshape.capture.recorder import Captured
from anyshape.capture.state.sources import Source
from anyshape.jit.arguments import Arguments
from anyshape.jit.growing import Growing
from anyshape.jit.history import History, VariantStats
from anyshape.jit.results import Call
from anyshape.ops.views import strided_key
from anyshape.runtime import Entry, Program, StaleVariant
from anyshape.runtime.adapter import MemoryExtent
from anyshape.runtime.bindings import Bindings
from anyshape.runtime.executable import Frame
from anyshape.shapes import SizeCheck, Symbol, evaluate
from anyshape.tensor.options import CPU
from anyshape.training.backward import Training, training_for

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Miss:
    """Why a call was turned away. Most are never reported, so a guard is put into words only then."""

    reason: str | SizeCheck
    values: Iterable[tuple[Symbol, int]] = ()  # Those on which a guard failed.
    is_final: bool = False  # Whether the call must run uncompiled, whatever other traces there are.
    teaches: bool = False  # Whether the uncompiled call is to be watched, so that the next trace does better.
    is_bail_out: bool = False
    by: VariantStats | None = None
    earlier: Miss | None = None  # That of the trace which was tried before.

    def __str__(self) -> str:
        if not isinstance(self.reason, str):
            self.reason = self.reason.failure(dict(self.values))
        return self.reason

    def refusals(self) -> list[tuple[VariantStats, str]]:
        return [*(self.earlier.refusals() if self.earlier else ()), *([(self.by, str(self))] if self.by else ())]


class Trace:
    def __init__(
        self, recording: Captured, program: Program, bindings: Bindings, record: VariantStats, history: History
    ) -> None:
        self.record, self.note_call = record, history.calls.append
        self.recording, self.state_guards = recording, recording.state_guards
        self.writes_state = bool(recording.writes)
        self.revision = dispatch.revision()
        self._effects = {place.identity for place in recording.effects}
        self._carried, self._signature = recording.carried, recording.signature
        self._training = training_for(recording, program, bindings, record)
        self._entry = (
            None if self._training else Entry(program, recording.checks, bindings.bind(program, recording.weights))
        )
        self._input_order, self._number_order = recording.input_order, recording.number_order
        self._seeder = recording.seeder
        self._result, self._writes = recording.result, recording.writes
        self._layout, self._write_backs = recording.layout, recording.write_backs
        self._adapters = [program.adapter_for(*home) for home in recording.homes]
        self._growing = Growing(recording, program) if program.appends else None
        self.grown, in_rooms = (self._growing.tensors, self._growing.outputs) if self._growing else (set(), set())
        allocated = (x for position, x in enumerate(recording.outputs) if position not in in_rooms)
        self._outputs = [(program.adapter_for(x.frontend, x.device).wrap_output, x.dtype) for x in allocated]
        is_plain = not (
            program.graph.calls_python
            or self._carried
            or self._writes
            or self._write_backs
            or self._layout.knows_strides
        )
        # Then `run` itself finds out whether the trace is current, while the GPU works.
        self.launches_ahead = program.graph.is_on_gpu and is_plain and not self._training
        weights = [weight.tensor for weight in recording.weights]
        self._finishers: list[Callable[[list[Any], Sequence[Any]], None]] = []
        for frontend in dict.fromkeys(x.frontend for x in recording.outputs if not x.frontend.autograd):
            positions = [i for i, x in enumerate(recording.outputs) if x.frontend is frontend and x.needs_grad]
            self._finishers += filter(None, [frontend.finisher(positions, weights)])
        # Whether a call needs only its arguments, and has no effect until the program has run.
        self.is_repeatable = is_plain and not (self._training or self._seeder or self._finishers)
        self.shortcut: FastPath | None = None
        if logger.isEnabledFor(logging.INFO):
            lines = (f"{'require' if check.error_template else 'guard'} {check}" for check in recording.checks)
            logger.info("%s, program %d:\n  %s", history.name, record.program, "\n  ".join(lines) or "no conditions")

    @property
    def entry(self) -> Entry:
        return self._entry or cast(Training, self._training).entry

    def is_current(self) -> bool:
        return self.revision == dispatch.revision() and self.state_guards.holds()

    def describe_change(self) -> str:
        """Why it is no longer current."""
        if self.revision != dispatch.revision():
            return "a kernel has been registered or removed"
        return self.state_guards.describe_change() or "a weight has been given another shape or dtype"

    def allow_effects(self, effects: list[Source]) -> None:
        """Traces that all write to one log or counter must not keep making each other stale."""
        self.state_guards.accept([place for place in effects if place.identity in self._effects])

    def fits_records(self, positions: dict[int, int]) -> bool:
        shared = {node: positions[node] for node in self.recording.state.intersection(positions)}
        return shared == self.recording.shared_records

    def run(self, arguments: Arguments, start: float, is_profiled: bool) -> Any:
        """The result of the call, or the `Miss` that turned it away."""
        if self._seeder and arguments.seed is None:
            arguments.seed = self._seeder.draw_seed()
        seed, passed, records = arguments.seed, arguments, arguments.records
        if records.nodes and not self.fits_records(records.positions):
            return Miss("an object that it was passed is also in its own state, or no longer is")
        if self._carried:
            arguments = arguments.with_carried([slot.read()[0] for slot in self._carried])
            if arguments.signature != self._signature:
                return Miss("an attribute that the code rebinds has changed its dtype, rank or structure")
        stretches = self._stretches(arguments) if self._write_backs or self._layout.knows_strides else ()
        if isinstance(stretches, Miss):
            return stretches
        entry = self.entry
        sizes: list[int] = []
        numbers = [arguments.numbers[position] for position in self._number_order]
        addresses, in_use = [], []
        for position in self._input_order:
            if position in self.grown:  # It is read in its room.
                sizes += arguments.tensors[position].shape
                addresses.append(0)
                continue
            adapter = self._adapters[position]
            dense = adapter.dense(arguments.tensors[position])
            in_use.append(dense)
            sizes += dense.shape
            addresses.append(adapter.address(dense))
        for stretch, group in zip(stretches, self._layout.groups, strict=True) if stretches else ():
            address, memory = self._adapters[group[0]].flat_memory(stretch.address, stretch.length, stretch.dtype)
            in_use.append(memory)
            sizes.append(stretch.length)
            addresses.append(address)
            numbers += stretch.numbers
        if self._seeder:
            adapter = entry.program.adapter_for(self._seeder, CPU)
            in_use.append(adapter.dense(seed))
            addresses.append(adapter.address(in_use[-1]))
        inputs = sizes + numbers + addresses
        frame, leases = self.launch(entry, inputs, arguments.tensors, is_profiled)
        if isinstance(frame, SizeCheck):
            return Miss(frame, zip(entry.program.graph.symbols, inputs, strict=False))
        result = self.finish(entry, frame, leases, [arguments, passed], is_profiled)
        self.record.calls += 1
        self.note_call((start, perf_counter(), self.record, sizes))
        return result

    def launch(
        self, entry: Entry, inputs: list[int], tensors: Sequence[Any], is_profiled: bool
    ) -> tuple[Frame | SizeCheck, Sequence[Lease]]:
        """Runs the program, and changes nothing that the caller can see."""
        frame: Frame | SizeCheck | None = None
        leases: Sequence[Lease] = ()
        if self._growing and not (frame := entry.refusal(inputs)):
            leases = self._growing.take_rooms(tensors, inputs)
        elif self.launches_ahead:
            frame = None if is_profiled else entry.call_ahead(inputs)
            if not self.is_current():
                raise StaleVariant
        if frame is None:
            frame = entry.call_profiled(inputs) if is_profiled else entry.call(inputs)
        return frame, leases

    def finish(
        self, entry: Entry, frame: Frame, leases: Sequence[Lease], views: Sequence[Arguments], is_profiled: bool
    ) -> Any:
        """Makes the call's writes, and gives its result. The first view of its arguments has what is carried, too."""
        arguments, records = views[0], views[0].records
        blocks = frame[entry.outputs]  # Those that are saved for a backward come last.
        outputs = [
            wrap_output(block, dtype) for (wrap_output, dtype), block in zip(self._outputs, blocks, strict=False)
        ]
        if self._growing:
            outputs = self._growing.all_outputs(outputs, leases)
        if self._training:
            self._training.link(entry, frame, outputs, arguments.tensors, is_profiled)
        for finish in self._finishers:
            finish(outputs, arguments.tensors)
        if self._write_backs:
            self._write_back(arguments, outputs[-len(self._write_backs) :], entry.sizes(frame))
        call = Call(outputs, arguments.tensors, lambda: entry.sizes(frame), records.nodes)
        for place, recipe in self._writes:
            place.write(recipe(call))
        for spot, recipe in self.recording.stores:
            records.write(spot, recipe(call))
        result = self._result(call)
        for view in views if leases else ():
            view.let_go()
        for lease in leases:
            lease.end()
        return result

    def _stretches(self, arguments: Arguments) -> list[Stretch] | Miss:
        memory_extents = arguments.memory_extents()
        written = {write.position for write in self._write_backs if write.weight is None}
        try:
            if layout_of(memory_extents, written, self._layout.knows_strides) != self._layout:
                return Miss("the arguments that it writes to overlap others, or are laid out, in a new way")
            self._refuse_shared_weights(memory_extents, written)
        except RunEagerly as reason:
            return Miss(str(reason), is_final=True)
        return [Stretch.of([memory_extents[position] for position in group]) for group in self._layout.groups]

    def _refuse_shared_weights(self, memory_extents: list[MemoryExtent], written: set[int]) -> None:
        weights = self.entry.weight_extents()
        changed = [weights.each[write.position] for write in self._write_backs if write.weight is not None]
        if any(weight.has_repeats or weight.is_read_only for weight in changed):
            raise RunEagerly("it writes to a buffer that is expanded or read-only")
        if any(weights.count_meeting(memory_extents[position]) for position in written) or any(
            weights.count_meeting(weight) > 1 or any(map(weight.meets, memory_extents)) for weight in changed
        ):
            raise RunEagerly("it writes to memory that a buffer shares with another tensor")

    def _write_back(self, arguments: Arguments, values: list[Any], sizes: Mapping[Symbol, int]) -> None:
        for write, value in zip(self._write_backs, values, strict=True):
            target = arguments.tensors[write.position] if write.weight is None else write.weight
            region = [strided_key(axis, *(evaluate(size, sizes) for size in rest)) for axis, *rest in write.region]
            write.frontend.overwrite(target, region, value, write.records_grad)
