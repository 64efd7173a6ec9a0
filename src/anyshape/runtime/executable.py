"""One graph as machine code, and the making of one native call."""

from __future__ import annotations

import logging
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from anyshape import settings
from anyshape.backends.cpu.pool import shared_pool
from anyshape.backends.host import abi
from anyshape.backends.host.entry import NativeFunction
from anyshape.backends.llvm import cache
from anyshape.backends.llvm.ir import Module
from anyshape.backends.llvm.target import Target
from anyshape.backends.llvm.toolchain import IMPORTING, cache_key, compile_module, compile_or_fetch
from anyshape.errors import OutOfMemoryError
from anyshape.graph import Graph
from anyshape.runtime.adapter import output_as_array
from anyshape.runtime.arenas import ArenaPool
from anyshape.runtime.cache_key import cache_key_text
from anyshape.runtime.callbacks import BailOut, Callbacks
from anyshape.shapes import Symbol
from anyshape.shapes.checks import describe_values
from anyshape.support.timing import stage
from anyshape.system.forking import cached_property
from anyshape.tensor import DType

if TYPE_CHECKING:
    from anyshape.schedule import Launch, Schedule

Frame: TypeAlias = "array[int] | list[Any]"


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]


class Built(NamedTuple):
    """Holds all that a call needs of a schedule, so that code from the cache runs without one."""

    code: bytes
    dynamic_slots: int
    fallible: list[int]  # The numbers of the launches that can fail. Their order is that of the graph.
    sources: Sequence[Any]  # The Triton sources of the kernels that run on a GPU.


class Executable:
    _logger = logging.getLogger("anyshape.backends.cpu")

    def __init__(self, graph: Graph, target: Target, key_text: str | None = None) -> None:
        """`key_text` is the graph's `cache_key_text`, if an earlier executable has already computed it."""
        self.graph, self.target, self.key_text = graph, target, key_text
        self._callbacks = Callbacks(self.schedule, graph.device) if graph.calls_python else None
        built = self._built()
        self.run = self._link(built, {"call_python": self._callbacks.address} if self._callbacks else {})
        self._fallible = built.fallible
        self._arenas, self.arena_parts = ArenaPool.shared(), abi.DYNAMIC_SLOTS + built.dynamic_slots
        self.inner_symbols = graph.inner_symbols
        allocated = len(graph.outputs) - graph.outputs_in_place
        self._after_inputs = [0] * (allocated + len(self.inner_symbols))
        first_output = abi.HEADER_WORDS + len(graph.symbols) + len(graph.inputs)
        self.outputs = slice(first_output, first_output + allocated)  # The outputs' words in a frame.

    @cached_property
    def schedule(self) -> Schedule:
        with IMPORTING:
            from anyshape.schedule import schedule  # Code from the cache needs none of it.

        with stage("scheduling"):
            return schedule(self.graph)

    def _built(self) -> Built:
        if stored := cache.get_record(key := self._cache_key()):
            return Built(*stored)
        module, sources = self._generate(self.schedule)
        if self._logger.isEnabledFor(logging.INFO):
            self._log(module, sources)
        with stage("machine code"):
            code = (compile_module if key else compile_or_fetch)(module, self.target)
        built = Built(code, self.schedule.memory.dynamic_slots, list(_fallible_launches(self.schedule)), sources)
        cache.put_record(key, built)
        return built

    def _cache_key(self) -> str | None:
        """Returns the key in the disk cache. There is none while code is logged, since a hit would show nothing."""
        if not settings.cache_bytes() or self._logger.isEnabledFor(logging.INFO):
            return None
        device = self._device_key()
        with stage("cache"):
            self.key_text = self.key_text or cache_key_text(self.graph)
            return self.key_text and cache_key(self.target, "graph", device, self.key_text)

    def _device_key(self) -> str:
        """Returns what the code depends on besides the graph and the host's target."""
        return str(shared_pool().threads)

    def _generate(self, schedule: Schedule) -> tuple[Module, Sequence[Any]]:
        """Returns the LLVM module, and the sources of any GPU kernels."""
        with IMPORTING:
            from anyshape.backends.cpu.program import ProgramBuilder  # Code from the cache needs none of it.

        threads = shared_pool().threads
        with stage("code generation"):
            return ProgramBuilder(schedule, self.target, threads).module, ()

    def _log(self, module: Module, sources: Sequence[Any]) -> None:
        from anyshape.kernel.printer import format_kernel

        kernels = dict.fromkeys(format_kernel(launch.kernel) for launch in self.schedule.launches)
        self._logger.info("kernels\n%s", "\n".join(kernels))
        self._logger.debug("LLVM IR\n%s", module)

    def _link(self, built: Built, imports: dict[str, int]) -> NativeFunction:
        return NativeFunction(built.code, "run", self.target, imports | shared_pool().exports())

    def wrap_output(self, block: Any, dtype: DType) -> Any:
        """Wraps an output as an array on the program's device, without copying it."""
        return output_as_array(block, dtype)

    def call(
        self, function: NativeFunction, weights: int, fingerprint: int, inputs: Sequence[int], clock: int = 0
    ) -> tuple[int, Frame]:
        """`function` is `run` or an entry to it; `inputs` are symbols, then addresses. Returns status and frame."""
        arena = self._arenas.take(self.arena_parts)
        frame = array("q", [arena.address, weights, fingerprint, 0, 0, clock, *inputs, *self._after_inputs])
        status = function.call(frame.buffer_info()[0])
        self._arenas.give_back(arena)
        return status, frame

    def sizes(self, frame: Frame) -> dict[Symbol, int]:
        inner = zip(self.inner_symbols, frame[self.outputs.stop :], strict=True)
        return {**dict(zip(self.graph.symbols, frame[abi.HEADER_WORDS :], strict=False)), **dict(inner)}

    def error(self, status: int, frame: Frame) -> BaseException:
        sizes = self.sizes(frame)
        raised: Any = self._callbacks and self._callbacks.take_error()
        if status == abi.Status.OUT_OF_MEMORY:
            because = [describe_values(sizes)] if sizes else []
            return OutOfMemoryError(
                f"this call needs more memory than can be allocated{f' on {self.graph.device}' * self.graph.is_on_gpu}",
                because=because,
                fix="pass smaller inputs, or split the batch",
            )
        launch = list(_fallible_launches(self.schedule).values())[self._fallible.index(frame[abi.FAILED])]
        if launch.binding_point:
            check = launch.binding_point.checks[frame[abi.FAILING_VALUE]]
            if check.error_template:
                return check.error_template.to_error(sizes)
            return BailOut(check.failure(sizes), not check.is_guess, check.is_speculated)
        if launch.error_template:
            return launch.error_template.to_error(sizes, failing_value=frame[abi.FAILING_VALUE])
        return raised


def _fallible_launches(planned: Schedule) -> dict[int, Launch]:
    launches = enumerate(planned.launches)
    return {number: one for number, one in launches if one.error_template or one.binding_point or one.opaque}
