"""What generated code needs to handle Python's own objects, and tensors through DLPack's table of functions."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from typing import NamedTuple

from anyshape.backends.llvm.ir import Function, Module, Pointer, Value
from anyshape.backends.llvm.target import current_target
from anyshape.backends.llvm.toolchain import Library, compile_or_fetch
from anyshape.support.timing import stage
from anyshape.system.cpython import PY_EQ, capsule_pointer
from anyshape.tensor import dlpack_layout as dlpack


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
