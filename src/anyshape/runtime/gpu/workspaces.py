"""What one call of a GPU program has to itself. Memory lasts only for the call: the allocator is the pool."""

from __future__ import annotations

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from anyshape.backends.cuda import abi
from anyshape.backends.cuda.checks import REPORT_BASE, REPORT_FAILING_VALUE, REPORT_NUMBER
from anyshape.backends.cuda.functions import FunctionTable
from anyshape.gpu import Device, DeviceArray, allocator, driver
from anyshape.runtime.gpu.graphs import Launch
from anyshape.runtime.gpu.replays import Replays, is_capturing
from anyshape.tensor import DType

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_MAPPED_EVERYWHERE, _UNTIMED = 3, 2  # The driver's flags for the report's memory, and for the event.
_LARGEST_ROUNDED = 64 << 20


class Call(NamedTuple):
    """What the callbacks need of a running program."""

    outputs: Sequence[tuple[int, DType]]  # Their ranks and dtypes.
    functions: FunctionTable
    replays: Replays | None
    identity: Hashable  # Its sizes and the addresses of its weights.


_idle: dict[Device, list[Workspace]] = defaultdict(list)


class Workspace:
    """Take a workspace, use it inside `with device:`, and release it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        with device:
            self._report = (ctypes.c_int64 * 2).from_address(driver.query("cuMemHostAlloc", 16, _MAPPED_EVERYWHERE))
            event = driver.query("cuEventCreate", _UNTIMED)
        self._report[REPORT_NUMBER] = 0
        served = self._reserve, self._new_output, self._load, self._begin_segment, self._record, self._end_segment
        self._callbacks = list(map(self._guarded, served))
        addresses = (ctypes.cast(callback, ctypes.c_void_p).value or 0 for callback in self._callbacks)
        self._header = [ctypes.addressof(self._report), event, *addresses, 0, 0, 0]
        self._words = array("q")
        self._parts: dict[int, object] = {}
        self._call: Any = None
        self._stream = 0
        self._segment: Hashable = None  # The key of the segment whose launches are being recorded.
        self._recorded: list[Launch] = []
        self.outputs: list[Any] = []
        self.error: BaseException | None = None

    @staticmethod
    def take(device: Device) -> Workspace:
        try:
            return _idle[device].pop()
        except IndexError:
            return Workspace(device)

    def begin(self, parts: int, call: Call) -> int:
        """Starts a call, and returns the address of the workspace's words."""
        self._call, self._stream, self.outputs = call, allocator().stream(self._device), [None] * len(call.outputs)
        self._words = array("q", [self._stream, *self._header, *[0, 0] * parts])
        return self._words.buffer_info()[0]

    def failed_check(self) -> tuple[int, int] | None:
        """Waits for what was launched. Returns the launch number and the failing value, if a check failed."""
        driver.call("cuStreamSynchronize", self._stream)
        number, self._report[REPORT_NUMBER] = self._report[REPORT_NUMBER], 0
        return (number - REPORT_BASE, self._report[REPORT_FAILING_VALUE]) if number else None

    def failure(self) -> BaseException:
        return self.error or driver.failure(self._words[abi.DRIVER_STATUS], "a compiled program")

    def release(self) -> None:
        self._parts.clear()
        self.outputs, self.error, self._call = [], None, None
        _idle[self._device].append(self)

    def _guarded(self, serve: Callable[[int, int], int]) -> Any:
        def callback(value: int, number: int) -> int:
            try:
                return serve(value, number)
            except BaseException as error:  # It cannot unwind through native frames.
                self.error = error
                return -1

        return _CALLBACK(callback)

    def _reserve(self, size: int, part: int) -> int:
        self._parts.pop(part, None)
        if size < _LARGEST_ROUNDED:  # Then many shapes get the same block.
            size = 1 << (size - 1).bit_length()
        address, self._parts[part] = allocator().allocate(self._device, (size,), DType.uint8)
        return address

    def _new_output(self, sizes: int, position: int) -> int:
        rank, dtype = self._call.outputs[position]
        output = DeviceArray.empty(self._device, (ctypes.c_int64 * rank).from_address(sizes)[:], dtype)
        self.outputs[position] = output
        return output.address

    def _load(self, _: int, entry: int) -> int:
        self._call.functions.load(entry)
        return 0

    def _begin_segment(self, _: int, first: int) -> int:
        replays, key = self._call.replays, (first, self._words[abi.PARTS], self._call.identity)
        if replays is None or is_capturing(self._stream):
            return abi.LAUNCH_EACH
        if replays.launch(key, self._stream):
            return abi.REPLAYED
        if not replays.is_worth_building(key):
            return abi.LAUNCH_EACH
        self._segment, self._recorded, self._words[abi.IS_RECORDING] = key, [], 1
        return abi.RECORDING

    def _record(self, launch: int, count: int) -> int:
        function, tasks, threads, shared_bytes, parameters = (ctypes.c_int64 * 5).from_address(launch)
        values = (ctypes.c_int64 * count).from_address(parameters)[:]
        self._recorded.append(Launch(function, tasks, threads, shared_bytes, values))
        return 0

    def _end_segment(self, *_: int) -> int:
        launches, self._recorded, self._words[abi.IS_RECORDING] = self._recorded, [], 0
        if launches:
            self._call.replays.add(self._segment, launches)
        return 0
