"""One recording, joined to the program that runs it."""

from __future__ import annotations

from typing import Any

from anyshape.jit.arguments import Arguments
from anyshape.jit.places import Place
from anyshape.jit.results import Call
from anyshape.jit.tracing import Recording
from anyshape.runtime import Entry, Program
from anyshape.shapes import SizeCheck


class Miss:
    """Why a call was turned away. Most are never reported, so a guard is put into words only then."""

    def __init__(self, reason: str | SizeCheck) -> None:
        self._reason = reason

    def __str__(self) -> str:
        reason = self._reason
        return reason if isinstance(reason, str) else f"the guard `{reason.condition}` from {reason.at} failed"


class Trace:
    def __init__(self, recording: Recording, program: Program) -> None:
        self.snapshot = recording.snapshot
        self.writes_state = bool(recording.writes)
        self._effects = {place.identity for place in recording.effects}
        self._carried, self._signature = recording.carried, recording.signature
        self.entry = Entry(program, recording.checks, recording.weights)
        self._input_order = recording.input_order
        self._result, self._writes = recording.result, recording.writes
        self._outputs = [(output.frontend.adopt, output.tensor.dtype) for output in recording.outputs]
        proxies, weights = (
            [output.proxy for output in recording.outputs],
            [weight.tensor for weight in recording.weights],
        )
        libraries = dict.fromkeys(output.frontend for output in recording.outputs)
        self._finishers = [finish for frontend in libraries if (finish := frontend.finisher(proxies, weights))]

    def allow_effects(self, effects: list[Place]) -> None:
        """Traces that all write to one log or counter must not keep making each other stale."""
        self.snapshot.accept([place for place in effects if place.identity in self._effects])

    def run(self, arguments: Arguments) -> Any:
        """The result of the call, or the `Miss` that turned it away."""
        if self._carried:
            arguments = Arguments(arguments.args, arguments.kwargs, [slot.read()[0] for slot in self._carried])
            if arguments.signature != self._signature:
                return Miss("an attribute that the code rebinds has changed its dtype, rank or structure")
        sizes: list[int] = []
        addresses, in_use = [], []
        for position in self._input_order:
            frontend = arguments.frontends[position]
            dense = frontend.dense(arguments.tensors[position])
            in_use.append(dense)
            sizes += dense.shape
            addresses.append(frontend.address(dense))
        blocks = self.entry.call(sizes + addresses)
        if isinstance(blocks, SizeCheck):
            return Miss(blocks)
        outputs = [adopt(block, dtype) for (adopt, dtype), block in zip(self._outputs, blocks, strict=True)]
        for finish in self._finishers:
            finish(outputs, arguments.tensors)
        call = Call(outputs, arguments.tensors, lambda: dict(zip(self.entry.program.graph.symbols, sizes, strict=True)))
        for place, recipe in self._writes:
            place.write(recipe(call))
        return self._result(call)
