"""What generated code needs to handle Python's own objects, and tensors through DLPack's table of functions."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from typing import NamedTuple

from anyshape.backends import cpu
from anyshape.backends.cpu.ir import Function, Module, Pointer, Value
from anyshape.backends.cpu.toolchain import Library, compile_or_fetch
from anyshape.timing import stage

OBJECT_TYPE = object.__basicsize__ // 8 - 1  # In words, as are the next ones.
TUPLE_LENGTH, TUPLE_ITEMS = OBJECT_TYPE + 1, tuple.__basicsize__ // 8
# Of a DLTensor.
DATA, DEVICE, RANK_AND_DTYPE, SHAPE, STRIDES, BYTE_OFFSET, TENSOR_WORDS = range(7)

_PY_EQ = 2
_API_NAME = b"dlpack_exchange_api"
_API_VERSION, _TO_OBJECT, _VIEW = 1, 4, 5
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TensorFunctions(NamedTuple):
    """Their addresses. Each gives zero, or sets an exception."""

    view: int  # (object, DLTensor to fill)
    adopt: int  # (managed tensor, where to put the object)

    @staticmethod
    def of(kind: type) -> TensorFunctions | None:
        try:
            table = _pointer_in(getattr(kind, "__dlpack_c_exchange_api__", None), _API_NAME)
        except ValueError:
            return None
        if ctypes.c_uint32.from_address(table).value != _API_VERSION:
            return None
        words = (ctypes.c_int64 * (_VIEW + 1)).from_address(table)
        return TensorFunctions(words[_VIEW], words[_TO_OBJECT]) if words[_VIEW] and words[_TO_OBJECT] else None


def linked(module: Module, exports: Sequence[str], imports: dict[str, int]) -> Library:
    """Its code may call Python's C API by name."""
    names = set(re.findall(r"@(_?Py\w+)", str(module)))
    api = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}
    with stage("machine code"):
        return Library(compile_or_fetch(module, cpu.current_target()), exports, api | imports)


def words_at(address: Value) -> Pointer:
    """`address` is a pointer or an integer."""
    return Pointer(address if address.element == "ptr" else address.cast("inttoptr", "ptr"), "i64")


def call_at(function: Function, address: Value, arguments: Sequence[Value | Pointer | int], returns: str) -> Value:
    return function.call(words_at(address).address, arguments, returns)


def leave_if(condition: Value, result: int = 0) -> None:
    with condition.function.when(condition):
        condition.function.leave(result)


def are_equal(one: Value, other: Pointer) -> Value:
    """1 or 0, or -1 with an exception."""
    operands = one, other, one.function.constant(_PY_EQ, "i32")
    return one.function.call("PyObject_RichCompareBool", operands, "i32").cast("sext", "i64")
