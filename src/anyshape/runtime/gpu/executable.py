"""One graph as kernels on a GPU and the host code that launches them."""

from __future__ import annotations

import ctypes
import logging
from array import array
from collections.abc import Sequence
from typing import Any

from anyshape.backends.cuda.abi import DRIVER_FUNCTIONS
from anyshape.backends.cuda.checks import WEIGHTS_LAUNCH
from anyshape.backends.cuda.functions import FunctionTable, target_of
from anyshape.backends.cuda.program import ProgramBuilder
from anyshape.backends.cuda.routines import Source
from anyshape.backends.host import abi
from anyshape.backends.host.abi import Status
from anyshape.backends.host.entry import NativeFunction
from anyshape.backends.llvm.ir import Module
from anyshape.backends.llvm.target import Target
from anyshape.errors import OutOfMemoryError
from anyshape.gpu import DeviceArray, device_named, driver
from anyshape.graph import Graph
from anyshape.runtime.executable import Built, Executable, Frame
from anyshape.runtime.gpu.replays import Replays
from anyshape.runtime.gpu.workspaces import Call, Workspace
from anyshape.schedule import Schedule
from anyshape.support.timing import stage
from anyshape.tensor import DType


class GpuExecutable(Executable):
    """In its frames, each output's word is replaced by a `DeviceArray`."""

    _logger = logging.getLogger("anyshape.backends.cuda")

    def __init__(self, graph: Graph, target: Target, is_prepacked: bool) -> None:
        self._device, self._is_prepacked = device_named(graph.device), is_prepacked
        self._output_kinds = [(len(value.sizes), value.dtype) for value in graph.outputs]
        super().__init__(graph, target)

    def _device_key(self) -> str:
        return repr((target_of(self._device), self._is_prepacked))

    def _generate(self, schedule: Schedule) -> tuple[Module, Sequence[Any]]:
        with stage("code generation"):
            built = ProgramBuilder(schedule, target_of(self._device), self.graph.hints, self._is_prepacked)
        return built.module, built.sources

    def _log(self, module: Module, sources: Sequence[Any]) -> None:
        super()._log(module, sources)
        self._logger.debug("Triton\n%s", "\n".join(source.text for source in sources))

    def _link(self, built: Built, imports: dict[str, int]) -> NativeFunction:
        sources = [Source(name, text, tuple(types), *options) for name, text, types, *options in built.sources]
        with stage("GPU code"):
            self._functions = FunctionTable(self._device, sources)
        self._replays = Replays(self._device)
        imports |= {name: driver.address_of(name) for name in DRIVER_FUNCTIONS} | {"functions": self._functions.address}
        return NativeFunction(built.code, "run", self.target, imports)

    def call(
        self, function: NativeFunction, weights: int, fingerprint: int, inputs: Sequence[int], clock: int = 0
    ) -> tuple[int, Frame]:
        workspace = Workspace.take(self._device)
        identity = ctypes.string_at(weights, 8 * len(self.graph.weights)), *inputs[: len(self.graph.symbols)]
        call = Call(self._output_kinds, self._functions, None if clock else self._replays, identity)
        address = workspace.begin(self.arena_parts, call)
        words = array("q", [address, weights, fingerprint, 0, 0, clock, *inputs, *self._after_inputs])
        with self._device:
            status = function.call(words.buffer_info()[0])
            # A check that failed on the GPU is the cause of whatever the host met afterwards.
            failed = status > Status.REQUIREMENT_FAILED and workspace.failed_check()
        frame: list[Any] = words.tolist()
        failure = workspace.failure() if status == Status.DEVICE_FAILED and not failed else None
        if failed:
            status = Status.WEIGHTS_CHANGED if failed[0] == WEIGHTS_LAUNCH else Status.CHECK_FAILED
            frame[abi.FAILED], frame[abi.FAILING_VALUE] = failed
        elif not status:
            frame[self.outputs] = workspace.outputs
        workspace.release()
        if isinstance(failure, OutOfMemoryError):
            return Status.OUT_OF_MEMORY, frame
        if failure:
            raise failure
        return status, frame

    def wrap_output(self, block: Any, dtype: DType) -> DeviceArray:
        return block
