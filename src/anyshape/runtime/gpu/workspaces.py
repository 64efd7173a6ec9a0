"""What one call of a GPU program has to itself. Memory lasts only for the call: the allocator is the pool."""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from anyshape.backends.cuda import abi
from anyshape.backends.cuda.checks import REPORT_BASE, REPORT_NUMBER, REPORT_WITNESS
from anyshape.backends.cuda.functions import FunctionTable
from anyshape.gpu import Device, DeviceArray, allocator, driver
from anyshape.tensor import DType

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_MAPPED_EVERYWHERE, _UNTIMED = 3, 2  # The driver's flags for the report's memory, and for the event.

_idle: dict[Device, list[Workspace]] = defaultdict(list)


class Workspace:
    """Take it, use it inside `with device:`, and release it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        with device:
            self._report = (ctypes.c_int64 * 2).from_address(driver.query("cuMemHostAlloc", 16, _MAPPED_EVERYWHERE))
            event = driver.query("cuEventCreate", _UNTIMED)
        self._report[REPORT_NUMBER] = 0
        self._callbacks = [self._guarded(one) for one in (self._reserve, self._new_output, self._load)]
        addresses = (ctypes.cast(callback, ctypes.c_void_p).value or 0 for callback in self._callbacks)
        self._header = [ctypes.addressof(self._report), event, *addresses, 0]
        self._words = array("q")
        self._parts: dict[int, object] = {}
        self._kinds: Sequence[tuple[int, DType]] = ()
        self._functions: Callable[[], FunctionTable | None] = lambda: None
        self.outputs: list[Any] = []
        self.error: BaseException | None = None

    @staticmethod
    def take(device: Device) -> Workspace:
        try:
            return _idle[device].pop()
        except IndexError:
            return Workspace(device)

    def begin(self, parts: int, outputs: Sequence[tuple[int, DType]], functions: weakref.ref[FunctionTable]) -> int:
        """`outputs` are their ranks and dtypes. Returns the address of its words."""
        self._words = array("q", [allocator().stream(self._device), *self._header, *[0, 0] * parts])
        self._kinds, self._functions, self.outputs = outputs, functions, [None] * len(outputs)
        return self._words.buffer_info()[0]

    def failed_check(self) -> tuple[int, int] | None:
        """Waits for what was launched. Gives the number of the launch, and its witness."""
        driver.call("cuStreamSynchronize", self._words[abi.STREAM])
        number, self._report[REPORT_NUMBER] = self._report[REPORT_NUMBER], 0
        return (number - REPORT_BASE, self._report[REPORT_WITNESS]) if number else None

    def failure(self) -> BaseException:
        return self.error or driver.failure(self._words[abi.DRIVER_STATUS], "a compiled program")

    def release(self) -> None:
        self._parts.clear()
        self.outputs, self.error = [], None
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
        address, self._parts[part] = allocator().allocate(self._device, (size,), DType.uint8)
        return address

    def _new_output(self, sizes: int, position: int) -> int:
        rank, dtype = self._kinds[position]
        output = DeviceArray.empty(self._device, (ctypes.c_int64 * rank).from_address(sizes)[:], dtype)
        self.outputs[position] = output
        return output.address

    def _load(self, _: int, entry: int) -> int:
        functions = self._functions()
        assert functions is not None
        functions.load(entry)
        return 0
