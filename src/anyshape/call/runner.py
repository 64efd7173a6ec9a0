"""Executes a call signature: fills the program's frame, runs it, wraps its outputs and commits the mutations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from anyshape.call.aliasing import SharedStorage, layout_of, refuse_shared_weights
from anyshape.call.arguments import Inputs
from anyshape.call.kv_cache import Borrow, KVCaches
from anyshape.call.mutations import State, committer
from anyshape.call.signature import CallSignature
from anyshape.call.tree import Values, builder
from anyshape.call.views import Arranger
from anyshape.introspect.observation import RunEagerly
from anyshape.runtime import Entry, StaleVariant
from anyshape.runtime.executable import Frame
from anyshape.runtime.weights import Prepacked
from anyshape.shapes import SizeCheck, Symbol
from anyshape.tensor.options import CPU


@dataclass(slots=True)
class Miss:
    """Why a call was turned away. Most are never reported, so a guard is put into words only when it is shown."""

    reason: str | SizeCheck
    values: Iterable[tuple[Symbol, int]] = ()  # The guard failed on these.
    is_final: bool = False  # If so, the call must run eagerly, whatever other variants there are.

    def __str__(self) -> str:
        if not isinstance(self.reason, str):
            self.reason = self.reason.failure(dict(self.values))
        return self.reason


class CallLog(NamedTuple):
    stats: Any  # Its `calls` are counted up.
    append: Callable[[tuple[float, float, Any, Sequence[int]]], None]  # It takes the start, end, stats and sizes.


class Runner:
    """Compiled, loaded and training calls all run through one."""

    def __init__(
        self,
        signature: CallSignature,
        entry: Entry,
        weights: Sequence[Any] = (),
        state: Sequence[State] = (),
        is_current: Callable[[], bool] | None = None,
        log: CallLog | None = None,
    ) -> None:
        """`weights` and `state` are what mutations refer to. `is_current` checks the guards on Python's state."""
        self.signature, self.entry, self.weights, self.log = signature, entry, weights, log
        self._is_current = is_current
        program, graph, layout = entry.program, signature.graph, signature.layout
        self._adapters = [program.adapter_for(*placement) for placement in signature.inputs]
        self._caches = KVCaches(signature) if signature.of_kind("append") else None
        self.appended, in_place = (self._caches.inputs, self._caches.outputs) if self._caches else (set(), [])
        self._wrappers = [
            (program.adapter_for(*placement).wrap_output, graph.outputs[position].dtype)
            for position, placement in enumerate(signature.outputs)
            if position not in in_place
        ]
        self.arranger = signature.orders and Arranger(
            signature.orders,
            [x.frontend.dim_order for x in signature.inputs],
            [x.frontend.views for x in signature.outputs],
        )
        self._finishers = self._make_finishers(weights)
        self._commits = [committer(signature, x, weights, state) for x in signature.mutations if x.kind != "append"]
        self.build_result = builder(signature.result)
        targets = [mutation.target for mutation in signature.of_kind("copy")]
        self._written = {target.which for target in targets if target.kind == "input"}
        self._written_weights = [target.which for target in targets if target.kind == "weight"]
        self._checks_layout = bool(targets) or layout.knows_strides
        # A backward is given every symbol as a number, since its inputs' sizes follow from those.
        self._reads_shapes = len(signature.number_order) < len(graph.symbols)
        is_plain = not (graph.calls_python or state or signature.lifted.children or self._checks_layout)
        # Then `run` itself finds out whether the guards hold, while the GPU works.
        self.launches_ahead = graph.is_on_gpu and is_plain and is_current is not None
        # Then a call needs only its arguments, and has no effect until the program has run.
        self.is_repeatable = is_plain and not (signature.seeder or self._finishers or signature.made_leaves)

    def _make_finishers(self, weights: Sequence[Any]) -> list[Callable[[list[Any], Sequence[Any]], None]]:
        """Results that need a gradient and have no backward must raise in one, and not give none in silence."""
        outputs, needing_grad = self.signature.outputs, self.signature.needing_grad
        finishers = (
            frontend.finisher([at for at in needing_grad if outputs[at].frontend is frontend], weights)
            for frontend in dict.fromkeys(output.frontend for output in outputs)
            if self._lacks_backward(frontend)
        )
        return list(filter(None, finishers))

    def _lacks_backward(self, frontend: object) -> bool:
        return True

    def run(self, inputs: Inputs, start: float = 0.0, is_profiled: bool = False) -> Any:
        """Returns the result of the call, or the `Miss` that turned it away."""
        signature, entry, tensors = self.signature, self.entry, inputs.tensors
        if signature.seeder and inputs.seed is None:
            inputs.seed = signature.seeder.draw_seed()
        storages = self._shared_storages(inputs) if self._checks_layout else ()
        if isinstance(storages, Miss):
            return storages
        sizes: list[int] = []
        numbers = [inputs.numbers[position] for position in signature.number_order]
        addresses, in_use, has_strides = [], [], bool(storages)
        for position in signature.input_order:
            if position in self.appended:  # It is read in its KV-cache buffer.
                sizes += tensors[position].shape
                addresses.append(0)
                continue
            adapter = self._adapters[position]
            in_use.append(dense := adapter.dense(tensors[position]))
            has_strides |= dense is not tensors[position]
            sizes += dense.shape
            addresses.append(adapter.address(dense))
        for storage, group in zip(storages, signature.layout.groups, strict=True) if storages else ():
            address, memory = self._adapters[group[0]].flat_memory(storage.address, storage.length, storage.dtype)
            in_use.append(memory)
            sizes.append(storage.length)
            addresses.append(address)
            numbers += storage.numbers
        if signature.seeder:
            adapter = entry.program.adapter_for(signature.seeder, CPU)
            in_use.append(adapter.dense(inputs.seed))
            addresses.append(adapter.address(in_use[-1]))
        words = sizes + numbers + addresses if self._reads_shapes else numbers + addresses
        frame, borrows = self.launch(entry, words, tensors, is_profiled)
        if isinstance(frame, SizeCheck):
            return Miss(frame, zip(signature.graph.symbols, words, strict=False))
        result = self.finish(entry, frame, borrows, inputs, is_profiled, has_strides)
        self.note_call(start, sizes)
        return result

    def note_call(self, start: float, sizes: Sequence[int]) -> None:
        if log := self.log:
            log.stats.calls += 1
            log.append((start, perf_counter(), log.stats, sizes))

    def launch(
        self, entry: Entry, words: list[int], tensors: Sequence[Any], is_profiled: bool
    ) -> tuple[Frame | SizeCheck, Sequence[Borrow]]:
        """Runs the program, and changes nothing that the caller can see."""
        frame: Frame | SizeCheck | None = None
        borrows: Sequence[Borrow] = ()
        if self._caches and not (frame := entry.refusal(words)):
            borrows = self._caches.borrow(tensors, words)
        elif self.launches_ahead and self._is_current:
            frame = None if is_profiled else entry.call_ahead(words)
            if not self._is_current():
                raise StaleVariant
        if frame is None:
            frame = entry.call_profiled(words) if is_profiled else entry.call(words)
        return frame, borrows

    def finish(
        self,
        entry: Entry,
        frame: Frame,
        borrows: Sequence[Borrow],
        inputs: Inputs,
        is_profiled: bool,
        has_strides: bool = False,
    ) -> Any:
        """Commits the call's mutations, and returns its result."""
        blocks = frame[entry.outputs]  # Those that are saved for a backward come last.
        outputs = [wrap(block, dtype) for (wrap, dtype), block in zip(self._wrappers, blocks, strict=False)]
        if self._caches:
            outputs = self._caches.all_outputs(outputs, borrows)
        if self.arranger:
            self.arranger.arrange(outputs, inputs.tensors if has_strides else None)
        values = Values(inputs.tensors, outputs, lambda: entry.sizes(frame), inputs.objects, built={})
        if inputs.before_commit:
            inputs.before_commit()
            inputs.before_commit = None  # It may hold the previous KV-cache tensors.
        for position in self.signature.made_leaves:
            inputs.tensors[position].requires_grad_()
        self._before_commit(entry, frame, outputs, values, inputs, is_profiled)
        inputs.is_committed = True
        for commit in self._commits:
            commit(values)
        result = self.build_result(values)
        if borrows:
            inputs.tensors.clear()  # The previous KV-cache tensors must be gone before the buffer is given back.
            for borrow in borrows:
                borrow.end()
        return result

    def _before_commit(
        self, entry: Entry, frame: Frame, outputs: list[Any], values: Values, inputs: Inputs, is_profiled: bool
    ) -> None:
        """Gives the outputs their history."""
        for finish in self._finishers:
            finish(outputs, inputs.tensors)

    def _lie_apart(self, inputs: Inputs) -> bool:
        """Quickly proves the usual case: all is dense, and nothing else meets what is written."""
        spans = [frontend.dense_span(x) for frontend, x in zip(inputs.frontends, inputs.tensors, strict=True)]
        weights = self.entry.prepack()
        for at in self._written:
            start, stop = spans[at] or (0, 0)
            if sum(not span or (span[0] < stop and start < span[1]) for span in spans) != 1 or start == stop:
                return False
            if isinstance(weights, Prepacked) and weights.memory_extents.count_between(start, stop):
                return False
        return all(spans)

    def _shared_storages(self, inputs: Inputs) -> list[SharedStorage] | Miss:
        if not (self.signature.layout.groups or self._written_weights) and self._lie_apart(inputs):
            return []
        extents, layout = inputs.memory_extents(), self.signature.layout
        try:
            if layout_of(extents, self._written, layout.knows_strides) != layout:
                return Miss("the arguments that it writes to overlap others, or are laid out, in a new way")
            if isinstance(weights := self.entry.prepack(), Prepacked):  # Nobody else can reach a file's weights.
                refuse_shared_weights(weights.memory_extents, self._written_weights, extents, self._written)
        except RunEagerly as reason:
            return Miss(str(reason), is_final=True)
        return [SharedStorage.of([extents[position] for position in group]) for group in layout.groups]
