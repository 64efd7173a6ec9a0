"""One recording, joined to the program that runs it."""

from __future__ import annotations

from typing import Any

from anyshape.jit.arguments import Arguments
from anyshape.jit.results import Call
from anyshape.jit.tracing import Recording
from anyshape.runtime import Entry, Program
from anyshape.shapes import EntryCheck


class Trace:
    def __init__(self, recording: Recording, program: Program) -> None:
        self.snapshot = recording.snapshot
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

    def run(self, arguments: Arguments) -> Any:
        """The result of the call, or the `EntryCheck` that turned it away."""
        sizes: list[int] = []
        addresses, in_use = [], []
        for position in self._input_order:
            frontend = arguments.frontends[position]
            dense = frontend.dense(arguments.tensors[position])
            in_use.append(dense)
            sizes += dense.shape
            addresses.append(frontend.address(dense))
        blocks = self.entry.call(sizes + addresses)
        if isinstance(blocks, EntryCheck):
            return blocks
        outputs = [adopt(block, dtype) for (adopt, dtype), block in zip(self._outputs, blocks, strict=True)]
        for finish in self._finishers:
            finish(outputs, arguments.tensors)
        call = Call(outputs, arguments.tensors, lambda: dict(zip(self.entry.program.graph.symbols, sizes, strict=True)))
        for place, recipe in self._writes:
            place.write(recipe(call))
        return self._result(call)
