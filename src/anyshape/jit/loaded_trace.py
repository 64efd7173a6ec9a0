"""A stored trace, joined to the program that runs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np

from anyshape.archive import Parameters, StoredProgram, StoredTrace
from anyshape.call.aliasing import Layout, RunEagerly, layout_of
from anyshape.call.library import Frontend, frontend_of
from anyshape.errors import ArchiveError, ArgumentError, DeviceError, ShapeError
from anyshape.ops.views import strided_key
from anyshape.runtime import BailOut, Entry, Program
from anyshape.runtime.weights import Table
from anyshape.saved.classes import Call, result_maker
from anyshape.saved.coercion import Matched, Matcher, Mismatch
from anyshape.shapes import SizeCheck, Symbol, evaluate
from anyshape.tensor import Tensor
from anyshape.tensor.options import CPU

_GUARDS = 6  # As the progress of a mismatch: further than any in the arguments.


class LoadedTrace:
    def __init__(
        self,
        trace: StoredTrace,
        stored: StoredProgram,
        program: Program,
        parameters: Parameters,
        table: Table,
        tensors: Mapping[str, Tensor],
    ) -> None:
        """`tensors` are those that calls write to or return."""
        self.matcher = Matcher(trace, stored.graph, parameters)
        self._trace, self._graph = trace, stored.graph
        self._weights: list[Any] = [tensors.get(weight.name) for weight in trace.weights]
        self._result = result_maker(trace.result, tensors)
        self._dtypes = [value.dtype for value in stored.graph.outputs]
        self._first_write = len(self._dtypes) - len(trace.writes)
        self._numpy: Any = frontend_of(np.ndarray)
        self._native: Any = frontend_of(Tensor)
        self._adapter_for = program.adapter_for
        self.entry = Entry(program, [*trace.checks, *stored.safeguards], table)

    def run(self, matched: Matched) -> Any:
        if self._trace.writes or self._trace.needs_row_major:
            self._require_plain_layout(matched)
        sizes: list[int] = []
        pairs = zip(matched.frontends, matched.tensors, strict=True)
        homes = [(frontend, frontend.device_of(x)) for frontend, x in pairs]
        if strangers := {home for _, home in homes} - {CPU, self._graph.device}:
            raise DeviceError(
                f"it was loaded for {self._graph.device}, and got a tensor on {min(strangers)}",
                fix=f'load it with device="{min(strangers)}", or move the tensor',
            )
        adapters = [self._adapter_for(*home) for home in homes]
        dense = [adapter.dense(x) for adapter, x in zip(adapters, matched.tensors, strict=True)]
        for x in dense:
            sizes += x.shape
        addresses = [adapter.address(x) for adapter, x in zip(adapters, dense, strict=True)]
        inputs = sizes + matched.numbers + addresses
        try:
            frame = self.entry.call(inputs)
        except BailOut as failure:
            raise Mismatch(_GUARDS, ShapeError, f"it was not saved for this call: {failure}") from None
        if isinstance(frame, SizeCheck):
            failure_text = frame.failure(dict(zip(self._graph.symbols, inputs, strict=False)))
            fix = "call the compiled function at these sizes too, and save it again"
            raise Mismatch(_GUARDS, ShapeError, f"it was not saved for these sizes: {failure_text}", fix)

        frontend, home = self._home_of_results(matched)
        blocks, count = frame[self.entry.outputs], self._first_write
        outputs = list(map(self._adapter_for(frontend, home).wrap_output, blocks[:count], self._dtypes))
        if self._trace.writes:
            self._write_back(matched, blocks[count:], self.entry.sizes(frame))
        if frontend is not self._numpy and any(getattr(x, "requires_grad", False) for x in matched.given):
            floats = [i for i, dtype in enumerate(self._dtypes[:count]) if dtype.is_floating_point]
            if refuse_backward := frontend.finisher(floats if frontend.has_grad_enabled() else [], []):
                refuse_backward(outputs, matched.given)
        placed = partial(frontend.placed, device=home)
        return self._result(Call(outputs, matched.tensors, lambda: self.entry.sizes(frame), placed))

    def _home_of_results(self, matched: Matched) -> tuple[Frontend, str]:
        """They are of the kind that was passed in, and stay on a GPU if any argument came from there."""
        kinds = ((frontend_of(type(x)), x) for x in matched.given if type(x) is not np.ndarray)
        homes = [(frontend, frontend.device_of(x)) for frontend, x in kinds if frontend]
        return next(
            (home for home in homes if home[1] == self._graph.device), (homes[0][0] if homes else self._numpy, CPU)
        )

    def _require_plain_layout(self, matched: Matched) -> None:
        memory_extents = [
            frontend.memory_extent(x) for frontend, x in zip(matched.frontends, matched.tensors, strict=True)
        ]
        written = {write.target for write in self._trace.writes if write.target < len(memory_extents)}
        try:
            if layout_of(memory_extents, written, self._trace.needs_row_major) != Layout(
                (), self._trace.needs_row_major
            ):
                raise RunEagerly("it writes in place, and the arguments overlap or are not contiguous")
        except RunEagerly as reason:
            raise Mismatch(_GUARDS, ArgumentError, str(reason), "pass a contiguous copy") from None

    def _write_back(self, matched: Matched, blocks: Sequence[Any], sizes: Mapping[Symbol, int]) -> None:
        targets = [*zip(matched.frontends, matched.tensors, strict=True), *((self._native, x) for x in self._weights)]
        steps = []
        for write, block, dtype in zip(self._trace.writes, blocks, self._dtypes[self._first_write :], strict=True):
            frontend, target = targets[write.target]
            value = self._adapter_for(frontend, frontend.device_of(target)).wrap_output(block, dtype)
            keys = [strided_key(axis, *(evaluate(size, sizes) for size in rest)) for axis, *rest in write.region]
            outline: Any = np.broadcast_to(False, tuple(target.shape))
            if any(key[-1].step == 0 for key in keys) or reduce(getitem, keys, outline).shape != value.shape:
                raise ArchiveError("the saved program is malformed: a write does not fit its target")
            steps.append((frontend, target, keys, value))
        for frontend, target, keys, value in steps:
            frontend.overwrite(target, keys, value, False)
