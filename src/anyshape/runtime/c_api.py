"""What generated code needs to handle Python's own objects, and tensors through DLPack's table of functions."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from typing import NamedTuple

from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, leave_if
from anyshape.backends.llvm.target import current_target
from anyshape.backends.llvm.toolchain import Library, compile_or_fetch
from anyshape.support.timing import stage
from anyshape.system.cpython import PY_EQ, capsule_pointer
from anyshape.tensor import dlpack_layout as dlpack

word_at = ctypes.c_int64.from_address


class TensorFunctions(NamedTuple):
    """The addresses of a tensor type's DLPack C functions. Each returns zero, or sets an exception."""

    view: int  # (object, DLTensor to fill)
    wrap_output: int  # (managed tensor, where to put the object)

    @staticmethod
    def of(kind: type) -> TensorFunctions | None:
        try:
            table = capsule_pointer(getattr(kind, "__dlpack_c_exchange_api__", None), dlpack.API_CAPSULE)
        except ValueError:
            return None
        if ctypes.c_uint32.from_address(table).value != dlpack.MAJOR_VERSION:
            return None
        words = (ctypes.c_int64 * (dlpack.API_VIEW + 1)).from_address(table)
        found = TensorFunctions(words[dlpack.API_VIEW], words[dlpack.API_TO_OBJECT])
        return found if all(found) else None


class StorageFields(NamedTuple):
    """The way from a tensor to the fields of its storage. All but the last are offsets in bytes."""

    impl: int  # This is in the Python object, and points to the native tensor.
    storage: int  # This is in the native tensor.
    data: int  # This and the next three are in the storage.
    size: int
    flag: int
    allocator: int
    cpu_allocator: int  # This is the address of the allocator that an ordinary storage has.

    def make_resizable(self, tensor: object) -> None:
        """The tensor must be on the CPU, fresh from DLPack, and the only user of its memory."""
        storage = word_at(word_at(id(tensor) + self.impl).value + self.storage).value
        word_at(storage + self.allocator).value = self.cpu_allocator
        ctypes.c_uint8.from_address(storage + self.flag).value = 1


def emit_make_resizable(fields: Pointer, tensor: Value) -> None:
    """Emits `StorageFields.make_resizable`. It does nothing if the words at `fields` are zeros."""
    function = tensor.function
    *_, flag, allocator, cpu_allocator = _loaded(fields)
    with function.when(cpu_allocator.differs(0)):
        start = _storage_of(fields, tensor)
        words_at(start + allocator).store(cpu_allocator)
        words_at(start + flag).of("i8").store(function.constant(1, "i8"))


def leave_if_beyond_storage(fields: Pointer, tensor: Value, stop: Value) -> None:
    """Leaves if the tensor's storage ends before the address `stop`. It does nothing if the `fields` are zeros."""
    _, _, data, size, *_, cpu_allocator = _loaded(fields)
    with tensor.function.when(cpu_allocator.differs(0)):
        start = _storage_of(fields, tensor)
        leave_if(stop > words_at(start + data).load() + words_at(start + size).load())


def _loaded(fields: Pointer) -> list[Value]:
    return [(fields + at).load() for at in range(len(StorageFields._fields))]


def _storage_of(fields: Pointer, tensor: Value) -> Value:
    impl, storage, *_ = _loaded(fields)
    return words_at(words_at(tensor.cast("ptrtoint", "i64") + impl).load() + storage).load()


def linked(module: Module, exports: Sequence[str], imports: dict[str, int]) -> Library:
    """Compiles and links a module, whose code may call Python's C API by name."""
    names = set(re.findall(r"@(_?Py\w+)", str(module)))
    api = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}
    with stage("machine code"):
        return Library(compile_or_fetch(module, current_target()), exports, api | imports)


def words_at(address: Value) -> Pointer:
    """Returns a pointer to 64-bit words at `address`, which is a pointer or an integer."""
    return Pointer(address if address.element == "ptr" else address.cast("inttoptr", "ptr"), "i64")


def call_at(function: Function, address: Value, arguments: Sequence[Value | Pointer | int], returns: str) -> Value:
    return function.call(words_at(address).address, arguments, returns)


def are_equal(one: Value, other: Pointer) -> Value:
    """Emits Python's `one == other`. The result is 1 or 0, or -1 with an exception set."""
    operands = one, other, one.function.constant(PY_EQ, "i32")
    return one.function.call("PyObject_RichCompareBool", operands, "i32").cast("sext", "i64")
