"""State that grows at every call, such as a decoder's cache, is extended where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.containers import map_leaves
from anyshape.jit.arguments import Arguments
from anyshape.jit.tracing import Recording
from anyshape.runtime import Program
from anyshape.runtime.rooms import Lease, Rooms


def growable_inputs(recording: Recording, arguments: Arguments) -> tuple[int, ...]:
    """Positions among the graph's inputs. Only state can be, since a call must be able to drop the old tensor."""
    homes = {*recording.homes, *((output.frontend, output.device) for output in recording.outputs)}
    if recording.graph.is_on_gpu or len(homes) != 1 or not homes.pop()[0].tenants:
        return ()
    if recording.write_backs or recording.layout.knows_strides or any(x.needs_grad for x in recording.outputs):
        return ()
    arguments = arguments.with_carried([slot.contents[0] for slot in recording.carried])
    held: set[int] = set()
    map_leaves((arguments.records.leaves, arguments.carried), lambda leaf: held.add(id(leaf)))
    return tuple(number for number, at in enumerate(recording.input_order) if id(arguments.tensors[at]) in held)


class Growing:
    def __init__(self, recording: Recording, program: Program) -> None:
        frontend = recording.homes[0][0]
        assert frontend.tenants is not None
        self.tensors = [recording.input_order[growth.input] for growth in program.growths]  # Among the call's.
        self.outputs = [growth.output for growth in program.growths]  # In ascending order.
        self._symbols, self._rooms = program.graph.symbols, Rooms(program.growths, frontend, frontend.tenants)
        self._words = [len(self._symbols) + growth.input for growth in program.growths]

    def take_rooms(self, tensors: Sequence[Any], inputs: list[int]) -> list[Lease]:
        """Puts their addresses into `inputs`, whose sizes must meet the trace's checks."""
        sizes = dict(zip(self._symbols, inputs, strict=False))
        leases = self._rooms.take([tensors[position] for position in self.tensors], sizes)
        for word, lease in zip(self._words, leases, strict=True):
            inputs[word] = lease.address
        return leases

    def add_outputs(self, outputs: list[Any], leases: Sequence[Lease]) -> list[Any]:
        """Gives what `settle` needs."""
        results = self._rooms.results(leases)
        for position, (tensor, _) in zip(self.outputs, results, strict=True):
            outputs.insert(position, tensor)
        return results

    def settle(self, leases: Sequence[Lease], results: Sequence[Any], *calls: Arguments) -> None:
        """The last step of a call. Its arguments are of no more use."""
        for arguments in calls:
            arguments.tensors.clear()
            arguments.records.leaves.clear()
            arguments.carried = ()
        self._rooms.settle(leases, results)
