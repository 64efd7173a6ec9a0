"""What all of a GPU program's host functions do alike: reach the workspace, call the driver, launch and wait."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.backends.cuda import abi
from anyshape.backends.cuda.checks import REPORT_NUMBER
from anyshape.backends.cuda.routines import Target
from anyshape.backends.host.abi import ARENA, Status
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, leave_if

_MOST_TASKS = 2**31 - 1
_OVERLAP_ATTRIBUTE = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class Host:
    """Emits calls into a host function that returns a status. A call that fails returns from that function."""

    def __init__(self, function: Function, frame: Value) -> None:
        self.function, self.frame = function, Pointer(frame, "i64")
        self.workspace = Pointer((self.frame + ARENA).of("ptr").load(), "i64")

    def word(self, number: int) -> Value:
        return (self.workspace + number).load()

    def call(self, name: str, *arguments: Value | Pointer | int) -> None:
        """Calls another host function, which takes the frame first."""
        status = self.function.call(name, [self.frame, *arguments], "i64")
        leave_if(status.differs(Status.DONE), status)

    def call_driver(self, name: str, *arguments: Value | Pointer | int) -> None:
        status = self.function.call(name, arguments, "i32")
        with self.function.when(status.differs(0)):
            (self.workspace + abi.DRIVER_STATUS).store(status.cast("zext", "i64"))
            self.function.leave(Status.DEVICE_FAILED)

    def call_back(self, word: int, value: Value | Pointer | int, number: Value | int) -> Value:
        answer = self.function.call((self.workspace + word).of("ptr").load(), [value, number], "i64")
        leave_if(answer.equals(-1), Status.DEVICE_FAILED)
        return answer

    def reserve(self, part: int, size: Value) -> Value:
        """Returns the address of a part of the arena. What it held is lost if it has to grow."""
        address = self.workspace + (abi.PARTS + 2 * part)
        with self.function.when((address + 1).load() < size):
            address.store(self.call_back(abi.RESERVE, size, part))
            (address + 1).store(size)
        return address.load()

    def launch(self, entry: Value | int, tasks: Value, parameters: Sequence[Value]) -> None:
        words = self.function.stack("i64", len(parameters) + 2)
        unused = self.function.integer(0)  # Triton adds two parameters of its own, for scratch memory.
        for position, parameter in enumerate([*parameters, unused, unused]):
            (words + position).store(parameter)
        self.call("launch", entry, tasks, words, len(parameters) + 2)

    def wait_for_all(self) -> None:
        self.call_driver("cuStreamSynchronize", self.word(abi.STREAM))
        self.leave_if_reported()

    def leave_if_reported(self) -> None:
        report = Pointer((self.workspace + abi.REPORT).of("ptr").load(), "i64")
        leave_if((report + REPORT_NUMBER).load().differs(0), Status.CHECK_FAILED)


def define_launch(module: Module, target: Target) -> None:
    """Defines `launch(frame, entry of the table of functions, tasks, parameters, their count)`."""
    function = Function(module, "launch", ["ptr", "i64", "i64", "ptr", "i64"], "i64")
    frame, number, tasks, words, count = function.parameters
    host = Host(function, frame)
    leave_if(tasks < 1, Status.DONE)
    leave_if(tasks > _MOST_TASKS, Status.OUT_OF_MEMORY)
    module.declare_data("functions")
    entry = Pointer(function.address_of("functions"), "i64") + number * abi.FUNCTION_WORDS
    with function.when((entry + abi.FUNCTION_HANDLE).load().equals(0)):
        host.call_back(abi.LOAD, 0, number)
    addresses = Pointer(function.emit(f"alloca ptr, {count}", "ptr"), "ptr")
    with function.loop(0, count) as position:
        (addresses + position).store((Pointer(words, "i64") + position).address)
    attribute, config = function.stack("i64", 9), function.stack("i64", 7)
    attribute.store(_OVERLAP_ATTRIBUTE)
    (attribute + 1).store(1)
    # A CUlaunchConfig: the grid and the block in 32 bits a side, the shared bytes, the stream, and the attributes.
    threads, shared = ((entry + word).load() for word in (abi.FUNCTION_THREADS, abi.FUNCTION_SHARED_BYTES))
    fields: list[Value | int] = [tasks | 1 << 32, threads << 32 | 1, 1 << 32 | 1, shared, host.word(abi.STREAM)]
    fields += attribute.address, int(target.overlaps_launches)
    for word, field in enumerate(fields):
        (config + word).store(field)
    handle = (entry + abi.FUNCTION_HANDLE).load()
    host.call_driver("cuLaunchKernelEx", config, handle, addresses, 0)
    with function.when(host.word(abi.IS_RECORDING).differs(0)):
        record = function.stack("i64", 5)
        for word, field in enumerate([handle, tasks, threads, shared, words]):
            (record + word).store(field)
        host.call_back(abi.RECORD, record, count)
    function.leave(Status.DONE)
