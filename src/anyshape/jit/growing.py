"""State that grows at every call, such as a decoder's cache, is extended where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.call.kv_cache import Lease
from anyshape.capture.recorder import Captured
from anyshape.jit.arguments import Arguments
from anyshape.passes.kv_cache import KVBuffer
from anyshape.runtime import Program
from anyshape.support.pytree import map_leaves


def growable_inputs(recording: Captured, arguments: Arguments) -> tuple[int, ...]:
    """Positions among the graph's inputs. Only state can be, since a call must be able to drop the old tensor."""
    homes = {*recording.homes, *((output.frontend, output.device) for output in recording.outputs)}
    if recording.graph.is_on_gpu or len(homes) != 1 or not homes.pop()[0].tenants:
        return ()
    if recording.layout.knows_strides or any(x.needs_grad for x in recording.outputs):
        return ()
    arguments = arguments.with_carried([slot.contents[0] for slot in recording.carried])
    held: set[int] = set()
    map_leaves((arguments.records.leaves, arguments.carried), lambda leaf: held.add(id(leaf)))
    held -= {id(arguments.tensors[write.position]) for write in recording.write_backs if write.weight is None}
    return tuple(number for number, at in enumerate(recording.input_order) if id(arguments.tensors[at]) in held)


class Growing:
    def __init__(self, recording: Captured, program: Program) -> None:
        tenants = recording.homes[0][0].tenants
        assert tenants is not None
        self._tenants, self._symbols, self._order = tenants, program.graph.symbols, recording.input_order
        self.tensors = {self._order[growth.input] for growth in program.appends}  # Among the call's.
        self.outputs = {growth.output for growth in program.appends}
        self._inputs: dict[KVBuffer, list[int]] = {}
        for growth in program.appends:
            self._inputs.setdefault(growth.room, []).append(growth.input)
        output_of = {growth.input: growth.output for growth in program.appends}
        found = [position for position in range(len(recording.outputs)) if position not in self.outputs]
        found += [output_of[position] for inputs in self._inputs.values() for position in inputs]
        self._sources = sorted(range(len(found)), key=found.__getitem__)

    def take_rooms(self, tensors: Sequence[Any], words: list[int]) -> list[Lease]:
        """Puts their addresses among the call's words, whose sizes must meet the trace's checks."""
        sizes, leases = dict(zip(self._symbols, words, strict=False)), []
        for room, inputs in self._inputs.items():
            leases.append(Lease(room, self._tenants, [tensors[self._order[position]] for position in inputs], sizes))
            for position, address in zip(inputs, leases[-1].addresses, strict=True):
                words[len(self._symbols) + position] = address
        return leases

    def all_outputs(self, allocated: Sequence[Any], leases: Sequence[Lease]) -> list[Any]:
        found = list(allocated)
        for lease in leases:
            found += lease.results()
        return list(map(found.__getitem__, self._sources))
